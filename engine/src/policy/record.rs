//! What has been learned of one drafter, for one kind of prompt.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::Choice;
use super::calibration::Calibration;

const REMEMBERED: usize = 32;
/// What is left of a remembered draft's weight a round later, and at least after any number of rounds without a new one.
const DECAY: f64 = 0.98;
const LEAST_LEFT: f64 = 0.7;
/// Standard errors of the benefit of the doubt.
const OPTIMISM: f64 = 0.7;

/// A past draft, which is priced anew each round: what didn't pay at the old costs may pay at today's.
#[derive(Serialize, Deserialize)]
pub struct Remembered {
    pub confidence: Vec<f32>,
    /// The best that cheaper drafters offered in that round.
    pub rival: Choice,
    /// Zero for the stranger's.
    seconds: f64,
    weight: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    pub calibration: Calibration,
    drafts: VecDeque<Remembered>,
    /// The usual time of a proposal; zero before the first.
    pub seconds: f64,
    /// Seconds saved up for asking it while it is out of favour.
    pub allowance: f64,
    pub is_on_trial: bool,
    pub rounds_unasked: i32,
    /// How far above no draft the cheaper drafters usually score.
    pub usual_lead: f64,
}

impl Default for Record {
    /// A stranger is taken for a fair drafter.
    fn default() -> Self {
        let drafts = [Remembered { confidence: vec![0.75; 7], rival: Choice::NONE, seconds: 0.0, weight: 3.0 }].into();
        Self {
            calibration: Calibration::default(),
            drafts,
            seconds: 0.0,
            allowance: 0.0,
            is_on_trial: false,
            rounds_unasked: 0,
            usual_lead: 0.0,
        }
    }
}

impl Record {
    /// The mean of a figure over its drafts, plus a doubt that grows while it isn't asked. Without that, a run of bad
    /// luck would be the end of a good drafter.
    pub fn hoped_mean(&self, figure: impl Fn(&Remembered) -> f64) -> f64 {
        let (mut weight, mut sum, mut squares) = (0.0, 0.0, 0.0);
        for draft in &self.drafts {
            let value = figure(draft);
            (weight, sum, squares) =
                (weight + draft.weight, sum + draft.weight * value, squares + draft.weight * value * value);
        }
        let (mean, evidence) = (sum / weight, (weight * DECAY.powi(self.rounds_unasked)).max(1.0));
        mean + OPTIMISM * ((squares / weight - mean * mean).max(0.0) / evidence).sqrt()
    }

    pub fn remember(&mut self, confidence: &[f32], rival: Choice, seconds: f64) {
        let left = DECAY.powi(std::mem::take(&mut self.rounds_unasked)).max(LEAST_LEFT);
        self.drafts.iter_mut().for_each(|draft| draft.weight *= left);
        self.drafts.truncate(REMEMBERED - 1);
        self.drafts.push_front(Remembered { confidence: confidence.to_vec(), rival, seconds, weight: 1.0 });
        // Weighed as the gains are, or a long draft's cost would be forgotten before its gain.
        let timed = || self.drafts.iter().filter(|draft| draft.seconds > 0.0);
        let weight: f64 = timed().map(|draft| draft.weight).sum();
        self.seconds = timed().map(|draft| draft.weight / weight * draft.seconds).sum();
    }
}
