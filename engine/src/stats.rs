use std::collections::BTreeMap;
use std::time::Instant;

use deltafin_storage::Traffic;
use deltafin_verifier::Model;
use serde::Serialize;

use crate::Pass;

pub(crate) const PREDICTION: &str = "prediction";
const OTHER: &str = "drafting_and_other";

/// The work of reading the prompt, which yields the first token, or of generating the rest. Its times and reads
/// include those of the requests that ran beside it.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Phase {
    pub seconds: f64,
    pub passes: u64,
    /// Distinct (layer, expert) pairs, pass by pass.
    pub experts_needed: u64,
    pub expert_reads: u64,
    pub bytes_read: u64,
    /// With any read under way.
    pub reading_seconds: f64,
    /// The seconds of each stage of its passes.
    pub stages: BTreeMap<&'static str, f64>,
}

#[derive(Clone, Debug, Serialize)]
pub struct DriveStats {
    pub path: String,
    pub bytes_read: u64,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct DrafterStats {
    pub name: String,
    /// Rounds in which it was asked for a draft.
    pub asked: usize,
    /// Its drafts that were verified, and those of them that were right.
    pub drafted: usize,
    pub accepted: usize,
    pub seconds: f64,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Stats {
    pub device: &'static str,
    pub isa: &'static str,
    pub spine: &'static str,
    pub cached_tokens: usize,
    /// Drafts verified, and those of them that were right.
    pub drafted: usize,
    pub accepted: usize,
    pub drafters: Vec<DrafterStats>,
    pub prefill: Phase,
    pub decode: Phase,
    pub drives: Vec<DriveStats>,
}

/// The model's clock and counts at one moment.
pub(crate) struct Stopwatch {
    at: Instant,
    hits: [u64; 2],
    times: Vec<(&'static str, f64)>,
}

impl Stopwatch {
    pub fn start(model: &Model) -> Self {
        Self { at: Instant::now(), hits: model.experts.hits(), times: model.times() }
    }

    fn stages(&self, model: &Model) -> impl Iterator<Item = (&'static str, f64)> {
        model.times().into_iter().zip(&self.times).map(|((stage, now), (_, before))| (stage, now - before))
    }

    /// What has happened since, as a pass of no rows.
    pub fn read(&self, model: &Model) -> Pass {
        let [cache_hits, experts_needed] = [0, 1].map(|count| model.experts.hits()[count] - self.hits[count]);
        let seconds = self.at.elapsed().as_secs_f64();
        let mut stages = Vec::from_iter(self.stages(model));
        stages.push((OTHER, (seconds - stages.iter().map(|(_, spent)| spent).sum::<f64>()).max(0.0)));
        Pass { seconds, stages, experts_needed, cache_hits, ..Pass::empty(false) }
    }
}

impl Pass {
    pub(crate) fn empty(is_prompt: bool) -> Self {
        Self { is_prompt, rows: 0, kept: 0, seconds: 0.0, stages: Vec::new(), experts_needed: 0, cache_hits: 0 }
    }

    /// Adds the time and the experts of another.
    pub(crate) fn add_cost(&mut self, other: &Self) {
        self.seconds += other.seconds;
        self.experts_needed += other.experts_needed;
        self.cache_hits += other.cache_hits;
        self.stages.extend(other.stages.iter().skip(self.stages.len()).map(|&(stage, _)| (stage, 0.0)));
        self.stages.iter_mut().zip(&other.stages).for_each(|(own, other)| own.1 += other.1);
    }

    /// Without the drafters' and the listeners'.
    pub(crate) fn model_seconds(&self) -> f64 {
        self.stages.iter().filter(|(stage, _)| *stage != OTHER).map(|(_, seconds)| seconds).sum()
    }
}

/// The same with the drives' totals.
pub(crate) struct Tally {
    stopwatch: Stopwatch,
    traffic: Traffic,
}

impl Tally {
    pub fn of(model: &Model) -> Self {
        Self { stopwatch: Stopwatch::start(model), traffic: model.experts.traffic() }
    }
}

impl Stats {
    /// Completes a phase with what has happened since its start, and adds its reads to the drives'.
    pub(crate) fn close(&mut self, passes: u64, start: &Tally, model: &Model) -> Phase {
        let before = &start.traffic;
        let after = model.experts.traffic();
        let mut bytes_read = 0;
        for (index, drive) in after.drives.into_iter().enumerate() {
            let bytes = drive.bytes_read - before.drives.get(index).map_or(0, |drive| drive.bytes_read);
            match self.drives.get_mut(index) {
                Some(known) => known.bytes_read += bytes,
                None => self.drives.push(DriveStats { path: drive.path, bytes_read: bytes }),
            }
            bytes_read += bytes;
        }
        Phase {
            seconds: start.stopwatch.at.elapsed().as_secs_f64(),
            experts_needed: after.experts_needed - before.experts_needed,
            expert_reads: after.expert_reads - before.expert_reads,
            bytes_read,
            reading_seconds: after.reading_seconds - before.reading_seconds,
            passes,
            stages: start.stopwatch.stages(model).collect(),
        }
    }

    /// What came of the request's prediction, if it had one.
    pub fn prediction(&self) -> Option<&DrafterStats> {
        self.drafters.iter().find(|drafter| drafter.name == PREDICTION)
    }
}
