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

#[derive(Default)]
pub struct PrefetchPredictor {
    /// How often a row's first guess is right, its second, and so on.
    precision: Vec<f32>,
    /// Each row's guesses, the surest first.
    guessed: Vec<Vec<u32>>,
    scored: usize,
    passes: usize,
}

impl PrefetchPredictor {
    fn trusted(&self) -> usize {
        let mut allowed = WASTE * self.precision.len() as f32;
        let affordable = |precision: &&f32| {
            allowed -= 1.0 - **precision;
            allowed >= 0.0 && **precision > 0.5
        };
        self.precision.iter().take_while(affordable).count()
    }

    pub fn wants_a_guess(&mut self) -> bool {
        self.passes += 1;
        self.scored < RETRIAL || self.trusted() > 0 || self.passes.is_multiple_of(RETRIAL)
    }

    /// The experts worth reading, the surest first and perhaps with repeats.
    pub fn guess(&mut self, routes: &Routes) -> Vec<u32> {
        self.guessed = super::weightiest_first(routes).chunks(routes.per_row).map(Vec::from).collect();
        self.precision.resize(routes.per_row, 0.0);
        (0..self.trusted()).flat_map(|rank| self.guessed.iter().map(move |row| row[rank])).collect()
    }

    pub fn score(&mut self, needed: &[bool]) {
        for row in std::mem::take(&mut self.guessed) {
            self.scored += 1;
            // As if one wrong guess had come first.
            let rate = LEARNING_RATE.max(1.0 / (self.scored + 1) as f32);
            for (precision, expert) in self.precision.iter_mut().zip(row) {
                *precision += rate * (f32::from(needed[expert as usize]) - *precision);
            }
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
        let mut after = |needed: [bool; 4]| {
            for _ in 0..100 {
                predictor.guess(&routes);
                predictor.score(&needed);
            }
            (predictor.guess(&routes), (0..32).filter(|_| predictor.wants_a_guess()).count())
        };
        assert_eq!(after([false, true, false, true]), (vec![1, 3], 32));
        assert_eq!(after([false; 4]), (vec![], 2));
    }
}
