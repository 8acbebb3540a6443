//! The time of a pass by its rows, as measured.
//!
//! Its logarithm is a level plus a slope for each doubling of the rows, tracked by a Kalman filter. The level drifts
//! quickly, as the machine's speed and the context do, and the slopes slowly. So a few widths tell of all the others.

use std::f64::consts::LN_2;

use serde::{Deserialize, Serialize};

const OCTAVES: usize = 11;
pub const MOST_ROWS: usize = 1 << OCTAVES;
/// The level, then the slopes.
const TERMS: usize = 1 + OCTAVES;

/// Standard deviations of the logarithm: of one pass's time, and of the level from one pass to the next.
const NOISE: f64 = 0.12;
const DRIFT: f64 = 0.03;
/// A pass counts as no more than this many deviations off. One that is slow may have been held up, so even the first
/// of its width counts as only this much slower than expected.
const OUTLIER: f64 = 2.5;
const HELD_UP: f64 = 0.35;
/// After this many such passes in a row something else bounds a pass, and what was learned is void.
const OUTLIERS_OF_A_CHANGE: usize = 8;
/// The doubt about a slope before any pass, how alike neighbouring slopes are, and the passes in which doubt returns.
const SLOPE_DOUBT: f64 = 0.3;
const LIKENESS: f64 = 0.85;
const MEMORY: f64 = 2000.0;

#[derive(Serialize, Deserialize)]
pub struct Costs {
    mean: [f64; TERMS],
    covariance: [[f64; TERMS]; TERMS],
    /// At 1, 2, 4, ... rows.
    prices: [f64; TERMS],
    outliers: usize,
}

fn prior_covariance(i: usize, j: usize) -> f64 {
    (SLOPE_DOUBT * LN_2).powi(2) * LIKENESS.powi(i.abs_diff(j) as i32)
}

impl Default for Costs {
    /// Rows share less and less: time grows as about the square root of a few rows, and nearly as the number of many.
    fn default() -> Self {
        let mut mean: [f64; TERMS] = std::array::from_fn(|term| LN_2 * (0.36 + 0.09 * term as f64).min(0.95));
        let slopes = |i| std::array::from_fn(|j| if i == 0 || j == 0 { 0.0 } else { prior_covariance(i, j) });
        mean[0] = f64::NAN;
        let mut costs = Self { mean, covariance: std::array::from_fn(slopes), prices: [1.0; TERMS], outliers: 0 };
        costs.reprice();
        costs
    }
}

impl Costs {
    /// The seconds of a pass of one row, once any pass has been timed.
    pub fn unit(&self) -> Option<f64> {
        Some(self.mean[0].exp()).filter(|unit| !unit.is_nan())
    }

    /// The price of a pass, in units. It rises with the rows.
    pub fn price(&self, rows: usize) -> f64 {
        let octave = (rows.ilog2() as usize).min(OCTAVES - 1);
        let (low, high) = (self.prices[octave], self.prices[octave + 1]);
        low + (high - low) * (rows as f64 / f64::from(1 << octave) - 1.0)
    }

    /// Returns what such a pass is now thought to take, in units.
    pub fn record(&mut self, rows: usize, seconds: f64) -> f64 {
        let doublings = (rows as f64).log2();
        let weights: [f64; TERMS] = std::array::from_fn(|term| (doublings + 1.0 - term as f64).clamp(0.0, 1.0));
        let weighted =
            |values: &[f64; TERMS]| values.iter().zip(weights).map(|(value, weight)| value * weight).sum::<f64>();
        if self.outliers == OUTLIERS_OF_A_CHANGE {
            *self = Self::default();
        }
        self.age();
        let shared = self.covariance.each_ref().map(weighted);
        let variance = weighted(&shared) + NOISE * NOISE;
        let bound = OUTLIER * variance.sqrt();
        let (least, most) = if self.unit().is_some() { (-bound, bound.min(HELD_UP)) } else { (f64::MIN, f64::MAX) };
        self.mean[0] = self.unit().map_or(0.0, |_| self.mean[0]);
        let surprise = (seconds.max(1e-9).ln() - weighted(&self.mean)).clamp(least, most);
        self.outliers = if surprise == least || surprise == most { self.outliers + 1 } else { 0 };
        for i in 0..TERMS {
            self.mean[i] += shared[i] / variance * surprise;
            for j in 0..TERMS {
                self.covariance[i][j] -= shared[i] * shared[j] / variance;
            }
        }
        self.reprice();
        (weighted(&self.mean) - self.mean[0]).exp().max(1.0)
    }

    /// The machine may be another now, so the next pass sets the level. The slopes stay.
    pub fn forget_level(&mut self) {
        self.mean[0] = f64::NAN;
    }

    fn age(&mut self) {
        self.covariance[0][0] += if self.unit().is_some() { DRIFT * DRIFT } else { 1e4 };
        let known: Vec<_> = (1..TERMS).filter(|&i| self.covariance[i][i] < prior_covariance(i, i)).collect();
        for &i in &known {
            for &j in &known {
                self.covariance[i][j] += prior_covariance(i, j) / MEMORY;
            }
        }
    }

    fn reprice(&mut self) {
        let mut rise = 0.0;
        for term in 1..TERMS {
            rise += self.mean[term];
            self.prices[term] = rise.exp().max(1.005 * self.prices[term - 1]);
        }
    }
}
