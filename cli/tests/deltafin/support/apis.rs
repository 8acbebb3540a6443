//! One conversation in any of the three chat APIs, as a client that sends every reply back as it came.

use serde_json::{Value, json};

use super::chats::{functions, streamed_calls, streamed_gist};
use super::{CHAT, Http, MESSAGES, RESPONSES, items, text};

pub const CHAT_APIS: [&str; 3] = [CHAT, RESPONSES, MESSAGES];

/// What a reply says, and what it cost.
#[derive(Debug, Default, PartialEq)]
pub struct Turn {
    pub reasoning: String,
    pub text: String,
    /// Each function's name, and its arguments.
    pub calls: Vec<(String, Value)>,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub completion_tokens: u64,
}

pub struct Conversation {
    pub path: &'static str,
    pub body: Value,
    call_ids: Vec<Value>,
}

fn append(place: &mut Value, more: &Value) {
    *place = format!("{}{}", place.as_str().unwrap_or(""), text(more)).into();
}

/// The response that a stream ends with. Its items must be the sum of the events before.
pub fn folded_response(events: &[Value]) -> Value {
    let mut output: Vec<Value> = Vec::new();
    for (number, event) in events.iter().enumerate() {
        assert_eq!(event["sequence_number"], number);
        let kind = text(&event["type"]).strip_prefix("response.").unwrap();
        output.extend((kind == "output_item.added").then(|| event["item"].clone()));
        let Some(index) = event["output_index"].as_u64() else { continue };
        assert_eq!(index as usize, output.len() - 1);
        let item = output.last_mut().unwrap();
        assert!(event["item_id"].is_null() || event["item_id"] == item["id"]);
        match kind {
            "reasoning_summary_part.added" => item["summary"] = json!([event["part"]]),
            "content_part.added" => item["content"] = json!([event["part"]]),
            "reasoning_summary_text.delta" => append(&mut item["summary"][0]["text"], &event["delta"]),
            "output_text.delta" => append(&mut item["content"][0]["text"], &event["delta"]),
            "function_call_arguments.delta" => append(&mut item["arguments"], &event["delta"]),
            _ => {}
        }
    }
    let response = &events.last().unwrap()["response"];
    for (folded, last) in
        output.iter_mut().zip(items(&response["output"])).filter(|(_, last)| last["status"].is_string())
    {
        folded["status"] = last["status"].clone();
    }
    assert_eq!((&json!(output), &events[0]["response"]["id"]), (&response["output"], &response["id"]));
    response.clone()
}

pub fn folded_message(events: &[Value]) -> Value {
    let mut message = events[0]["message"].clone();
    let mut blocks: Vec<Value> = Vec::new();
    let mut is_open = false;
    let mut input = Value::Null;
    for event in events {
        let delta = &event["delta"];
        match text(&event["type"]) {
            "content_block_start" => {
                assert!(!std::mem::replace(&mut is_open, true));
                blocks.push(event["content_block"].clone());
            }
            "content_block_delta" if delta["partial_json"].is_string() => append(&mut input, &delta["partial_json"]),
            "content_block_delta" => {
                let key = text(&delta["type"]).strip_suffix("_delta").unwrap();
                append(&mut blocks.last_mut().unwrap()[key], &delta[key]);
            }
            "content_block_stop" => {
                assert!(std::mem::take(&mut is_open));
                if let Some(input) = input.take().as_str().and_then(|input| input.parse().ok()) {
                    blocks.last_mut().unwrap()["input"] = input;
                }
            }
            "message_delta" => {
                message = super::with(&message, delta.clone());
                message["usage"] = event["usage"].clone();
            }
            _ => {}
        }
        assert!(event["index"].is_null() || event["index"] == blocks.len() - 1);
    }
    assert_eq!((is_open, text(&events.last().unwrap()["type"])), (false, "message_stop"));
    message["content"] = blocks.into();
    message
}

fn folded_chat(chunks: &[Value]) -> Value {
    let gist = streamed_gist(chunks);
    let message = json!({
        "role": "assistant", "content": gist["text"], "reasoning_content": gist["reasoning"], "tool_calls": streamed_calls(chunks),
    });
    json!({"choices": [{"message": message}], "usage": chunks.last().unwrap()["usage"]})
}

