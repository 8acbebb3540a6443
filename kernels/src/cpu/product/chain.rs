//! The tile that both the many-token product and sums down columns are made of: a register's lanes are 16 different
//! outputs, and each takes one FMA per step.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::even_runs;
use crate::buffer::{LANES, Line};
use crate::cpu::simd::Simd;

/// A row of factors for each token.
#[derive(Clone, Copy)]
pub struct Factors<'a> {
    pub values: &'a [f32],
    pub stride: usize,
}

/// Tokens in the largest tile that the registers hold.
const TILE_TOKENS: usize = 6;

#[inline(always)]
pub fn token_groups(tokens: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    even_runs(tokens, TILE_TOKENS)
}

/// Runs `$tile`, compiled for the instruction set, with the number of tokens as the constant `$T`.
macro_rules! with_tile_tokens {
    ($simd:ident, $tokens:expr, $T:ident => $tile:expr) => {
        with_tile_tokens!($simd, $tokens, $T => $tile, 1 2 3 4 5 6)
    };
    ($simd:ident, $tokens:expr, $T:ident => $tile:expr, $($count:literal)*) => {
        match $tokens {
            $($count => {
                const $T: usize = $count;
                $simd.enter(
                    #[inline(always)]
                    || $tile,
                )
            })*
            _ => unreachable!("too many tokens for a tile"),
        }
    };
}

/// For each token, of at most [`TILE_TOKENS`]: `sums[token] += Σ factors[token][step] · strip[step]`, in rising step.
/// Unless `resume`, the sums start from zero.
#[inline(always)]
pub fn chain<S: Simd, const V: usize>(
    simd: S,
    strip: &[[Line; V]],
    factors: Factors,
    sums: &mut [[Line; V]],
    resume: bool,
) {
    with_tile_tokens!(simd, sums.len(), T => tile::<S, V, T>(simd, strip, factors, sums, resume))
}

#[inline(always)]
fn tile<S: Simd, const V: usize, const T: usize>(
    simd: S,
    strip: &[[Line; V]],
    factors: Factors,
    sums: &mut [[Line; V]],
    resume: bool,
) {
    assert!((T - 1) * factors.stride + strip.len() <= factors.values.len());
    let mut chains = [[simd.splat(0.0); V]; T];
    if resume {
        for token in 0..T {
            for v in 0..V {
                chains[token][v] = simd.load(&sums[token][v].0);
            }
        }
    }
    let mut next_tile = factors.values.as_ptr().wrapping_add(T * factors.stride);
    // A narrow tile is unrolled to pay for the loop. A wide one has no register to spare for it.
    let unrolled = const { if V == 1 { 2 } else { 1 } };
    let runs = strip.chunks_exact(unrolled);
    let last = runs.remainder();
    for (run, lines) in runs.enumerate() {
        simd.prefetch(next_tile.cast());
        next_tile = next_tile.wrapping_add(unrolled * T);
        for (index, lines) in lines.iter().enumerate() {
            // SAFETY: the step is in the strip, whose length was checked against the factors.
            unsafe { step(simd, lines, factors, unrolled * run + index, &mut chains) };
        }
    }
    if let [lines] = last {
        // SAFETY: as above.
        unsafe { step(simd, lines, factors, strip.len() - 1, &mut chains) };
    }
    for token in 0..T {
        for v in 0..V {
            sums[token][v].0 = simd.unload(chains[token][v]);
        }
    }
}

/// All 16 lanes' chains of `depth` steps and their tree of additions, for each token, of at most [`TILE_TOKENS`]. A lane's
/// strip is its sixteenth of `panel`, and its factors begin `lane_stride` after the last one's.
///
/// Short chains would spend their time storing sums, so here each is added as soon as its partner is there.
#[inline(always)]
pub fn tree<S: Simd, const V: usize>(
    simd: S,
    (panel, depth): (&[[Line; V]], usize),
    (factors, lane_stride): (Factors, usize),
    sums: &mut [[Line; V]],
) {
    with_tile_tokens!(simd, sums.len(), T => tree_tile::<S, V, T>(simd, (panel, depth), (factors, lane_stride), sums))
}

#[inline(always)]
fn tree_tile<S: Simd, const V: usize, const T: usize>(
    simd: S,
    (panel, depth): (&[[Line; V]], usize),
    (factors, lane_stride): (Factors, usize),
    sums: &mut [[Line; V]],
) {
    const LEVELS: usize = LANES.ilog2() as usize;
    let mut waiting = [MaybeUninit::<[[S::Lanes; V]; T]>::uninit(); LEVELS + 1];
    for leaf in 0..LANES {
        // In this order, the lanes that are added follow each other.
        let lane = leaf.reverse_bits() >> (usize::BITS as usize - LEVELS);
        let own = Factors { values: &factors.values[lane * lane_stride..], ..factors };
        assert!((T - 1) * own.stride + depth <= own.values.len());
        let mut chains = [[simd.splat(0.0); V]; T];
        for (index, lines) in panel[lane * (panel.len() / LANES)..][..depth].iter().enumerate() {
            // SAFETY: the depth was checked against the factors.
            unsafe { step(simd, lines, own, index, &mut chains) };
        }
        let level = leaf.trailing_ones() as usize;
        for earlier in &waiting[..level] {
            // SAFETY: each bit that is set in `leaf` stands for a level that an earlier leaf has written.
            let earlier = unsafe { earlier.assume_init_ref() };
            for token in 0..T {
                for v in 0..V {
                    chains[token][v] = simd.add(earlier[token][v], chains[token][v]);
                }
            }
        }
        waiting[level].write(chains);
    }
    // SAFETY: the last leaf has written it.
    let totals = unsafe { waiting[LEVELS].assume_init_ref() };
    for token in 0..T {
        for v in 0..V {
            sums[token][v].0 = simd.unload(totals[token][v]);
        }
    }
}

/// # Safety
/// Each of the `T` tokens must have a factor at `index`.
#[inline(always)]
unsafe fn step<S: Simd, const V: usize, const T: usize>(
    simd: S,
    lines: &[Line; V],
    factors: Factors,
    index: usize,
    chains: &mut [[S::Lanes; V]; T],
) {
    for (token, chains) in chains.iter_mut().enumerate() {
        // SAFETY: the caller's duty.
        let factor = simd.splat(unsafe { *factors.values.get_unchecked(token * factors.stride + index) });
        for (chain, line) in chains.iter_mut().zip(lines) {
            *chain = simd.fma(factor, simd.load(&line.0), *chain);
        }
    }
}
