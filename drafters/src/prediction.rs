//! Drafting from the answer that a client expects, such as the file that is being edited.

use std::collections::HashMap;

use crate::lookup::confidence;
use crate::{Ask, Draft, Drafter, Result};

/// Places that are tried on either side of the cursor, and how far back each is compared.
const CANDIDATES: usize = 128;
const LONGEST_MATCH: usize = 256;
/// A match this long moves the cursor; a shorter one may be chance.
const CONVINCING: usize = 4;
/// A place this near after the cursor is as good as a match longer by the credit.
const NEAR: usize = 16;
const CREDIT: usize = 4;

#[derive(Default)]
pub struct Prediction {
    tokens: Vec<u32>,
    /// For each token, the positions just after it, rising.
    ends: HashMap<u32, Vec<usize>>,
    /// The end of the last convincing match.
    cursor: usize,
}

impl Prediction {
    /// The length of the answer's longest suffix in the prediction, and the position after it. Of equals, the nearest at
    /// or after the cursor wins.
    fn find(&self, answer: &[u32]) -> Option<(usize, usize)> {
        let Some(last) = answer.last() else { return Some((CREDIT, 0)) };
        let ends = self.ends.get(last)?;
        let (before, after) = ends.split_at(ends.partition_point(|&end| end < self.cursor));
        let matching = |&end: &usize| {
            let pairs = self.tokens[..end].iter().rev().zip(answer.iter().rev());
            (pairs.take(LONGEST_MATCH).take_while(|(a, b)| a == b).count(), end)
        };
        let candidates = after.iter().take(CANDIDATES).chain(before.iter().rev().take(CANDIDATES));
        candidates.map(matching).reduce(|best, next| if next.0 > best.0 { next } else { best })
    }

    fn copy(&mut self, answer: &[u32], limit: usize) -> Draft {
        let Some((length, end)) = self.find(answer) else { return Draft::default() };
        let credit = if (self.cursor..self.cursor + NEAR).contains(&end) { CREDIT } else { 0 };
        if length >= CONVINCING || length == answer.len() {
            self.cursor = end;
        }
        let tokens: Vec<_> = self.tokens[end..].iter().copied().take(limit).collect();
        Draft { confidence: confidence(length + credit, tokens.len()), tokens }
    }
}

impl Drafter for Prediction {
    fn fork(&self) -> Option<Box<dyn Drafter>> {
        Some(Box::new(Self::default()))
    }

    fn begin(&mut self, prediction: &[u32]) {
        *self = Self { tokens: prediction.to_vec(), ..Self::default() };
        for (end, &token) in (1..).zip(prediction) {
            self.ends.entry(token).or_default().push(end);
        }
    }

    fn propose(&mut self, ask: Ask) -> Result<Draft> {
        Ok(ask.answer.map(|answer| self.copy(answer, ask.limit)).unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_the_answer_and_finds_its_place_again_after_an_edit() {
        let mut prediction = Prediction::default();
        prediction.begin(&[1, 9, 2, 3, 4, 5, 9, 6, 7, 9, 8]);
        assert_eq!(prediction.copy(&[], 3).tokens, [1, 9, 2]);
        assert_eq!(prediction.copy(&[1, 9, 2, 3, 4], 3).tokens, [5, 9, 6]);
        assert_eq!(prediction.copy(&[1, 9, 2, 3, 4, 77], 3), Draft::default());
        assert_eq!(prediction.copy(&[1, 9, 2, 3, 4, 77, 9], 3).tokens, [6, 7, 9]);
        assert_eq!(prediction.copy(&[1, 9, 2, 3, 4, 77, 9, 1, 9], 9).tokens, [2, 3, 4, 5, 9, 6, 7, 9, 8]);
    }
}
