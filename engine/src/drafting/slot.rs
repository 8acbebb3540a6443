//! One drafter, of which each running request has a fork.

use std::time::Instant;

use deltafin_drafters::{DraftError, Drafter};
use deltafin_verifier::ModelError;

use crate::DrafterStats;
use crate::error::catch_panic;
use crate::request::Task;

pub struct Slot {
    pub name: String,
    /// Whether it takes no time worth weighing.
    pub is_free: bool,
    /// The most memory that a fork takes.
    pub fork_bytes: u64,
    pub taps: Vec<usize>,
    rows_owner: Option<u64>,
    /// What the next request gets. One that has been used may still know the conversation.
    spare: Option<Box<dyn Drafter>>,
    is_spare_used: bool,
    lent: u64,
    has_failed: bool,
}

/// A request's use of a slot.
pub struct Fork {
    pub drafter: Option<Box<dyn Drafter>>,
    pub stats: DrafterStats,
}

impl Slot {
    pub fn new(name: String, drafter: Box<dyn Drafter>, is_free: bool, fork_bytes: u64) -> Self {
        Self {
            name,
            is_free,
            fork_bytes,
            taps: drafter.taps().to_vec(),
            rows_owner: drafter.rows_owner(),
            spare: Some(drafter),
            is_spare_used: false,
            lent: 0,
            has_failed: false,
        }
    }

    pub fn rows_owner(&self) -> Option<u64> {
        self.rows_owner.filter(|_| !self.has_failed)
    }

    /// Of all its forks.
    pub fn bytes(&self) -> u64 {
        (self.lent + u64::from(self.is_spare_used)).max(1) * self.fork_bytes
    }

    /// What lending one more would add to that.
    pub fn bytes_to_lend(&self) -> u64 {
        if self.is_spare_used || self.lent == 0 { 0 } else { self.fork_bytes }
    }

    pub fn lend(&mut self, fork: &mut Fork, request: &Task) {
        let Some(mut drafter) = self.spare.take() else { return };
        self.spare = drafter.fork();
        self.is_spare_used = false;
        self.lent += 1;
        drafter.begin(&request.prediction);
        drafter.sample_with(request.sampling);
        fork.drafter = Some(drafter);
    }

    pub fn take_back(&mut self, fork: &mut Fork) {
        let Some(drafter) = fork.drafter.take() else { return };
        self.lent -= 1;
        self.spare = Some(drafter).filter(|_| !self.has_failed);
        self.is_spare_used = self.spare.is_some();
    }

    /// Gives the result, and the seconds that it took.
    pub fn call<T>(
        &mut self,
        fork: &mut Fork,
        work: impl FnOnce(&mut dyn Drafter) -> Result<T, DraftError>,
    ) -> Option<(T, f64)> {
        let drafter = fork.drafter.as_deref_mut().filter(|_| !self.has_failed)?;
        let start = Instant::now();
        let result = catch_panic(|| work(drafter)).unwrap_or_else(|panic| Err(DraftError::Unusable(panic.to_string())));
        let seconds = start.elapsed().as_secs_f64();
        fork.stats.seconds += seconds;
        match result {
            Ok(value) => return Some((value, seconds)),
            // Its own weights are in memory, so a failed read is the model's, and may pass.
            Err(DraftError::Model(ModelError::Cancelled | ModelError::Storage(_))) => {}
            Err(error) => {
                tracing::warn!("the drafter {} failed, and is not used any more: {error}", self.name);
                self.has_failed = true;
                self.take_back(fork);
            }
        }
        None
    }
}
