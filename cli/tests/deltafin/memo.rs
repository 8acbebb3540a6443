//! The response memo.

use serde_json::{Value, json};

use crate::support::chats::{gist, streamed_gist, used, user};
use crate::support::{CHAT, TestServer, with};

fn ask(server: &TestServer, request: &Value) -> (String, Value) {
    let answer = server.post(CHAT, request);
    (answer.header("x-deltafin-memo").unwrap().into(), answer.json("ChatCompletion"))
}

#[test]
fn an_identical_request_is_answered_without_the_model() {
    let (server, request) =
        (TestServer::start(&["--queue=0", "--parallel=1"]), with(&user("Hello!"), json!({"logprobs": true})));
    let (first, computed) = ask(&server, &request);
    let _busy = server.occupy();
    let (second, recalled) = ask(&server, &with(&request, json!({"temperature": 1, "max_tokens": 900})));
    assert_eq!((&*first, &*second, gist(&recalled)), ("miss", "hit", gist(&computed)));
    assert_eq!(used(&recalled, "cached_tokens"), used(&computed, "prompt_tokens"));
    assert_eq!(used(&recalled, "reasoning_tokens"), used(&computed, "reasoning_tokens"));
    assert_ne!(recalled["id"], computed["id"]);
    assert_eq!(streamed_gist(&server.streamed(CHAT, &request)), gist(&computed));

    let others = [
        json!({"stop": "I"}),
        json!({"top_logprobs": 1}),
        json!({"logit_bias": {"5": 1}}),
        json!({"presence_penalty": 1}),
        json!({"reasoning_effort": "low"}),
        json!({"response_format": {"type": "json_object"}}),
    ];
    for other in others {
        assert_eq!(server.post(CHAT, &with(&request, other)).error(429)["code"], "queue_full", "it needs the model");
    }
}

#[test]
fn a_larger_limit_continues_and_a_smaller_one_is_cut() {
    let (server, cold) = (TestServer::start(&[]), TestServer::cold());
    for (limit, memo, resumes) in
        [(10, "miss", false), (25, "miss", true), (18, "hit", true), (99, "miss", true), (999, "hit", true)]
    {
        let request =
            with(&user("Who are you?"), json!({"max_tokens": limit, "logprobs": true, "frequency_penalty": 0.5}));
        let (header, whole) = ask(&server, &request);
        assert_eq!((&*header, gist(&whole)), (memo, gist(&cold.whole(CHAT, &request))), "{limit}");
        assert_eq!(used(&whole, "cached_tokens") == used(&whole, "prompt_tokens"), resumes);
    }
}

#[test]
fn its_limits_hold_and_zero_turns_it_off() {
    let limits = [
        ("--response-memo-entries=0", ["miss", "miss"]),
        ("--response-memo-bytes=0", ["miss", "miss"]),
        ("--response-memo-entries=1", ["hit", "miss"]),
        ("--response-memo-bytes=2K", ["hit", "miss"]),
        ("--response-memo-entries=2", ["hit", "hit"]),
    ];
    for (limit, expected) in limits {
        let server = TestServer::start(&[limit]);
        let memo = |question| ask(&server, &with(&user(question), json!({"max_tokens": 25}))).0;
        assert_eq!(["Hello!", "Who are you?", "Who are you?", "Hello!"].map(memo)[2..], expected, "{limit}");
    }
}
