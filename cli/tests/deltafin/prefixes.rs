//! Requests resume from saved prefixes, and give the bits of a cold run.

use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::chats::{continued, gist, golden_chat, source_file, used, user};
use crate::support::{CHAT, COMPLETIONS, TestServer, text, wait_until, with};

/// The tokens that open the assistant's turn.
const OPENING: usize = 10;

fn scored(request: &Value) -> Value {
    with(request, json!({"logprobs": true, "top_logprobs": 2, "max_tokens": 80}))
}

/// Gives the reply, which must equal a cold one.
fn resumed(server: &TestServer, cold: &TestServer, path: &str, request: &Value) -> Value {
    let whole = server.whole(path, request);
    assert_eq!(gist(&whole), gist(&cold.whole(path, request)));
    whole
}

fn follow_up(question: &str) -> Value {
    json!({"role": "user", "content": question})
}

#[test]
fn turn_two_reads_only_what_is_new() {
    let cold = TestServer::cold();
    for tier in ["--state-memory=0", "--state-disk=0"] {
        let (server, first) = (TestServer::start(&[tier, "--response-memo-entries=0"]), scored(&user("Hello!")));
        let one = server.whole(CHAT, &first);
        let (message, history) = (&one["choices"][0]["message"], used(&one, "prompt_tokens") - OPENING);
        server.whole(CHAT, &with(&user("Write a title."), json!({"reasoning_effort": "none", "max_tokens": 9})));

        let cached = |request: &Value| used(&resumed(&server, &cold, CHAT, request), "cached_tokens");
        let turn_two = |reply: Value| cached(&continued(&first, &[reply, follow_up("Who are you?")]));
        assert_eq!(turn_two(message.clone()), used(&one, "total_tokens") - 1, "{tier}");
        assert_eq!(turn_two(with(message, json!({"reasoning_content": null}))), history);
        let reasoned = used(&one, "prompt_tokens") + used(&one, "reasoning_tokens");
        let trimmed = with(message, json!({"content": text(&message["content"]).trim_end_matches('?')}));
        assert_eq!(turn_two(trimmed), reasoned);
        assert_eq!(cached(&first), history, "a regeneration");
    }
}

#[test]
fn a_conversation_outlives_kill_9() {
    let (root, cold, first) = (TempDir::new().unwrap(), TestServer::cold(), scored(&user(&source_file(60))));
    let mut server = TestServer::at(root.path(), &[]);
    let one = server.whole(CHAT, &with(&first, json!({"max_tokens": 200})));
    let last = format!("{}-", used(&one, "total_tokens") - 1);
    wait_until("the reply's state is on disk", || {
        let files = root.path().join("state/prefixes").read_dir().into_iter().flatten();
        files.flatten().any(|file| file.file_name().to_string_lossy().starts_with(&last))
    });
    server.process.signal(Signal::KILL);
    assert_eq!(server.process.exit_code(), None);

    let reply = json!({"role": "assistant", "content": one["choices"][0]["message"]["content"]});
    let two =
        resumed(&TestServer::at(root.path(), &[]), &cold, CHAT, &continued(&first, &[reply, follow_up("Hello!")]));
    assert_eq!(used(&two, "cached_tokens"), used(&one, "prompt_tokens") - OPENING);
}

#[test]
fn a_new_conversation_skips_the_same_tools() {
    let (server, cold) = (TestServer::start(&[]), TestServer::cold());
    let tools = json!({"tools": golden_chat("What is 1234 + 987?")["request"]["tools"]});
    let ask = |system: &str, effort: &str| {
        let messages = json!([{"role": "system", "content": system}, follow_up("Hello!")]);
        resumed(&server, &cold, CHAT, &scored(&with(&tools, json!({"messages": messages, "reasoning_effort": effort}))))
    };
    let count = |request: &Value| server.post("/tokenize", request).json("Tokens")["count"].as_u64().unwrap() as usize;
    let declarations = count(&with(&user("Hi"), tools.clone())) - count(&user("Hi"));
    assert_eq!(used(&ask("It is Monday.", "max"), "cached_tokens"), 0);
    assert_eq!(used(&ask("It is Tuesday.", "low"), "cached_tokens"), declarations);
}

#[test]
fn autocomplete_rereads_only_the_tail() {
    let (server, cold, file) = (TestServer::start(&[]), TestServer::cold(), source_file(260));
    let long_line = format!("total = {}", "value_1 + ".repeat(9));
    for (index, last_line) in ["def re", "def rev", "class P", &long_line, "x", "x = 1\ny = "].into_iter().enumerate() {
        let request = json!({"prompt": format!("{file}{last_line}"), "max_tokens": 6, "logprobs": 1});
        let whole = if index % 2 == 0 {
            server.whole(COMPLETIONS, &request)
        } else {
            resumed(&server, &cold, COMPLETIONS, &request)
        };
        let read = used(&whole, "prompt_tokens") - used(&whole, "cached_tokens");
        assert!(if index == 0 { read >= 2000 } else { read <= 64 }, "{last_line}: {read}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_prompt_of_32768_tokens_works_in_memory_that_grows_linearly() {
    let peak = |tokens: usize| {
        let program = crate::support::Deltafin::new(&["serve", "--port=0", "--prefill-chunk=1024", "--drafter=off"]);
        let server = TestServer::from(program.with_steady_allocator());
        let prompt = Vec::from_iter((0..tokens).map(|at| 32 + at * at % 91));
        assert_eq!(
            used(&server.whole(COMPLETIONS, &json!({"prompt": prompt, "max_tokens": 2})), "total_tokens"),
            tokens + 2
        );
        server.process.peak_memory()
    };
    // Now and then a start adds a third as much to the peak as the medium prompt does.
    let small = [1024; 3].map(peak).into_iter().min().unwrap();
    let [medium, large] = [8192, 32_768].map(peak);
    // Linear growth makes this ratio 4.4, and quadratic growth 16.
    assert!(large - small < 6 * (medium - small), "{small}, {medium}, {large}");
}
