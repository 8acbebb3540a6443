//! Matrix products. "Rows" are a matrix's here; the activations that it multiplies are "tokens".

mod chain;
pub mod columns;
mod direct;
#[cfg(target_arch = "x86_64")]
mod halves;
mod panel;
mod single;
mod widen;

use std::ops::Range;

use super::disjoint::Disjoint;
use super::pool::Pool;
use super::simd::{Proof, Simd, with_simd};
use crate::Format;
use crate::buffer::{LANES, Line};
use crate::matrix::View;
use widen::{Bf16, F32, Int8, Mxfp4, PackedBf16, Stored};

/// Tokens multiplied at a time: their packed form should stay in the last-level cache.
pub const TOKEN_BLOCK: usize = 256;
/// From here on it pays to transpose the weights into panels.
const PANEL_TOKENS: usize = 32;
/// Rows that threads share out: a whole number of every kernel's tiles.
const UNIT_ROWS: usize = 64;

/// Splits `0..count` into the fewest runs of at most `most`, as even as can be.
pub fn even_runs(count: usize, most: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let runs = count.div_ceil(most);
    (0..runs).map(move |run| run * count / runs..(run + 1) * count / runs)
}

/// The kernels, which all give the same bits.
#[derive(Clone, Copy)]
enum Layout {
    Single,
    Direct,
    #[cfg(target_arch = "x86_64")]
    Halves(super::simd::Avx2),
    Panel,
}

impl Layout {
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    fn fastest(proof: Proof, format: Format, tokens: usize, cols: usize) -> Self {
        match (proof, format, tokens) {
            (_, Format::F32 | Format::Bf16 | Format::Int8 | Format::Packed, 1) => Self::Single,
            // With narrower registers, widening it takes longer than fetching it.
            #[cfg(target_arch = "x86_64")]
            (Proof::Avx512(_), Format::Mxfp4, 1) => Self::Single,
            // Its tile of four tokens is no faster than the direct one.
            #[cfg(target_arch = "x86_64")]
            (Proof::Avx2(simd), Format::Bf16, 2 | 3 | 5 | 6 | 9..=56) if cols.is_multiple_of(widen::STEP) => {
                Self::Halves(simd)
            }
            // Its direct tiles are large, so panels pay later.
            #[cfg(target_arch = "x86_64")]
            (Proof::Avx512(_), Format::Bf16 | Format::Mxfp4 | Format::Int8, ..=64) if cols >= 2048 => Self::Direct,
            (_, _, ..PANEL_TOKENS) => Self::Direct,
            _ => Self::Panel,
        }
    }
}

/// Tokens laid out for the kernel that will multiply them by weights of one format.
pub struct Packed {
    layout: Layout,
    format: Format,
    tokens: usize,
    cols: usize,
    lines: Vec<Line>,
}

impl Packed {
    /// `pool` shares the work, unless the caller is one of its threads.
    pub fn new(proof: Proof, pool: Option<&Pool>, format: Format, tokens: &[&[f32]]) -> Self {
        let cols = tokens[0].len();
        assert!(tokens.iter().all(|token| token.len() == cols));
        let layout = Layout::fastest(proof, format, tokens.len(), cols);
        let lines = match layout {
            Layout::Single | Layout::Direct => {
                with_simd!(proof, |simd| direct::pack(simd, format, tokens, direct::tile_tokens(simd, format)))
            }
            #[cfg(target_arch = "x86_64")]
            Layout::Halves(avx2) => avx2.enter(
                #[inline(always)]
                || halves::pack(avx2, tokens),
            ),
            Layout::Panel => Self::transposed(proof, pool, tokens),
        };
        Self { layout, format, tokens: tokens.len(), cols, lines }
    }

    fn transposed(proof: Proof, pool: Option<&Pool>, tokens: &[&[f32]]) -> Vec<Line> {
        let cols = tokens[0].len();
        let mut packed = vec![Line::ZERO; tokens.len() * LANES * panel::lane_lines(cols)];
        let lines = Disjoint::new(&mut packed);
        let pack = |some: Range<usize>| {
            for token in some {
                // SAFETY: each token is packed by one thread.
                with_simd!(proof, |simd| unsafe { panel::pack(simd, tokens[token], token, tokens.len(), &lines) });
            }
        };
        match pool {
            Some(pool) => pool.run(tokens.len(), 4 * cols, pack),
            None => pack(0..tokens.len()),
        }
        packed
    }
}

/// Weights, the tokens that they multiply, and where the results go.
pub struct Product<'a> {
    pub weights: View<'a>,
    pub x: &'a Packed,
    pub out: &'a Disjoint<'a, f32>,
    /// Where in `out` each token's results start.
    pub starts: &'a [usize],
}

impl Product<'_> {
    /// Computes some rows on this thread.
    ///
    /// # Safety
    /// Nothing else may use the results of these rows meanwhile.
    pub unsafe fn compute(&self, proof: Proof, rows: Range<usize>) {
        assert!(self.weights.cols() == self.x.cols && self.weights.format() == self.x.format);
        assert!(rows.end <= self.weights.rows() && self.starts.len() == self.x.tokens);
        // SAFETY: the shapes were just checked, and the results are the caller's duty.
        with_simd!(proof, |simd| unsafe {
            match self.x.format {
                Format::F32 => self.compute_as::<_, F32>(simd, rows),
                Format::Bf16 => self.compute_as::<_, Bf16>(simd, rows),
                Format::Mxfp4 => self.compute_as::<_, Mxfp4>(simd, rows),
                Format::Int8 => self.compute_as::<_, Int8>(simd, rows),
                Format::Packed => self.compute_as::<_, PackedBf16>(simd, rows),
            }
        });
    }

    /// # Safety
    /// As for `compute`, whose checks must have passed, with `F` the weights' format.
    #[inline(always)]
    unsafe fn compute_as<S: Simd, F: Stored>(&self, simd: S, rows: Range<usize>) {
        // SAFETY: the caller's duty is the kernels'.
        unsafe {
            match self.x.layout {
                Layout::Single => single::multiply::<S, F>(simd, self, rows),
                Layout::Direct => direct::multiply::<S, F>(simd, self, rows),
                #[cfg(target_arch = "x86_64")]
                Layout::Halves(avx2) => avx2.enter(
                    #[inline(always)]
                    || halves::multiply(avx2, self, rows),
                ),
                Layout::Panel if S::ROOMY => panel::multiply::<S, F, 4>(simd, self, rows),
                Layout::Panel => panel::multiply::<S, F, 1>(simd, self, rows),
            }
        }
    }
}

/// Computes products in one round of the pool.
///
/// # Safety
/// No two tokens' results may overlap, in one product or across them.
pub unsafe fn compute_all(proof: Proof, pool: &Pool, products: &[Product]) {
    let units_of = |product: &Product| product.weights.rows().div_ceil(UNIT_ROWS);
    let units: usize = products.iter().map(units_of).sum();
    let cost: usize = products.iter().map(|p| p.weights.rows() * p.weights.cols() * p.x.tokens).sum();
    pool.run(units, cost / units.max(1), |claim| {
        let mut first = 0;
        for product in products {
            let row = |unit: usize| (unit.saturating_sub(first) * UNIT_ROWS).min(product.weights.rows());
            let rows = row(claim.start)..row(claim.end);
            if !rows.is_empty() {
                // SAFETY: claims don't overlap, so neither do their rows; the caller keeps tokens apart.
                unsafe { product.compute(proof, rows) };
            }
            first += units_of(product);
        }
    });
}
