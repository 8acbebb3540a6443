//! Which segments go through the layers together.

use super::{Account, Candidate, Kind, Owner};

/// A layer's time grows as about this power of its rows, between reading the weights and multiplying by them.
const COST_POWER: f64 = 0.6;
/// A prompt doesn't go with one that has more than this many times its rows, since that would hold it up.
const LIKE_SIZE: usize = 4;
/// Prompts shorter than this cost much the same.
const SHORT_ROWS: usize = 16;

#[derive(Clone, Debug)]
pub struct Cohort {
    pub ids: Vec<u64>,
    groups: Vec<u64>,
    pub kind: Kind,
    pub layer: usize,
    pub rows: usize,
    /// Those of its lightest group.
    least_rows: usize,
    pub account: Account,
}

impl Cohort {
    pub fn cost(&self) -> f64 {
        (self.rows as f64).powf(COST_POWER)
    }

    pub fn owners(&self) -> impl Iterator<Item = Owner> {
        self.ids.iter().map(|&id| if self.kind == Kind::Decode { Owner::Decoders } else { Owner::Prompt(id) })
    }

    pub fn would_go_with(&self, other: &Self) -> bool {
        self.can_take(other) && other.can_take(self) || self.groups.iter().any(|group| other.groups.contains(group))
    }

    fn can_take(&self, other: &Self) -> bool {
        other.least_rows <= LIKE_SIZE * self.rows.max(SHORT_ROWS)
    }

    fn absorb(&mut self, other: Self) {
        self.ids.extend(other.ids);
        self.groups.extend(other.groups);
        self.rows += other.rows;
    }
}

/// The lightest first, at each layer.
pub fn cohorts(candidates: &[Candidate]) -> Vec<Cohort> {
    let key = |candidate: &Candidate| (candidate.layer, (candidate.kind != Kind::Decode).then_some(candidate.group));
    let mut sorted = candidates.to_vec();
    sorted.sort_by_key(|candidate| (key(candidate), candidate.kind));
    let of_group = |members: &[Candidate]| {
        let Candidate { group, kind, layer, .. } = members[0];
        let ids = members.iter().map(|member| member.id).collect();
        let rows = members.iter().map(|member| member.rows).sum();
        Cohort { ids, groups: vec![group], kind, layer, rows, least_rows: rows, account: Account::default() }
    };
    let mut by_group = Vec::from_iter(sorted.chunk_by(|a, b| key(a) == key(b)).map(of_group));
    by_group.sort_by_key(|cohort| (cohort.layer, cohort.kind, cohort.rows));

    let mut cohorts: Vec<Cohort> = Vec::new();
    for next in by_group {
        let fits = |last: &&mut Cohort| (last.layer, last.kind) == (next.layer, next.kind) && last.can_take(&next);
        match cohorts.last_mut().filter(fits) {
            Some(last) => last.absorb(next),
            None => cohorts.push(next),
        }
    }
    cohorts
}
