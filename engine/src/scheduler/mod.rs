//! Which layer runs next, and for which segments. It sees counts and seconds, and no model.
//!
//! Segments that go through the layers together are a *cohort*: all the decoding requests, or prompts of like size at
//! one layer. Cohorts get about equal shares of the time, by fair queueing: the one that will have had least after its next
//! layer is due. So a long prompt waits between its layers while the others have as long as such a layer takes.

mod cohort;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use cohort::{Cohort, cohorts};

/// The weight of the last step in a cohort's usual time for a layer.
const SMOOTHING: f64 = 0.3;
/// The share of a pass by which a cohort may go early or late, if that lets it share layers or saves a jump.
const SLACK: f64 = 0.25;
/// One that is heavier than the leader may be later. With going early that makes more than a whole pass, so a pass that
/// is under way comes by its layer in time.
const PATIENCE_OF_HEAVIER: f64 = 0.9;
/// Decoding's time counts this much more than a prompt's, whose client has seen nothing yet.
const DECODE_WEIGHT: f64 = 1.15;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Decode,
    Prompt,
    /// A prompt that nobody waits for. It runs only when nothing else can.
    Background,
}

/// A segment that is ready for its next layer. The head counts as the layer after the last.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub id: u64,
    /// Prompts of one group are never parted once they are at the same layer.
    pub group: u64,
    pub kind: Kind,
    pub layer: usize,
    pub rows: usize,
}

#[derive(Debug)]
pub struct Step {
    pub layer: usize,
    cohorts: Vec<Cohort>,
}

impl Step {
    pub fn ids(&self) -> impl Iterator<Item = u64> {
        self.cohorts.iter().flat_map(|cohort| &cohort.ids).copied()
    }
}

/// The decoding requests have one account between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Owner {
    Decoders,
    Prompt(u64),
}

#[derive(Clone, Copy, Debug, Default)]
struct Account {
    /// The seconds that it has had. A newcomer starts level with those that are running.
    served: f64,
    /// Unknown until it has taken one.
    layer_seconds: Option<f64>,
}

pub struct Scheduler {
    layers: usize,
    accounts: HashMap<Owner, Account>,
    /// The steps for which each prompt has let others catch up.
    waited: HashMap<u64, usize>,
    /// Whose turn the last step was.
    leader: Option<Owner>,
    /// What that one had had before the step. Newcomers start no lower, or a stream of them would starve the rest.
    clock: f64,
    seconds_per_cost: f64,
}

impl Scheduler {
    pub fn new(layers: usize) -> Self {
        let (accounts, waited) = (HashMap::new(), HashMap::new());
        Self { layers, accounts, waited, leader: None, clock: 0.0, seconds_per_cost: 1e-3 }
    }

    pub fn choose(&mut self, candidates: &[Candidate]) -> Option<Step> {
        let all = cohorts(candidates);
        let best_kind =
            if all.iter().all(|cohort| cohort.kind == Kind::Background) { Kind::Background } else { Kind::Prompt };
        let may_run =
            |cohort: &Cohort| cohort.kind <= best_kind && !all.iter().any(|other| self.waits_for(cohort, other));
        let mut ready = Vec::from_iter(all.iter().filter(|cohort| may_run(cohort)).cloned());
        self.open_accounts(&mut ready);

        let due = ready.iter().min_by(|a, b| self.due(a).total_cmp(&self.due(b)))?;
        let may_go_on = |cohort: &&Cohort| {
            cohort.owners().any(|owner| Some(owner) == self.leader)
                && ready.iter().all(|other| self.due(cohort) <= self.due(other) + self.patience(cohort, other))
        };
        let leader = ready.iter().find(may_go_on).unwrap_or(due).clone();
        ready.retain(|other| {
            let is_due = self.due(other) <= self.due(&leader) + SLACK * self.pass_seconds(&leader, other);
            other.layer == leader.layer && (other.rows <= leader.rows || is_due)
        });
        self.leader = leader.owners().next();
        self.clock = leader.account.served;
        let waiting = all.iter().filter(|cohort| ready.iter().any(|other| self.waits_for(cohort, other)));
        for id in Vec::from_iter(waiting.flat_map(|cohort| &cohort.ids)) {
            *self.waited.entry(*id).or_default() += 1;
        }
        self.waited.retain(|id, _| candidates.iter().any(|candidate| candidate.id == *id));
        Some(Step { layer: leader.layer, cohorts: ready })
    }

