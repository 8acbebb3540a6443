//! The prefixes in memory. They share their pages, which are counted once.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use super::eviction::worth;
use super::serves;
use crate::Sequence;

/// Each request compares its prompt with them all.
const MOST_PREFIXES: usize = 256;

struct Saved {
    sequence: Sequence,
    /// The clock at its insertion, which also names it, and at its last use.
    born: u64,
    used: u64,
    /// The names and lengths of the shorter ones that it continues.
    ancestors: Vec<(u64, usize)>,
}

impl Saved {
    /// Of the tokens that no shorter one holds.
    fn worth(&self, clock: u64) -> f64 {
        let shared = self.ancestors.iter().map(|&(_, len)| len).max().unwrap_or(0);
        worth(self.sequence.tokens.len() - shared, (clock - self.used) as f64)
    }
}

pub struct Memory {
    budget: u64,
    /// The newest last.
    prefixes: Vec<Saved>,
    /// How many prefixes hold each allocation.
    holders: HashMap<usize, usize>,
    bytes: u64,
    /// Counts insertions.
    clock: u64,
}

impl Memory {
    pub fn new(budget: u64) -> Self {
        Self { budget, prefixes: Vec::new(), holders: HashMap::new(), bytes: 0, clock: 0 }
    }

    pub fn longest(&mut self, tokens: &[u32], landmarks: &[usize], drafter: Option<u64>) -> Option<Sequence> {
        let usable = |Saved { sequence: saved, .. }: &Saved| match saved.can_truncate() {
            true => saved.tokens.iter().zip(tokens).take_while(|(a, b)| a == b).count(),
            false if serves(saved, tokens, drafter) => saved.tokens.len(),
            false => 0,
        };
        let lengths: Vec<_> = self.prefixes.iter().map(usable).collect();
        let (best, &len) = lengths.iter().enumerate().max_by_key(|&(_, len)| len).filter(|&(_, &len)| len > 0)?;
        let mut found = self.prefixes[best].sequence.clone();
        if len < found.tokens.len() {
            found.truncate(len);
        }
        for (index, (saved, len)) in self.prefixes.iter_mut().zip(lengths).enumerate() {
            let is_whole = len == saved.sequence.tokens.len();
            if index == best && 2 * len >= saved.sequence.tokens.len() || is_whole && landmarks.contains(&len) {
                saved.used = self.clock;
            }
        }
        Some(found)
    }

    /// The `unwritten` prefixes are in memory too until the disk has them, so they count against the budget.
    pub fn insert(&mut self, sequence: Sequence, unwritten: &[Sequence]) {
        self.clock += 1;
        let fits = sequence.allocations().map(|(_, bytes)| bytes).sum::<u64>() <= self.budget;
        if fits {
            self.add(sequence);
        }
        while self.excess(unwritten) > 0 || self.prefixes.len() > MOST_PREFIXES {
            let frees_memory = |(_, saved): &(usize, &Saved)| {
                saved.born < self.clock && unwritten.iter().all(|waiting| waiting.tokens != saved.sequence.tokens)
            };
            let worths =
                self.prefixes.iter().enumerate().filter(frees_memory).map(|(at, saved)| (at, saved.worth(self.clock)));
            let Some((cheapest, _)) = worths.min_by(|a, b| a.1.total_cmp(&b.1)) else { break };
            self.remove(cheapest);
        }
    }

    /// By how much it and the `unwritten` prefixes together pass the budget.
    pub fn excess(&self, unwritten: &[Sequence]) -> u64 {
        let elsewhere =
            unwritten.iter().flat_map(Sequence::allocations).filter(|(at, _)| !self.holders.contains_key(at));
        let elsewhere: u64 = HashSet::<_>::from_iter(elsewhere).into_iter().map(|(_, bytes)| bytes).sum();
        (self.bytes + elsewhere).saturating_sub(self.budget)
    }

    fn add(&mut self, sequence: Sequence) {
        let redundant = |Saved { sequence: saved, .. }: &Saved| match saved.can_truncate() {
            true => sequence.tokens.starts_with(&saved.tokens),
            false => sequence.tokens == saved.tokens,
        };
        while let Some(index) = self.prefixes.iter().position(redundant) {
            self.remove(index);
        }
        let mut ancestors = Vec::new();
        for saved in &mut self.prefixes {
            if sequence.tokens.starts_with(&saved.sequence.tokens) {
                ancestors.push((saved.born, saved.sequence.tokens.len()));
            } else if saved.sequence.tokens.starts_with(&sequence.tokens) {
                saved.ancestors.push((self.clock, sequence.tokens.len()));
            }
        }
        for (address, bytes) in sequence.allocations() {
            let holders = self.holders.entry(address).or_default();
            self.bytes += if *holders == 0 { bytes } else { 0 };
            *holders += 1;
        }
        self.prefixes.push(Saved { sequence, born: self.clock, used: self.clock, ancestors });
    }

    fn remove(&mut self, index: usize) {
        let removed = self.prefixes.remove(index);
        self.prefixes.iter_mut().for_each(|saved| saved.ancestors.retain(|&(born, _)| born != removed.born));
        for (address, bytes) in removed.sequence.allocations() {
            if let Entry::Occupied(mut holders) = self.holders.entry(address) {
                *holders.get_mut() -= 1;
                if *holders.get() == 0 {
                    holders.remove();
                    self.bytes -= bytes;
                }
            }
        }
    }
}
