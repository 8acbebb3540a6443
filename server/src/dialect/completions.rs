//! The chunks and whole replies of OpenAI's chat completions and completions.

use deltafin_text::{Delta, Reply};
use serde_json::{Value, json};

use super::encoder::fresh_id;
use super::scores::Scores;
use super::{Encoder, Endpoint, Events, Head};
use crate::app::App;
use crate::error::ApiError;
use crate::job::{ChoiceEnd, Score, Usage};
use crate::request::Body;

struct CompletionEncoder {
    endpoint: Endpoint,
    includes_usage: bool,
    includes_drafted: bool,
    /// If the request asks for them.
    scores: Option<Scores>,
    /// Of the current choice.
    index: usize,
    /// A whole reply's current choice, and its finished ones.
    reply: Reply,
    choices: Vec<Value>,
    usage: Usage,
}

pub fn encoder(endpoint: Endpoint, app: &App, body: &Body) -> Box<dyn Encoder> {
    let is_scored = body.get("logprobs") == true || body.get("logprobs").is_number();
    Box::new(CompletionEncoder {
        endpoint,
        includes_usage: body.get("stream_options")["include_usage"] == true,
        includes_drafted: body.get("stream_options")["include_drafted"] == true,
        scores: is_scored.then(|| Scores::new(app.served.codec.clone())),
        index: 0,
        reply: Reply::default(),
        choices: Vec::new(),
        usage: Usage::default(),
    })
}

impl CompletionEncoder {
    fn is_chat(&self) -> bool {
        self.endpoint == Endpoint::Chat
    }

    fn take_scores(&mut self, ends_choice: bool) -> Value {
        self.scores.as_mut().map_or(Value::Null, |scores| scores.take(self.endpoint, ends_choice))
    }

    fn choice(&self, key: &str, payload: Value) -> Value {
        json!({"index": self.index, key: payload, "logprobs": null, "finish_reason": null})
    }

    fn empty_choice(&self) -> Value {
        if self.is_chat() { self.choice("delta", json!({})) } else { self.choice("text", "".into()) }
    }

    fn open_choice(&self, events: &mut Events) {
        if self.is_chat() {
            events.send(|head| self.chunk(head, [self.choice("delta", json!({"role": "assistant", "content": ""}))]));
        }
    }

    fn chunk(&self, head: &Head, choices: impl IntoIterator<Item = Value>) -> Value {
        self.envelope(head, "chat.completion.chunk", choices.into_iter().collect())
    }

    fn envelope(&self, head: &Head, chat_object: &str, choices: Value) -> Value {
        let object = if self.is_chat() { chat_object } else { "text_completion" };
        let mut envelope = json!({"id": head.id, "object": object, "created": head.created, "model": head.model});
        envelope["choices"] = choices;
        if let Some(seed) = head.seed {
            envelope["seed"] = seed.into();
        }
        envelope
    }
}

impl Encoder for CompletionEncoder {
    fn begin(&mut self, _: &Usage, events: &mut Events) {
        self.open_choice(events);
    }

    fn delta(&mut self, delta: Delta, drafted: bool, events: &mut Events) {
        if !events.are_sent() {
            return self.reply.absorb(&delta);
        }
        let mut choice = match delta {
            delta if self.is_chat() => self.choice("delta", chat_delta(delta)),
            Delta::Content(text) => self.choice("text", text.into()),
            _ => self.empty_choice(),
        };
        choice["logprobs"] = self.take_scores(false);
        if self.includes_drafted {
            choice["drafted"] = drafted.into();
        }
        events.send(|head| self.chunk(head, [choice]));
    }

    /// It goes out with the next delta, or at the choice's end.
    fn score(&mut self, score: Score) {
        if let Some(scores) = &mut self.scores {
            scores.add(score);
        }
    }

    fn end_choice(&mut self, end: &ChoiceEnd, events: &mut Events) {
        let reply = std::mem::take(&mut self.reply);
        let mut choice = match (events.are_sent(), self.is_chat()) {
            (true, _) => self.empty_choice(),
            (false, true) => self.choice("message", message(reply)),
            (false, false) => self.choice("text", reply.content.into()),
        };
        choice["logprobs"] = self.take_scores(true);
        choice["finish_reason"] = end.finish.name().into();
        if let Some(detail) = end.detail {
            choice["finish_detail"] = detail.into();
        }
        match events.are_sent() {
            true => events.send(|head| self.chunk(head, [choice])),
            false => self.choices.push(choice),
        }
        self.index += 1;
        if !end.is_last {
            self.open_choice(events);
        }
    }

    fn end(&mut self, usage: &Usage, events: &mut Events) {
        self.usage = *usage;
        if self.includes_usage {
            events.send(|head| with_usage(self.chunk(head, []), usage));
        }
        events.send_text("[DONE]");
    }

    /// An empty chunk: some clients don't count comments as activity, and others break on named events.
    fn keep_alive(&mut self, events: &mut Events) {
        events.send(|head| self.chunk(head, [self.empty_choice()]));
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        events.send(|head| {
            // Tabby panics on an event without a `text`.
            let mut chunk = if self.is_chat() { json!({}) } else { self.chunk(head, [self.empty_choice()]) };
            chunk["error"] = error.body()["error"].take();
            chunk
        });
    }

    fn whole(mut self: Box<Self>, head: &Head) -> Value {
        let choices = std::mem::take(&mut self.choices);
        with_usage(self.envelope(head, "chat.completion", choices.into()), &self.usage)
    }
}

fn with_usage(mut envelope: Value, usage: &Usage) -> Value {
    envelope["usage"] = json!({
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.completion,
        "total_tokens": usage.prompt + usage.completion,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {
            "reasoning_tokens": usage.reasoning,
            "accepted_prediction_tokens": usage.accepted_prediction,
            "rejected_prediction_tokens": usage.rejected_prediction,
        },
    });
    envelope
}

fn message(reply: Reply) -> Value {
    let reasoning = Some(reply.reasoning).filter(|text| !text.is_empty());
    let mut message =
        json!({"role": "assistant", "content": reply.content, "reasoning_content": reasoning, "refusal": null});
    if !reply.calls.is_empty() {
        message["tool_calls"] = reply.calls.iter().map(|made| call(&made.name, &made.arguments)).collect();
    }
    message
}

fn chat_delta(delta: Delta) -> Value {
    match delta {
        Delta::Reasoning(text) => json!({"reasoning_content": text}),
        Delta::Content(text) => json!({"content": text}),
        Delta::CallStart { index, name } => {
            let mut start = call(&name, "");
            start["index"] = index.into();
            json!({"tool_calls": [start]})
        }
        Delta::CallArguments { index, text } => {
            json!({"tool_calls": [{"index": index, "function": {"arguments": text}}]})
        }
    }
}

fn call(name: &str, arguments: &str) -> Value {
    json!({"id": fresh_id("call_"), "type": "function", "function": {"name": name, "arguments": arguments}})
}
