//! Products of a matrix and some tokens.

use std::ops::Range;

use super::kernels::Kernel;
use super::memory::Span;
use super::weights::{Part, parts};
use super::{Portable, Result, span};
use crate::card::{Card, lock};
use crate::{Buffer, Matrix};

/// Above this a tile of 32 pays.
pub const FEW_TOKENS: usize = 12;
/// Keeps a grid's sides within 65,535.
pub const MOST_TOKENS: usize = 32_768;
const MOST_ROWS: usize = 4 * 65_535 / 32 * 32;
/// As in `product_many.wgsl`.
const BAND: usize = 8;

/// `Args` of `product.wgsl`.
#[derive(Clone, Copy)]
pub struct Layout {
    pub batches: usize,
    pub batch_rows: usize,
    pub tokens: usize,
    pub inner: usize,
    pub x_at: usize,
    pub out_at: usize,
    pub out_stride: usize,
}

impl Portable {
    /// Multiplies by some `rows` of the part, or by those of each batch.
    pub(super) fn multiply(&self, part: &Part, rows: Range<usize>, x: &Span, out: &Span, layout: Layout) -> Result<()> {
        let Layout { batches, batch_rows, tokens, inner, x_at, out_at, out_stride } = layout;
        let is_even = part.is_even() && x_at.is_multiple_of(4);
        let (kernel, tile_rows, tile_tokens) = match tokens {
            _ if !is_even => (Kernel::AnyProduct, 4, 1),
            1 => (Kernel::Few(part.format, 1), 16, 1),
            ..=FEW_TOKENS => (Kernel::Few(part.format, 4), 16, 4),
            _ => (Kernel::Many(part.format), 32, 32),
        };
        // Loading a weight takes as long as multiplying it by a few tokens.
        let row_operations = 2 * part.cols * batches * tokens.max(FEW_TOKENS);
        let most_rows = lock(&self.queue).most_operations / row_operations.max(1);
        let at_once = (most_rows / 32 * 32).clamp(32, MOST_ROWS);
        let token_tiles = tokens.div_ceil(tile_tokens);
        let band = if tile_tokens == 32 { token_tiles.min(BAND) } else { 1 };
        for first in rows.clone().step_by(at_once) {
            let some = first..rows.end.min(first + at_once);
            let rest = [batch_rows, tokens, inner, inner * batches, x_at, out_at + first - rows.start, out_stride];
            let arguments = [&part.arguments(some.clone())[..], &rest].concat();
            let grid = [some.len().div_ceil(tile_rows) * band, token_tiles.div_ceil(band), batches];
            let bindings = [&part.values, &part.scales, out, x];
            lock(&self.queue).dispatch(kernel, grid, &bindings, &arguments, some.len() * row_operations)?;
        }
        Ok(())
    }

    pub(super) fn product(&self, matrix: &Matrix, x: &Buffer, tokens: Range<usize>) -> Result<Buffer> {
        assert!(matrix.cols() == x.width() && tokens.end <= x.rows());
        let out = self.blank(tokens.len(), matrix.rows())?;
        for part in parts(matrix) {
            if let Some(piece) = self.panel_piece(part, tokens.len()) {
                self.multiply_panels(part, x, tokens.clone(), &out, piece)?;
                continue;
            }
            for first in (0..tokens.len()).step_by(MOST_TOKENS) {
                let layout = Layout {
                    batches: 1,
                    batch_rows: 0,
                    tokens: MOST_TOKENS.min(tokens.len() - first),
                    inner: 1,
                    x_at: (tokens.start + first) * x.width(),
                    out_at: first * out.width() + part.rows.start,
                    out_stride: out.width(),
                };
                self.multiply(part, 0..part.rows.len(), &span(x), &span(&out), layout)?;
            }
        }
        self.offer_for_audit(matrix, x, tokens, &out, 0)?;
        Ok(out)
    }

    pub(super) fn linear(&self, matrix: &Matrix, x: &Buffer) -> Result<Buffer> {
        self.product(matrix, x, 0..x.rows())
    }
}
