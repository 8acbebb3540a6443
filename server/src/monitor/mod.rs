//! What the server is doing and has done, in figures and never in text: for the log, `/metrics` and `/status`.

mod log;
mod metrics;
mod request_log;
mod running;
mod status;

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use deltafin_engine::{Event, Pass};

use crate::dialect::Endpoint;
use log::Log;
use metrics::Metrics;
pub use metrics::metrics;
use request_log::Record;
pub use request_log::{RequestLog, track};
use running::Running;
pub use status::status;

/// How many passes and requests are remembered.
const RECENT: usize = 24;

pub struct Monitor {
    live: Mutex<Live>,
    metrics: Metrics,
    log: Option<Log>,
    started: Instant,
}

#[derive(Default)]
struct Live {
    /// The oldest first.
    running: Vec<Running>,
    /// Each with the number of requests that shared it.
    passes: VecDeque<(Pass, usize)>,
    requests: VecDeque<Record>,
}

fn phase(pass: &Pass) -> &'static str {
    if pass.is_prompt { "prefill" } else { "decode" }
}

fn remember<T>(recent: &mut VecDeque<T>, newest: T) {
    recent.truncate(RECENT - 1);
    recent.push_front(newest);
}

impl Monitor {
    pub fn new(log: Option<Log>) -> Self {
        Self { live: Mutex::default(), metrics: Metrics::new(), log, started: Instant::now() }
    }

    pub fn with_log() -> std::io::Result<Self> {
        Ok(Self::new(Some(Log::start()?)))
    }

    pub fn flush_log(&self, patience: Duration) {
        self.log.iter().for_each(|log| log.flush(patience));
    }

    fn live(&self) -> MutexGuard<'_, Live> {
        self.live.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn count_pass(&self, pass: &Pass, requests: usize) {
        self.metrics.count_pass(pass);
        remember(&mut self.live().passes, (pass.clone(), requests));
    }

    /// A request runs from the first layer of its first prompt.
    fn hear(&self, record: &Record, choice: usize, event: &Event) {
        let running = &mut self.live().running;
        if let Event::Progress(progress) = event
            && !running.iter().any(|known| known.is(record))
        {
            running.push(Running::new(record, progress));
        }
        running.iter_mut().filter(|known| known.is(record)).for_each(|known| known.hear(record, choice, event));
    }

    fn update(&self, record: &Record, change: impl FnMut(&mut Running)) {
        self.live().running.iter_mut().filter(|known| known.is(record)).for_each(change);
    }

    fn end_turn(&self, record: &Record) {
        self.live().running.retain(|known| !known.is(record));
    }

    fn close(&self, record: Record) {
        self.end_turn(&record);
        self.metrics.count_request(&record);
        if let Some(log) = self.log.as_ref().filter(|_| !record.is_routine()) {
            log.write(&record);
        }
        if Endpoint::at(&record.route).is_some() {
            remember(&mut self.live().requests, record);
        }
    }
}
