//! Elementary functions from IEEE operations alone, so that every platform gives the same bits. They have no branches
//! and vectorise as they stand.

use crate::Gelu;
use crate::buffer::LANES;

/// Splits `eˣ` into `2ⁿ · (1 + p)`, for |x| up to about 100.
#[inline(always)]
fn exp_parts(x: f32) -> (i32, f32) {
    // Adding 1.5 · 2²³ rounds to an integer and leaves it in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    // The high part has so few bits that its product with n is exact.
    const LN2_HIGH: f32 = 355.0 / 512.0;
    const LN2_LOW: f32 = (std::f64::consts::LN_2 - LN2_HIGH as f64) as f32;
    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let n = shifted - ROUNDER;
    let r = (x - n * LN2_HIGH) - n * LN2_LOW;
    let series =
        1.0 / 2.0 + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0 + r * (1.0 / 5040.0)))));
    (shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32, r + r * r * series)
}

#[inline(always)]
fn power_of_two(n: i32) -> f32 {
    f32::from_bits((n.wrapping_add(127) as u32) << 23)
}

/// Within 1 ULP.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    let (n, p) = exp_parts(x.clamp(-104.0, 89.0));
    // In two steps, to reach the subnormals and infinity.
    (1.0 + p) * power_of_two(n >> 1) * power_of_two(n - (n >> 1))
}

/// Within 3 ULP, near zero too.
#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let (n, p) = exp_parts((2.0 * x.abs()).clamp(0.0, 20.0));
    let grown = power_of_two(n) * p + (power_of_two(n) - 1.0);
    (grown / (grown + 2.0)).copysign(x)
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

#[inline(always)]
pub fn gelu_tanh(z: f32) -> f32 {
    0.5 * z * (1.0 + tanh(0.797_884_6 * (z + 0.044_715 * z * z * z)))
}

/// The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, which is within 7.5e-8.
#[inline(always)]
pub fn gelu_exact(z: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.231_641_9 * z.abs());
    let series = t * (0.319_381_54 + t * (-0.356_563_78 + t * (1.781_477_9 + t * (-1.821_255_9 + t * 1.330_274_5))));
    let tail = 0.398_942_3 * exp(-0.5 * z * z) * series;
    z * if z < 0.0 { tail } else { 1.0 - tail }
}

#[inline(always)]
pub fn gelu(values: &mut [f32], kind: Gelu) {
    if kind == Gelu::Exact {
        for value in values {
            *value = gelu_exact(*value);
        }
    } else {
        for value in values {
            *value = gelu_tanh(*value);
        }
    }
}

/// Ends a reduction along a row.
#[inline(always)]
pub fn add_lanes(mut lanes: [f32; LANES]) -> f32 {
    for distance in [8, 4, 2, 1] {
        for lane in 0..distance {
            lanes[lane] += lanes[lane + distance];
        }
    }
    lanes[0]
}

/// The definition of a product along a row.
#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    #[inline(always)]
    fn step(lanes: &mut [f32; LANES], a: &[f32; LANES], b: &[f32; LANES]) {
        for lane in 0..LANES {
            lanes[lane] = a[lane].mul_add(b[lane], lanes[lane]);
        }
    }
    assert_eq!(a.len(), b.len());
    let ((a_lines, a_tail), (b_lines, b_tail)) = (a.as_chunks(), b.as_chunks());
    let mut lanes = [0.0; LANES];
    for (a, b) in a_lines.iter().zip(b_lines) {
        step(&mut lanes, a, b);
    }
    if !a_tail.is_empty() {
        step(&mut lanes, &padded(a_tail), &padded(b_tail));
    }
    add_lanes(lanes)
}

/// A plain sum along a row.
#[inline(always)]
pub fn sum(values: &[f32]) -> f32 {
    let (lines, tail) = values.as_chunks::<LANES>();
    let mut lanes = [0.0; LANES];
    for line in lines.iter().chain([&padded(tail)]) {
        for lane in 0..LANES {
            lanes[lane] += line[lane];
        }
    }
    add_lanes(lanes)
}

#[inline(always)]
pub fn padded(tail: &[f32]) -> [f32; LANES] {
    let mut line = [0.0; LANES];
    line[..tail.len()].copy_from_slice(tail);
    line
}

/// One step down columns: `total += factor · row`.
#[inline(always)]
pub fn add_scaled(total: &mut [f32], row: &[f32], factor: f32) {
    for (total, value) in total.iter_mut().zip(row) {
        *total = factor.mul_add(*value, *total);
    }
}

/// `1 / sqrt(mean(x²) + epsilon)`
#[inline(always)]
pub fn inverse_rms(x: &[f32], epsilon: f32) -> f32 {
    1.0 / (dot(x, x) / x.len() as f32 + epsilon).sqrt()
}

#[inline(always)]
pub fn rms_norm(x: &mut [f32], weight: &[f32], epsilon: f32) {
    let factor = inverse_rms(x, epsilon);
    for (x, weight) in x.iter_mut().zip(weight) {
        *x = *x * factor * weight;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn worst_ulps(ours: fn(f32) -> f32, exact: fn(f64) -> f64) -> u32 {
        let inputs = (0..=u32::MAX).step_by(4099).map(f32::from_bits).filter(|x| !x.is_nan());
        inputs.map(|x| ours(x).to_bits().abs_diff((exact(f64::from(x)) as f32).to_bits())).max().unwrap()
    }

    #[test]
    fn functions_keep_their_stated_error() {
        assert!(worst_ulps(exp, f64::exp) <= 1);
        assert!(worst_ulps(tanh, f64::tanh) <= 3);
    }

    #[test]
    fn both_kinds_of_gelu_follow_their_formulas() {
        for z in (-12_000..12_000).map(|step| step as f32 / 1000.0) {
            let real = f64::from(z);
            let exact = real / 2.0 * (1.0 + libm::erf(real / std::f64::consts::SQRT_2));
            let inner = std::f64::consts::FRAC_2_PI.sqrt() * (real + 0.044_715 * real.powi(3));
            for (ours, formula) in [(gelu_exact(z), exact), (gelu_tanh(z), real / 2.0 * (1.0 + inner.tanh()))] {
                assert!((f64::from(ours) - formula).abs() <= 4e-7 * real.abs(), "{ours} at {z} should be {formula}");
            }
        }
    }

    #[test]
    fn edges_are_exact_and_nan_spreads() {
        assert_eq!([exp(0.0), exp(f32::NEG_INFINITY), exp(f32::INFINITY)], [1.0, 0.0, f32::INFINITY]);
        assert_eq!([sigmoid(-200.0), sigmoid(200.0), tanh(f32::NEG_INFINITY)], [0.0, 1.0, -1.0]);
        assert!(exp(f32::NAN).is_nan() && tanh(f32::NAN).is_nan());
    }
}
