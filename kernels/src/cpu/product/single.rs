//! The product for one token and weights that are cheap to widen. It is bound by memory, which serves several streams
//! faster than one, so it works on rows that lie far apart.

use std::ops::Range;

use super::Product;
use super::direct::{finish, multiply_step};
use super::widen::{Row, STEP, Stored};
use crate::Format;
use crate::cpu::simd::{PREFETCH_BYTES, Simd};

const STREAMS: usize = 4;

/// # Safety
/// As for [`Product::compute_as`].
#[inline(always)]
pub unsafe fn multiply<S: Simd, F: Stored>(simd: S, product: &Product, rows: Range<usize>) {
    let (weights, spacing) = (&product.weights, rows.len().div_ceil(STREAMS));
    let x = &product.x.lines.as_chunks::<1>().0.as_chunks().0[..weights.cols() / STEP];
    let is_plain = matches!(F::FORMAT, Format::F32 | Format::Bf16);
    let ahead = if is_plain { PREFETCH_BYTES } else { S::NARROW_PREFETCH_BYTES };
    for first in rows.start..rows.start + spacing {
        let mut streams: [Row; STREAMS] = Row::spaced(weights, first, spacing);
        let mut chains = [[simd.splat(0.0)]; STREAMS];
        // Whole cache lines of each stream at a time.
        let unrolled = const { 64usize.div_ceil(F::STEP_BYTES) };
        let runs = x.chunks_exact(unrolled);
        let rest = runs.remainder();
        for run in runs {
            for row in &streams {
                for line in 0..(unrolled * F::STEP_BYTES).div_ceil(64) {
                    simd.prefetch(row.values.wrapping_add(ahead + 64 * line));
                }
                if F::FORMAT == Format::Mxfp4 {
                    simd.prefetch(row.scales.wrapping_add(ahead / F::STEP_BYTES));
                }
            }
            for (step, x) in run.iter().enumerate() {
                // SAFETY: the rows are the view's, and `x` has only their whole steps.
                unsafe { multiply_step::<S, F, STREAMS, 1>(simd, &streams, step, x, &mut chains) };
            }
            streams.iter_mut().for_each(|row| row.skip::<F>(unrolled));
        }
        for (step, x) in rest.iter().enumerate() {
            // SAFETY: as above.
            unsafe { multiply_step::<S, F, STREAMS, 1>(simd, &streams, step, x, &mut chains) };
        }
        for (row, chains) in (first..rows.end).step_by(spacing).zip(chains) {
            // SAFETY: the caller has this row's result to itself.
            unsafe { finish::<S, F, 1>(simd, product, row, 0, chains) };
        }
    }
}
