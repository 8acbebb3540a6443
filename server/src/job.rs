//! The bridge between the model's thread and a reply. Dropping a [`Job`] cancels it.

use std::collections::VecDeque;
use std::sync::Arc;

use axum::http::StatusCode;
use deltafin_engine::{
    Client, EngineError, Event, Finish, Listener, Notice, Outcome, Scored, SeedClaim, Stats, Submitted,
};
use deltafin_text::{Delta, Outline};
use tokio::sync::{mpsc, watch};

use crate::allowance::Held;
use crate::app::App;
use crate::cancel::{CancelOptions, CancelToken};
use crate::error::ApiError;
use crate::monitor::RequestLog;
use crate::request::Choices;

/// The `finish_detail` of a reply that was cut short as a loop.
pub const REPETITION: &str = "repetition";

/// What the current choice did next.
pub enum Step {
    /// With whether a drafter had guessed its last token.
    Delta(Delta, bool),
    Score(Score),
    Finished(Box<ChoiceEnd>),
}

pub struct ChoiceEnd {
    pub finish: Finish,
    pub stop_string: Option<String>,
    pub detail: Option<&'static str>,
    pub fills_context: bool,
    pub is_last: bool,
    pub tokens: usize,
    pub stats: Stats,
}

pub enum Score {
    Content(Scored),
    Reasoning(Scored),
}

/// A place in the queue: one or more choices. They run together, and are heard in turn.
pub struct Job {
    pub submitted: Submitted,
    pub usage: Usage,
    /// Of the choices that have not finished.
    updates: VecDeque<Updates>,
    /// What the current choice has been noticed for.
    notices: Vec<Notice>,
    seed_claim: Option<SeedClaim>,
    stopping: watch::Receiver<bool>,
    cancel_token: Arc<CancelToken>,
    log: Arc<RequestLog>,
    /// The memory of its requests.
    _held: Option<Held>,
}

struct Updates {
    receiver: mpsc::UnboundedReceiver<Update>,
    /// Choices that share a prompt count it once.
    counts_prompt: bool,
    /// The tokens that the context has left after its prompt.
    room: usize,
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub completion: usize,
    pub reasoning: usize,
    pub accepted_prediction: usize,
    pub rejected_prediction: usize,
}

enum Update {
    Step(Step),
    Notice(Notice),
    Finished(Box<Result<Outcome, EngineError>>),
}

impl Job {
    pub fn submit(
        app: &App,
        choices: Choices,
        id: &str,
        cancel: CancelOptions,
        log: Arc<RequestLog>,
        held: Option<Held>,
    ) -> Result<Self, ApiError> {
        let Choices { requests, per_prompt, outline, seed_claim, .. } = choices;
        let prompt = requests.iter().step_by(per_prompt).map(|admitted| admitted.request().prompt.ids.len()).sum();
        let outline = Arc::new(outline);
        let cancel_token = app.cancel_tokens.issue(id, cancel);
        let mut updates = VecDeque::new();
        let mut entries = Vec::new();
        for (choice, request) in requests.into_iter().enumerate() {
            // Unbounded, so that a client that stops reading never stalls the model. The limits on tokens bound it.
            let (sender, receiver) = mpsc::unbounded_channel();
            let room = app.served.context - request.request().prompt.ids.len();
            updates.push_back(Updates { receiver, counts_prompt: choice % per_prompt == 0, room });
            let relay = Relay {
                sender,
                choice,
                log: log.clone(),
                outline: outline.clone(),
                cancel_token: cancel_token.clone(),
                drafted: false,
            };
            entries.push((request, Box::new(relay) as Box<dyn Client>));
        }
        log.admit(id, prompt, entries.len());
        let Ok(submitted) = app.queue.submit_each(entries) else {
            log.turn_away();
            return Err(queue_full(app.settings.queue));
        };
        if submitted == Submitted::Recalled {
            log.recall();
        }
        Ok(Self {
            submitted,
            usage: Usage { prompt, ..Usage::default() },
            updates,
            notices: Vec::new(),
            seed_claim,
            stopping: app.stopping.clone(),
            cancel_token,
            log,
            _held: held,
        })
    }

    /// Ends the other choices after one has failed, without waiting for the client to read that.
    pub fn abandon(&mut self) {
        self.updates.iter_mut().for_each(|updates| updates.receiver.close());
    }

    pub fn is_done(&self) -> bool {
        self.updates.is_empty()
    }

    /// Call it until it [is done](Self::is_done). No step is lost if the future is dropped.
    pub async fn next(&mut self) -> Result<Step, ApiError> {
        loop {
            match self.next_update().await? {
                Update::Step(step) => return Ok(step),
                Update::Notice(notice) => self.notices.push(notice),
                Update::Finished(result) => {
                    let outcome = result.map_err(|cause| {
                        let mut error = ApiError::internal(cause.to_string());
                        error.is_passing = matches!(cause, EngineError::Model(_) | EngineError::Device(_));
                        failed(&self.log, error, "model_error")
                    })?;
                    return Ok(Step::Finished(Box::new(self.end_choice(outcome))));
                }
            }
        }
    }

    async fn next_update(&mut self) -> Result<Update, ApiError> {
        tokio::select! {
            biased;
            _ = self.stopping.wait_for(|&stop| stop) => {
                let mut error = ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the server is shutting down");
                error.is_passing = true;
                Err(failed(&self.log, error, "shutting_down"))
            }
            () = self.cancel_token.cancelled() => Err(failed(&self.log, ApiError::cancelled(), "cancelled")),
            update = self.updates[0].receiver.recv() => update.ok_or_else(|| ApiError::internal("the model has stopped")),
        }
    }

    fn end_choice(&mut self, outcome: Outcome) -> ChoiceEnd {
        let Updates { counts_prompt, room, .. } = self.updates.pop_front().expect("it has just been heard");
        let Outcome { ids, finish, reasoning_tokens, stats, .. } = outcome;
        self.usage.cached += if counts_prompt { stats.cached_tokens } else { 0 };
        self.usage.completion += ids.len();
        self.usage.reasoning += reasoning_tokens;
        if let Some(prediction) = stats.prediction() {
            self.usage.accepted_prediction += prediction.accepted;
            self.usage.rejected_prediction += prediction.drafted - prediction.accepted;
        }
        if let Some(claim) = self.seed_claim.take_if(|_| self.updates.is_empty()) {
            claim.finish();
        }
        let tokens = ids.len();
        let mut end = ChoiceEnd {
            finish,
            stop_string: None,
            detail: None,
            fills_context: tokens == room,
            is_last: self.is_done(),
            tokens,
            stats,
        };
        for notice in self.notices.drain(..) {
            match notice {
                Notice::StopString(stop) => end.stop_string = Some(stop),
                Notice::Repetition(_) => end.detail = Some(REPETITION),
                _ => {}
            }
        }
        end
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if !self.is_done() {
            self.log.desert();
        }
        let is_unwanted = self.cancel_token.is_cancelled() || self.cancel_token.cancels_on_disconnect();
        if let Some(claim) = self.seed_claim.take().filter(|_| is_unwanted) {
            claim.finish();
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
    outline: Arc<Outline>,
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

    fn notice(&mut self, notice: Notice) {
        self.log.note(&notice, &self.outline);
        self.sender.send(Update::Notice(notice)).ok();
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
