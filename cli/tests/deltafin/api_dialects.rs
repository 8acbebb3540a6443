//! The Responses and Messages APIs.

use serde_json::{Value, json};

use crate::support::apis::{CHAT_APIS, Conversation, Turn, folded_message, folded_response, weather_function};
use crate::support::chats::{gist, user};
use crate::support::scripted::{Scripted, calling, thinking};
use crate::support::{CHAT, MESSAGES, RESPONSES, TestServer, items, text, with};

const WEATHER: &str = r#"{"temperature": 4, "condition": "cloudy"}"#;
const REPORT: &str = "The weather in Oslo: temperature 4, condition cloudy.";

#[test]
fn a_tool_loop_is_the_same_in_every_api_streamed_or_whole() {
    let talk = |path, streams| {
        let server = TestServer::start(&[]);
        let mut chat = Conversation::new(path, None, &[weather_function()]);
        let call = chat.say("What's the weather in Oslo?").ask(&server, streams);
        [call, chat.give_result(WEATHER).ask(&server, streams), chat.say("Hello!").ask(&server, streams)]
    };
    let expected: [Turn; 3] = talk(CHAT, false);
    assert_eq!(expected[0].calls, [("get_weather".into(), json!({"city": "Oslo"}))]);
    assert!(expected[1].text == REPORT && !expected[1].reasoning.is_empty());
    for [earlier, turn] in expected.array_windows() {
        assert_eq!(turn.cached_tokens, earlier.prompt_tokens + earlier.completion_tokens - 1);
    }
    for path in CHAT_APIS {
        assert_eq!([talk(path, true), talk(path, false)].each_ref(), [&expected; 2], "{path}");
    }
}

#[test]
fn counts_are_those_of_the_prompts() {
    let server = TestServer::start(&["--context=200"]);
    let count = |path: &str, body: &Value, schema| server.post(path, body).json(schema)["input_tokens"].take();
    for question in ["Hello!".to_owned(), "word ".repeat(900)] {
        let expected = server.post("/tokenize", &user(&question)).json("Tokens")["count"].take();
        assert_eq!(count("/v1/messages/count_tokens?beta=true", &user(&question), "MessageTokens"), expected);
        assert_eq!(count("/v1/responses/input_tokens", &json!({"input": question}), "ResponseTokens"), expected);
    }
}

#[test]
fn a_stored_response_stands_for_its_input_and_output() {
    let server = TestServer::start(&[]);
    let tools = json!([with(&weather_function(), json!({"type": "function"}))]);
    let first = server.whole(RESPONSES, &json!({"input": "What's the weather in Oslo?", "tools": tools}));
    let result = json!({"type": "function_call_output", "call_id": first["output"][1]["call_id"], "output": WEATHER});
    let second =
        server.whole(RESPONSES, &json!({"previous_response_id": first["id"], "input": [result], "tools": tools}));
    assert_eq!(second["output"][1]["content"][0]["text"], REPORT);

    let mut input = vec![json!({"role": "user", "content": "What's the weather in Oslo?"})];
    input.extend(items(&first["output"]).iter().map(|item| json!({"type": "item_reference", "id": item["id"]})));
    input.push(result);
    let again = server.post(RESPONSES, &json!({"input": input, "tools": tools}));
    assert_eq!(again.header("x-deltafin-memo"), Some("hit"));

    let tokens = |body: Value| server.post("/v1/responses/input_tokens", &body).json("ResponseTokens");
    let told = server.whole(RESPONSES, &json!({"instructions": "Be brief.", "input": "Hi", "max_output_tokens": 0}));
    assert_eq!(tokens(json!({"previous_response_id": told["id"]})), tokens(json!({"input": "Hi"})));

    let unkept = server.whole(RESPONSES, &json!({"input": "Hello!", "store": false}));
    let error = server.post(RESPONSES, &json!({"previous_response_id": unkept["id"], "input": "Hi"})).error(400);
    assert_eq!((text(&error["param"]), text(&error["code"])), ("previous_response_id", "previous_response_not_found"));
}

