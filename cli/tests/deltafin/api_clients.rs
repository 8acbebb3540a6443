//! What real clients send.

use serde_json::{Value, json};

use crate::support::{CHAT, COMPLETIONS, TestServer, golden, items, joined, text, with};

#[test]
fn every_recorded_request_is_answered_or_refused_by_name() {
    let server = TestServer::start(&["--served-model-name", "MODEL"]);
    for case in items(&golden("fixtures/client-requests.json")) {
        let (client, path, body) = (text(&case["client"]), text(&case["path"]), &case["body"]);
        if let Some(field) = case["param"].as_str() {
            let error = server.post(path, body).error(400);
            assert_eq!(text(&error["param"]).split(['[', '.']).next(), Some(field), "{client}");
        } else if body["stream"] == true {
            assert_ne!(joined(&server.streamed(path, body), 0, "/finish_reason"), "", "{client}");
        } else {
            assert_eq!(server.whole(path, body)["model"], "MODEL", "{client}");
        }
    }
}

#[test]
fn fields_that_change_nothing_are_named_in_a_header() {
    let server = TestServer::start(&["--ignore-field", "keep_alive", "--ignore-field", "response_format"]);
    let plain = json!({"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 2});
    let no_effect = |extra| server.post(CHAT, &with(&plain, extra)).header("x-deltafin-no-effect").map(String::from);
    assert_eq!(no_effect(json!({"temperature": null, "keep_alive": null})), None);
    let sampling = json!({"seed": -1, "stream": true, "temperature": 2, "samplers": ["top_k"], "id_slot": 0});
    assert_eq!(no_effect(sampling).unwrap(), "seed, temperature, samplers, id_slot");
    let set = json!({"type": "object", "properties": {"a": {"type": "array", "uniqueItems": true}}});
    let tool = json!({"type": "function", "function": {"name": "f", "strict": true, "parameters": set}});
    assert_eq!(no_effect(json!({"tools": [tool], "keep_alive": 1})).unwrap(), "keep_alive, uniqueItems");
    let answer = json!({"role": "assistant", "content": "{}", "parsed": {}, "cache_control": {}});
    let echoed = json!({"messages": [answer, answer], "verbosity": "low", "prompt_cache_options": {}, "reasoning": {"summary": "auto"}});
    assert_eq!(no_effect(echoed).unwrap(), "cache_control, parsed, verbosity, prompt_cache_options, reasoning.summary");

    let prompt_tokens = |body: &Value| server.whole(CHAT, body)["usage"]["prompt_tokens"].take();
    assert_eq!(
        prompt_tokens(&with(&plain, json!({"response_format": {"type": "json_object"}}))),
        prompt_tokens(&plain)
    );
}

#[test]
fn values_that_ask_for_nothing_are_accepted() {
    let server = TestServer::start(&[]);
    let shared = json!({
        "model": "", "max_tokens": 1, "n": 1, "best_of": 1, "stop": [], "logit_bias": {"1": null},
        "presence_penalty": 0, "frequency_penalty": -0.0, "unheard_of": null,
    });
    let chat = json!({
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi", "cache_control": null}]}],
        "tools": [], "logprobs": false, "top_logprobs": 0, "response_format": {"type": "text"}, "store": false,
        "parallel_tool_calls": true, "modalities": ["text"], "service_tier": "auto",
    });
    let completion = json!({"prompt": "def", "stop": "", "echo": false, "suffix": ""});
    for (path, body) in [(CHAT, chat), (COMPLETIONS, completion)] {
        assert_eq!(server.whole(path, &with(&shared, body))["usage"]["completion_tokens"], 1);
    }
}

#[test]
fn plain_curl_works_without_v1_or_a_json_content_type() {
    let server = TestServer::start(&[]);
    let form = "application/x-www-form-urlencoded";
    let chat = r#"{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}"#;
    let reply = server.post_as("/chat/completions", form, format!("\u{feff}{chat}\r\n").as_bytes());
    assert_eq!(reply.json("ChatCompletion")["usage"]["completion_tokens"], 1);
    let reply = server.post_as("/completions", form, br#"{"prompt": "def", "max_tokens": 1}"#);
    assert_eq!(reply.json("Completion")["usage"]["completion_tokens"], 1);
}
