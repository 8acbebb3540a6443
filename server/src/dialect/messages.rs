//! Anthropic's Messages API.

use std::time::{Duration, Instant};

use axum::body::Body as HttpBody;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::CONTENT_LENGTH;
use axum::middleware::Next;
use axum::response::Response;
use deltafin_engine::Finish;
use deltafin_text::{Delta, Dialect, Grammar};
use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

use super::encoder::fresh_id;
use super::{Encoder, Endpoint, Events, Head, Prompts, chat};
use crate::app::App;
use crate::error::ApiError;
use crate::job::{ChoiceEnd, Usage};
use crate::request::Body;

/// opencode drops a thinking block that has none. It proves nothing, and is not asked back.
const SIGNATURE: &str = "deltafin";
/// Claude Code gives up after about ten minutes of them.
const PING_PATIENCE: Duration = Duration::from_secs(7 * 60);

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Block {
    Thinking {
        thinking: String,
        signature: &'static str,
    },
    Text {
        text: String,
    },
    ToolUse {
        id: String,
        name: String,
        #[serde(serialize_with = "as_object")]
        input: String,
    },
}

/// A call that was cut off has no input.
fn as_object<S: Serializer>(arguments: &str, serializer: S) -> Result<S::Ok, S::Error> {
    serde_json::from_str::<Map<_, _>>(arguments).unwrap_or_default().serialize(serializer)
}

#[derive(Default, Serialize)]
struct Stop {
    stop_reason: Option<&'static str>,
    stop_sequence: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    finish_detail: Option<&'static str>,
}

#[derive(Default, Serialize)]
struct Counts {
    /// Without those that were cached.
    input_tokens: usize,
    cache_creation_input_tokens: usize,
    cache_read_input_tokens: usize,
    output_tokens: usize,
}

#[derive(Serialize)]
struct Message<'a> {
    id: &'a str,
    r#type: &'static str,
    role: &'static str,
    model: &'a str,
    content: &'a [Block],
    #[serde(flatten)]
    stop: &'a Stop,
    usage: &'a Counts,
    #[serde(skip_serializing_if = "Option::is_none")]
    seed: Option<i64>,
}

#[derive(Default)]
struct MessageEncoder {
    starts_in_reasoning: bool,
    first_ping: Option<Instant>,
    /// The last is open until the reply ends.
    blocks: Vec<Block>,
    stop: Stop,
    counts: Counts,
}

pub fn read(app: &App, body: &Body, limit: usize) -> Result<(Prompts, Box<dyn Encoder>), ApiError> {
    let prompts = chat::prompts(app, Dialect::Messages, body, &body.text()?, limit)?;
    let starts_in_reasoning = prompts.named.iter().any(|(_, prompt)| prompt.grammar == Grammar::K3Think);
    Ok((prompts, Box::new(MessageEncoder { starts_in_reasoning, ..MessageEncoder::default() })))
}

impl MessageEncoder {
    fn message(&self, head: &Head) -> Value {
        json!(Message {
            id: &head.id,
            r#type: "message",
            role: "assistant",
            model: &head.model,
            content: &self.blocks,
            stop: &self.stop,
            usage: &self.counts,
            seed: head.seed,
        })
    }

    fn open(&mut self, block: Block, events: &mut Events) {
        self.close(events);
        events.send_named("content_block_start", |_| json!({"index": self.blocks.len(), "content_block": block}));
        self.blocks.push(block);
    }

    fn open_thinking(&mut self, events: &mut Events) {
        self.open(Block::Thinking { thinking: String::new(), signature: "" }, events);
    }

    fn open_text(&mut self, events: &mut Events) {
        self.open(Block::Text { text: String::new() }, events);
    }

    fn append(&mut self, more: &str, events: &mut Events) {
        let (kind, key, whole) = match self.blocks.last_mut() {
            Some(Block::Thinking { thinking, .. }) => ("thinking_delta", "thinking", thinking),
            Some(Block::Text { text }) => ("text_delta", "text", text),
            Some(Block::ToolUse { input, .. }) => ("input_json_delta", "partial_json", input),
            None => return,
        };
        whole.push_str(more);
        self.send_delta(kind, key, more, events);
    }

    fn send_delta(&self, kind: &str, key: &str, text: &str, events: &mut Events) {
        let index = self.blocks.len() - 1;
        events.send_named("content_block_delta", |_| json!({"index": index, "delta": {"type": kind, key: text}}));
    }

