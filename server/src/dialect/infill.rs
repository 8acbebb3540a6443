//! The replies of `/infill`, as llama.cpp's editor plugins read them.

use deltafin_engine::Finish;
use deltafin_text::Delta;
use serde::Serialize;
use serde_json::{Value, json};

use super::{Encoder, Events, Head};
use crate::error::ApiError;
use crate::job::{ChoiceEnd, Usage};
use crate::request::{Body, items};

#[derive(Serialize)]
struct Completion<'a> {
    content: String,
    index: usize,
    stop: bool,
    stop_type: &'static str,
    model: &'a str,
    tokens_evaluated: usize,
    tokens_predicted: usize,
    tokens_cached: usize,
    /// A prompt that is too long is refused.
    truncated: bool,
    timings: Timings,
    #[serde(skip_serializing_if = "Option::is_none")]
    finish_detail: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    seed: Option<i64>,
}

#[derive(Serialize)]
struct Timings {
    prompt_n: usize,
    prompt_ms: f64,
    prompt_per_second: f64,
    predicted_n: usize,
    predicted_ms: f64,
    predicted_per_second: f64,
}

#[derive(Default)]
struct InfillEncoder {
    /// Paths such as `timings/prompt_n`; none for all.
    wanted: Vec<String>,
    prompt_tokens: usize,
    content: String,
    choices: Vec<Value>,
}

pub fn encoder(body: &Body) -> Box<dyn Encoder> {
    let wanted = items(body.get("response_fields")).filter_map(Value::as_str).map(String::from).collect();
    Box::new(InfillEncoder { wanted, ..InfillEncoder::default() })
}

fn rate(tokens: usize, seconds: f64) -> f64 {
    if seconds > 0.0 { tokens as f64 / seconds } else { 0.0 }
}

impl InfillEncoder {
    fn send_text(&self, text: &str, events: &mut Events) {
        events.send(|_| json!({"content": text, "index": self.choices.len(), "stop": false}));
    }
}

impl Encoder for InfillEncoder {
    fn begin(&mut self, usage: &Usage, _: &mut Events) {
        self.prompt_tokens = usage.prompt;
    }

    fn delta(&mut self, delta: Delta, _: bool, events: &mut Events) {
        match delta {
            Delta::Content(text) if events.are_sent() => self.send_text(&text, events),
            Delta::Content(text) => self.content.push_str(&text),
            _ => {}
        }
    }

    fn end_choice(&mut self, end: &ChoiceEnd, events: &mut Events) {
        let ChoiceEnd { stats, tokens, .. } = end;
        let read = self.prompt_tokens.saturating_sub(stats.cached_tokens);
        let all = json!(Completion {
            content: std::mem::take(&mut self.content),
            index: self.choices.len(),
            stop: true,
            stop_type: match end.finish {
                _ if end.stop_string.is_some() => "word",
                Finish::Stop => "eos",
                _ => "limit",
            },
            model: &events.head.model,
            tokens_evaluated: self.prompt_tokens,
            tokens_predicted: *tokens,
            tokens_cached: stats.cached_tokens,
            truncated: false,
            timings: Timings {
                prompt_n: read,
                prompt_ms: 1e3 * stats.prefill.seconds,
                prompt_per_second: rate(read, stats.prefill.seconds),
                predicted_n: *tokens,
                predicted_ms: 1e3 * stats.decode.seconds,
                predicted_per_second: rate(*tokens, stats.decode.seconds),
            },
            finish_detail: end.detail,
            seed: events.head.seed.map(|first| first.wrapping_add(self.choices.len() as i64)),
        });
        let picked = self.wanted.iter().filter_map(|path| Some((path, all.pointer(&format!("/{path}"))?.clone())));
        let choice = if self.wanted.is_empty() { all } else { picked.collect() };
        events.send(|_| choice.clone());
        self.choices.push(choice);
    }

    fn end(&mut self, _: &Usage, _: &mut Events) {}

    fn keep_alive(&mut self, events: &mut Events) {
        self.send_text("", events);
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        events.send(|_| error.body());
    }

    fn whole(mut self: Box<Self>, _: &Head) -> Value {
        if self.choices.len() == 1 { self.choices.remove(0) } else { self.choices.into() }
    }
}
