//! How many of a router's early guesses are worth reading.
//!
//! Guesses are read only while the drives have nothing else to do, but a wrong one still costs bytes and memory bandwidth.
//! They are scored whether or not they are read, so each layer learns which of them to trust. Until it has, it goes by
//! all the layers' scores, which are telling within the first pass.

use deltafin_kernels::Routes;

/// The experts read in vain that are allowed, as a share of those needed.
const WASTE: f32 = 0.08;
/// What is left of a guess's say after the next of its rank: in one layer, and in all together.
const MEMORY: f32 = 0.95;
const POOLED_MEMORY: f32 = 0.995;
/// As how many of a layer's own guesses the pooled scores count.
const POOLED_WEIGHT: f32 = 3.0;
/// Where no guess pays, the router is asked early only in one pass of this many.
const RETRIAL: usize = 16;
/// A guess that is less sure is not read.
const LEAST_PRECISION: f32 = 0.5;

/// For a row's first guess, its second, and so on: how often it was right if it needed a read, and of how many times.
#[derive(Default)]
pub struct Scores(Vec<(f32, f32)>);

impl Scores {
    /// As if `weight` guesses with the precision `prior` had come first.
    fn precision(&self, rank: usize, prior: f32, weight: f32) -> f32 {
        let (right, all) = self.0.get(rank).copied().unwrap_or_default();
        (right + weight * prior) / (all + weight)
    }

    fn cautious_precision(&self, rank: usize) -> f32 {
        self.precision(rank, 0.0, 1.0)
    }

    fn add(&mut self, rank: usize, is_right: bool, memory: f32) {
        self.0.resize(self.0.len().max(rank + 1), (0.0, 0.0));
        let (right, all) = &mut self.0[rank];
        *right = memory * *right + f32::from(is_right);
        *all = memory * *all + 1.0;
    }
}

#[derive(Default)]
pub struct PrefetchPredictor {
    scores: Scores,
    /// Each with its rank.
    guessed: Vec<(usize, usize)>,
    passes: usize,
}

impl PrefetchPredictor {
    pub fn wants_a_guess(&mut self) -> bool {
        self.passes += 1;
        let pays = (0..self.scores.0.len()).any(|rank| self.scores.cautious_precision(rank) > LEAST_PRECISION);
        pays || self.passes < RETRIAL || self.passes.is_multiple_of(RETRIAL)
    }

    /// The experts worth reading, the surest first and each once.
    pub fn guess(&mut self, routes: &Routes, pooled: &Scores, needs_a_read: impl Fn(usize) -> bool) -> Vec<usize> {
        let choices = super::weightiest_first(routes);
        self.guessed.clear();
        for rank in 0..routes.per_row {
            for expert in choices.chunks(routes.per_row).map(|row| row[rank] as usize) {
                if needs_a_read(expert) && self.guessed.iter().all(|&(known, _)| known != expert) {
                    self.guessed.push((expert, rank));
                }
            }
        }
        let mut allowed = WASTE * choices.len() as f32;
        let mut likely = Vec::new();
        for &(expert, rank) in &self.guessed {
            let precision = self.scores.precision(rank, pooled.cautious_precision(rank), POOLED_WEIGHT);
            if precision > LEAST_PRECISION && 1.0 - precision <= allowed {
                allowed -= 1.0 - precision;
                likely.push(expert);
            }
        }
        likely
    }

    pub fn score(&mut self, needed: &[bool], pooled: &mut Scores) {
        for (expert, rank) in self.guessed.drain(..) {
            self.scores.add(rank, needed[expert], MEMORY);
            pooled.add(rank, needed[expert], POOLED_MEMORY);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOOD: [bool; 4] = [false, true, true, true];

    fn guess(predictor: &mut PrefetchPredictor, pooled: &Scores) -> Vec<usize> {
        let routes = Routes { per_row: 4, experts: vec![0, 1, 2, 3], weights: vec![0.1, 0.4, 0.2, 0.3] };
        predictor.guess(&routes, pooled, |expert| expert != 2)
    }

    fn teach(predictor: &mut PrefetchPredictor, pooled: &mut Scores, needed: [bool; 4], passes: usize) {
        for _ in 0..passes {
            guess(predictor, pooled);
            predictor.score(&needed, pooled);
        }
    }

    #[test]
    fn it_reads_the_guesses_that_come_true_and_stops_asking_where_none_do() {
        let mut predictor = PrefetchPredictor::default();
        let mut pooled = Scores::default();
        let mut after = |needed: [bool; 4]| {
            teach(&mut predictor, &mut pooled, needed, 100);
            (guess(&mut predictor, &pooled), (0..32).filter(|_| predictor.wants_a_guess()).count())
        };
        assert_eq!(after(GOOD), (vec![1, 3], 32));
        assert_eq!(after([false; 4]), (vec![], 2));
    }

    #[test]
    fn a_layer_goes_by_the_others_until_its_own_guesses_say_otherwise() {
        let mut layer = PrefetchPredictor::default();
        let mut pooled = Scores::default();
        assert!(guess(&mut layer, &pooled).is_empty());
        teach(&mut PrefetchPredictor::default(), &mut pooled, GOOD, 50);
        assert_eq!(guess(&mut layer, &pooled), [1, 3]);
        teach(&mut layer, &mut pooled, [false; 4], 3);
        assert!(guess(&mut layer, &pooled).is_empty());
    }
}
