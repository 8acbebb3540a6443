//! A request that the model is working on.

use std::collections::BTreeMap;
use std::time::Instant;

use deltafin_engine::{Event, Progress};
use serde_json::{Value, json};

use super::Record;

/// One prompt's progress, when it was first heard of and last.
struct Reading {
    first: (Instant, u64),
    last: (Instant, Progress),
}

impl Reading {
    fn seconds_left(&self) -> Option<f64> {
        let (since, done_before) = self.first;
        let (at, Progress { done, total, .. }) = self.last;
        let pace = (done > done_before).then(|| (at - since).as_secs_f64() / (done - done_before) as f64)?;
        Some((pace * (total - done) as f64 - at.elapsed().as_secs_f64()).max(0.0))
    }
}

pub struct Running {
    id: String,
    prompt_tokens: usize,
    tokens: usize,
    replayed_tokens: usize,
    cached_tokens: Option<usize>,
    /// When the first token that was not replayed came.
    writing_since: Option<Instant>,
    tokens_per_second: Option<f64>,
    /// By choice.
    reading: BTreeMap<usize, Reading>,
    pub client_left: bool,
}

/// From a request's first progress. Several choices start at different times, so theirs is known only at the end.
fn cached_tokens(record: &Record, progress: &Progress) -> Option<usize> {
    let work = record.work.as_ref().filter(|work| work.choices == 1)?;
    let unread = progress.total as usize / progress.layers.max(1);
    let saved = (work.prompt_tokens + work.replayed_tokens).saturating_sub(unread);
    Some(saved.min(work.prompt_tokens))
}

impl Running {
    pub fn new(record: &Record, progress: &Progress) -> Self {
        Self {
            id: record.id.clone().unwrap_or_default(),
            prompt_tokens: record.prompt_tokens(),
            tokens: 0,
            replayed_tokens: 0,
            cached_tokens: cached_tokens(record, progress),
            writing_since: None,
            tokens_per_second: None,
            reading: BTreeMap::new(),
            client_left: false,
        }
    }

    pub fn is(&self, record: &Record) -> bool {
        record.id.as_ref() == Some(&self.id)
    }

    pub fn hear(&mut self, record: &Record, choice: usize, event: &Event) {
        self.tokens = record.work.as_ref().map_or(0, |work| work.completion_tokens);
        self.replayed_tokens = record.work.as_ref().map_or(0, |work| work.replayed_tokens);
        let &Event::Progress(progress) = event else {
            self.time_token();
            return self.end_prompt(choice);
        };
        let now = Instant::now();
        let known = self.reading.get(&choice).filter(|known| known.last.1.done <= progress.done);
        let first = known.map_or((now, progress.done), |known| known.first);
        self.reading.insert(choice, Reading { first, last: (now, progress) });
    }

    /// The prompt's pass yields the first token, so the clock starts there.
    fn time_token(&mut self) {
        let Some(after_first) = (self.tokens - self.replayed_tokens).checked_sub(1) else { return };
        let seconds = self.writing_since.get_or_insert_with(Instant::now).elapsed().as_secs_f64();
        self.tokens_per_second = (after_first > 0).then(|| after_first as f64 / seconds);
    }

    pub fn end_prompt(&mut self, choice: usize) {
        self.reading.remove(&choice);
    }

    pub fn describe(&self) -> Value {
        let progress = || self.reading.values().map(|reading| reading.last.1);
        let prompt = progress().min_by_key(|progress| progress.layer).map(|hindmost| {
            let done = progress().map(|one| one.done).sum::<u64>() as f64
                / progress().map(|one| one.total).sum::<u64>() as f64;
            let left = self.reading.values().filter_map(Reading::seconds_left).reduce(f64::max);
            json!({"done": done, "layer": hindmost.layer, "layers": hindmost.layers, "seconds_left": left})
        });
        json!({
            "id": self.id,
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens,
            "completion_tokens": self.tokens,
            "replayed_tokens": self.replayed_tokens,
            "tokens_per_second": self.tokens_per_second,
            "prompt": prompt,
            "client_left": self.client_left,
        })
    }
}
