//! Reading and rendering K3 requests, beyond the golden.

use deltafin_text::{Chat, Dialect, Effort, Grammar};
use serde_json::{Value, json};

use crate::support::{TINY, render};

fn greeting(mut fields: Value) -> Value {
    fields["messages"] = json!([{"role": "user", "content": "Hi"}]);
    fields
}

fn prompt_text(body: &str) -> String {
    TINY.tokenizer().decode(&TINY.render(&Chat::from_json(body).unwrap()).unwrap().ids)
}

fn with_tool(tool: &str) -> String {
    format!(r#"{{"seed": 7, "messages": [{{"role": "user"}}], "tools": [{tool}]}}"#)
}

#[test]
fn a_default_effort_yields_to_the_request() {
    for (fields, default, expected) in [
        (json!({}), "xhigh", Some("max")),
        (json!({"reasoning_effort": null}), "minimal", Some("low")),
        (json!({}), "none", None),
        (json!({"reasoning_effort": "medium"}), "none", Some("high")),
        (json!({"thinking": {"type": "disabled"}}), "low", None),
        (json!({"thinking": {"type": "enabled", "keep": "all"}}), "low", Some("low")),
        (json!({"thinking": {"type": "enabled"}}), "none", Some("max")),
    ] {
        let mut chat = Chat::from_json(&greeting(fields).to_string()).unwrap();
        chat.set_default_effort(default.parse::<Effort>().unwrap());
        let prompt = TINY.render(&chat).unwrap();
        let text = TINY.tokenizer().decode(&prompt.ids);
        assert_eq!(text.split_once("thinking_effort=").map(|(_, rest)| rest.split_once('`').unwrap().0), expected);
        assert_eq!(prompt.grammar, if expected.is_some() { Grammar::K3Think } else { Grammar::K3Response });
    }
}

#[test]
fn null_means_absent() {
    let request = json!({
        "messages": [{"role": "user", "name": null, "content": [{"type": null, "text": "Hi"}], "tools": null}],
        "tools": null, "tool_choice": null, "response_format": null, "thinking": null, "unknown": [1],
    });
    assert_eq!(render(&TINY, &request).unwrap(), TINY.render(&Chat::user("Hi")).unwrap());
}

#[test]
fn numbers_print_as_python_prints_them() {
    let sent = r#"{"z": 1, "1\"-2\\": [123456789012345678901234567890, -0, 1E2, 1.50, 0.000015, -1e-5, 1e16,
        2.98023223876953125e-8, 5e-324, null], "z": -7}"#;
    let printed = concat!(
        r#"[{"1\"-2\\":[123456789012345678901234567890,0,100.0,1.5,1.5e-05,-1e-05,1e+16,"#,
        r#"2.9802322387695312e-08,5e-324,null],"z":-7}]"#
    );
    let text = prompt_text(&with_tool(sent));
    assert!(text.contains(printed), "{text}");
}

