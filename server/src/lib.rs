//! The HTTP server. Async code stops here: [`Server`] is started and stopped from plain threads.
//!
//! A body is checked and tokenised in `request`, waits and runs as a `job`, and leaves through `response`. Each
//! API is a `dialect`, which reads its own body and encodes the one stream of steps.

mod access;
mod allowance;
mod app;
mod batch;
mod cancel;
mod connections;
mod dialect;
mod error;
mod info;
mod intake;
mod job;
mod lifecycle;
mod mirror;
mod monitor;
mod page;
mod request;
mod response;
mod routes;
mod settings;

pub use access::{ApiKey, Origin};
pub use batch::{Batch, BatchAnswer};
pub use lifecycle::{Loading, Server};
pub use mirror::mirror;
pub use settings::{Decoding, Settings, Timings};

/// Said wherever the built-in model is in use.
pub const STAND_IN_NOTICE: &str =
    "k3-mini is a tiny stand-in, not Kimi K3: it has K3's architecture but knows only small talk and a little Python";
