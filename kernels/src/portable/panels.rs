//! Large products, whose two sides are first widened into panels. That frees a tile from keeping all 16 lanes at once, so
//! it can be eight times as large.

use std::ops::Range;

use super::kernels::Kernel;
use super::memory::Block;
use super::weights::Part;
use super::{Portable, Result, bits, span};
use crate::buffer::LANES;
use crate::card::{Card, lock};
use crate::{Buffer, Format};

/// As in `product_panels.wgsl`.
const TILE_ROWS: usize = 128;
const TILE_TOKENS: usize = 64;
const DEPTH_STEP: usize = 8;

/// With fewer tokens the widening doesn't pay, and with fewer results the tiles don't fill a large card.
const LEAST_TOKENS: usize = 128;
pub const LEAST_RESULTS: usize = 3 << 20;
const MOST_TOKENS: usize = 2048;
const MOST_ROWS: usize = 1 << 20;
const MOST_PANEL_BYTES: u64 = 352 << 20;

/// The rows and the tokens of one dispatch, each a multiple of a tile's.
#[derive(Clone, Copy)]
pub struct Piece {
    rows: usize,
    tokens: usize,
}

fn depth(cols: usize) -> usize {
    cols.div_ceil(LANES).next_multiple_of(DEPTH_STEP)
}

/// The size of the fewest equal pieces of at most `most`, in whole tiles.
fn even_piece(count: usize, most: usize, tile: usize) -> Option<usize> {
    (most >= tile).then(|| count.div_ceil(count.div_ceil(most / tile * tile)).next_multiple_of(tile))
}

impl Portable {
    /// `None` if panels don't pay or don't fit.
    pub(super) fn panel_piece(&self, part: &Part, tokens: usize) -> Option<Piece> {
        if !part.is_even()
            || part.rows.is_empty()
            || tokens < LEAST_TOKENS
            || part.rows.len() * tokens < self.least_panel_results
        {
            return None;
        }
        let bytes = (self.room() / 4).min(self.memory.largest / 2).min(MOST_PANEL_BYTES);
        let widest = bytes as usize / (4 * LANES * depth(part.cols));
        let tokens = even_piece(tokens, widest.min(MOST_TOKENS), TILE_TOKENS)?;
        let in_time = lock(&self.queue).most_operations / (2 * part.cols * tokens);
        Some(Piece { rows: even_piece(part.rows.len(), widest.min(in_time).min(MOST_ROWS), TILE_ROWS)?, tokens })
    }

    fn panel(&self, part: &Part, rows: Range<usize>, width: usize, padding: f32) -> Result<Block> {
        let depth = depth(part.cols);
        let panel = self.block(4 * LANES * depth * width)?;
        let arguments = [&part.arguments(rows)[..], &[depth, width, bits(padding)]].concat();
        let grid = [depth / DEPTH_STEP, width / 32, 1];
        lock(&self.queue).dispatch(Kernel::Panel, grid, &[&part.values, &part.scales, &panel.span()], &arguments, 0)?;
        Ok(panel)
    }

    /// `out` has a row for each of these `tokens` of `x`.
    pub(super) fn multiply_panels(
        &self,
        part: &Part,
        x: &Buffer,
        tokens: Range<usize>,
        out: &Buffer,
        piece: Piece,
    ) -> Result<()> {
        for first_token in tokens.clone().step_by(piece.tokens) {
            let some_tokens = first_token..tokens.end.min(first_token + piece.tokens);
            let token_panel = self.panel(&Part::of_columns(x, 0..x.width()), some_tokens.clone(), piece.tokens, 0.0)?;
            for first_row in (0..part.rows.len()).step_by(piece.rows) {
                let rows = first_row..part.rows.len().min(first_row + piece.rows);
                // Adding −0 · +0 changes no chain, not even a zero's sign.
                let row_panel = self.panel(part, rows.clone(), piece.rows, -0.0)?;
                let out_at = (first_token - tokens.start) * out.width() + part.rows.start + first_row;
                let shape = [rows.len(), some_tokens.len(), depth(part.cols), piece.rows, piece.tokens];
                let scales = [(part.format == Format::Int8).into(), part.scales.lead / 4 + first_row];
                let arguments = [&shape[..], &[out_at, out.width()], &scales].concat();
                let grid = [some_tokens.len().div_ceil(TILE_TOKENS), rows.len().div_ceil(TILE_ROWS), 1];
                let bindings = [&row_panel.span(), &token_panel.span(), &span(out), &part.scales];
                let operations = 2 * rows.len() * some_tokens.len() * part.cols;
                lock(&self.queue).dispatch(Kernel::PanelProduct, grid, &bindings, &arguments, operations)?;
            }
        }
        Ok(())
    }
}
