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

/// The most reads that a drive has in flight.
pub const DEEPEST: usize = 16;
/// Reads beyond those that it works on at once: one that waits its turn, and one to find out if it could take more.
const SPARE_DEPTH: f64 = 2.0;
/// What is left of the best read's speed after each that found the drive idle, so that luck is forgotten.
const LONE_DECAY: f64 = 0.995;
/// Smaller reads show the latency and not the speed.
const TELLING_BYTES: u64 = 512 << 10;

pub struct DriveStats {
    pub reads: usize,
    pub in_flight: u64,
    pub bytes_read: u64,
    /// The best speed that it has kept up, or the one that was given.
    pub best: f64,
    /// The best speed of any one read.
    lone_speed: f64,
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
            lone_speed: 0.0,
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

    /// How many large reads keep it busy. A folder may be an array, which serves many at once, each at a part of its speed.
    pub fn depth(&self) -> usize {
        let at_once = if self.lone_speed > 0.0 { self.speed() / self.lone_speed } else { 1.0 };
        ((at_once.max(1.0) + SPARE_DEPTH).round() as usize).min(DEEPEST)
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
        if self.reads == 0 && bytes >= TELLING_BYTES {
            self.lone_speed *= LONE_DECAY;
        }
        (self.reads, self.in_flight) = (self.reads + 1, self.in_flight + bytes);
    }

    /// `took` is `None` if the read failed.
    pub fn end(&mut self, bytes: u64, took: Option<Duration>) {
        (self.reads, self.in_flight, self.last_read) = (self.reads - 1, self.in_flight - bytes, self.updated);
        self.moved = (self.moved - bytes as f64).max(0.0);
        let seconds = std::mem::take(&mut self.unrecorded);
        if let Some(took) = took {
            if bytes >= TELLING_BYTES {
                self.lone_speed = self.lone_speed.max(bytes as f64 / took.as_secs_f64().max(1e-6));
            }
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