    /// Shares a step's time out among its cohorts.
    pub fn record(&mut self, step: &Step, seconds: f64) {
        self.seconds_per_cost = seconds / step.cohorts.iter().map(Cohort::cost).sum::<f64>();
        let heaviest = step.cohorts.iter().map(|cohort| cohort.rows).max();
        for cohort in &step.cohorts {
            let own = cohort.cost() * self.seconds_per_cost;
            let Account { served, layer_seconds } = cohort.account;
            // Neither the head nor a ride with a heavier cohort says what a layer of its own takes.
            let is_telling = step.layer < self.layers && Some(cohort.rows) == heaviest;
            let usual = layer_seconds.map_or(own, |usual| usual + SMOOTHING * (own - usual));
            let weight = if cohort.kind == Kind::Decode { DECODE_WEIGHT } else { 1.0 };
            let account = Account {
                served: served + weight * own,
                layer_seconds: if is_telling { Some(usual) } else { layer_seconds },
            };
            self.accounts.extend(cohort.owners().map(|owner| (owner, account)));
        }
    }

    pub fn record_drafting(&mut self, seconds: f64) {
        self.accounts.entry(Owner::Decoders).and_modify(|account| account.served += DECODE_WEIGHT * seconds);
    }

    /// In the first half of its pass, a prompt lets one that it would go with catch up, which saves reading the rest
    /// twice. It waits for half a pass in all, or a steady stream of prompts would hold it for ever.
    fn waits_for(&self, cohort: &Cohort, other: &Cohort) -> bool {
        let half = self.layers / 2;
        let are_prompts = cohort.kind != Kind::Decode && other.kind == cohort.kind;
        let has_time = |id: &u64| self.waited.get(id).unwrap_or(&0) + (cohort.layer - other.layer) <= half;
        let is_near = other.layer < cohort.layer && cohort.layer <= half && cohort.ids.iter().all(has_time);
        are_prompts && is_near && cohort.would_go_with(other)
    }

    /// Only those that are ready keep theirs, so nobody saves up time while it can't run.
    fn open_accounts(&mut self, ready: &mut [Cohort]) {
        let least = |accounts: &mut dyn Iterator<Item = &Account>| {
            accounts.copied().min_by(|a, b| a.served.total_cmp(&b.served))
        };
        let known = |cohort: &Cohort| least(&mut cohort.owners().filter_map(|owner| self.accounts.get(&owner)));
        let accounts = Vec::from_iter(ready.iter().map(known));
        let now = least(&mut accounts.iter().flatten()).map_or(0.0, |account| account.served.max(self.clock));
        self.accounts.clear();
        for (cohort, account) in ready.iter_mut().zip(accounts) {
            cohort.account = account.unwrap_or(Account { served: now, layer_seconds: None });
            self.accounts.extend(cohort.owners().map(|owner| (owner, cohort.account)));
        }
    }

    fn layer_seconds(&self, cohort: &Cohort) -> f64 {
        cohort.account.layer_seconds.unwrap_or(cohort.cost() * self.seconds_per_cost)
    }

    /// What it will have had after its next layer. The head takes few of a prompt's rows.
    fn due(&self, cohort: &Cohort) -> f64 {
        cohort.account.served + if cohort.layer < self.layers { self.layer_seconds(cohort) } else { 0.0 }
    }

    /// The seconds of the quicker one's pass.
    fn pass_seconds(&self, one: &Cohort, other: &Cohort) -> f64 {
        self.layers as f64 * self.layer_seconds(one).min(self.layer_seconds(other))
    }

    /// How long past its due a cohort lets the leader go on.
    fn patience(&self, leader: &Cohort, other: &Cohort) -> f64 {
        let share = match (other.rows > leader.rows, other.account.layer_seconds) {
            (true, _) => PATIENCE_OF_HEAVIER,
            (false, Some(_)) => SLACK,
            // A heavy layer says little of a light one's time, so a light newcomer is not kept waiting on that guess.
            (false, None) => 0.0,
        };
        share * self.pass_seconds(leader, other)
    }
}
