//! The tokens of recent requests, which show where prompts part and what is read again.

use std::collections::{HashMap, VecDeque};

use crate::Notice;
use crate::landmarks::common_len;

const MOST_REQUESTS: usize = 64;
const MOST_TOKENS: usize = 1 << 21;
/// Text counts as read again in runs of this many tokens.
const RUN: usize = 16;
/// Fewer are not worth a word.
const LEAST_REREAD: usize = 64;
/// Only so many of the newest tokens are searched for runs, which takes some milliseconds.
const SEARCHED_TOKENS: usize = 1 << 18;

/// The newest first.
#[derive(Default)]
pub struct Recent(VecDeque<Vec<u32>>);

impl Recent {
    pub fn keep(&mut self, tokens: &[u32]) {
        self.0.retain(|known| !tokens.starts_with(known));
        self.0.push_front(tokens.to_vec());
        while self.0.len() > MOST_REQUESTS || self.0.iter().map(Vec::len).sum::<usize>() > MOST_TOKENS {
            self.0.pop_back();
        }
    }

    /// The longest start that a prompt shares with any of them.
    pub fn shared(&self, prompt: &[u32]) -> usize {
        self.0.iter().map(|known| common_len(known, prompt)).max().unwrap_or(0)
    }

    /// For a prompt that is read from `start` on, if one of them had much of that.
    pub fn reread(&self, prompt: &[u32], start: usize) -> Option<Notice> {
        let unread = prompt.get(start..).filter(|unread| unread.len() >= LEAST_REREAD)?;
        let mut runs = HashMap::new();
        unread.chunks_exact(RUN).for_each(|run| *runs.entry(run).or_insert(0) += RUN);
        // Most windows start no run, and this tells so without hashing all their tokens.
        let sketch = |run: &[u32]| (run[0].wrapping_mul(31) ^ run[RUN / 2].wrapping_mul(977) ^ run[RUN - 1]) as u16;
        let mut may_be_run = vec![false; 1 << 16];
        runs.keys().for_each(|run| may_be_run[usize::from(sketch(run))] = true);
        let had = |known: &[u32]| {
            let windows = known.windows(RUN).filter(|window| may_be_run[usize::from(sketch(window))]);
            let found: HashMap<_, _> = windows.filter_map(|window| runs.get_key_value(window)).collect();
            found.into_values().sum::<usize>()
        };
        let mut searched = 0;
        let newest = self.0.iter().take_while(|known| {
            searched += known.len();
            searched - known.len() < SEARCHED_TOKENS
        });
        let (tokens, shared, len) = newest.map(|known| (had(known), common_len(known, prompt), known.len())).max()?;
        // What follows the shared start may be new, and then nothing but the state is missing.
        let differs = shared < len.min(prompt.len()) && shared < start + tokens / 2;
        (tokens >= LEAST_REREAD).then_some(Notice::Reread { tokens, parted_at: differs.then_some(shared) })
    }
}
