//! Sampling as an arg-max: each logit ÷ temperature gets Gumbel noise that is hashed from the seed, the position and the
//! token. So a choice is a function of its logits, and a drafter with like logits makes the same one.

use crate::best_token;
use crate::math::exp;

/// The temperature applies first, then `top_k`, `top_p` and `min_p`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    temperature: f32,
    top_k: usize,
    top_p: f32,
    min_p: f32,
    seed: u64,
}

/// A token's index, and its probability relative to the best's.
type Weighted = (u32, f32);

/// SplitMix64's output function.
fn mix(bits: u64) -> u64 {
    let bits = bits.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

fn total(tokens: &[Weighted]) -> f64 {
    tokens.iter().map(|&(_, weight)| f64::from(weight)).sum()
}

impl Sampling {
    /// `None` for a temperature of zero, which is greedy.
    pub fn new(temperature: f32, seed: u64) -> Option<Self> {
        (temperature > 0.0).then_some(Self { temperature, top_k: 0, top_p: 1.0, min_p: 0.0, seed })
    }

    /// Only so many of the best, or all for zero.
    pub fn with_top_k(self, top_k: usize) -> Self {
        Self { top_k, ..self }
    }

    /// Only the fewest of the best whose probabilities add up to this.
    pub fn with_top_p(self, top_p: f32) -> Self {
        Self { top_p, ..self }
    }

    /// Only those with at least this share of the best's probability.
    pub fn with_min_p(self, min_p: f32) -> Self {
        Self { min_p, ..self }
    }

    pub fn with_seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// The token at this position of a sequence. `None` as for [`best_token`].
    pub fn choose(&self, logits: &[f32], position: usize) -> Option<u32> {
        self.guess(logits, position, |id| id).map(|(id, _)| id)
    }

    /// The same for a vocabulary whose tokens take the noise of other ids. Also gives its lead over the runner-up, from
    /// a half to one.
    pub fn guess(&self, logits: &[f32], position: usize, noise_id: impl Fn(u32) -> u32) -> Option<(u32, f32)> {
        let stream = mix(mix(self.seed) ^ position as u64);
        let mut winner = 0;
        let mut best = 0.0;
        let mut second = 0.0;
        for (index, weight) in self.candidates(logits)? {
            let bits = mix(stream ^ mix(u64::from(noise_id(index))));
            let uniform = ((bits >> 12) as f64 + 0.5) / (1u64 << 52) as f64;
            // The score is the exponential of logit plus noise. As −ln u ≥ 1 − u, few tokens need the logarithm.
            if f64::from(weight) < second * (1.0 - uniform) {
                continue;
            }
            let score = f64::from(weight) / -libm::log(uniform);
            second = f64::max(second, score.min(best));
            if score > best {
                best = score;
                winner = index;
            }
        }
        Some((winner, (best / (best + second)) as f32))
    }

    fn candidates(&self, logits: &[f32]) -> Option<Vec<Weighted>> {
        let max = logits[best_token(logits)? as usize];
        let weights = Vec::from_iter(logits.iter().map(|logit| exp((logit - max) / self.temperature)));
        let mut tokens = Vec::from_iter((0..).zip(weights).filter(|&(_, weight)| weight > 0.0));
        let best_first =
            |a: &Weighted, b: &Weighted| logits[b.0 as usize].total_cmp(&logits[a.0 as usize]).then(a.0.cmp(&b.0));
        if (1..tokens.len()).contains(&self.top_k) {
            tokens.select_nth_unstable_by(self.top_k, best_first);
            tokens.truncate(self.top_k);
            tokens.sort_unstable_by_key(|&(index, _)| index);
        }
        if self.top_p < 1.0 {
            // The whole is summed in rising id, and the nucleus from the best down.
            let whole = total(&tokens);
            let mut missing = f64::from(self.top_p) * whole;
            // Tokens below this add up to less than what is cut, so they need no sorting.
            let negligible = ((whole - missing) / tokens.len() as f64).min(1.0);
            tokens.retain(|&(_, weight)| f64::from(weight) >= negligible);
            tokens.sort_unstable_by(best_first);
            let last = tokens.iter().position(|&(_, weight)| {
                missing -= f64::from(weight);
                missing <= 0.0
            });
            tokens.truncate(last.map_or(tokens.len(), |last| last + 1));
        }
        tokens.retain(|&(_, weight)| weight >= self.min_p.min(1.0));
        Some(tokens)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DRAWS: usize = 60_000;
    const PROBABILITIES: [f64; 8] = [0.04, 0.4, 0.0, 0.1, 0.25, 0.01, 0.1, 0.1];

    /// `expected` need not add up to one.
    fn assert_distribution(expected: [f64; 8], mut draw: impl FnMut(&[f32], usize) -> Option<u32>) {
        let logits = PROBABILITIES.map(|probability| probability.ln() as f32 + 7.0);
        let mut counts = [0.0; 8];
        (0..DRAWS).for_each(|round| counts[draw(&logits, round).unwrap() as usize] += 1.0);
        let scale = DRAWS as f64 / expected.iter().sum::<f64>();
        let term = |(count, share): (&f64, f64)| {
            if *count == share { 0.0 } else { (count - share * scale).powi(2) / (share * scale) }
        };
        // With at most six degrees of freedom, chance exceeds this once in ten thousand times.
        assert!(counts.iter().zip(expected).map(term).sum::<f64>() < 27.9, "{counts:?} for {expected:?}");
    }

    #[test]
    fn choices_follow_the_distribution_over_seeds_and_over_positions() {
        let at = |temperature| Sampling::new(temperature, 1).unwrap();
        for (sampling, expected) in [
            (at(1.0), PROBABILITIES),
            (at(0.5), PROBABILITIES.map(|probability| probability * probability)),
            (at(2.0), PROBABILITIES.map(f64::sqrt)),
            (at(1.0).with_top_k(4), [0.0, 0.4, 0.0, 0.1, 0.25, 0.0, 0.1, 0.0]),
            (at(1.0).with_top_p(0.7), [0.0, 0.4, 0.0, 0.1, 0.25, 0.0, 0.0, 0.0]),
            (at(1.0).with_top_p(0.0), [0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]),
            (at(1.0).with_top_k(3).with_top_p(0.8), [0.0, 0.4, 0.0, 0.0, 0.25, 0.0, 0.0, 0.0]),
            (at(1.0).with_min_p(0.05), [0.04, 0.4, 0.0, 0.1, 0.25, 0.0, 0.1, 0.1]),
            (at(1e-30), [0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]),
        ] {
            assert_distribution(expected, |logits, round| sampling.choose(logits, round));
            assert_distribution(expected, |logits, round| sampling.with_seed(round as u64).choose(logits, 9));
        }
    }

    #[test]
    fn a_neighbouring_seed_or_position_says_nothing_of_a_choice() {
        let sampling = Sampling::new(1.0, 0).unwrap();
        let choice = |seed: usize, position| sampling.with_seed(seed as u64).choose(&[0.0; 8], position).unwrap();
        for (seeds, positions) in [(1, 0), (0, 1), (1, 1)] {
            assert_distribution([1.0; 8], |_, round| {
                Some((choice(round, 5) + choice(round + seeds, 5 + positions)) % 8)
            });
        }
    }
}
