//! What turns a job's steps into a dialect's events. A whole reply is the sum of the same steps.

use axum::response::sse::Event;
use deltafin_text::Delta;
use serde::Serialize;
use serde_json::Value;

use super::Endpoint;
use crate::app::unix_seconds;
use crate::error::ApiError;
use crate::job::{ChoiceEnd, Score, Usage};

const RANDOM_ID_CHARS: usize = 24;

pub trait Encoder: Send {
    /// At once, while the request may still wait. Only the prompt has been counted.
    fn begin(&mut self, usage: &Usage, events: &mut Events);

    fn delta(&mut self, delta: Delta, drafted: bool, events: &mut Events);

    fn score(&mut self, _score: Score) {}

    fn end_choice(&mut self, end: &ChoiceEnd, events: &mut Events);

    /// After the last choice.
    fn end(&mut self, usage: &Usage, events: &mut Events);

    /// Sends something that the dialect's clients count as activity.
    fn keep_alive(&mut self, events: &mut Events);

    fn fail(&mut self, error: &ApiError, events: &mut Events);

    /// Once it has ended, if no events were sent.
    fn whole(self: Box<Self>, head: &Head) -> Value;
}

/// What all the objects of one reply have in common.
pub struct Head {
    pub id: String,
    pub created: u64,
    pub model: String,
    /// If its tokens are drawn.
    pub seed: Option<i64>,
}

impl Head {
    pub fn new(endpoint: Endpoint, model: &str, seed: Option<i64>) -> Self {
        let prefix = match endpoint {
            Endpoint::Chat => "chatcmpl-",
            Endpoint::Completions | Endpoint::Infill => "cmpl-",
            Endpoint::Responses => "resp_",
            Endpoint::Messages => "msg_",
        };
        Self { id: fresh_id(prefix), created: unix_seconds(), model: model.into(), seed }
    }
}

pub fn fresh_id(prefix: &str) -> String {
    prefix.chars().chain(std::iter::repeat_with(fastrand::alphanumeric).take(RANDOM_ID_CHARS)).collect()
}

/// The events that wait to be sent. For a whole reply none is even made.
pub struct Events {
    pub head: Head,
    waiting: Option<Vec<Event>>,
}

impl Events {
    pub fn new(head: Head, are_sent: bool) -> Self {
        Self { head, waiting: are_sent.then(Vec::new) }
    }

    pub fn are_sent(&self) -> bool {
        self.waiting.is_some()
    }

    pub fn take(&mut self) -> Vec<Event> {
        self.waiting.as_mut().map(std::mem::take).unwrap_or_default()
    }

    pub fn send_text(&mut self, data: &str) {
        self.waiting.iter_mut().for_each(|waiting| waiting.push(Event::default().data(data)));
    }

    pub fn send(&mut self, data: impl FnOnce(&Head) -> Value) {
        if self.are_sent() {
            self.send_text(&data(&self.head).to_string());
        }
    }

    /// An event whose name is also its data's `type`.
    pub fn send_named(&mut self, name: &str, members: impl FnOnce(&Head) -> Value) {
        #[derive(Serialize)]
        struct Named<'a> {
            r#type: &'a str,
            #[serde(flatten)]
            members: Value,
        }

        if let Some(waiting) = &mut self.waiting {
            let data = Named { r#type: name, members: members(&self.head) };
            waiting.push(Event::default().event(name).data(serde_json::to_string(&data).expect("an object")));
        }
    }
}
