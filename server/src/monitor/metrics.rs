//! `/metrics`, for Prometheus.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use deltafin_engine::Pass;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use super::Record;
use super::phase;
use super::status::memory_parts;
use crate::app::App;
use crate::error::ApiError;

type By<M, const LABELS: usize = 1> = Family<[(&'static str, String); LABELS], M>;

pub struct Metrics {
    registry: Registry,
    requests: By<Counter, 2>,
    replies: By<Counter>,
    memo_hits: Counter,
    tokens: By<Counter>,
    reply_seconds: Histogram,
    first_token_seconds: Histogram,
    passes: By<Counter>,
    stage_seconds: By<Counter<f64, AtomicU64>>,
    pub(super) drafted: Counter,
    pub(super) accepted: Counter,
    pub(super) experts_needed: Counter,
    pub(super) cache_hits: Counter,
    running: Gauge,
    running_requests: Gauge,
    parallel: Gauge,
    waiting: Gauge,
    drive_bytes: By<Counter>,
    plan_bytes: By<Gauge, 2>,
}

fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

/// From 10 ms to 3 hours.
fn add_durations(registry: &mut Registry, name: &str, help: &str) -> Histogram {
    let histogram = Histogram::new(exponential_buckets(0.01, 4.0, 11));
    registry.register(name, help, histogram.clone());
    histogram
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("deltafin");
        let all = &mut registry;
        Self {
            requests: add(all, "requests", "HTTP requests that have ended"),
            replies: add(all, "replies", "Admitted requests, by how they ended"),
            memo_hits: add(all, "memo_hits", "Replies that were given without the model"),
            tokens: add(all, "tokens", "Tokens of ended requests; the cached are part of the prompt"),
            reply_seconds: add_durations(all, "reply_seconds", "From an admitted request's arrival to its end"),
            first_token_seconds: add_durations(all, "first_token_seconds", "From its arrival to its first token"),
            passes: add(all, "passes", "Passes through the model, each once however many requests shared it"),
            stage_seconds: add(all, "pass_seconds", "The time of those passes"),
            drafted: add(all, "drafts_verified", "Drafted tokens that the model checked"),
            accepted: add(all, "drafts_accepted", "Those that were right"),
            experts_needed: add(all, "experts_needed", "Distinct experts, layer by layer and pass by pass"),
            cache_hits: add(all, "expert_cache_hits", "Those that the cache had"),
            running: add(all, "queue_running", "Whether a request is being served"),
            running_requests: add(all, "queue_running_requests", "Requests that are being served"),
            parallel: add(all, "queue_parallel", "The most that may be"),
            waiting: add(all, "queue_waiting", "Requests that wait"),
            drive_bytes: add(all, "drive_read_bytes", "Weights read, by the drive's number in /status"),
            plan_bytes: add(all, "memory_plan_bytes", "How memory is divided"),
            registry,
        }
    }

    pub fn count_pass(&self, pass: &Pass) {
        self.passes.get_or_create(&[("phase", phase(pass).into())]).inc();
        for &(stage, seconds) in &pass.stages {
            self.stage_seconds.get_or_create(&[("stage", stage.into())]).inc_by(seconds);
        }
        self.experts_needed.inc_by(pass.experts_needed);
        self.cache_hits.inc_by(pass.cache_hits);
    }

    /// Of one request's own rows.
    pub fn count_drafts(&self, pass: &Pass) {
        if !pass.is_prompt {
            self.drafted.inc_by(pass.rows as u64 - 1);
            self.accepted.inc_by(pass.kept as u64 - 1);
        }
    }

    pub fn count_request(&self, record: &Record) {
        self.requests.get_or_create(&[("route", record.route.clone()), ("status", record.status.to_string())]).inc();
        let Some(work) = &record.work else { return };
        self.replies.get_or_create(&[("finish", work.finish.into())]).inc();
        self.memo_hits.inc_by(work.memo.into());
        for (kind, count) in
            [("prompt", work.prompt_tokens), ("cached", work.cached_tokens), ("completion", work.completion_tokens)]
        {
            self.tokens.get_or_create(&[("kind", kind.into())]).inc_by(count as u64);
        }
        self.reply_seconds.observe(record.seconds);
        work.first_token_seconds.inspect(|&seconds| self.first_token_seconds.observe(seconds));
    }
}

pub async fn metrics(State(app): State<Arc<App>>) -> Result<impl IntoResponse, ApiError> {
    let metrics = &app.monitor.metrics;
    let load = app.queue.counts();
    metrics.running.set((load.running > 0).into());
    metrics.running_requests.set(load.running as i64);
    metrics.parallel.set(app.parallel as i64);
    metrics.waiting.set(load.waiting as i64);
    for (number, drive) in app.served.drives.read().into_iter().enumerate() {
        metrics
            .drive_bytes
            .get_or_create(&[("drive", number.to_string())])
            .inner()
            .fetch_max(drive.bytes_read, Relaxed);
    }
    for (place, part, bytes) in memory_parts(&app.served.plan) {
        metrics.plan_bytes.get_or_create(&[("place", place.into()), ("part", part.into())]).set(bytes as i64);
    }
    let mut text = String::new();
    encode(&mut text, &metrics.registry).map_err(|_| ApiError::internal("the metrics could not be written"))?;
    Ok(([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text))
}