#[test]
fn the_store_forgets_the_longest_unused_response() {
    let server = TestServer::start(&["--memory=400M"]);
    let padding = json!({"type": "reasoning", "summary": [], "encrypted_content": "x".repeat(500_000)});
    let large = json!({"input": [padding, {"role": "user", "content": "Hi"}], "max_output_tokens": 0});
    let status = |id: &Value| server.post("/v1/responses/input_tokens", &json!({"previous_response_id": id})).status;
    let [used, unused] = [(); 2].map(|()| server.whole(RESPONSES, &large)["id"].take());
    for _ in 0..10 {
        server.whole(RESPONSES, &large);
        assert_eq!(status(&used), 200);
    }
    assert_eq!(status(&unused), 400);
}

#[test]
fn a_call_in_a_namespace_comes_back_in_it_and_one_that_was_cut_off_is_never_done() {
    let model = Scripted::k3("think", &(thinking("Ask.") + &calling("harbour__berth", &[["port", "string", "Leith"]])));
    let server = model.serve(&[]);
    let tools = json!([{"type": "namespace", "name": "harbour", "tools": [{"type": "function", "name": "berth"}]}]);
    let request = json!({"input": "Hi", "tools": tools});
    let response = folded_response(&server.streamed(RESPONSES, &request));
    let call = &response["output"][1];
    assert_eq!([&call["namespace"], &call["name"], &call["arguments"]], ["harbour", "berth", r#"{"port": "Leith"}"#]);

    let limit = response["usage"]["output_tokens"].as_u64().unwrap() - 35;
    let events = server.streamed(RESPONSES, &with(&request, json!({"max_output_tokens": limit})));
    let cut = folded_response(&events);
    assert_eq!([&cut["status"], &cut["output"][1]["status"]], ["incomplete"; 2]);
    assert_eq!(events.last().unwrap()["type"], "response.incomplete");
    assert!(!events.iter().any(|event| event["output_index"] == 1 && text(&event["type"]).ends_with("done")));
}

#[test]
fn a_message_says_why_it_stopped() {
    let server = TestServer::start(&["--context=100"]);
    for (extra, reason, sequence) in [
        (json!({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}), "end_turn", None),
        (json!({"thinking": {"type": "disabled"}, "stop_sequences": ["zzz", "mini"]}), "stop_sequence", Some("mini")),
        (json!({"max_tokens": 3}), "max_tokens", None),
        (json!({"max_tokens": 500}), "model_context_window_exceeded", None),
    ] {
        let request = with(&user("Hello!"), extra);
        for message in [server.whole(MESSAGES, &request), folded_message(&server.streamed(MESSAGES, &request))] {
            assert_eq!((text(&message["stop_reason"]), message["stop_sequence"].as_str()), (reason, sequence));
            assert!(items(&message["content"]).iter().all(|block| block["type"] == "text" || block["signature"] != ""));
        }
    }
}

#[test]
fn a_begun_answer_is_continued_in_each_spelling_and_under_its_format() {
    let server = TestServer::start(&[]);
    let begun = |question: &str, answer: Value| json!({"messages": [{"role": "user", "content": question}, answer]});
    let start = json!({"role": "assistant", "content": "Hello! I'm"});
    let partial = begun("Hello!", with(&start, json!({"partial": true})));
    let rest = gist(&server.whole(CHAT, &partial))["text"].take();
    assert!(text(&rest).starts_with(" k3-mini"), "{rest}");
    assert_eq!(server.whole(MESSAGES, &begun("Hello!", start))["content"], json!([{"type": "text", "text": rest}]));

    let schema =
        json!({"type": "object", "properties": {"a": {"const": 7}}, "required": ["a"], "additionalProperties": false});
    let formatted = |content| {
        let request = begun("Hi", json!({"role": "assistant", "content": content, "partial": true}));
        with(&request, json!({"response_format": {"type": "json_object", "schema": schema}}))
    };
    let rest = gist(&server.whole(CHAT, &formatted(r#"{"a":"#)))["text"].take();
    assert_eq!(text(&rest).replace(char::is_whitespace, ""), "7}");
    assert_eq!(server.post(CHAT, &formatted("Well,")).error(400)["param"], "response_format");
}

#[test]
fn responses_are_refused_by_name() {
    let server = TestServer::start(&[]);
    for (extra, param) in [
        (json!({"background": true}), "background"),
        (json!({"conversation": "c"}), "conversation"),
        (json!({"prompt": {"id": "p"}}), "prompt"),
        (json!({"truncation": "auto"}), "truncation"),
        (json!({"messages": []}), "messages"),
        (json!({"input": []}), "input"),
        (json!({"input": [{"role": "user", "content": "a", "contnet": "b"}]}), "input[0].contnet"),
        (json!({"input": [{"type": "custom_tool_call"}]}), "input[0].type"),
        (json!({"input": [{"type": "item_reference", "id": "rs_1"}]}), "input[0].id"),
        (json!({"tools": [{"type": "custom", "name": "apply_patch"}]}), "tools[0].type"),
        (json!({"tool_choice": {"type": "function", "name": "f"}}), "tool_choice"),
        (json!({"text": {"format": {"type": "json_schema", "name": "n"}}}), "text.format.schema"),
        (json!({"text": {"format": {"type": "json_schema", "schema": {"$ref": "#/a"}}}}), "text.format"),
    ] {
        assert_eq!(server.post(RESPONSES, &with(&json!({"input": "Hi"}), extra)).error(400)["param"], param);
    }
}

#[test]
fn every_error_of_messages_has_anthropics_shape() {
    let server = TestServer::start(&["--api-key=KEY", "--context=100", "--max-request-bytes=2K"]);
    let client = server.sending("x-api-key", "KEY");
    let image = json!({"messages": [{"role": "user", "content": [{"type": "document", "source": {}}]}]});
    let post = |extra| client.post(MESSAGES, &with(&user("Hi"), extra));
    for (answer, status, kind, words) in [
        (server.post(MESSAGES, &user("Hi")), 401, "authentication_error", "x-api-key"),
        (server.sending("x-api-key", "other").post(MESSAGES, &user("Hi")), 401, "authentication_error", "wrong"),
        (post(json!({"model": "haiku"})), 404, "not_found_error", "k3-mini"),
        (client.get("/v1/messages/batches"), 404, "not_found_error", "nothing is served"),
        (post(user(&"a".repeat(3000))), 413, "request_too_large", "larger"),
        (post(user(&"1 ".repeat(20))), 400, "invalid_request_error", " tokens > 99 maximum"),
        (post(image), 400, "invalid_request_error", "messages[0].content[0].type"),
        (
            post(json!({"tools": [{"type": "bash_20250124", "name": "bash"}]})),
            400,
            "invalid_request_error",
            "tools[0].type",
        ),
        (post(json!({"mcp_servers": []})), 400, "invalid_request_error", "mcp_servers"),
    ] {
        let error = answer.expect(status, "MessageError")["error"].take();
        assert!(error["type"] == kind && text(&error["message"]).contains(words), "{error}");
    }
}

#[test]
fn only_allowed_tools_are_called_and_the_prompt_keeps_all() {
    let server = TestServer::start(&[]);
    let functions = [
        weather_function(),
        json!({"name": "rest", "description": "Rest.", "parameters": {"additionalProperties": false}}),
    ];
    let named = json!({"type": "function", "function": {"name": "rest"}});
    for (path, choice) in [
        (CHAT, json!({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}})),
        (
            RESPONSES,
            json!({"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "rest"}]}),
        ),
        (MESSAGES, json!({"type": "tool", "name": "rest"})),
    ] {
        let [free, held] = [Value::Null, choice].map(|choice| {
            let mut chat = Conversation::new(path, None, &functions);
            chat.body["tool_choice"] = choice;
            chat.say("What's the weather in Oslo?").ask(&server, false)
        });
        assert!(free.calls[0].0 == "get_weather" && held.prompt_tokens >= free.prompt_tokens);
        assert_eq!((held.text.as_str(), &held.calls[0]), ("", &("rest".into(), json!({}))));
    }
}

#[test]
fn a_dropped_image_stays_dropped_in_a_stored_response() {
    let server = TestServer::start(&["--ignore-field=input_image", "--max-tokens=0"]);
    let parts = json!([{"type": "input_text", "text": "Hi"}, {"type": "input_image", "image_url": "data:,"}]);
    let first = server.whole(RESPONSES, &json!({"input": [{"role": "user", "content": parts}]}));
    assert_eq!(server.post(RESPONSES, &json!({"previous_response_id": first["id"], "input": "Go on."})).status, 200);
}
