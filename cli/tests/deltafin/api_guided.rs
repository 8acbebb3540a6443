//! `response_format` and `tool_choice` hold even a model that has no idea what is wanted.

use serde_json::{Value, json};

use crate::support::chats::{gist, golden_chat, user};
use crate::support::model::from_environment;
use crate::support::{CHAT, TestServer, items, text, with};

fn verdict() -> Value {
    let properties = json!({
        "mood": {"enum": ["glad", "sad"]},
        "stars": {"type": "integer", "minimum": 3, "maximum": 7},
        "tags": {"type": "array", "items": {"type": "string", "maxLength": 5}, "minItems": 2, "maxItems": 2},
    });
    let schema = json!({"type": "object", "properties": properties, "required": ["mood", "stars", "tags"], "additionalProperties": false});
    json!({"response_format": {"type": "json_schema", "json_schema": {"name": "verdict", "schema": schema}}, "logprobs": true, "max_tokens": 300})
}

fn assert_is_a_verdict(reply: &Value) {
    let answer: Value = serde_json::from_str(text(&reply["text"])).unwrap_or_else(|_| panic!("{}", reply["text"]));
    assert!(["glad", "sad"].contains(&text(&answer["mood"])) && (3..=7).contains(&answer["stars"].as_i64().unwrap()));
    assert_eq!((items(&answer["tags"]).len(), text(&reply["finish"])), (2, "stop"));
}

#[test]
fn an_answer_fits_its_schema_with_any_drafter() {
    let cold = TestServer::cold();
    let drafting = [&[][..], &["--drafter=dspark", "--draft-width=7"], &["--drafter=lookup", "--draft-width=9"]]
        .map(TestServer::start);
    for (question, effort) in [("Hello!", "max"), ("Write a function that reverses a string.", "none")] {
        let request = with(&with(&user(question), verdict()), json!({"reasoning_effort": effort}));
        let reply = gist(&cold.whole(CHAT, &request));
        assert_is_a_verdict(&reply);
        assert_eq!(reply["reasoning"] == "", effort == "none");
        for server in &drafting {
            assert_eq!(gist(&server.whole(CHAT, &request)), reply);
        }
    }
}

#[test]
#[ignore = "needs DELTAFIN_GRANITE"]
fn granite_fits_a_schema() {
    let server = TestServer::start(&["--model", &from_environment("DELTAFIN_GRANITE")]);
    assert_is_a_verdict(&gist(&server.whole(CHAT, &with(&user("Rate the film Casablanca in JSON."), verdict()))));
}

#[test]
fn calls_are_forced_named_and_limited_to_one() {
    let server = TestServer::start(&[]);
    let tools = json!({"tools": golden_chat("What is 1234 + 987?")["request"]["tools"], "max_tokens": 400});
    let names = |question, extra| {
        let reply = gist(&server.whole(CHAT, &with(&with(&user(question), tools.clone()), extra)));
        assert_eq!(reply["finish"] == "tool_calls", !items(&reply["calls"]).is_empty(), "{reply}");
        assert!(
            items(&reply["calls"]).iter().all(|call| serde_json::from_str::<Value>(text(&call["arguments"])).is_ok())
        );
        Vec::from_iter(items(&reply["calls"]).iter().map(|call| text(&call["name"]).to_owned()))
    };
    let both = "Weather in Paris and Rome?";
    assert_eq!(names(both, json!({})), ["get_weather"; 2]);
    assert_eq!(names(both, json!({"parallel_tool_calls": false})), ["get_weather"]);
    assert_eq!(names(both, json!({"tool_choice": {"type": "function", "function": {"name": "add"}}})), ["add"]);
    assert_eq!(
        names(both, json!({"response_format": {"type": "json_object"}, "tool_choice": "required"}))[0],
        "get_weather"
    );
    assert!(names("Hello!", json!({})).is_empty());
    assert!(["get_weather", "add"].contains(&names("Hello!", json!({"tool_choice": "required"}))[0].as_str()));
}
