//! Which of a layer's experts are worth keeping.

use super::mixture::{Mixture, SIGNS};

/// The first two signs of an expert are its use by the last token and by the last twenty: how much a use is worth, and
/// what is left of it a step later.
const RECENT: [(f32, f32); 2] = [(1.0, 0.1), (0.05, 0.95)];
/// The third is the share of the last few hundred rows that took it, a prompt's among them. Each row leaves this much of
/// those before.
const LASTING: f32 = 0.997;
/// A row's first choice comes again three times as often as its last, so each further one counts for less.
const PER_RANK: f32 = 0.08;
/// A pass of more rows counts as only this many steps, so a wide block of drafts can't flush the cache.
const MOST_STEPS: f32 = 2.0;
/// A sign this small tells nothing, and its square would sink into slow subnormals.
const COLD: f32 = 1e-15;

pub struct Residents {
    quota: usize,
    /// By expert.
    signs: Vec<[f32; SIGNS]>,
    /// What the lasting sign is a share of.
    rows_seen: f32,
    mixture: Mixture,
    kept: Vec<bool>,
}

impl Residents {
    pub fn new(experts: usize, quota: usize) -> Self {
        Self {
            quota,
            signs: vec![[0.0; SIGNS]; experts],
            rows_seen: 0.0,
            mixture: Mixture::new(),
            kept: vec![false; experts],
        }
    }

    /// Gives up some slots, and starts filling the rest anew.
    pub fn shrink(&mut self, slots: usize) {
        self.quota -= slots;
        self.kept.fill(false);
    }

    pub(crate) fn quota(&self) -> usize {
        self.quota
    }

    /// The coldest go, if there are now too many.
    pub(crate) fn set_quota(&mut self, quota: usize) {
        self.quota = quota;
        self.keep_hottest(|_| true, quota);
    }

    /// Keeps at most `count` of the residents that are `among` some.
    pub(crate) fn keep_hottest(&mut self, among: impl Fn(usize) -> bool, count: usize) {
        let heat = |expert: usize| self.mixture.heat(self.signs[expert]);
        let mut candidates = Vec::from_iter((0..self.kept.len()).filter(|&expert| self.kept[expert] && among(expert)));
        if candidates.len() > count {
            candidates.select_nth_unstable_by(count, |&a, &b| heat(b).total_cmp(&heat(a)).then(a.cmp(&b)));
            candidates[count..].iter().for_each(|&expert| self.kept[expert] = false);
        }
    }

    pub fn keeps(&self, expert: usize) -> bool {
        self.kept[expert]
    }

    /// Keeps the hottest of the residents and a pass's experts. `choices` holds each row's, the weightiest first, and the
    /// oldest row first.
    pub fn admit(&mut self, choices: &[u32], per_row: usize) {
        self.mixture.learn(&self.signs, choices, (choices.len() / per_row).max(1) as f32);
        self.note_recent(choices, per_row);
        self.note_lasting(choices, per_row);
        choices.iter().for_each(|&expert| self.kept[expert as usize] = true);
        self.keep_hottest(|_| true, self.quota);
    }

    fn note_recent(&mut self, choices: &[u32], per_row: usize) {
        let rows = (choices.len() / per_row) as f32;
        let step = (MOST_STEPS / rows).min(1.0);
        for (sign, (worth, decay)) in RECENT.into_iter().enumerate() {
            let left = decay.powf(rows * step);
            self.signs.iter_mut().for_each(|signs| signs[sign] = (signs[sign] * left).max(COLD));
            for (age, row) in choices.chunks(per_row).rev().enumerate() {
                let worth = worth * step * decay.powf(age as f32 * step);
                for (rank, &expert) in row.iter().enumerate() {
                    self.signs[expert as usize][sign] += worth / (1.0 + PER_RANK * rank as f32);
                }
            }
        }
    }

    fn note_lasting(&mut self, choices: &[u32], per_row: usize) {
        let worth = |age: usize| LASTING.powf(age as f32).max(COLD);
        let rows = choices.len() / per_row;
        let older = self.rows_seen * worth(rows);
        self.rows_seen = (older + (0..rows).map(worth).sum::<f32>()).max(1.0);
        let left = older / self.rows_seen;
        self.signs.iter_mut().for_each(|[.., share]| *share = (*share * left).max(COLD));
        for (age, row) in choices.chunks(per_row).rev().enumerate() {
            let share = worth(age) / self.rows_seen;
            row.iter().for_each(|&expert| self.signs[expert as usize][SIGNS - 1] += share);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steady_use_outlasts_a_wide_block_and_then_gives_way() {
        let mut residents = Residents::new(200, 2);
        let mut after = |passes: usize, choices: &[u32]| {
            (0..passes).for_each(|_| residents.admit(choices, 2));
            Vec::from_iter((0..200).filter(|&expert| residents.keeps(expert)))
        };
        assert_eq!(after(20, &[0, 1]), [0, 1]);
        assert_eq!(after(1, &Vec::from_iter(2..130)), [0, 1]);
        assert_eq!(after(3, &[6, 7]), [6, 7]);
    }

    /// The hits of 4 slots, on tokens that take 4 of 200 experts. `next` makes a choice from the last token's.
    fn hit_rate(mut next: impl FnMut(&mut fastrand::Rng, usize, u32) -> u32) -> f32 {
        let (mut residents, mut random) = (Residents::new(200, 4), fastrand::Rng::with_seed(4));
        let (mut token, mut hits) = ([0, 1, 2, 3], 0);
        for _ in 0..1000 {
            token = std::array::from_fn(|rank| next(&mut random, rank, token[rank]));
            hits += token.iter().filter(|&&expert| residents.keeps(expert as usize)).count();
            residents.admit(&token, 4);
        }
        hits as f32 / 4000.0
    }

    #[test]
    fn it_learns_whether_the_last_token_or_steady_use_says_more() {
        let any = |random: &mut fastrand::Rng, rank: usize| 4 * random.u32(1..50) + rank as u32;
        // Keeping the last token's would hit 16% of the first, and keeping the commonest 2% of the second.
        let steady = hit_rate(|random, rank, _| if random.f32() < 0.4 { rank as u32 } else { any(random, rank) });
        let drifting = hit_rate(|random, rank, last| if random.f32() < 0.4 { last } else { any(random, rank) });
        assert!(steady > 0.38 && drifting > 0.38, "{steady} {drifting}");
    }
}
