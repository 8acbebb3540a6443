//! What the server is doing and has done, in figures and never in text: for the log, `/metrics` and `/status`.

mod log;
mod metrics;
mod request_log;
mod status;

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use deltafin_engine::{Event, Pass, Progress};

use log::Log;
use metrics::Metrics;
pub use metrics::metrics;
use request_log::Record;
pub use request_log::{RequestLog, track};
pub use status::status;

/// How many passes and requests are remembered.
const RECENT: usize = 24;

pub struct Monitor {
    live: Mutex<Live>,
    metrics: Metrics,
    log: Log,
    started: Instant,
}

#[derive(Default)]
struct Live {
    current: Option<Current>,
    passes: VecDeque<Pass>,
    requests: VecDeque<Record>,
}

/// The request that the model is working on.
struct Current {
    id: String,
    prompt_tokens: usize,
    tokens: usize,
    /// While its prompt is read: since when, how far, and when it got that far.
    reading: Option<(Instant, Progress, Instant)>,
}

fn phase(pass: &Pass) -> &'static str {
    if pass.is_prompt { "prefill" } else { "decode" }
}

fn remember<T>(recent: &mut VecDeque<T>, newest: T) {
    recent.truncate(RECENT - 1);
    recent.push_front(newest);
}

impl Monitor {
    pub fn start() -> std::io::Result<Self> {
        Ok(Self { live: Mutex::default(), metrics: Metrics::new(), log: Log::start()?, started: Instant::now() })
    }

    pub fn flush_log(&self, patience: Duration) {
        self.log.flush(patience);
    }

    fn live(&self) -> MutexGuard<'_, Live> {
        self.live.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn hear(&self, record: &Record, event: &Event) {
        let (mut live, now) = (self.live(), Instant::now());
        let Live { current, passes, .. } = &mut *live;
        let (id, prompt_tokens) = (record.id.as_deref().unwrap_or_default(), record.prompt_tokens());
        let fresh = || Current { id: id.into(), prompt_tokens, tokens: 0, reading: None };
        match (event, current.as_mut().filter(|current| current.id == id)) {
            (&Event::Progress(progress), _) => {
                let current = current.get_or_insert_with(fresh);
                let since = current.reading.filter(|_| progress.done > 0).map_or(now, |(since, ..)| since);
                current.reading = Some((since, progress, now));
            }
            (Event::Token(_), Some(current)) => (current.tokens, current.reading) = (current.tokens + 1, None),
            (Event::Passed(pass), _) => {
                self.metrics.count_pass(pass);
                remember(passes, pass.clone());
            }
            _ => {}
        }
    }

    fn end_turn(&self, record: &Record) {
        self.live().current.take_if(|current| Some(&current.id) == record.id.as_ref());
    }

    fn close(&self, record: Record) {
        self.metrics.count_request(&record);
        if !record.is_routine() {
            self.log.write(&record);
        }
        if record.route.ends_with("/completions") {
            remember(&mut self.live().requests, record);
        }
    }
}
