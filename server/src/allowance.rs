//! The memory of requests outside the model: their bodies, what parsing makes of them, and what they keep while they wait.

use std::sync::Arc;

use axum::http::StatusCode;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::ApiError;

/// For an engine whose plan has none.
const DEFAULT_BYTES: u64 = 2 << 30;
const UNIT_BYTES: usize = 1 << 10;
/// Of the largest that are allowed.
const LARGE_BODIES_AT_ONCE: usize = 4;

pub type Held = OwnedSemaphorePermit;

/// Each stage has its own, so that no request holds what one ahead of it waits for.
pub struct Pool {
    units: Arc<Semaphore>,
    pub bytes: usize,
}

pub struct Allowance {
    pub ordinary_bodies: Pool,
    pub large_bodies: Pool,
    pub parsing: Pool,
    pub waiting: Pool,
    pub stored_responses: usize,
}

impl Allowance {
    pub fn new(bytes: Option<u64>, max_request_bytes: usize) -> Self {
        let sixteenth = (bytes.unwrap_or(DEFAULT_BYTES) / 16) as usize;
        Self {
            ordinary_bodies: Pool::new(sixteenth),
            large_bodies: Pool::new(max_request_bytes.saturating_mul(LARGE_BODIES_AT_ONCE).min(3 * sixteenth)),
            parsing: Pool::new(9 * sixteenth),
            waiting: Pool::new(2 * sixteenth),
            stored_responses: sixteenth,
        }
    }
}

impl Pool {
    fn new(bytes: usize) -> Self {
        Self { units: Arc::new(Semaphore::new(bytes.div_ceil(UNIT_BYTES))), bytes }
    }

    /// No more than all of it.
    fn units(&self, bytes: usize) -> u32 {
        bytes.min(self.bytes).div_ceil(UNIT_BYTES) as u32
    }

    pub async fn take(&self, bytes: usize) -> Held {
        self.units.clone().acquire_many_owned(self.units(bytes)).await.expect("it is never closed")
    }

    pub fn take_now(&self, bytes: usize) -> Result<Held, ApiError> {
        self.units.clone().try_acquire_many_owned(self.units(bytes)).map_err(|_| {
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, "too many large requests are here at once; try later")
        })
    }

    /// Refuses what it could never hold.
    pub fn check(&self, bytes: usize, doing: &str) -> Result<(), ApiError> {
        if bytes <= self.bytes {
            return Ok(());
        }
        let [needed, allowed] = [bytes.div_ceil(1 << 20), self.bytes >> 20];
        Err(ApiError::too_large(format!(
            "{doing} this body would take {needed} MiB of memory, and the server has {allowed} MiB for that; send less, \
             or raise its `--memory`"
        )))
    }
}
