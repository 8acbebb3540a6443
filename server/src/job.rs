//! The bridge between the model's thread and a reply. Dropping a [`Job`] cancels it.

use std::collections::VecDeque;
use std::sync::Arc;

use axum::http::StatusCode;
use deltafin_engine::{Admitted, Client, EngineError, Event, Finish, Listener, Outcome, Scored, Submitted};
use deltafin_text::Delta;
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};

use crate::allowance::Held;
use crate::app::App;
use crate::cancel::{CancelOptions, CancelToken};
use crate::error::ApiError;
use crate::monitor::RequestLog;

/// What the current choice did next.
pub enum Step {
    /// With whether a drafter had guessed its last token.
    Delta(Delta, bool),
    Score(Score),
    Finished(Finish),
}

pub enum Score {
    Content(Scored),
    Reasoning(Scored),
}

/// A place in the queue: one or more prompts, each giving a choice. They run together, and are heard in turn.
pub struct Job {
    pub choices: usize,
    pub submitted: Submitted,
    /// Of the choices that have not finished.
    updates: VecDeque<mpsc::UnboundedReceiver<Update>>,
    stopping: watch::Receiver<bool>,
    cancel_token: Arc<CancelToken>,
    usage: Usage,
    log: Arc<RequestLog>,
    /// The memory of its requests.
    _held: Option<Held>,
}

#[derive(Default)]
struct Usage {
    prompt: usize,
    cached: usize,
    completion: usize,
    reasoning: usize,
    accepted_prediction: usize,
    rejected_prediction: usize,
}

enum Update {
    Step(Step),
    Finished(Box<Result<Outcome, EngineError>>),
}

impl Job {
    pub fn submit(
        app: &App,
        requests: Vec<Admitted>,
        id: &str,
        cancel: CancelOptions,
        log: Arc<RequestLog>,
        held: Option<Held>,
    ) -> Result<Self, ApiError> {
        let choices = requests.len();
        let prompt = requests.iter().map(|admitted| admitted.request().prompt.ids.len()).sum();
        let cancel_token = app.cancel_tokens.issue(id, cancel);
        let mut updates = VecDeque::new();
        let mut entries = Vec::new();
        for (choice, request) in requests.into_iter().enumerate() {
            // Unbounded, so that a client that stops reading never stalls the model. The limits on tokens bound it.
            let (sender, receiver) = mpsc::unbounded_channel();
            let relay = Relay { sender, choice, log: log.clone(), cancel_token: cancel_token.clone(), drafted: false };
            entries.push((request, Box::new(relay) as Box<dyn Client>));
            updates.push_back(receiver);
        }
        log.admit(id, prompt, choices);
        let Ok(submitted) = app.queue.submit_each(entries) else {
            log.turn_away();
            return Err(queue_full(app.settings.queue));
        };
        if submitted == Submitted::Recalled {
            log.recall();
        }
        let usage = Usage { prompt, ..Usage::default() };
        Ok(Self { choices, submitted, updates, stopping: app.stopping.clone(), cancel_token, usage, log, _held: held })
    }

    /// Call it until every choice has finished. No step is lost if the future is dropped.
    pub async fn next(&mut self) -> Result<Step, ApiError> {
        let update = tokio::select! {
            biased;
            _ = self.stopping.wait_for(|&stop| stop) => {
                let mut error = ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the server is shutting down");
                error.is_passing = true;
                return Err(failed(&self.log, error, "shutting_down"));
            }
            () = self.cancel_token.cancelled() => return Err(failed(&self.log, ApiError::cancelled(), "cancelled")),
            update = self.updates[0].recv() => update.ok_or_else(|| ApiError::internal("the model has stopped"))?,
        };
        match update {
            Update::Step(step) => Ok(step),
            Update::Finished(result) => {
                let outcome = result.map_err(|cause| {
                    let mut error = ApiError::internal(cause.to_string());
                    error.is_passing = matches!(cause, EngineError::Model(_) | EngineError::Device(_));
                    failed(&self.log, error, "model_error")
                })?;
                self.account(&outcome);
                self.updates.pop_front();
                Ok(Step::Finished(outcome.finish))
            }
        }
    }

    pub fn usage(&self) -> Value {
        let Usage { prompt, cached, completion, reasoning, accepted_prediction, rejected_prediction } = self.usage;
        json!({
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {
                "reasoning_tokens": reasoning,
                "accepted_prediction_tokens": accepted_prediction,
                "rejected_prediction_tokens": rejected_prediction,
            },
        })
    }

    fn account(&mut self, outcome: &Outcome) {
        self.usage.cached += outcome.stats.cached_tokens;
        self.usage.completion += outcome.ids.len();
        self.usage.reasoning += outcome.reasoning_tokens;
        if let Some(prediction) = outcome.stats.prediction() {
            self.usage.accepted_prediction += prediction.accepted;
            self.usage.rejected_prediction += prediction.drafted - prediction.accepted;
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if !self.updates.is_empty() {
            self.log.desert();
        }
    }
}

fn failed(log: &RequestLog, error: ApiError, code: &'static str) -> ApiError {
    log.fail(code);
    error.with_code(code)
}

fn queue_full(places: usize) -> ApiError {
    let message =
        format!("the model is busy and all {places} places in its queue are taken; try later, or raise `--queue`");
    ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).with_code("queue_full")
}

/// The model thread's end. A send fails only once the client has left, which `cancelled` reports.
struct Relay {
    sender: mpsc::UnboundedSender<Update>,
    choice: usize,
    log: Arc<RequestLog>,
    cancel_token: Arc<CancelToken>,
    drafted: bool,
}

impl Listener for Relay {
    fn event(&mut self, event: Event) {
        self.log.hear(self.choice, &event);
        let step = match event {
            Event::Token(token) => return self.drafted = token.drafted,
            Event::Delta(delta) => Step::Delta(delta, self.drafted),
            Event::ContentScore(token) => Step::Score(Score::Content(token)),
            Event::ReasoningScore(token) => Step::Score(Score::Reasoning(token)),
            Event::Progress(_) | Event::Verifying { .. } | Event::Passed(_) => return,
        };
        self.sender.send(Update::Step(step)).ok();
    }

    fn cancelled(&self) -> bool {
        self.sender.is_closed() || self.cancel_token.is_cancelled()
    }
}

impl Client for Relay {
    fn finished(&mut self, result: Result<Outcome, EngineError>) {
        self.log.finish(self.choice, &result);
        self.sender.send(Update::Finished(Box::new(result))).ok();
    }

    fn cancelled_on_purpose(&self) -> bool {
        self.cancel_token.is_cancelled() || self.cancel_token.cancels_on_disconnect() && self.sender.is_closed()
    }
}
