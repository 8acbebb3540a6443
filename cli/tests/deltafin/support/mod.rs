//! Runs the binaries and talks to the server.

pub mod apis;
pub mod chats;
pub mod files;
mod http;
pub mod hub;
pub mod images;
pub mod model;
mod program;
pub mod scripted;
mod server;

use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use http::{Answer, CHAT, COMPLETIONS, Http, INFILL, MESSAGES, RESPONSES, assert_fits, joined};
pub use program::{Deltafin, Running};
use serde_json::Value;
pub use server::TestServer;

/// Far beyond any honest wait: it only turns a hang into a failure.
const DEADLINE: Duration = Duration::from_secs(300);

/// A path from the repository's root.
pub fn repo(path: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// A JSON file of the repository.
pub fn golden(path: &str) -> Value {
    serde_json::from_slice(&std::fs::read(repo(path)).unwrap()).unwrap()
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap_or_else(|| panic!("not an array: {list}"))
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("not a string: {value}"))
}

/// `base` with the members of `extra` set.
pub fn with(base: &Value, extra: Value) -> Value {
    let mut merged = base.clone();
    merged.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    merged
}

pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < DEADLINE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A figure of `/metrics`; zero if it isn't there yet.
pub fn metric(all: &str, name: &str) -> f64 {
    let line = all.lines().find_map(|line| line.strip_prefix(&format!("deltafin_{name} ")));
    line.map_or(0.0, |figure| figure.parse().unwrap())
}