    fn close(&mut self, events: &mut Events) {
        if let Some(Block::Thinking { signature, .. }) = self.blocks.last_mut() {
            *signature = SIGNATURE;
            self.send_delta("signature_delta", "signature", SIGNATURE, events);
        }
        if let Some(index) = self.blocks.len().checked_sub(1) {
            events.send_named("content_block_stop", |_| json!({"index": index}));
        }
    }

    fn count(&mut self, usage: &Usage) {
        self.counts = Counts {
            input_tokens: usage.prompt - usage.cached,
            cache_creation_input_tokens: 0,
            cache_read_input_tokens: usage.cached,
            output_tokens: usage.completion,
        };
    }
}

impl Encoder for MessageEncoder {
    fn begin(&mut self, usage: &Usage, events: &mut Events) {
        self.count(usage);
        events.send_named("message_start", |head| json!({"message": self.message(head)}));
        if self.starts_in_reasoning {
            self.open_thinking(events);
        }
    }

    fn delta(&mut self, delta: Delta, _: bool, events: &mut Events) {
        match (&delta, self.blocks.last()) {
            (Delta::Reasoning(_), Some(Block::Thinking { .. })) | (Delta::Content(_), Some(Block::Text { .. })) => {}
            (Delta::Reasoning(_), _) => self.open_thinking(events),
            (Delta::Content(_), _) => self.open_text(events),
            (Delta::CallStart { name, .. }, _) => {
                self.open(Block::ToolUse { id: fresh_id("toolu_"), name: name.clone(), input: String::new() }, events);
            }
            (Delta::CallArguments { .. }, _) => {}
        }
        if let Delta::Reasoning(text) | Delta::Content(text) | Delta::CallArguments { text, .. } = &delta {
            self.append(text, events);
        }
    }

    fn end_choice(&mut self, end: &ChoiceEnd, events: &mut Events) {
        self.close(events);
        let reason = match end.finish {
            Finish::ToolCalls => "tool_use",
            Finish::Stop if end.stop_string.is_some() => "stop_sequence",
            Finish::Stop => "end_turn",
            Finish::Length | Finish::Cancelled if end.fills_context => "model_context_window_exceeded",
            Finish::Length | Finish::Cancelled => "max_tokens",
        };
        self.stop =
            Stop { stop_reason: Some(reason), stop_sequence: end.stop_string.clone(), finish_detail: end.detail };
    }

    fn end(&mut self, usage: &Usage, events: &mut Events) {
        self.count(usage);
        events.send_named("message_delta", |_| json!({"delta": self.stop, "usage": self.counts}));
        events.send_named("message_stop", |_| json!({}));
    }

    /// An empty delta, as Claude Code waits on pings for only so long. But a block that is opened for it stays in the
    /// reply, so pings come first.
    fn keep_alive(&mut self, events: &mut Events) {
        if self.blocks.is_empty() {
            if self.first_ping.get_or_insert_with(Instant::now).elapsed() < PING_PATIENCE {
                return events.send_named("ping", |_| json!({}));
            }
            self.open_text(events);
        }
        self.append("", events);
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        events.send_named("error", |_| json!({"error": error_body(error)["error"]}));
    }

    fn whole(self: Box<Self>, head: &Head) -> Value {
        self.message(head)
    }
}

pub fn error_body(error: &ApiError) -> Value {
    let kind = match error.status() {
        StatusCode::UNAUTHORIZED => "authentication_error",
        StatusCode::FORBIDDEN => "permission_error",
        StatusCode::NOT_FOUND => "not_found_error",
        StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        status if status.is_server_error() => "api_error",
        _ => "invalid_request_error",
    };
    json!({"type": "error", "error": {"type": kind, "message": error.message}})
}

/// Gives this API's shape to every error under its path, whichever layer has made it.
pub async fn reshape_errors(request: Request, next: Next) -> Response {
    let is_ours = request.uri().path().trim_start_matches("/v1").starts_with(Endpoint::Messages.path());
    let mut response = next.run(request).await;
    if let Some(body) = response.extensions().get().filter(|_| is_ours).map(error_body) {
        response.headers_mut().remove(CONTENT_LENGTH);
        *response.body_mut() = HttpBody::from(body.to_string());
    }
    response
}