#[test]
fn nesting_and_numbers_have_limits() {
    let nested = |levels: usize| format!(r#"{{"a":{}{}}}"#, "[".repeat(levels - 2), "]".repeat(levels - 2));
    assert!(prompt_text(&with_tool(&nested(127))).contains(&nested(127)));
    for tool in [nested(128), nested(100_000), r#"{"a": 1e999}"#.into()] {
        assert_eq!(Chat::from_json(&with_tool(&tool)).unwrap_err().param, "tools");
    }
}

#[test]
fn a_schema_is_found_in_any_of_its_wrappers() {
    for (wrapper, shown) in [
        (json!({"name": "n", "schema": {"b": 1, "a": null}}), r#"{"a":null,"b":1}"#),
        (json!({"schema": null, "json_schema": {"a": 1}}), r#"{"a":1}"#),
        (json!({"type": "object"}), r#"{"type":"object"}"#),
        (json!(null), "null"),
    ] {
        let request = greeting(json!({"response_format": {"type": "json_schema", "json_schema": wrapper}}));
        assert!(prompt_text(&request.to_string()).contains(&format!("schema:\n```json\n{shown}\n```")), "{shown}");
    }
}

#[test]
fn landmarks_end_the_tools_the_system_messages_the_users_turn_and_the_history() {
    let request = json!({
        "tools": [{"name": "TOOL"}], "tool_choice": "required",
        "messages": [
            {"role": "system", "content": "A"}, {"role": "developer", "content": "B"},
            {"role": "user", "content": "C"}, {"role": "system", "content": "D"},
        ],
    });
    let prompt = render(&TINY, &request).unwrap();
    assert_eq!(prompt.landmarks.len(), 4);
    for (&count, body) in prompt.landmarks.iter().zip(["TOOL\"}]\n```", "B", "C", "D"]) {
        let text = TINY.tokenizer().decode(&prompt.ids[..count]);
        assert!(text.ends_with(&format!("{body}<|close|>message<|sep|><|end_of_msg|>")), "{text}");
    }
    assert_eq!(render(&TINY, &greeting(json!({"reasoning_effort": "none"}))).unwrap().landmarks.len(), 1);
}

#[test]
fn refusals_name_the_field() {
    for (request, param) in [
        (json!({}), "messages"),
        (json!({"messages": "Hi"}), "messages"),
        (json!({"messages": ["Hi"]}), "messages[0]"),
        (json!({"messages": [{"role": "user", "content": 7}]}), "messages[0].content"),
        (
            json!({"messages": [{"role": "user", "content": [{"text": ""}, {"text": 7}]}]}),
            "messages[0].content[1].text",
        ),
        (json!({"messages": [{"role": "assistant", "tool_calls": [{}]}]}), "messages[0].tool_calls[0].function"),
        (greeting(json!({"tools": {}})), "tools"),
        (greeting(json!({"tools": [{}, 7]})), "tools[1]"),
        (greeting(json!({"tool_choice": "any"})), "tool_choice"),
        (greeting(json!({"tool_choice": {"function": {}}})), "tool_choice.function.name"),
        (greeting(json!({"response_format": {"type": "xml"}})), "response_format.type"),
        (greeting(json!({"thinking": {"type": "auto"}})), "thinking.type"),
        (greeting(json!({"thinking": {"type": "enabled", "keep": "none"}})), "thinking.keep"),
        (greeting(json!({"thinking": {"type": "disabled"}, "reasoning_effort": "low"})), "thinking"),
        (json!([]), ""),
    ] {
        let error = render(&TINY, &request).unwrap_err();
        assert_eq!(error.param, param);
        assert!(error.message.contains(param), "{error}");
    }
}

#[test]
fn a_stray_result_takes_no_other_results_name() {
    let calls = ["read", "rm"].map(|name| json!({"id": name, "function": {"name": name}}));
    let mut messages = vec![json!({"role": "assistant", "tool_calls": calls})];
    messages.extend(["gone", "read", "rm"].map(|id| json!({"role": "tool", "tool_call_id": id, "content": id})));
    let chat = Chat::read(Dialect::ChatCompletions, &json!({"messages": messages}).to_string(), &[]).unwrap();
    let text = TINY.tokenizer().decode(&TINY.render(&chat).unwrap().ids);
    for result in [r#""unknown" index="1"<|sep|>gone"#, r#""read" index="2"<|sep|>read"#, r#""rm" index="3"<|sep|>rm"#]
    {
        assert!(text.contains(result), "{text}");
    }
}

#[test]
fn a_cache_mark_inside_a_message_is_a_landmark() {
    let system = json!([{"type": "text", "text": "Fixed.", "cache_control": {}}, {"type": "text", "text": "Monday"}]);
    let request = json!({"system": system, "messages": [{"role": "user", "content": "Hi"}]});
    let prompt = TINY.render(&Chat::read(Dialect::Messages, &request.to_string(), &[]).unwrap()).unwrap();
    assert!(TINY.tokenizer().decode(&prompt.ids[..prompt.landmarks[0]]).ends_with("Fixed."));
}
