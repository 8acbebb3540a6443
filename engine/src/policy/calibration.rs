//! From a drafter's own confidence to how often such drafts have been right.

use serde::{Deserialize, Serialize};

/// Bins are equal steps of the log-odds, since 0.98 and 0.995 call for very different widths.
const BINS: usize = 14;
const BINS_PER_LOG_ODDS: f32 = 1.5;
const BINS_BELOW_EVEN: f32 = 4.0;
const SUREST: f32 = 0.998;
/// What is left of a bin's evidence after each further outcome.
const DECAY: f32 = 0.997;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Bin {
    trials: f32,
    /// Right drafts, less those that the drafter expected.
    excess: f32,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Calibration([Bin; BINS]);

fn place(raw: f32) -> (usize, f32) {
    let raw = raw.clamp(1.0 - SUREST, SUREST);
    let bin = (raw / (1.0 - raw)).ln() * BINS_PER_LOG_ODDS + BINS_BELOW_EVEN;
    ((bin as usize).min(BINS - 1), raw)
}

impl Calibration {
    pub fn chance(&self, raw: f32) -> f64 {
        let (bin, raw) = place(raw);
        // The drafter's word counts as some trials, and fades like them. A few misses outweigh it, but a run of luck
        // must be longer than two of the runs that it expects: one easy text says little of the next.
        let Bin { trials, excess } = self.0[bin];
        let word = if excess > 0.0 { 2.0 / (1.0 - raw) } else { (1.0 / (raw * (1.0 - raw))).min(20.0) };
        let prior = word * (1.0 - trials * (1.0 - DECAY));
        f64::from((raw + excess / (trials + prior)).clamp(0.0, SUREST))
    }

    /// Only for a draft whose predecessors were all right.
    pub fn record(&mut self, raw: f32, right: bool) {
        let (bin, raw) = place(raw);
        let Bin { trials, excess } = self.0[bin];
        self.0[bin] = Bin { trials: trials * DECAY + 1.0, excess: excess * DECAY + f32::from(right) - raw };
    }
}
