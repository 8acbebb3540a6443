//! How many of a router's early guesses are worth reading.
//!
//! Guesses are read only while the drives have nothing else to do, but a wrong one still costs bytes and memory bandwidth.
//! They are scored whether or not they are read, so each layer learns which of them to trust.

use deltafin_kernels::Routes;

/// The experts read in vain that are allowed, as a share of those needed.
const WASTE: f32 = 0.08;
const LEARNING_RATE: f32 = 0.05;
/// Where no guess pays, the router is asked early only in one pass of this many.
const RETRIAL: usize = 16;
/// A guess that is less sure is not read.
const LEAST_PRECISION: f32 = 0.5;

#[derive(Default)]
pub struct PrefetchPredictor {
    /// For a row's first guess, its second, and so on: how often it is right if it needs a read, and of how many.
    precision: Vec<(f32, usize)>,
    /// Each with its rank.
    guessed: Vec<(usize, usize)>,
    passes: usize,
}

impl PrefetchPredictor {
    pub fn wants_a_guess(&mut self) -> bool {
        self.passes += 1;
        let pays = self.precision.iter().any(|&(precision, _)| precision > LEAST_PRECISION);
        pays || self.passes < RETRIAL || self.passes.is_multiple_of(RETRIAL)
    }

    /// The experts worth reading, the surest first and each once.
    pub fn guess(&mut self, routes: &Routes, needs_a_read: impl Fn(usize) -> bool) -> Vec<usize> {
        let choices = super::weightiest_first(routes);
        self.precision.resize(routes.per_row, (0.0, 0));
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
            let (precision, _) = self.precision[rank];
            if precision > LEAST_PRECISION && 1.0 - precision <= allowed {
                allowed -= 1.0 - precision;
                likely.push(expert);
            }
        }
        likely
    }

    pub fn score(&mut self, needed: &[bool]) {
        for (expert, rank) in self.guessed.drain(..) {
            let (precision, scored) = &mut self.precision[rank];
            *scored += 1;
            // As if one wrong guess had come first.
            let rate = LEARNING_RATE.max(1.0 / (*scored + 1) as f32);
            *precision += rate * (f32::from(needed[expert]) - *precision);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_reads_the_guesses_that_come_true_and_stops_asking_where_none_do() {
        let routes = Routes { per_row: 4, experts: vec![0, 1, 2, 3], weights: vec![0.1, 0.4, 0.2, 0.3] };
        let mut predictor = PrefetchPredictor::default();
        let is_unread = |expert| expert != 2;
        let mut after = |needed: [bool; 4]| {
            for _ in 0..100 {
                predictor.guess(&routes, is_unread);
                predictor.score(&needed);
            }
            (predictor.guess(&routes, is_unread), (0..32).filter(|_| predictor.wants_a_guess()).count())
        };
        assert_eq!(after([false, true, true, true]), (vec![1, 3], 32));
        assert_eq!(after([false; 4]), (vec![], 2));
    }
}
