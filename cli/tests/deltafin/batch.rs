//! `deltafin batch`.

use std::fs;
use std::path::PathBuf;

use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::chats::{gist, user};
use crate::support::files::{edit, spoil};
use crate::support::model::copy_of;
use crate::support::{CHAT, COMPLETIONS, Deltafin, TestServer, assert_fits, text, wait_until, with};

struct Files {
    root: TempDir,
    input: PathBuf,
    output: PathBuf,
}

impl Files {
    fn new(content: impl AsRef<[u8]>) -> Self {
        let root = TempDir::new().unwrap();
        let [input, output] = ["my requests.jsonl", "my results.jsonl"].map(|name| root.path().join(name));
        fs::write(&input, content).unwrap();
        Self { root, input, output }
    }

    fn command(&self, flags: &[&str]) -> Deltafin {
        let args = ["batch", self.input.to_str().unwrap(), "--output", self.output.to_str().unwrap()];
        Deltafin::new(&[&args, flags].concat()).root(self.root.path())
    }

    fn results(&self) -> Vec<Value> {
        fs::read_to_string(&self.output).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

fn line(id: &str, url: &str, body: &Value) -> String {
    json!({"custom_id": id, "method": "POST", "url": url, "body": body}).to_string()
}

fn completion(index: usize) -> Value {
    json!({"prompt": format!("def f{index}(x):"), "max_tokens": 4 + index % 30, "logprobs": 1})
}

fn completions(count: usize) -> String {
    (0..count).map(|index| line(&index.to_string(), COMPLETIONS, &completion(index)) + "\n").collect()
}

#[test]
fn each_line_gets_the_servers_answer_or_its_own_reason_whatever_saved_the_file() {
    let hello = with(&user("Hello!"), json!({"model": "k3-mini"}));
    let lines = [
        line("chat", CHAT, &hello),
        String::new(),
        "{not json".into(),
        line("raw", COMPLETIONS, &completion(7)),
        " \t".into(),
        line("chat", CHAT, &hello),
        line("field", CHAT, &with(&hello, json!({"n": 2}))),
        line("stream", CHAT, &with(&hello, json!({"stream": true}))),
        line("url", "/v1/embeddings", &hello),
        json!({"custom_id": "get", "method": "GET", "url": CHAT, "body": hello}).to_string(),
        json!({"custom_id": "bodiless", "method": "POST", "url": CHAT}).to_string(),
        json!({"method": "POST", "url": CHAT, "body": hello}).to_string(),
        "{not json".into(),
    ];
    let files = Files::new(["\u{feff}".as_bytes(), lines.join("\r\n").as_bytes(), b"\r\n\"caf\xe9\""].concat());
    let (stdout, stderr) = files.command(&[]).succeeds();
    assert!(stdout.is_empty() && stderr.contains("2 answered, 10 failed, 0 done earlier, 0 left"), "{stderr}");

    let results = files.results();
    let response = |id: &str| {
        &results.iter().find(|result| result["custom_id"] == id && result["error"].is_null()).unwrap()["response"]
    };
    let cold = TestServer::cold();
    for (id, path, body, schema) in
        [("chat", CHAT, hello, "ChatCompletion"), ("raw", COMPLETIONS, completion(7), "Completion")]
    {
        assert_eq!(response(id)["status_code"], 200);
        assert_fits(schema, [&response(id)["body"]]);
        assert_eq!(gist(&response(id)["body"]), gist(&cold.whole(path, &body)));
    }
    for (id, status, param) in [("field", 400, json!("n")), ("stream", 400, json!("stream")), ("url", 404, Value::Null)]
    {
        assert_eq!((&response(id)["status_code"], &response(id)["body"]["error"]["param"]), (&json!(status), &param));
    }
    let reasons = [
        (3, "not valid JSON"),
        (6, "earlier line"),
        (10, "POST"),
        (11, "`body`"),
        (12, "`custom_id`"),
        (13, "JSON"),
        (14, "line 14"),
    ];
    for (number, reason) in reasons {
        let result = results.iter().find(|result| result["error"]["line"] == number).unwrap();
        assert!(result["response"].is_null() && text(&result["error"]["message"]).contains(reason), "{result}");
    }
    assert!(files.command(&[]).succeeds().1.contains("nothing to do"));
    assert_eq!(files.results(), results);
}

#[test]
fn a_killed_run_is_resumed_with_no_line_lost_or_doubled() {
    let files = Files::new(completions(60) + "oops\n");
    let written = || fs::read(&files.output).unwrap_or_default().iter().filter(|&&byte| byte == b'\n').count();
    for (signal, code) in [(Signal::KILL, None), (Signal::TERM, Some(130)), (Signal::KILL, None)] {
        let before = written();
        let mut run = files.command(&["--parallel=4", "--isa=scalar", "--drafter=off"]).spawn();
        wait_until("more is answered", || written() > before + 1);
        assert!(files.command(&[]).fails().contains("another deltafin"));
        run.signal(signal);
        assert_eq!(run.exit_code(), code);
        edit(&files.output, |bytes| bytes.truncate(bytes.len() - 9));
    }
    assert!(written() < 60);
    files.command(&[]).succeeds();

    let results = files.results();
    let cold = TestServer::cold();
    assert_eq!(results.len(), 61);
    for index in 0..60 {
        let result = results.iter().find(|result| result["custom_id"] == index.to_string().as_str()).unwrap();
        assert_eq!(gist(&result["response"]["body"]), gist(&cold.whole(COMPLETIONS, &completion(index))));
    }
}

#[test]
fn lines_that_meet_a_failing_drive_are_left_for_the_next_run() {
    let files = Files::new(completions(3));
    let [sound, broken] = [(); 2].map(|()| copy_of("fixtures/k3-tiny"));
    spoil(broken.path(), "layers.3.block_sparse_moe.experts.", |bytes| bytes.fill(0));
    let message = files.command(&["--model", broken.path().to_str().unwrap()]).fails();
    assert!(message.contains(".safetensors") && message.contains("3 lines") && files.results().is_empty(), "{message}");
    files.command(&["--model", sound.path().to_str().unwrap()]).succeeds();
    assert!(files.results().iter().map(|result| &result["response"]["status_code"]).eq([200; 3].iter()));
}

#[test]
fn a_wrong_file_is_refused_and_left_as_it_is() {
    let files = Files::new(completions(1));
    for notes in ["my notes", "my notes\n", "{\"id\": 7}\n"] {
        fs::write(&files.output, notes).unwrap();
        assert!(files.command(&[]).fails().contains("is not a batch's result"));
        assert_eq!(fs::read_to_string(&files.output).unwrap(), notes);
    }
    let input = files.input.to_str().unwrap();
    assert!(Deltafin::new(&["batch", input, "--output", input]).fails().contains("is the input"));
    assert!(Files::new(b"\xff\xfe{\0").command(&[]).fails().contains("UTF-16"));
    assert!(Deltafin::new(&["batch", "absent.jsonl", "--output", input]).fails().contains("cannot read absent.jsonl"));
}
