use deltafin_openapi::{DOCUMENT, RequestSchema, Schema, drop_nulls};
use serde_json::{Value, json};

#[test]
fn every_schema_compiles() {
    let document: Value = serde_json::from_str(DOCUMENT).unwrap();
    for name in document["components"]["schemas"].as_object().unwrap().keys() {
        assert!(Schema::named(name).is_some(), "{name}");
    }
    assert!(Schema::named("Unlisted").is_none());
}

#[test]
fn violations_name_the_place_and_the_remedy() {
    let (chat, completion) = (RequestSchema::chat(), RequestSchema::completion());
    let image = json!([{"role": "system", "content": [{"image_url": {"url": "x"}, "type": "image_url"}]}]);
    let cases = [
        (&chat, "temperature", json!(2.5), "`temperature` must be at most 2"),
        (&chat, "max_tokens", json!(1.5), "`max_tokens` must be an integer"),
        (&chat, "n", json!(2), "`n` must be 1: output is greedy"),
        (&chat, "functions", json!([]), "`functions` is not supported; use `tools`"),
        (&chat, "prompt", json!("x"), "`prompt` is not a field of this endpoint"),
        (&chat, "messages", json!([]), "`messages` must not be empty"),
        (&chat, "messages", json!([{"content": "x"}]), "`messages[0].role` is required"),
        (&chat, "messages", json!([{"role": "robot"}]), r#"`messages[0].role` must be "system", "developer", "#),
        (&chat, "messages", json!([{"role": "user", "tool_calls": []}]), "`messages[0].tool_calls` is not supported"),
        (&chat, "messages", image, r#"`messages[0].content[0].type` must be "text": audio and files"#),
        (&chat, "tools", json!([{"type": "function", "function": {}}]), "`tools[0].function.name` is required"),
        (&chat, "logit_bias", json!({"the": 1}), "`logit_bias` must have token ids as its keys"),
        (&completion, "prompt", json!(7), "`prompt` must be a string or an array"),
        (&completion, "prompt", json!([1, "a"]), "`prompt[1]` must be an integer"),
        (&completion, "prompt", json!(["a", [1, -1]]), "`prompt[1][1]` must be at least 0"),
        (&completion, "prompt", json!(["a", ""]), "`prompt[1]` must not be empty"),
        (&completion, "prompt", json!(vec!["a"; 1025]), "`prompt` must hold at most 1024 items"),
        (&completion, "n", json!(129), "`n` must be at most 128"),
    ];
    for (schema, name, value, expected) in cases {
        let violation = schema.check_field(name, &value).unwrap_err();
        assert!(violation.message.starts_with(expected), "{violation:?} should start with {expected}");
        assert!(violation.message.starts_with(&format!("`{}` ", violation.param)));
    }
}

#[test]
fn a_long_unknown_name_is_not_echoed_whole() {
    let violation = RequestSchema::chat().check_field(&"é".repeat(10_000), &json!(1)).unwrap_err();
    assert_eq!(violation.param, "é".repeat(100) + "…");
}

#[test]
fn null_members_vanish_at_every_depth_and_order_stays() {
    let mut value = json!({"z": null, "y": [{"x": null, "w": 1}, null], "a": {"b": null}});
    drop_nulls(&mut value);
    assert_eq!(value.to_string(), r#"{"y":[{"w":1},null],"a":{}}"#);
}
