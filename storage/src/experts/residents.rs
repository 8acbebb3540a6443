//! Which of a layer's experts are worth keeping.

/// A use has two parts: how much each is worth, and what is left of it a step later. On K3's real routes the last token
/// says most. The lasting part keeps the experts that a pass touched once from pushing out those in steady use.
const PARTS: [(f32, f32); 2] = [(1.0, 0.1), (0.06, 0.95)];
/// A row's first choice comes again three times as often as its last, so each further one counts for less.
const PER_RANK: f32 = 0.08;
/// A pass of more rows counts as only this many steps, so a wide block of drafts can't flush the cache.
const MOST_STEPS: f32 = 2.0;
/// Heat this small tells nothing, and would sink into slow subnormals.
const COLD: f32 = 1e-20;

pub struct Residents {
    quota: usize,
    /// Each expert's uses, the older ones counting less.
    heat: Vec<[f32; 2]>,
    kept: Vec<bool>,
}

impl Residents {
    pub fn new(experts: usize, quota: usize) -> Self {
        Self { quota, heat: vec![[0.0; 2]; experts], kept: vec![false; experts] }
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
        let heat = |expert: usize| self.heat[expert][0] + self.heat[expert][1];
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
        let rows = (choices.len() / per_row) as f32;
        let step = (MOST_STEPS / rows).min(1.0);
        for (part, (worth, decay)) in PARTS.into_iter().enumerate() {
            let left = decay.powf(rows * step);
            self.heat.iter_mut().for_each(|heat| heat[part] = (heat[part] * left).max(COLD));
            for (age, row) in choices.chunks(per_row).rev().enumerate() {
                let worth = worth * step * decay.powf(age as f32 * step);
                for (rank, &expert) in row.iter().enumerate() {
                    self.heat[expert as usize][part] += worth / (1.0 + PER_RANK * rank as f32);
                }
            }
        }
        choices.iter().for_each(|&expert| self.kept[expert as usize] = true);
        self.keep_hottest(|_| true, self.quota);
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
}
