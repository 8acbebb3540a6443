//! One request's figures, from its arrival until both its client and the model have let go of it.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use axum::extract::{MatchedPath, Request, State};
use axum::middleware::Next;
use axum::response::Response;
use deltafin_engine::{EngineError, Event, Notice, Outcome};
use deltafin_text::Outline;
use serde::Serialize;

use super::Monitor;
use crate::app::{App, unix_seconds};
use crate::error::ApiError;
use crate::job::REPETITION;

#[derive(Clone, Default, Serialize)]
pub struct Record {
    pub time: u64,
    /// The route's pattern, as the path itself is the client's text.
    pub route: String,
    /// 499 if the client left before it was sent.
    pub status: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<&'static str>,
    /// Why the model failed it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    pub seconds: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    #[serde(flatten)]
    pub work: Option<Work>,
}

#[derive(Clone, Default, Serialize)]
pub struct Work {
    pub finish: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finish_detail: Option<&'static str>,
    pub memo: bool,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    /// About how many were read although a recent request had them, if that is many.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reread_tokens: Option<usize>,
    /// The part of the request in which the two first differ.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_difference: Option<String>,
    pub completion_tokens: usize,
    /// Those of them that an earlier attempt had written, and that took no time.
    pub replayed_tokens: usize,
    pub drafted: usize,
    pub accepted: usize,
    pub queued_seconds: Option<f64>,
    pub first_token_seconds: Option<f64>,
    pub decode_seconds: f64,
    #[serde(skip)]
    pub choices: usize,
    #[serde(skip)]
    finished: usize,
    /// The choices that the model has begun to read. Any token before that is replayed.
    #[serde(skip)]
    begun: BTreeSet<usize>,
}

impl Record {
    pub fn prompt_tokens(&self) -> usize {
        self.work.as_ref().map_or(0, |work| work.prompt_tokens)
    }

    /// Pages and monitors ask for these all day.
    pub fn is_routine(&self) -> bool {
        self.status == 200 && ["/health", "/status", "/metrics"].contains(&&*self.route)
    }
}

pub struct RequestLog {
    monitor: Arc<Monitor>,
    start: Instant,
    record: Mutex<Record>,
}

pub async fn track(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
    let log = RequestLog::new(&app, request.extensions().get::<MatchedPath>().map_or("other", MatchedPath::as_str));
    request.extensions_mut().insert(log.clone());
    let response = next.run(request).await;
    let mut record = log.record();
    record.status = response.status().as_u16();
    record.code = record.code.or(response.extensions().get().and_then(|error: &ApiError| error.code));
    drop(record);
    response
}

fn rounded(seconds: f64) -> f64 {
    (seconds * 1e4).round() / 1e4
}

impl RequestLog {
    pub fn new(app: &App, route: &str) -> Arc<Self> {
        let record = Record { time: unix_seconds(), route: route.into(), status: 499, ..Record::default() };
        Arc::new(Self { monitor: app.monitor.clone(), start: Instant::now(), record: Mutex::new(record) })
    }

    fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn age(&self) -> f64 {
        rounded(self.start.elapsed().as_secs_f64())
    }

    /// It counts as cancelled until the model says otherwise.
    pub fn admit(&self, id: &str, prompt_tokens: usize, choices: usize) {
        let mut record = self.record();
        record.id = Some(id.into());
        record.work = Some(Work { finish: "cancelled", prompt_tokens, choices, ..Work::default() });
    }

    /// Its client is no longer listening.
    pub fn desert(&self) {
        self.monitor.update(&self.record(), |running| running.client_left = true);
    }

    pub fn turn_away(&self) {
        self.record().work = None;
    }

    /// For an error that may come after the status.
    pub fn fail(&self, code: &'static str) {
        self.record().code = Some(code);
    }

    pub fn recall(&self) {
        self.record().work.iter_mut().for_each(|work| work.memo = true);
    }

    pub fn hear(&self, choice: usize, event: &Event) {
        let mut record = self.record();
        match (event, &mut record.work) {
            (Event::Progress(_), Some(work)) => {
                work.queued_seconds.get_or_insert_with(|| self.age());
                work.begun.insert(choice);
            }
            (Event::Token(_), Some(work)) => {
                work.first_token_seconds.get_or_insert_with(|| self.age());
                work.completion_tokens += 1;
                work.replayed_tokens += usize::from(!work.begun.contains(&choice));
            }
            (Event::Passed(pass), _) => return self.monitor.metrics.count_drafts(pass),
            _ => return,
        }
        self.monitor.hear(&record, choice, event);
    }

    pub fn note(&self, notice: &Notice, outline: &Outline) {
        let mut record = self.record();
        match (notice, &mut record.work) {
            (Notice::Reread { tokens, parted_at, .. }, Some(work)) => {
                *work.reread_tokens.get_or_insert(0) += tokens;
                let part = |at| outline.part_at(at).map_or_else(|| format!("token {at}"), String::from);
                work.first_difference = work.first_difference.take().or(parted_at.map(part));
            }
            (Notice::Repetition(_), Some(work)) => work.finish_detail = Some(REPETITION),
            _ => {}
        }
    }

    pub fn finish(&self, choice: usize, result: &Result<Outcome, EngineError>) {
        let mut record = self.record();
        let error = result.as_ref().err().map(|error| match error {
            // These may quote the request.
            EngineError::Panicked(_) => "an internal error".into(),
            EngineError::Text(_) => "its text or its format could not be handled".into(),
            other => other.to_string(),
        });
        record.error = record.error.take().or(error);
        let has_failed = record.error.is_some();
        let Some(work) = &mut record.work else { return };
        work.finished += 1;
        let is_last = work.finished == work.choices;
        if let Ok(Outcome { stats, finish, .. }) = result {
            work.finish = if is_last { finish.name() } else { work.finish };
            work.cached_tokens += stats.cached_tokens;
            work.drafted += stats.drafted;
            work.accepted += stats.accepted;
            // Several choices are written at the same time, so their seconds don't add up.
            let since_first_token = work.first_token_seconds.map_or(0.0, |first| self.age() - first);
            work.decode_seconds = rounded(if work.choices == 1 { stats.decode.seconds } else { since_first_token });
        }
        if has_failed {
            work.finish = "error";
        }
        match is_last {
            true => self.monitor.end_turn(&record),
            false => self.monitor.update(&record, |running| running.end_prompt(choice)),
        }
    }
}

impl Drop for RequestLog {
    fn drop(&mut self) {
        let record = std::mem::take(&mut *self.record());
        self.monitor.close(Record { seconds: self.age(), ..record });
    }
}
