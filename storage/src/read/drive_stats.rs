//! A drive's speed and health, as its reads show them.

use std::time::{Duration, Instant};

/// Until a drive has shown its own, or one is given.
const FIRST_GUESS: f64 = 1e9;
const GUESS_SECONDS: f64 = 0.002;
/// The seconds of reading after which an old sample has faded to 1/e.
const MEMORY_SECONDS: f64 = 1.0;
/// Failures in a row after which a drive is rested, for longer with each further one.
pub const STRIKES: u32 = 3;
const FIRST_REST: Duration = Duration::from_secs(5);
/// A drive that has been idle this long gets a read even if it seems too slow, as it may no longer be.
const RETRIAL: Duration = Duration::from_secs(2);
/// A trial holds a layer up, so a slow drive waits this many times what its last read took.
const TRIAL_SPACING: u32 = 100;

pub struct DriveStats {
    pub reads: usize,
    pub in_flight: u64,
    pub bytes_read: u64,
    /// The best speed that it has kept up, or the one that was given.
    pub best: f64,
    /// What the reads in flight have probably moved so far.
    moved: f64,
    recent_bytes: f64,
    recent_seconds: f64,
    /// Spent reading since the last read ended.
    unrecorded: f64,
    updated: Instant,
    last_read: Instant,
    last_took: Duration,
    strikes: u32,
    rests_until: Instant,
}

impl DriveStats {
    pub fn new(speed: Option<f64>, now: Instant) -> Self {
        let recent_bytes = speed.unwrap_or(FIRST_GUESS) * GUESS_SECONDS;
        Self {
            reads: 0,
            in_flight: 0,
            bytes_read: 0,
            best: speed.unwrap_or(0.0),
            moved: 0.0,
            recent_bytes,
            recent_seconds: GUESS_SECONDS,
            unrecorded: 0.0,
            updated: now,
            last_read: now,
            last_took: Duration::ZERO,
            strikes: 0,
            rests_until: now,
        }
    }

    /// Bytes a second, while it has anything to read.
    pub fn speed(&self) -> f64 {
        self.recent_bytes / self.recent_seconds
    }

    pub fn backlog(&self) -> f64 {
        self.in_flight as f64 - self.moved
    }

    pub fn is_resting(&self) -> bool {
        self.updated < self.rests_until
    }

    pub fn is_due_a_trial(&self) -> bool {
        self.reads == 0 && self.updated - self.last_read > RETRIAL.max(TRIAL_SPACING * self.last_took)
    }

    /// Comes before any other call at this time.
    pub fn advance(&mut self, now: Instant) {
        let elapsed = if self.reads > 0 { (now - self.updated).as_secs_f64() } else { 0.0 };
        self.moved = (self.moved + elapsed * self.speed()).min(self.in_flight as f64);
        (self.unrecorded, self.updated) = (self.unrecorded + elapsed, now);
    }

    pub fn begin(&mut self, bytes: u64) {
        (self.reads, self.in_flight) = (self.reads + 1, self.in_flight + bytes);
    }

    pub fn end(&mut self, bytes: u64, arrived: bool) {
        (self.reads, self.in_flight, self.last_read) = (self.reads - 1, self.in_flight - bytes, self.updated);
        self.moved = (self.moved - bytes as f64).max(0.0);
        let seconds = std::mem::take(&mut self.unrecorded);
        if arrived {
            self.last_took = Duration::from_secs_f64(seconds);
            let left = (-seconds / MEMORY_SECONDS).exp();
            self.recent_bytes = self.recent_bytes * left + bytes as f64;
            self.recent_seconds = self.recent_seconds * left + seconds;
            if self.recent_seconds > 10.0 * GUESS_SECONDS {
                self.best = self.best.max(self.speed());
            }
            self.bytes_read += bytes;
        }
    }

    pub fn forgive(&mut self) {
        self.strikes = 0;
    }

    pub fn strike(&mut self, count: u32) {
        if !self.is_resting() {
            self.strikes = (self.strikes + 1).max(count);
            if let Some(further) = self.strikes.checked_sub(STRIKES) {
                self.rests_until = self.updated + FIRST_REST * (1 << further.min(6));
            }
        }
    }
}
