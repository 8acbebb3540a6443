//! The product for many tokens.
//!
//! The 16 lanes of the row order never meet until the end, so the product is 16 ordinary matrix products, each over
//! every sixteenth column, and a tree of additions. Weights are widened and transposed once into a panel; the tiles
//! then do nothing but load and FMA.

use std::cell::RefCell;
use std::ops::Range;

use super::Product;
use super::chain::{Factors, chain, token_groups, tree};
use super::widen::{Row, STEP, Stored, order, widen_tail};
use crate::buffer::{LANES, Line};
use crate::cpu::disjoint::Disjoint;
use crate::cpu::simd::Simd;
use crate::math::padded;
use crate::matrix::View;

/// Up to this many columns for each lane, as in a head of attention, a tile takes all its lanes in turn.
const SHORT_DEPTH: usize = 8;

thread_local! {
    static SCRATCH: RefCell<Vec<Line>> = const { RefCell::new(Vec::new()) };
}

/// Lines that hold one lane's share of a token.
pub fn lane_lines(cols: usize) -> usize {
    cols.div_ceil(LANES * LANES)
}

/// Stores a token in `lines`, which are indexed `[lane][token][column / 16]`.
///
/// # Safety
/// No other thread may be packing the same token.
#[inline(always)]
pub unsafe fn pack<S: Simd>(simd: S, values: &[f32], token: usize, tokens: usize, lines: &Disjoint<Line>) {
    for (index, square) in values.chunks(LANES * LANES).enumerate() {
        let mut rows = [simd.splat(0.0); LANES];
        for (row, values) in rows.iter_mut().zip(square.chunks(LANES)) {
            *row = simd.load(&values.first_chunk().copied().unwrap_or_else(|| padded(values)));
        }
        for (lane, column) in simd.transpose(rows).into_iter().enumerate() {
            let at = (lane * tokens + token) * lane_lines(values.len()) + index;
            // SAFETY: the line belongs to this token alone.
            unsafe { lines.part(at, 1)[0].0 = simd.unload(column) };
        }
    }
}

/// Multiplies `16 · V` rows at a time.
///
/// # Safety
/// As for [`Product::compute_as`].
#[inline(always)]
pub unsafe fn multiply<S: Simd, F: Stored, const V: usize>(simd: S, product: &Product, rows: Range<usize>) {
    let (weights, tokens) = (&product.weights, product.x.tokens);
    let depth = weights.cols().div_ceil(LANES);
    // Odd strides keep the 16 lanes out of each other's cache sets.
    let (panel_stride, sums_stride) = (depth | 1, tokens | 1);
    let mut scratch = SCRATCH.take();
    let needed = LANES * (panel_stride + sums_stride) * V;
    scratch.resize(scratch.len().max(needed), Line::ZERO);
    let (panel, sums) = scratch.as_chunks_mut::<V>().0.split_at_mut(LANES * panel_stride);

    let x: &[f32] = bytemuck::cast_slice(&product.x.lines);
    let stride = lane_lines(weights.cols()) * LANES;
    let groups = token_groups(tokens);
    let panel_bytes = LANES * V * weights.stride();
    let lines_ahead = panel_bytes.div_ceil(64 * LANES * groups.len());
    for first in rows.clone().step_by(LANES * V) {
        for v in 0..V {
            // SAFETY: the caller vouches for the format.
            unsafe { fill::<S, F, V>(simd, weights, first + v * LANES, panel, v) };
        }
        if depth <= SHORT_DEPTH {
            // The rows may lie far apart, as a cache's keys do.
            let mut later_rows = (first + LANES * V..weights.rows()).take(LANES * V);
            for group in groups.clone() {
                for row in later_rows.by_ref().take((LANES * V).div_ceil(groups.len())) {
                    let values = Row::of(weights, row).values;
                    (0..F::FORMAT.bytes(weights.cols()))
                        .step_by(64)
                        .for_each(|at| simd.prefetch(values.wrapping_add(at)));
                }
                let factors = Factors { values: &x[group.start * stride..], stride };
                tree(simd, (panel, depth), (factors, tokens * stride), &mut sums[..group.len()]);
                for (token, totals) in group.zip(&*sums) {
                    for (row, totals) in (first..rows.end).step_by(LANES).zip(totals) {
                        // SAFETY: the caller has these rows' results to itself.
                        unsafe { put::<F>(product, token, row..rows.end, totals.0) };
                    }
                }
            }
            continue;
        }
        let mut ahead = Row::of(weights, first).values.wrapping_add(panel_bytes);
        for lane in 0..LANES {
            let strip = &panel[lane * panel_stride..][..depth];
            for group in groups.clone() {
                for _ in 0..lines_ahead {
                    simd.prefetch(ahead);
                    ahead = ahead.wrapping_add(64);
                }
                let factors = Factors { values: &x[(lane * tokens + group.start) * stride..], stride };
                chain(simd, strip, factors, &mut sums[lane * sums_stride..][group], false);
            }
        }
        for token in 0..tokens {
            for (v, row) in (first..rows.end).step_by(LANES).take(V).enumerate() {
                // SAFETY: as above.
                unsafe { put::<F>(product, token, row..rows.end, add_lanes(simd, &sums[token..], sums_stride, v)) };
            }
        }
    }
    SCRATCH.set(scratch);
}

