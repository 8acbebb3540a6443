use std::io::{self, Read};

use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Deltafin, Running, golden, items, text};

fn keys(object: &Value) -> String {
    object.as_object().unwrap().keys().cloned().collect::<Vec<_>>().join(" ")
}

/// A run that would go on to the end of the context, once its first text has arrived.
fn endless_run() -> Running {
    let mut run = Deltafin::run(&["--prompt", "def fibonacci(n):\n", "--ignore-eos", "--stats"]).spawn();
    run.child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    run
}

#[test]
fn a_chat_streams_its_answer_to_stdout_and_all_else_to_stderr() {
    let case = golden("mini/golden.json")["chat"][0].take();
    let (stdout, stderr) = Deltafin::run(&["--chat", "--prompt", "Hello!", "--stats"]).succeeds();
    assert_eq!(stdout, case["content"]);
    assert!(stderr.lines().any(|line| line == case["reasoning_content"]), "{stderr}");
    for words in ["tiny stand-in, not Kimi K3", "prefill  86 tokens in", "decode   37 tokens in", "finish   stop"] {
        assert!(stderr.contains(words), "{stderr}");
    }
    assert!(!stderr.contains(['\r', '\x1b']), "a progress bar was drawn into a pipe");
}

#[test]
fn json_has_the_documented_shape() {
    let golden = golden("mini/golden.json");
    let ids = items(&golden["raw"][0]["prompt_ids"]).iter().map(Value::to_string).collect::<Vec<_>>().join(", ");
    let raw = Deltafin::run(&["--prompt-ids", &ids, "--max-new", "48", "--json", "--isa", "auto"]).json();
    assert_eq!(keys(&raw), "prompt_ids ids logprobs text finish_reason logits_digest stats");
    assert_eq!(keys(&raw["stats"]), "device isa spine cached_tokens drafted accepted drafters prefill decode drives");
    assert_eq!(
        keys(&raw["stats"]["decode"]),
        "seconds passes experts_needed expert_reads bytes_read reading_seconds stages"
    );
    assert_eq!((&raw["text"], &raw["finish_reason"]), (&golden["raw"][0]["text"], &json!("length")));
    assert_eq!(items(&raw["logprobs"]).len(), 48);

    let chat = Deltafin::run(&["--chat", "--prompt", "Who are you?", "--reasoning-effort", "none", "--json"]).json();
    assert_eq!(keys(&chat), keys(&raw) + " reasoning_content tool_calls");
    for (ours, theirs) in [("text", "content"), ("ids", "greedy_ids"), ("reasoning_content", "reasoning_content")] {
        assert_eq!(chat[ours], golden["chat"][1][theirs]);
    }
}

#[test]
fn a_prompt_file_resaved_with_a_bom_and_crlf_is_the_same_prompt() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("my prompt é.txt");
    let prompt = "- café\n<|end_of_msg|>\ra\n";
    std::fs::write(&path, format!("\u{feff}{prompt}").replace('\n', "\r\n")).unwrap();
    let ids = |flag, value| Deltafin::run(&[flag, value, "--max-new", "0", "--json"]).json()["prompt_ids"].take();
    let expected = Deltafin::new(&["tokenize"]).stdin(&json!({"prompt": prompt}).to_string()).json()["tokens"].take();
    assert_eq!(ids("--prompt-file", path.to_str().unwrap()), expected);
    assert_eq!(ids("--prompt", prompt), expected);
}

#[test]
fn bad_input_gives_one_message() {
    let folder = TempDir::new().unwrap();
    let path = |name: &str| folder.path().join(name).display().to_string();
    std::fs::write(path("utf16"), b"\xff\xfeH\0i\0").unwrap();
    std::fs::File::create(path("huge")).unwrap().set_len((128 << 20) + 1).unwrap();
    let cases: [(&[&str], &str); 13] = [
        (&[], "--prompt"),
        (&["--prompt", ""], "empty"),
        (&["--prompt-ids", "1,4096"], "4096"),
        (&["--prompt-ids", "1,x"], "--prompt-ids"),
        (&["--prompt-ids", "1", "--chat"], "cannot be used with"),
        (&["--prompt-ids", "1,2,3", "--context", "2"], "context"),
        (&["--prompt-file", &path("missing")], &path("missing")),
        (&["--prompt-file", &path("utf16")], "must be saved as UTF-8"),
        (&["--prompt-file", &path("huge")], "128 MiB"),
        (&["--prompt", "x", "--device", "tpu"], "unknown device"),
        (&["--prompt", "x", "--spine", "int4"], "use bf16 or int8"),
        (&["--prompt", "x", "--expert-cache", "lots"], "such as 0, 512K"),
        (&["--prompt", "x", "--model", "no-such-model"], "no-such-model"),
    ];
    for (args, words) in cases {
        let message = Deltafin::run(args).fails();
        assert!(message.contains(words), "{args:?}: {message}");
    }
}

#[test]
fn ctrl_c_stops_cleanly_and_still_reports() {
    let mut run = endless_run();
    run.signal(Signal::INT);
    assert_eq!(run.exit_code(), Some(130));
    let stderr = io::read_to_string(run.child.stderr.take().unwrap()).unwrap();
    assert!(stderr.ends_with("finish   cancelled\n"), "{stderr}");
}

#[test]
fn a_closed_stdout_ends_the_run_quietly() {
    let mut run = endless_run();
    drop(run.child.stdout.take());
    assert_eq!(run.exit_code(), Some(0));
    let stderr = io::read_to_string(run.child.stderr.take().unwrap()).unwrap();
    assert!(stderr.ends_with("finish   cancelled\n") && !stderr.contains("error"), "{stderr}");
}

#[test]
fn ignore_eos_goes_past_the_stop_token() {
    let case = golden("mini/golden.json")["chat"][0].take();
    let prompt = text(&case["request"]["messages"][0]["content"]);
    let run = Deltafin::run(&["--chat", "--prompt", prompt, "--ignore-eos", "--max-new", "45", "--json"]).json();
    assert_eq!(items(&run["ids"]).len(), 45);
    assert!(items(&run["ids"]).starts_with(items(&case["greedy_ids"])));
}
