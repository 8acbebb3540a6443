//! `/status`: all that the page shows.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use deltafin_engine::{Pass, Plan};
use serde_json::{Value, json};

use super::{Running, phase};
use crate::app::App;

/// Where, what and how many bytes.
pub fn memory_parts(plan: &Plan) -> Vec<(&'static str, &'static str, u64)> {
    let parts = [
        ("gpu", "trunk", plan.trunk.on_card),
        ("gpu", "expert_cache", plan.expert_cache.card),
        ("gpu", "working", plan.card.as_ref().map_or(0, |card| card.working)),
        ("memory", "trunk", plan.trunk.resident),
        ("memory", "trunk_ring", plan.trunk.ring),
        ("memory", "expert_cache", plan.expert_cache.memory),
        ("memory", "working", plan.working),
        ("memory", "saved_prefixes", plan.state_memory),
        ("drives", "trunk", plan.trunk.streamed),
        ("drives", "experts", plan.all_experts - plan.expert_cache.total()),
    ];
    parts.into_iter().filter(|&(.., bytes)| bytes > 0).collect()
}

fn pass((pass, requests): &(Pass, usize)) -> Value {
    json!({
        "phase": phase(pass),
        "requests": requests,
        "rows": pass.rows,
        "kept": pass.kept,
        "seconds": pass.seconds,
        "stages": BTreeMap::from_iter(pass.stages.iter().copied()),
    })
}

pub async fn status(State(app): State<Arc<App>>) -> Json<Value> {
    let served = &app.served;
    let totals = &app.monitor.metrics;
    let load = app.queue.counts();
    let drives = served.drives.read();
    let live = app.monitor.live();
    let drives = drives
        .iter()
        .map(|drive| json!({"path": drive.path, "bytes_read": drive.bytes_read, "ceiling": drive.best_speed}));
    let memory = memory_parts(&served.plan)
        .into_iter()
        .map(|(place, part, bytes)| json!({"place": place, "part": part, "bytes": bytes}));
    let sampling = json!({"temperature": app.decoding.temperature, "top_p": app.decoding.top_p});
    Json(json!({
        "uptime": app.monitor.started.elapsed().as_secs_f64(),
        "model": {
            "id": app.model_name(),
            "stand_in": served.stand_in,
            "spine": served.spine.name(),
            "context_length": served.context,
            "processors": served.processors,
            "images": served.codec.patch_size().is_ok(),
            "reasoning_effort": served.codec.thinks().then(|| app.settings.reasoning_effort.to_string()),
            "sampling": app.decoding.samples.then_some(sampling),
        },
        "queue": {
            "running": load.running > 0,
            "running_requests": load.running,
            "parallel": app.parallel,
            "waiting": load.waiting,
            "places": app.settings.queue,
        },
        "current": live.running.iter().min_by_key(|running| running.client_left).map(Running::describe),
        "running": Vec::from_iter(live.running.iter().map(Running::describe)),
        "totals": {
            "drafted": totals.drafted.get(),
            "accepted": totals.accepted.get(),
            "experts_needed": totals.experts_needed.get(),
            "cache_hits": totals.cache_hits.get(),
        },
        "drives": Vec::from_iter(drives),
        "memory": Vec::from_iter(memory),
        "passes": Vec::from_iter(live.passes.iter().map(pass)),
        "requests": live.requests,
    }))
}
