//! Images in requests, and the goldens that have some.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{items, repo, text};

pub fn seeing_model() -> String {
    repo("fixtures/vision-tiny").display().to_string()
}

pub fn file(name: &str) -> Vec<u8> {
    std::fs::read(repo("fixtures").join(name)).unwrap()
}

pub fn base64(bytes: &[u8]) -> String {
    BASE64_STANDARD.encode(bytes)
}

/// It claims to be a PNG, whatever it is.
pub fn data_url(bytes: &[u8]) -> String {
    format!("data:image/png;base64,{}", base64(bytes))
}

pub fn image_part(url: &str) -> Value {
    json!({"type": "image_url", "image_url": {"url": url}})
}

/// A chat of one message, with its scores.
pub fn asking(parts: &[Value]) -> Value {
    json!({"messages": [{"role": "user", "content": parts}], "reasoning_effort": "none", "max_tokens": 6, "logprobs": true})
}

/// A golden's request, with the files that it names.
pub fn request_of(case: &Value) -> Value {
    let mut request = case["request"].clone();
    for message in request["messages"].as_array_mut().unwrap() {
        for part in message["content"].as_array_mut().into_iter().flatten() {
            if let Some(url) = part.pointer_mut("/image_url/url") {
                *url = data_url(&file(text(url))).into();
            }
        }
    }
    request
}

/// Each token's bytes and score.
pub fn scores(reply: &Value) -> Vec<(Value, f64)> {
    let tokens = ["reasoning_content", "content"].iter().flat_map(|part| items(&reply["choices"][0]["logprobs"][part]));
    tokens.map(|token| (token["bytes"].clone(), token["logprob"].as_f64().unwrap())).collect()
}
