//! Drafting by copying: find the longest suffix of the history that occurred before, and propose what followed it.

use std::collections::HashMap;

use crate::{Ask, Draft, Drafter, Result};

/// The lengths of the suffixes that are indexed, longest first.
const KEYS: [usize; 4] = [8, 4, 2, 1];
/// Earlier occurrences of a key that are tried, newest first.
const CANDIDATES: usize = 32;
/// Matches this long are as sure as matches get.
const LONGEST_MATCH: usize = 256;

/// Where each run of `len` tokens has occurred. A position is the index just after the run.
struct Occurrences {
    len: usize,
    newest: HashMap<u64, u32>,
    /// For each position, the previous one with the same key, or 0.
    previous: Vec<u32>,
}

impl Occurrences {
    fn key(&self, history: &[u32], end: usize) -> Option<u64> {
        let mix = |key: u64, token: &u32| (key.rotate_left(23) ^ u64::from(*token)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Some(history[end.checked_sub(self.len)?..end].iter().fold(0, mix))
    }

    /// Indexes the runs up to the history's last, and returns where that one occurred before.
    fn of_suffix(&mut self, history: &[u32]) -> impl Iterator<Item = usize> {
        for end in self.previous.len()..=history.len() {
            let previous = self.key(history, end).and_then(|key| self.newest.insert(key, end as u32));
            self.previous.push(previous.unwrap_or(0));
        }
        let earlier = |&end: &usize| Some(self.previous[end] as usize).filter(|&end| end > 0);
        std::iter::successors(earlier(&history.len()), earlier).take(CANDIDATES)
    }
}

/// Each copied token lengthens a match, and the longer a match has run the less likely it is to end.
pub fn confidence(matched: usize, copied: usize) -> Vec<f32> {
    (matched..matched + copied).map(|matched| matched as f32 / (matched + 2) as f32).collect()
}

#[derive(Default)]
pub struct Lookup {
    indexes: Vec<Occurrences>,
}

impl Lookup {
    /// The length of the best match, and the position after it.
    fn best_match(&mut self, history: &[u32]) -> Option<(usize, usize)> {
        let matching = |end: usize| {
            let pairs = history[..end].iter().rev().zip(history.iter().rev());
            (pairs.take(LONGEST_MATCH).take_while(|(a, b)| a == b).count(), end)
        };
        let long_enough = |index: &mut Occurrences| {
            let len = index.len;
            index.of_suffix(history).map(matching).max().filter(|&(length, _)| length >= len)
        };
        self.indexes.iter_mut().find_map(long_enough)
    }

    fn copy(&mut self, history: &[u32], limit: usize) -> Draft {
        let Some((length, source)) = self.best_match(history) else { return Draft::default() };
        // A copy that reaches the end of the history runs on into itself, which continues a repeating pattern.
        let tokens = history[source..].iter().copied().cycle().take(limit).collect();
        Draft { tokens, confidence: confidence(length, limit) }
    }
}

impl Drafter for Lookup {
    fn fork(&self) -> Option<Box<dyn Drafter>> {
        Some(Box::new(Self::default()))
    }

    fn begin(&mut self, _: &[u32]) {
        self.indexes = KEYS.map(|len| Occurrences { len, newest: HashMap::new(), previous: Vec::new() }).into();
    }

    fn propose(&mut self, ask: Ask) -> Result<Draft> {
        Ok(self.copy(ask.history, ask.limit))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn propose(history: &[u32], limit: usize) -> Draft {
        let mut lookup = Lookup::default();
        lookup.begin(&[]);
        lookup.copy(history, limit)
    }

    #[test]
    fn the_longest_match_wins_and_then_the_newest() {
        assert_eq!(propose(&[1, 2, 3, 40, 9, 2, 3, 50, 1, 2, 3], 2).tokens, [40, 9]);
        assert_eq!(propose(&[2, 3, 40, 9, 2, 3, 50, 1, 2, 3], 2).tokens, [50, 1]);
        assert_eq!(propose(&[1, 2, 3, 4], 4), Draft::default());
        assert_eq!(propose(&[7], 4), Draft::default());
    }

    #[test]
    fn a_repeating_pattern_is_continued() {
        assert_eq!(propose(&[9, 1, 2, 3, 1, 2], 7).tokens, [3, 1, 2, 3, 1, 2, 3]);
    }

    #[test]
    fn a_growing_history_gives_what_a_plain_search_gives() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut lookup = Lookup::default();
        for _ in 0..50 {
            lookup.begin(&[]);
            let mut history = Vec::new();
            while history.len() < 120 {
                history.extend((0..random.usize(1..6)).map(|_| random.u32(0..4)));
                let matching =
                    |end: usize| (1..=end).take_while(|&n| history.ends_with(&history[end - n..end])).count();
                let best = (1..history.len()).map(|end| (matching(end), end)).max().filter(|&(length, _)| length >= 1);
                assert_eq!(lookup.copy(&history, 1).tokens, Vec::from_iter(best.map(|(_, end)| history[end])));
            }
        }
    }
}