/// Writes a token's results for the first 16 of these rows.
///
/// # Safety
/// Nothing else may use them meanwhile.
#[inline(always)]
unsafe fn put<F: Stored>(product: &Product, token: usize, rows: Range<usize>, totals: [f32; LANES]) {
    // SAFETY: the caller's duty.
    let out = unsafe { product.out.part(product.starts[token] + rows.start, LANES.min(rows.len())) };
    match out.first_chunk_mut() {
        Some(whole) => *whole = totals,
        None => out.copy_from_slice(&totals[..out.len()]),
    }
    if F::FORMAT == crate::Format::Int8 {
        out.iter_mut().zip(rows).for_each(|(sum, row)| *sum *= product.weights.row_scale(row));
    }
}

#[inline(always)]
fn add_lanes<S: Simd, const V: usize>(simd: S, sums: &[[Line; V]], stride: usize, v: usize) -> [f32; LANES] {
    let mut lanes = [simd.splat(0.0); LANES / 2];
    for (lane, pair) in lanes.iter_mut().enumerate() {
        *pair = simd.add(simd.load(&sums[lane * stride][v].0), simd.load(&sums[(lane + 8) * stride][v].0));
    }
    for distance in [4, 2, 1] {
        for lane in 0..distance {
            lanes[lane] = simd.add(lanes[lane], lanes[lane + distance]);
        }
    }
    simd.unload(lanes[0])
}

/// Writes 16 rows into part `v` of a panel, which is indexed `[lane][column / 16][part][row]`.
///
/// # Safety
/// `F` must be the weights' format.
#[inline(always)]
unsafe fn fill<S: Simd, F: Stored, const V: usize>(
    simd: S,
    weights: &View,
    first: usize,
    panel: &mut [[Line; V]],
    v: usize,
) {
    let order = const { order::<S>(F::FORMAT) };
    let (steps, stride) = (weights.cols() / STEP, panel.len() / LANES);
    let rows: [Row; LANES] = Row::spaced(weights, first.min(weights.rows() - 1), 1);
    for line in (0..weights.cols().div_ceil(LANES)).step_by(2) {
        let mut squares = [[simd.splat(0.0); LANES]; 2];
        let halves = (weights.cols().div_ceil(LANES) - line).min(2);
        if line / 2 < steps {
            for (i, row) in rows.iter().enumerate() {
                // SAFETY: the row is the view's, and has this whole step.
                [squares[0][i], squares[1][i]] = unsafe { F::widen(simd, *row, line / 2) };
            }
        } else {
            for (half, square) in squares.iter_mut().enumerate().take(halves) {
                for (i, row) in square.iter_mut().enumerate() {
                    *row = simd.load(&widen_tail(weights, first + i, line + half, &order));
                }
            }
        }
        for (half, square) in squares.iter().enumerate().take(halves) {
            let columns = simd.transpose(*square);
            for position in 0..LANES {
                panel[order[position] * stride + line + half][v].0 = simd.unload(columns[position]);
            }
        }
    }
}
