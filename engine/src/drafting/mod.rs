//! Asking the drafters each round, as far as the policy says. None of them can fail a request.

mod slot;

use std::path::Path;

use deltafin_drafters::Ask;
use deltafin_kv::{Sequence, Tile};
use deltafin_text::Grammar;
use deltafin_verifier::Model;

use crate::output::Output;
use crate::policy::{Choice, Effort, Policy, PolicyFile, RequestState};
use crate::request::Task;
use crate::stats::PREDICTION;
use crate::{DrafterStats, Request};
use slot::Fork;
pub use slot::Slot;

/// What all requests share: the drafters' weights, and what the policy has learned.
pub struct Drafting {
    /// The cheapest first.
    slots: Vec<Slot>,
    pub policy: Policy,
    file: Option<PolicyFile>,
    pub widest: usize,
}

/// One request's drafters.
pub struct Drafters {
    /// By slot. `None` for a drafter that has nothing to work from.
    forks: Vec<Option<Fork>>,
    policy: RequestState,
    /// Whose draft is being verified.
    chosen: Option<usize>,
}

impl Drafters {
    pub fn stats(&self) -> Vec<DrafterStats> {
        self.forks.iter().flatten().map(|fork| fork.stats.clone()).collect()
    }
}

/// A request's place in a pass.
#[derive(Clone, Copy)]
pub struct Room {
    pub drafts: usize,
    pub other_rows: usize,
}

impl Drafting {
    pub fn new(slots: Vec<Slot>, widest: usize, fixed_width: Option<usize>) -> Self {
        Self { policy: Policy::new(slots.len(), fixed_width), file: None, slots, widest: fixed_width.unwrap_or(widest) }
    }

    /// Takes up what earlier runs learned with these drafters and this `setup`, and adds to it.
    pub fn remember_in(&mut self, root: &Path, setup: &str) {
        let drafters = Vec::from_iter(self.slots.iter().map(|slot| (&slot.name, slot.rows_owner())));
        let file = PolicyFile::new(root, blake3::hash(format!("{setup} {drafters:?}").as_bytes()));
        file.load_into(&mut self.policy);
        self.file = Some(file).filter(|_| !self.slots.is_empty());
    }

    pub fn save(&mut self, is_last: bool) {
        self.file.iter_mut().for_each(|file| file.save(&self.policy, is_last));
    }

    /// The layers whose running sums every pass must hand out.
    pub fn taps(&self) -> &[usize] {
        self.slots.iter().map(|slot| &slot.taps[..]).find(|taps| !taps.is_empty()).unwrap_or_default()
    }

    /// The drafter whose rows a sequence must have.
    pub fn rows_owner(&self) -> Option<u64> {
        self.slots.iter().find_map(Slot::rows_owner)
    }

    /// Of all requests' forks.
    pub fn bytes(&self) -> u64 {
        self.slots.iter().map(Slot::bytes).sum()
    }

    pub fn begin(&mut self, request: &Request, is_alone: bool) -> Drafters {
        let fork = |slot: &Slot| {
            let stats = DrafterStats { name: slot.name.clone(), ..DrafterStats::default() };
            (slot.name != PREDICTION || !request.prediction.is_empty()).then_some(Fork { drafter: None, stats })
        };
        let policy = self.policy.begin(request.prompt.grammar != Grammar::Raw, is_alone);
        Drafters { forks: self.slots.iter().map(fork).collect(), policy, chosen: None }
    }