impl Conversation {
    /// `functions` are as chat completions declare them, without their wrappers.
    pub fn new(path: &'static str, system: Option<&str>, functions: &[Value]) -> Self {
        let tool = |function: &Value| match path {
            CHAT => json!({"type": "function", "function": function}),
            RESPONSES => super::with(function, json!({"type": "function"})),
            _ => json!({
                "name": function["name"], "description": function["description"],
                "input_schema": function["parameters"], "strict": function["strict"],
            }),
        };
        let mut body = match path {
            CHAT => json!({
                "messages": Vec::from_iter(system.map(|text| json!({"role": "system", "content": text}))),
                "stream_options": {"include_usage": true},
            }),
            RESPONSES => json!({"instructions": system, "input": [], "store": false}),
            _ => json!({"system": system, "messages": []}),
        };
        body["tools"] = functions.iter().map(tool).collect();
        Self { path, body, call_ids: Vec::new() }
    }

    fn push(&mut self, message: Value) {
        self.body[if self.path == RESPONSES { "input" } else { "messages" }].as_array_mut().unwrap().push(message);
    }

    pub fn say(&mut self, text: &str) -> &mut Self {
        self.push(json!({"role": "user", "content": text}));
        self
    }

    /// Answers the last reply's one call.
    pub fn give_result(&mut self, result: &str) -> &mut Self {
        let [id] = <[Value; 1]>::try_from(std::mem::take(&mut self.call_ids)).unwrap();
        self.push(match self.path {
            CHAT => json!({"role": "tool", "tool_call_id": id, "content": result}),
            RESPONSES => json!({"type": "function_call_output", "call_id": id, "output": result}),
            _ => json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": result}]}),
        });
        self
    }

    pub fn ask(&mut self, http: &Http, streams: bool) -> Turn {
        let reply = match (streams, self.path) {
            (false, _) => http.whole(self.path, &self.body),
            (true, CHAT) => folded_chat(&http.streamed(CHAT, &self.body)),
            (true, RESPONSES) => folded_response(&http.streamed(RESPONSES, &self.body)),
            (true, _) => folded_message(&http.streamed(MESSAGES, &self.body)),
        };
        let count = |pointers: &[&str]| pointers.iter().filter_map(|at| reply["usage"].pointer(at)?.as_u64()).sum();
        let mut turn = Turn {
            prompt_tokens: count(&["/prompt_tokens", "/input_tokens", "/cache_read_input_tokens"]),
            cached_tokens: count(&[
                "/prompt_tokens_details/cached_tokens",
                "/input_tokens_details/cached_tokens",
                "/cache_read_input_tokens",
            ]),
            completion_tokens: count(&["/completion_tokens", "/output_tokens"]),
            ..Turn::default()
        };
        let call = |call: &Value| (text(&call["name"]).into(), text(&call["arguments"]).parse().unwrap());
        if self.path == CHAT {
            let message = &reply["choices"][0]["message"];
            turn.reasoning = message["reasoning_content"].as_str().unwrap_or("").into();
            turn.text = text(&message["content"]).into();
            turn.calls = functions(message).iter().map(call).collect();
            self.call_ids =
                message["tool_calls"].as_array().into_iter().flatten().map(|call| call["id"].clone()).collect();
            self.push(message.clone());
            return turn;
        }
        let parts = reply.get("output").unwrap_or(&reply["content"]);
        for part in items(parts) {
            match text(&part["type"]) {
                "reasoning" => turn.reasoning += text(&part["summary"][0]["text"]),
                "thinking" => turn.reasoning += text(&part["thinking"]),
                "message" => turn.text += text(&part["content"][0]["text"]),
                "text" => turn.text += text(&part["text"]),
                _ => {
                    turn.calls.push(
                        part.get("input")
                            .map_or_else(|| call(part), |input| (text(&part["name"]).into(), input.clone())),
                    );
                    self.call_ids.push(part.get("call_id").unwrap_or(&part["id"]).clone());
                }
            }
        }
        match self.path {
            RESPONSES => items(parts).iter().for_each(|item| self.push(item.clone())),
            _ => self.push(json!({"role": "assistant", "content": parts})),
        }
        turn
    }
}

pub fn weather_function() -> Value {
    let parameters = json!({"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]});
    json!({"name": "get_weather", "description": "Get the current weather for a city.", "parameters": parameters})
}
