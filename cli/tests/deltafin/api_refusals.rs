use serde_json::json;

use crate::support::{CHAT, COMPLETIONS, TestServer, text, with};

#[test]
fn the_first_bad_field_is_named_before_any_model_work() {
    let server = TestServer::start(&["--queue", "0"]);
    // With the queue full, a request that got past its checks would be a 429.
    let _busy = server.occupy();
    let chat = json!({"messages": [{"role": "user", "content": "Hi"}], "stream": true});
    let completion = json!({"prompt": "def", "stream": true});
    let schema =
        |schema| json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema, "strict": true}}});
    let cases = [
        (CHAT, json!({"stop": vec!["x"; 65]}), "stop"),
        (CHAT, json!({"logprobs": 1}), "logprobs"),
        (CHAT, json!({"top_logprobs": 2}), "top_logprobs"),
        (CHAT, json!({"logit_bias": {"4096": 1}}), "logit_bias"),
        (CHAT, json!({"presence_penalty": 2.5}), "presence_penalty"),
        (CHAT, schema(json!({"type": "array", "uniqueItems": true})), "response_format"),
        (CHAT, schema(json!({"$ref": "#/nowhere"})), "response_format"),
        (CHAT, schema(json!({"type": "integer", "minimum": 2, "maximum": 1})), "response_format"),
        (CHAT, json!({"tool_choice": {"type": "function", "function": {"name": "f"}}}), "tool_choice"),
        (CHAT, json!({"tool_choice": "required"}), "tool_choice"),
        (CHAT, json!({"store": true}), "store"),
        (CHAT, json!({"max_tokens": -1}), "max_tokens"),
        (CHAT, json!({"samplers": ["infill"]}), "samplers[0]"),
        (CHAT, json!({"stream_options": {"include_usage": 1}}), "stream_options.include_usage"),
        (CHAT, json!({"reasoning_effort": "low", "thinking": {"type": "disabled"}}), "thinking"),
        (CHAT, json!({"messages": null}), "messages"),
        (CHAT, json!({"messages": [{"role": "tool", "content": "orphan"}]}), "messages[0].tool_call_id"),
        (CHAT, json!({"top_p": 2, "stop": 1, "extra": 1}), "top_p"),
        (CHAT, json!({"stop": 1, "extra": 1, "top_p": 2}), "stop"),
        (CHAT, json!({"extra": 1, "top_p": 2, "model": "other"}), "extra"),
        (COMPLETIONS, json!({"echo": 1}), "echo"),
        (COMPLETIONS, json!({"logprobs": 21}), "logprobs"),
        (COMPLETIONS, json!({"tools": []}), "tools"),
        (COMPLETIONS, json!({"prompt": []}), "prompt"),
        (COMPLETIONS, json!({"prompt": [1, 4096]}), "prompt"),
        (COMPLETIONS, json!({"prompt": [[1], [4_294_967_296u64]]}), "prompt[1][0]"),
    ];
    for (path, extra, param) in cases {
        let body = with(if path == CHAT { &chat } else { &completion }, extra);
        let error = server.post(path, &body).error(400);
        assert_eq!((text(&error["param"]), text(&error["type"])), (param, "invalid_request_error"), "{body}");
        assert!(text(&error["message"]).contains(param), "{error}");
    }
}

#[test]
fn unreadable_bodies_get_openai_errors() {
    let server = TestServer::start(&["--max-request-bytes", "1K"]);
    let bodies: [(&[u8], u16, &str); 6] = [
        (b"", 400, "not valid JSON"),
        (br#"{"prompt": "x""#, 400, "not valid JSON"),
        (b"[1]", 400, "must be a JSON object"),
        (b"{\"prompt\": \"\xff\"}", 400, "not UTF-8"),
        (&[b'['; 1000], 400, "nested more than 127 levels"),
        (&[b' '; 1025], 413, "larger than 1024 bytes"),
    ];
    for (body, status, words) in bodies {
        let error = server.post_as(COMPLETIONS, "application/json", body).error(status);
        assert!(text(&error["message"]).contains(words), "{error}");
    }
}

#[test]
fn a_body_of_too_many_values_is_refused_unparsed() {
    let body = format!(r#"{{"prompt": [{}"#, "0,".repeat(1 << 21));
    let error = TestServer::start(&[]).post_as(COMPLETIONS, "application/json", body.as_bytes()).error(413);
    assert!(text(&error["message"]).contains("more than 2097152 JSON values"), "{error}");
}

#[test]
fn wrong_paths_methods_and_models_get_openai_errors() {
    let server = TestServer::start(&[]);
    assert_eq!(server.get("/v1/embeddings").error(404)["code"], "unknown_url");
    assert_eq!(server.get("/v1/models/%ff").error(400)["type"], "invalid_request_error");
    for (answer, allowed) in [(server.get(CHAT), "POST"), (server.post("/health", &json!({})), "GET,HEAD")] {
        assert_eq!(answer.header("allow"), Some(allowed));
        answer.error(405);
    }
    for answer in [server.post(COMPLETIONS, &json!({"model": "gpt", "prompt": "x"})), server.get("/v1/models/gpt")] {
        let error = answer.error(404);
        assert_eq!(error["code"], "model_not_found");
        assert!(text(&error["message"]).contains("`k3-mini`"));
    }
}