    fn each<'a>(&'a mut self, drafters: &'a mut Drafters) -> impl Iterator<Item = (&'a mut Slot, &'a mut Fork)> {
        self.slots.iter_mut().zip(&mut drafters.forks).filter_map(|(slot, fork)| Some((slot, fork.as_mut()?)))
    }

    /// Gives a request the forks that it lacks, as far as their bytes `fit`. One that reads the model's passes can't
    /// join later, so it is always given.
    pub fn equip(&mut self, drafters: &mut Drafters, request: &Task, fit: impl Fn(u64) -> bool) {
        let mut bytes = 0;
        for (slot, fork) in self.each(drafters).filter(|(_, fork)| fork.drafter.is_none()) {
            let more = slot.bytes_to_lend();
            if more == 0 || !slot.taps.is_empty() || fit(bytes + more) {
                slot.lend(fork, request);
                bytes += more;
            }
        }
    }

    pub fn release(&mut self, drafters: &mut Drafters) {
        self.each(drafters).for_each(|(slot, fork)| slot.take_back(fork));
    }

    /// The drafts to verify after the anchor.
    pub fn propose(
        &mut self,
        drafters: &mut Drafters,
        model: &Model,
        sequence: &mut Sequence,
        output: &Output,
        room: Room,
    ) -> Vec<u32> {
        let history = output.history();
        let limit = room.drafts.min(output.room() - 1);
        drafters.chosen = None;
        if limit == 0 || !output.forced().is_empty() && !self.slots.is_empty() {
            return output.forced().iter().copied().take(limit).collect();
        }
        self.policy.turn_to(&drafters.policy, room.other_rows);
        let mut best = Choice::NONE;
        let mut drafts = Vec::new();
        for (index, (slot, fork)) in self.slots.iter_mut().zip(&mut drafters.forks).enumerate() {
            let Some(fork) = fork else { continue };
            let Some(drafter) = &fork.drafter else { continue };
            if !slot.is_free && !self.policy.worth_asking(index, best, drafter.backlog(history), output.room()) {
                continue;
            }
            let pays = &|confidence: &[f32], seconds| self.policy.pays(index, confidence, seconds);
            let ask =
                Ask { history, answer: output.answer(), model, sequence, limit, pays, watch: &mut |_| output.go_on() };
            let asked = slot.call(fork, |drafter| Ok((drafter.propose(ask)?, drafter.caught_up_in())));
            let Some(((mut draft, catching_up), seconds)) = asked else { continue };
            fork.stats.asked += 1;
            draft.tokens.truncate(output.possible(&draft.tokens));
            draft.confidence.truncate(draft.tokens.len());
            let effort = Effort { seconds, catching_up };
            let choice = self.policy.weigh(&mut drafters.policy, index, &draft, history.len(), best, effort);
            if self.policy.score(choice) > self.policy.score(best) {
                draft.tokens.truncate(choice.drafts);
                best = choice;
                drafts = draft.tokens;
                drafters.chosen = Some(index);
            }
        }
        drafts
    }

    /// Tells the drafters of a pass whose first `kept` rows have been committed.
    pub fn observe(
        &mut self,
        drafters: &mut Drafters,
        model: &Model,
        sequence: &mut Sequence,
        tiles: Vec<Tile>,
        kept: usize,
    ) {
        for tile in tiles {
            let end = tile.rows.end.min(kept);
            for (slot, fork) in self.each(drafters).filter(|(slot, _)| !slot.taps.is_empty()) {
                slot.call(fork, |drafter| {
                    drafter.observe_tile(model, sequence, &model.taps(&tile)?, end - tile.rows.start, kept - end)
                });
            }
        }
    }

    /// Readies a sequence for saving.
    pub fn settle(&mut self, drafters: &mut Drafters, model: &Model, sequence: &mut Sequence) {
        for (slot, fork) in self.each(drafters) {
            slot.call(fork, |drafter| drafter.settle(model, sequence));
        }
    }

    /// Ends a request's round of `rows` rows, which had `seconds` of the pass.
    pub fn round_ended(&mut self, drafters: &mut Drafters, rows: usize, kept: usize, seconds: f64, history: &[u32]) {
        self.policy.round_ended(&mut drafters.policy, seconds, kept, history);
        if let Some(fork) = drafters.chosen.and_then(|index| drafters.forks[index].as_mut()) {
            fork.stats.drafted += rows - 1;
            fork.stats.accepted += kept - 1;
        }
    }
}
