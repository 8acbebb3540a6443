//! Asking the drafters each round, as far as the policy says. None of them can fail a request.

use std::time::Instant;

use deltafin_drafters::{Ask, DraftError, Drafter};
use deltafin_kernels::Buffer;
use deltafin_kv::Sequence;
use deltafin_text::Grammar;
use deltafin_verifier::{Model, ModelError};

use crate::error::catch_panic;
use crate::output::Output;
use crate::policy::{Choice, Effort, Policy};
use crate::stats::PREDICTION;
use crate::{DrafterStats, Request};

/// A drafter at work.
pub struct Slot {
    /// Gone once it has failed.
    drafter: Option<Box<dyn Drafter>>,
    /// Whether it takes no time worth weighing.
    free: bool,
    /// Whether it has nothing to work from in this request.
    idle: bool,
    stats: DrafterStats,
}

impl Slot {
    pub fn new(name: String, drafter: Box<dyn Drafter>, free: bool) -> Self {
        Self { drafter: Some(drafter), free, idle: false, stats: DrafterStats { name, ..DrafterStats::default() } }
    }

    /// Gives the result, and the seconds that it took.
    fn call<T>(&mut self, work: impl FnOnce(&mut dyn Drafter) -> Result<T, DraftError>) -> Option<(T, f64)> {
        let (drafter, start) = (self.drafter.as_deref_mut()?, Instant::now());
        let result = catch_panic(|| work(drafter)).unwrap_or_else(|panic| Err(DraftError::Unusable(panic)));
        let seconds = start.elapsed().as_secs_f64();
        self.stats.seconds += seconds;
        match result {
            Ok(value) => return Some((value, seconds)),
            Err(DraftError::Model(ModelError::Cancelled)) => {}
            Err(error) => {
                tracing::warn!("the drafter {} failed, and is not used any more: {error}", self.stats.name);
                self.drafter = None;
            }
        }
        None
    }
}

pub struct Drafting {
    /// The cheapest first.
    slots: Vec<Slot>,
    policy: Policy,
    widest: usize,
    /// Whose draft is being verified.
    chosen: Option<usize>,
}

impl Drafting {
    pub fn new(slots: Vec<Slot>, widest: usize, fixed_width: Option<usize>) -> Self {
        let widest = fixed_width.unwrap_or(widest);
        Self { policy: Policy::new(slots.len(), fixed_width), slots, widest, chosen: None }
    }

    /// The layers whose running sums every pass must hand out.
    pub fn taps(&self) -> &[usize] {
        let mut taps = self.slots.iter().flat_map(|slot| &slot.drafter).map(|drafter| drafter.taps());
        taps.find(|taps| !taps.is_empty()).unwrap_or_default()
    }

    /// The drafter whose rows a sequence must have.
    pub fn rows_owner(&self) -> Option<u64> {
        self.slots.iter().flat_map(|slot| &slot.drafter).find_map(|drafter| drafter.rows_owner())
    }

    pub fn begin(&mut self, request: &Request) {
        self.policy.begin(request.prompt.grammar != Grammar::Raw);
        for slot in &mut self.slots {
            slot.idle = slot.stats.name == PREDICTION && request.prediction.is_empty();
            slot.stats = DrafterStats { name: std::mem::take(&mut slot.stats.name), ..DrafterStats::default() };
            slot.drafter.iter_mut().for_each(|drafter| drafter.begin(&request.prediction));
        }
    }

    pub fn stats(&self) -> Vec<DrafterStats> {
        self.slots.iter().filter(|slot| !slot.idle).map(|slot| slot.stats.clone()).collect()
    }

    /// The drafts to verify after the anchor.
    pub fn propose(&mut self, model: &Model, sequence: &mut Sequence, output: &Output) -> Vec<u32> {
        let (history, limit) = (output.history(), self.widest.min(output.room() - 1));
        let (mut best, mut drafts) = (Choice::NONE, Vec::new());
        self.chosen = None;
        if !output.forced().is_empty() && !self.slots.is_empty() {
            return output.forced().iter().copied().take(limit).collect();
        }
        for (index, slot) in self.slots.iter_mut().enumerate() {
            let Some(drafter) = slot.drafter.as_ref().filter(|_| limit > 0 && !slot.idle) else { continue };
            if !slot.free && !self.policy.worth_asking(index, best, drafter.backlog(history), output.room()) {
                continue;
            }
            let pays = &|confidence: &[f32], seconds| self.policy.pays(index, confidence, seconds);
            let ask =
                Ask { history, answer: output.answer(), model, sequence, limit, pays, watch: &mut |_| output.go_on() };
            let asked = slot.call(|drafter| Ok((drafter.propose(ask)?, drafter.caught_up_in())));
            let Some(((mut draft, catching_up), seconds)) = asked else { continue };
            slot.stats.asked += 1;
            draft.tokens.truncate(output.possible(&draft.tokens));
            draft.confidence.truncate(draft.tokens.len());
            let choice = self.policy.weigh(index, &draft, history.len(), best, Effort { seconds, catching_up });
            if self.policy.score(choice) > self.policy.score(best) {
                draft.tokens.truncate(choice.drafts);
                (best, drafts, self.chosen) = (choice, draft.tokens, Some(index));
            }
        }
        drafts
    }

    /// Tells the drafters of a pass whose first `kept` rows have been committed.
    pub fn observe(&mut self, model: &Model, sequence: &mut Sequence, taps: &[Buffer], kept: usize) {
        for slot in &mut self.slots {
            slot.call(|drafter| drafter.observe(model, sequence, taps, kept));
        }
    }

    /// Readies a sequence for saving.
    pub fn settle(&mut self, model: &Model, sequence: &mut Sequence) {
        for slot in &mut self.slots {
            slot.call(|drafter| drafter.settle(model, sequence));
        }
    }

    pub fn prompt_passed(&mut self, rows: usize, seconds: f64) {
        self.policy.prompt_passed(rows, seconds);
    }

    /// Ends a round whose pass of `rows` rows took `seconds`.
    pub fn passed(&mut self, rows: usize, kept: usize, seconds: f64, history: &[u32]) {
        self.policy.passed(rows, seconds, kept, history);
        if let Some(slot) = self.chosen.map(|index| &mut self.slots[index]) {
            slot.stats.drafted += rows - 1;
            slot.stats.accepted += kept - 1;
        }
    }
}
