//! Noticing that a reply has become one cycle of tokens, over and over.

const LONGEST_CYCLE: usize = 2048;
/// A table or a refrain repeats too, but not so often for so long.
const LEAST_REPEATS: usize = 5;
const LEAST_TOKENS: usize = 512;

#[derive(Default)]
pub struct Cycles {
    /// For each length from one, how many of the latest tokens equal the one that far before them.
    matches: Vec<usize>,
}

impl Cycles {
    /// Takes the reply after each new token, and gives the length of its cycle once that is plain.
    pub fn observe(&mut self, reply: &[u32]) -> Option<usize> {
        let (newest, earlier) = reply.split_last()?;
        self.matches.resize(earlier.len().min(LONGEST_CYCLE), 0);
        for (matches, token) in self.matches.iter_mut().zip(earlier.iter().rev()) {
            *matches = if token == newest { *matches + 1 } else { 0 };
        }
        let is_plain =
            |&(len, matches): &(usize, &usize)| len + matches >= LEAST_TOKENS.max(LEAST_REPEATS * len) && *matches > 0;
        (1..).zip(&self.matches).find(is_plain).map(|(len, _)| len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first_noticed(tokens: impl Iterator<Item = u32>) -> Option<(usize, usize)> {
        let tokens = Vec::from_iter(tokens.take(12_000));
        let mut cycles = Cycles::default();
        (1..=tokens.len()).find_map(|len| Some((len, cycles.observe(&tokens[..len])?)))
    }

    #[test]
    fn only_a_long_and_unbroken_cycle_is_noticed() {
        let after_a_preamble = |len: u32| (5000..5100).chain((0..len).cycle());
        assert_eq!(first_noticed(after_a_preamble(1)), Some((100 + 512, 1)));
        assert_eq!(first_noticed(after_a_preamble(30)), Some((100 + 512, 30)));
        assert_eq!(first_noticed(after_a_preamble(2048)), Some((100 + 5 * 2048, 2048)));
        let numbered_lines = (100..).flat_map(|number| (0..40).chain([number]));
        assert_eq!(first_noticed(numbered_lines), None);
    }
}
