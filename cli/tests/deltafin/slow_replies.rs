//! A slow server's manners, with the server in this process so that its timings can be shortened.

use std::io::BufRead;
use std::net::TcpListener;
use std::time::Duration;

use deltafin_engine::{DrafterChoice, Engine, Isa, Options};
use deltafin_server::{Server, Settings, Timings};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::apis::{folded_message, folded_response};
use crate::support::chats::golden_chat;
use crate::support::{Answer, CHAT, COMPLETIONS, Http, MESSAGES, RESPONSES, assert_fits, joined, with};

fn start(model_name: Option<String>) -> (Server, Http, TempDir) {
    start_with(model_name, Options::default(), Duration::from_millis(20))
}

fn start_with(model_name: Option<String>, options: Options, moment: Duration) -> (Server, Http, TempDir) {
    let root = TempDir::new().unwrap();
    let mut engine = Engine::open(&Options { model_root: Some(root.path().into()), ..options }).unwrap();
    engine.set_parallel(std::num::NonZeroUsize::MIN);
    let settings = Settings {
        model_name,
        max_tokens: 1000,
        max_request_bytes: 1 << 20,
        queue: 4,
        timings: Timings { keep_alive: moment, status_patience: moment, ..Timings::default() },
        ..Settings::default()
    };
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let http = Http::new(listener.local_addr().unwrap());
    (Server::start(listener, engine, settings).unwrap(), http, root)
}

fn hello() -> Value {
    json!({"messages": [{"role": "user", "content": "Hello!"}]})
}

fn read_newlines(answer: &mut Answer) {
    for line in (&mut answer.body).lines().take(3) {
        assert_eq!(line.unwrap(), "");
    }
}

#[test]
fn queued_replies_are_kept_alive_and_then_answered() {
    let (_server, http, _root) = start(None);
    let busy = http.occupy();
    let mut chat = http.post(CHAT, &with(&hello(), json!({"stream": true})));
    let mut completion = http.post(COMPLETIONS, &json!({"prompt": "def", "max_tokens": 4, "stream": true}));
    let mut whole = http.post(CHAT, &hello());
    assert_eq!(chat.chunk()["choices"][0]["delta"]["role"], "assistant");
    for _ in 0..3 {
        assert_eq!(
            chat.chunk()["choices"],
            json!([{"index": 0, "delta": {}, "logprobs": null, "finish_reason": null}])
        );
        assert_eq!(completion.chunk()["choices"][0]["text"], "");
    }
    read_newlines(&mut whole);

    drop(busy);
    let streamed = joined(&chat.chunks("ChatChunk"), 0, "/delta/content");
    assert!(streamed.starts_with("Hello!"));
    assert_eq!(joined(&completion.chunks("CompletionChunk"), 0, "/finish_reason"), "length");
    assert_eq!(whole.json("ChatCompletion")["choices"][0]["message"]["content"], streamed);
}

#[test]
fn the_other_apis_are_kept_alive_by_events_that_their_clients_count() {
    let (_server, http, _root) = start(None);
    let busy = http.occupy();
    let start = |path, body: Value| {
        let mut answer = http.post(path, &with(&body, json!({"stream": true})));
        let events = Vec::from_iter((0..5).map(|_| answer.named_event().unwrap()));
        (answer, events)
    };
    let (response, waiting) = start(RESPONSES, json!({"input": "Hello!"}));
    let (thinking, before_thinking) = start(MESSAGES, hello());
    let (direct, before_text) = start(MESSAGES, with(&hello(), json!({"thinking": {"type": "disabled"}})));
    assert!(waiting[1..].iter().all(|event| event["type"] == "response.in_progress"));
    assert_eq!(before_thinking[4]["delta"], json!({"type": "thinking_delta", "thinking": ""}));
    assert_eq!(before_text[4], json!({"type": "ping"}));

    drop(busy);
    let response = folded_response(&[waiting, response.all_events(RESPONSES)].concat());
    let message = folded_message(&[before_thinking, thinking.all_events(MESSAGES)].concat());
    assert_eq!(message["content"][1]["text"], response["output"][1]["content"][0]["text"]);
    assert_eq!(folded_message(&[before_text, direct.all_events(MESSAGES)].concat())["content"][1], Value::Null);
}

#[test]
fn the_other_apis_end_a_failed_reply_in_their_own_shapes() {
    let (server, http, _root) = start(None);
    let _busy = http.occupy();
    let response = http.post(RESPONSES, &json!({"input": "Hello!", "stream": true}));
    let message = http.post(MESSAGES, &with(&hello(), json!({"stream": true})));
    let whole = http.post(MESSAGES, &hello());
    server.stop();
    assert_eq!(folded_response(&response.all_events(RESPONSES))["error"]["code"], "server_error");
    assert_eq!(message.all_events(MESSAGES).last().unwrap()["error"]["type"], "api_error");
    assert_eq!(whole.json("MessageError")["error"]["type"], "api_error");
}

#[test]
fn a_failure_after_the_status_arrives_in_the_body() {
    let (server, http, _root) = start(None);
    let mut completion = http.post(COMPLETIONS, &with(&Http::endless(), json!({"stream": true})));
    let mut whole = http.post(CHAT, &hello());
    read_newlines(&mut whole);
    server.stop();

    assert_eq!(whole.error(200)["type"], "server_error");
    let last: Value = serde_json::from_str(&std::iter::from_fn(|| completion.event()).last().unwrap()).unwrap();
    assert_fits("CompletionChunk", [&last]);
    assert_eq!((&last["error"]["type"], &last["choices"][0]["text"]), (&json!("server_error"), &json!("")));
}

#[test]
fn a_client_that_stops_reading_does_not_stall_the_model() {
    // Every chunk repeats the name, so this stream is 25 MB: more than a socket's buffers hold.
    let (_server, http, _root) = start(Some("m".repeat(256 << 10)));
    let request = json!({"prompt": "    @property\n    def name(self):\n", "max_tokens": 100});
    let unread = http.post(COMPLETIONS, &with(&request, json!({"stream": true})));
    let whole = http.whole(COMPLETIONS, &request);
    assert_eq!(joined(&unread.chunks("CompletionChunk"), 0, "/text"), whole["choices"][0]["text"]);
}

#[test]
fn keep_alives_go_on_through_the_prompts_reads_and_a_buffered_argument() {
    let slow =
        Options { isa: Some(Isa::Scalar), expert_cache: Some(0), drafter: DrafterChoice::Off, ..Options::default() };
    let (_server, http, _root) = start_with(None, slow, Duration::from_millis(1));
    let chunks = http.streamed(CHAT, &golden_chat("What is 1234 + 987?")["request"]);
    let deltas = Vec::from_iter(chunks.iter().map(|chunk| chunk["choices"][0]["delta"].to_string()));
    let number = deltas.iter().position(|delta| delta.contains("arguments") && delta.contains("1234")).unwrap();
    assert_eq!([&deltas[1], &deltas[number - 1]], ["{}"; 2]);
}
