//! Faults that people report from other servers, each with its right outcome.

use serde_json::{Value, json};

use crate::support::chats::{gist, streamed_gist, used};
use crate::support::model::copy_of;
use crate::support::scripted::Scripted;
use crate::support::{CHAT, TestServer, golden, items, text, with};

fn start(case: &Value) -> (TestServer, Option<tempfile::TempDir>) {
    let flags = Vec::from_iter(case["flags"].as_array().into_iter().flatten().map(text));
    let folder = match text(&case["model"]) {
        "k3-mini" => return (TestServer::start(&flags), None),
        "scripted" => {
            let element = if case["body"]["reasoning_effort"] == "none" { "response" } else { "think" };
            Scripted::k3(element, text(&case["script"])).0
        }
        model => copy_of(&format!("mini/{model}")),
    };
    for (name, content) in case["files"].as_object().into_iter().flatten() {
        std::fs::write(folder.path().join(name), text(content)).unwrap();
    }
    (TestServer::start(&[&["--model", folder.path().to_str().unwrap()], &flags[..]].concat()), Some(folder))
}

fn check(case: &Value) {
    let (server, _folder) = start(case);
    let raw = case["raw_body"].as_str().map_or_else(|| case["body"].to_string(), String::from);
    let post = |path, body: &str| server.post_as(path, "application/json", body.as_bytes());
    case["before"].as_array().into_iter().flatten().for_each(|body| drop(server.whole(CHAT, body)));
    let expect = &case["expect"];
    if expect["status"] == 400 {
        let error = post(CHAT, &raw).error(400);
        return assert!(text(&error["param"]).starts_with(text(&expect["param"])), "{error}");
    }
    let whole = post(CHAT, &raw).json("ChatCompletion");
    let reply = gist(&whole);
    assert_eq!(streamed_gist(&post(CHAT, &raw.replacen('{', r#"{"stream": true, "#, 1)).all_events(CHAT)), reply);
    let ids = |body: &str| post("/tokenize", body).json("Tokens")["tokens"].take();
    let prompt = || server.post("/detokenize", &json!({"tokens": ids(&raw)})).json("Text")["prompt"].take();
    let of_calls = |key| items(&reply["calls"]).iter().map(move |call| &call[key]);
    for (name, expected) in expect.as_object().unwrap() {
        let holds = match name.as_str() {
            "status" => expected == 200,
            "same_prompt_as" => ids(&raw) == ids(&expected.to_string()),
            "prompt_holds" => text(&prompt()).contains(text(expected)),
            "prompt_ends_with" => text(&prompt()).ends_with(text(expected)),
            "cached_share_at_least" => {
                used(&whole, "cached_tokens") as f64
                    >= expected.as_f64().unwrap() * used(&whole, "prompt_tokens") as f64
            }
            "content" => reply["text"] == *expected,
            "reasoning_content" => reply["reasoning"] == *expected,
            "finish_reason" => reply["finish"] == *expected,
            "content_matches" => regex::Regex::new(text(expected)).unwrap().is_match(text(&reply["text"])),
            "content_json" => text(&reply["text"]).parse().is_ok_and(|value: Value| value == *expected),
            "calls" => of_calls("name").eq(items(expected)),
            "arguments_one_of" => {
                let is_listed = |arguments| text(arguments).parse().is_ok_and(|value| items(expected).contains(&value));
                of_calls("arguments").count() > 0 && of_calls("arguments").all(is_listed)
            }
            _ => panic!("an unknown expectation: {name}"),
        };
        assert!(holds, "{name} should be {expected}: {whole}");
    }
}

#[test]
fn every_case_has_its_outcome() {
    let cases = golden("fixtures/field-cases.json");
    let fails = |case: &&Value| std::panic::catch_unwind(|| check(case)).is_err();
    assert_eq!(Vec::from_iter(items(&cases["cases"]).iter().filter(fails).map(|case| text(&case["id"]))), [""; 0]);
}

#[test]
fn a_skipped_tag_loses_nothing_under_a_guide_either() {
    let cases = golden("fixtures/field-cases.json");
    let strict = json!([{"type": "function", "function": {"name": "f", "strict": true}}]);
    for case in items(&cases["cases"]).iter().filter(|case| text(&case["id"]).starts_with("answer-")) {
        for extra in
            [json!({"tools": strict}), json!({"tools": strict, "tool_choice": "none"}), json!({"thinking_budget": 99})]
        {
            check(&with(case, json!({"body": with(&case["body"], extra)})));
        }
    }
}
