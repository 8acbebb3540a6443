//! Chats that k3-mini has a known answer to, and replies as a client sees them.

use serde_json::{Value, json};

use super::{golden, items, joined, text};

pub fn user(content: &str) -> Value {
    json!({"messages": [{"role": "user", "content": content}]})
}

pub fn golden_chats() -> Vec<Value> {
    items(&golden("mini/golden.json")["chat"]).to_vec()
}

pub fn golden_chat(first_message: &str) -> Value {
    golden_chats().into_iter().find(|case| case["request"]["messages"][0]["content"] == first_message).unwrap()
}

/// The request with more messages.
pub fn continued(request: &Value, messages: &[Value]) -> Value {
    let mut longer = request.clone();
    longer["messages"].as_array_mut().unwrap().extend_from_slice(messages);
    longer
}

/// A message's calls, without their random ids.
pub fn functions(message: &Value) -> Vec<Value> {
    message["tool_calls"].as_array().into_iter().flatten().map(|call| call["function"].clone()).collect()
}

/// The calls that a client would assemble from a stream.
pub fn streamed_calls(chunks: &[Value]) -> Vec<Value> {
    let mut calls: Vec<Value> = Vec::new();
    for part in chunks.iter().filter_map(|chunk| chunk.pointer("/choices/0/delta/tool_calls/0")) {
        if part["id"].is_string() {
            calls.push(part.clone());
        } else {
            let arguments = &mut calls.last_mut().unwrap()["function"]["arguments"];
            *arguments = format!("{}{}", text(arguments), text(&part["function"]["arguments"])).into();
        }
        assert_eq!(part["index"], calls.len() - 1);
    }
    calls
}

/// All of a whole reply's first choice that isn't random.
pub fn gist(whole: &Value) -> Value {
    let (choice, message) = (&whole["choices"][0], &whole["choices"][0]["message"]);
    json!({
        "text": choice["text"].as_str().or(message["content"].as_str()),
        "reasoning": message["reasoning_content"].as_str().unwrap_or(""),
        "calls": functions(message),
        "logprobs": choice["logprobs"],
        "finish": choice["finish_reason"],
    })
}

/// The same, put together from a stream.
pub fn streamed_gist(chunks: &[Value]) -> Value {
    let mut logprobs = Value::Null;
    for (name, part) in chunks.iter().filter_map(|chunk| chunk["choices"][0]["logprobs"].as_object()).flatten() {
        match &mut logprobs[name] {
            Value::Array(list) => list.extend_from_slice(items(part)),
            first => *first = part.clone(),
        }
    }
    json!({
        "text": joined(chunks, 0, "/text") + &joined(chunks, 0, "/delta/content"),
        "reasoning": joined(chunks, 0, "/delta/reasoning_content"),
        "calls": functions(&json!({"tool_calls": streamed_calls(chunks)})),
        "logprobs": logprobs,
        "finish": joined(chunks, 0, "/finish_reason"),
    })
}

/// A figure of a whole reply's usage, at any depth.
pub fn used(whole: &Value, name: &str) -> usize {
    let usage = &whole["usage"];
    let places = [usage, &usage["prompt_tokens_details"], &usage["completion_tokens_details"]];
    places.iter().find_map(|place| place[name].as_u64()).unwrap() as usize
}

/// Python of about ten tokens a line, with no line like another.
pub fn source_file(lines: usize) -> String {
    (0..lines).map(|line| format!("value_{line} = {}\n", line * line % 97)).collect()
}

pub fn held_to(schema: Value) -> Value {
    let format = json!({"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}});
    super::with(&user("Hi"), json!({"response_format": format, "reasoning_effort": "none"}))
}

/// A schema of types that each hold the next.
pub fn chained_types(count: usize) -> Value {
    let link = |at: usize| json!({"$ref": format!("#/$defs/t{at}")});
    let types = (0..count).map(|at| (format!("t{at}"), json!({"type": "object", "properties": {"a": link(at + 1)}})));
    let types = serde_json::Map::from_iter(types.chain([(format!("t{count}"), json!({"type": "null"}))]));
    json!({"$ref": "#/$defs/t0", "$defs": types})
}

pub fn many_properties(count: usize) -> Value {
    let names = Vec::from_iter((0..count).map(|at| format!("p{at}")));
    let properties = serde_json::Map::from_iter(names.iter().map(|name| (name.clone(), json!({}))));
    json!({"type": "object", "properties": properties, "required": names, "additionalProperties": false})
}
