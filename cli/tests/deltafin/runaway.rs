//! Reasoning budgets, and replies that loop.

use serde_json::{Value, json};

use crate::support::apis::Conversation;
use crate::support::chats::{gist, golden_chat, used, user};
use crate::support::scripted::Scripted;
use crate::support::{CHAT, COMPLETIONS, Deltafin, MESSAGES, RESPONSES, TestServer, joined, text, with};

#[test]
fn a_budget_closes_the_reasoning_and_the_model_answers() {
    let server = TestServer::start(&[]);
    let ask = |server: &TestServer, path, extra: Value| {
        let mut chat = Conversation::new(path, None, &[]);
        chat.body = with(&chat.body, extra);
        let turn = chat.say("Hello!").ask(server, false);
        assert!(!turn.text.is_empty());
        turn.reasoning
    };
    let whole = ask(&server, CHAT, json!({}));
    let short = ask(&server, CHAT, json!({"thinking_budget": 3}));
    assert!(!short.is_empty() && short.len() < whole.len() && whole.starts_with(&short));
    assert_eq!(ask(&server, CHAT, json!({"reasoning_budget": 0})), "");
    assert_eq!(ask(&server, CHAT, json!({"reasoning_budget": -1, "thinking_token_budget": 500})), whole);
    for (path, extra) in [
        (CHAT, json!({"reasoning": {"max_tokens": 3}, "thinking_budget": 9})),
        (MESSAGES, json!({"thinking": {"type": "enabled", "budget_tokens": 3}})),
        (RESPONSES, json!({"reasoning": {"max_tokens": 3}})),
    ] {
        assert_eq!(ask(&server, path, extra), short);
    }
    let limited = TestServer::start(&["--reasoning-budget=3"]);
    assert_eq!(
        [json!({}), json!({"thinking_budget": 500})].map(|extra| ask(&limited, CHAT, extra)),
        [short.as_str(); 2]
    );
    let run = Deltafin::run(&["--json", "--chat", "--prompt=Hello!", "--reasoning-budget=3"]).json();
    assert_eq!(run["reasoning_content"], short);
}

#[test]
fn a_budget_that_is_not_reached_changes_nothing() {
    let server = TestServer::start(&[]);
    let request = golden_chat("What is 1234 + 987?")["request"].take();
    let [free, limited] =
        [json!(null), json!(400)].map(|budget| server.whole(CHAT, &with(&request, json!({"thinking_budget": budget}))));
    assert_eq!((gist(&limited), used(&limited, "completion_tokens")), (gist(&free), used(&free, "completion_tokens")));
}

#[test]
fn a_loop_is_ended_and_named_unless_the_request_sets_a_limit() {
    let model = Scripted::k3("think", "Wait, no. W");
    let server = model.serve(&[]);
    let ended = server.whole(CHAT, &user("Hi"));
    let choice = &ended["choices"][0];
    assert_eq!([&choice["finish_reason"], &choice["finish_detail"]], ["length", "repetition"]);
    assert_eq!(used(&ended, "completion_tokens"), 512);
    assert_eq!(server.record_of(&ended["id"])["finish_detail"], "repetition");

    let longer = server.whole(CHAT, &with(&user("Hi"), json!({"max_tokens": 700})));
    assert!(used(&longer, "completion_tokens") == 700 && longer["choices"][0]["finish_detail"].is_null());
    assert_eq!(joined(&server.streamed(CHAT, &user("Hi")), 0, "/finish_detail"), "repetition");
    assert_eq!(server.whole(COMPLETIONS, &json!({"prompt": "Wait, no"}))["choices"][0]["finish_detail"], "repetition");
    let response = server.whole(RESPONSES, &json!({"input": "Hi"}));
    assert_eq!([&response["status"], &response["finish_detail"]], ["incomplete", "repetition"]);

    let (stdout, stderr) =
        Deltafin::run(&["--json", "--model", model.0.path().to_str().unwrap(), "--prompt=Wait"]).succeeds();
    assert!(stderr.contains("repeating the same 10 tokens"), "{stderr}");
    assert_eq!(text(&stdout.parse::<Value>().unwrap()["finish_detail"]), "repetition");
}
