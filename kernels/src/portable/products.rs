//! Products, and the MLPs that are made of them.

use std::ops::Range;

use super::kernels::Kernel;
use super::memory::{Span, WORD};
use super::queue::MOST_OPERATIONS;
use super::weights::{Part, parts};
use super::{Portable, Result, bits, len, span};
use crate::buffer::LANES;
use crate::card::{Card, UPLOAD_AHEAD_BYTES, lock};
use crate::{Activation, Buffer, Device, ExpertRows, Matrix};

/// Above this a tile of 32 pays.
const FEW_TOKENS: usize = 12;
/// Keeps a grid's sides within 65,535.
pub const MOST_TOKENS: usize = 32_768;
const MOST_ROWS: usize = 4 * 65_535 / 32 * 32;
/// Of the experts that are multiplied side by side.
const LOT_TOKENS: usize = 512;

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
        let is_even = part.cols.is_multiple_of(LANES)
            && x_at.is_multiple_of(4)
            && [part.values.lead, part.stride].iter().all(|bytes| bytes.is_multiple_of(WORD));
        let (kernel, tile_rows, tile_tokens) = match tokens {
            _ if !is_even => (Kernel::AnyProduct, 4, 1),
            1 => (Kernel::Few(part.format, 1), 16, 1),
            ..=FEW_TOKENS => (Kernel::Few(part.format, 4), 16, 4),
            _ => (Kernel::Many(part.format), 32, 32),
        };
        // Loading a weight takes as long as multiplying it by a few tokens.
        let row_operations = 2 * part.cols * batches * tokens.max(FEW_TOKENS);
        let at_once = (MOST_OPERATIONS / row_operations.max(1) / 32 * 32).clamp(32, MOST_ROWS);
        for first in rows.clone().step_by(at_once) {
            let some = first..rows.end.min(first + at_once);
            let rest = [batch_rows, tokens, inner, inner * batches, x_at, out_at + first - rows.start, out_stride];
            let arguments = [&part.arguments(some.clone())[..], &rest].concat();
            let grid = [some.len().div_ceil(tile_rows), tokens.div_ceil(tile_tokens), batches];
            let bindings = [&part.values, &part.scales, out, x];
            lock(&self.queue).dispatch(kernel, grid, &bindings, &arguments, some.len() * row_operations)?;
        }
        Ok(())
    }

    fn product(&self, matrix: &Matrix, x: &Buffer, tokens: Range<usize>) -> Result<Buffer> {
        assert!(matrix.cols() == x.width() && tokens.end <= x.rows());
        let out = self.blank(tokens.len(), matrix.rows())?;
        for first in (0..tokens.len()).step_by(MOST_TOKENS) {
            for part in parts(matrix) {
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
        self.offer_for_audit(matrix, x, tokens.start, &out)?;
        Ok(out)
    }

    pub(super) fn linear(&self, matrix: &Matrix, x: &Buffer) -> Result<Buffer> {
        self.product(matrix, x, 0..x.rows())
    }

    pub(super) fn mlps(
        &self,
        experts: &[&ExpertRows],
        activation: Activation,
        x: &Buffer,
        results: &mut Buffer,
    ) -> Result<()> {
        let mut rest = experts;
        while !rest.is_empty() {
            let (mut tokens, mut bytes) = (0, 0);
            let fits = |expert: &&&ExpertRows| {
                tokens += expert.choices.len();
                bytes += 3 * self.bytes_to_upload(&expert.mlp.gate);
                tokens <= LOT_TOKENS && bytes <= UPLOAD_AHEAD_BYTES
            };
            let lot = rest.split_off(..rest.iter().take_while(fits).count().max(1)).expect("some experts");
            self.side_by_side(lot, activation, x, results)?;
        }
        Ok(())
    }

    /// Each has buffers of its own and each step a pass, so that no barrier comes between them.
    fn side_by_side(
        &self,
        experts: &[&ExpertRows],
        activation: Activation,
        x: &Buffer,
        results: &mut Buffer,
    ) -> Result<()> {
        let per_row = results.rows() / x.rows();
        let end_pass = || {
            if experts.len() > 1 {
                lock(&self.queue).end_pass();
            }
        };
        let mut jobs = Vec::new();
        for ExpertRows { mlp, choices } in experts.iter().filter(|expert| !expert.choices.is_empty()) {
            assert!(choices.iter().all(|&choice| choice < results.rows()));
            assert!(mlp.up.rows() == mlp.gate.rows() && mlp.down.rows() == results.width());
            let rows = Vec::from_iter(choices.iter().map(|&choice| (choice / per_row) as u32));
            let inputs = match rows.is_sorted_by(|a, b| a + 1 == *b) {
                true => (x.clone(), rows[0] as usize..rows[0] as usize + rows.len()),
                false => (self.gather(x, &rows)?, 0..rows.len()),
            };
            jobs.push(([self.on_card(&mlp.gate)?, self.on_card(&mlp.up)?, self.on_card(&mlp.down)?], inputs, *choices));
        }
        end_pass();
        let mut hidden = Vec::new();
        for ([gate, up, _], (x, rows), _) in &jobs {
            hidden.push([self.product(gate, x, rows.clone())?, self.product(up, x, rows.clone())?]);
        }
        end_pass();
        let caps = match activation {
            Activation::Silu => [0; 3],
            Activation::Situ { gate_cap, up_cap } => [1, bits(gate_cap), bits(up_cap)],
        };
        for [gates, ups] in &hidden {
            self.for_each(Kernel::Activate, len(gates), &[&span(gates), &span(ups)], &caps)?;
        }
        end_pass();
        let down = jobs.iter().zip(&hidden).map(|(([_, _, down], ..), [gates, _])| self.linear(down, gates));
        let outputs = down.collect::<Result<Vec<_>>>()?;
        let out = self.writable(results)?;
        for ((.., choices), output) in jobs.iter().zip(outputs) {
            match choices.is_sorted_by(|a, b| a + 1 == *b) {
                true => self.copy_run(&out, choices[0] * output.width(), &span(&output), 0, len(&output))?,
                false => self.scatter(&out, choices, &output)?,
            }
        }
        // The host may now go on to wait for the drives.
        lock(&self.queue).submit()
    }
}
