//! While the model runs, the processor repeats one result of one product in each pass.

use std::ops::Range;

use super::weights::parts;
use super::{Portable, Result, len, span};
use crate::card::{Card, lock};
use crate::{Buffer, Format, Matrix, Subnormals, math};

#[derive(Default)]
pub struct Audit {
    /// The products of this pass so far, and the one to take.
    products: usize,
    chosen: Option<usize>,
    /// A row of weights, a token, their product and the row's scale. It comes back with the next download.
    pub(super) sample: Option<(Buffer, Format)>,
}

impl Audit {
    pub fn begin_pass(&mut self) {
        self.chosen = Some(fastrand::usize(..self.products.max(1)));
        self.products = 0;
    }
}

impl Portable {
    /// From its row `first` on, `out` has the product of some `tokens` of `x`.
    pub(super) fn offer_for_audit(
        &self,
        matrix: &Matrix,
        x: &Buffer,
        tokens: Range<usize>,
        out: &Buffer,
        first: usize,
    ) -> Result<()> {
        let mut audit = lock(&self.audit);
        audit.products += 1;
        if audit.chosen != Some(audit.products - 1) || len(out) == 0 {
            return Ok(());
        }
        let (row, token, cols) = (fastrand::usize(..out.width()), fastrand::usize(..tokens.len()), x.width());
        let sample = self.blank(1, 2 * cols + 2)?;
        let to = &span(&sample);
        self.copy_run(to, 0, &span(&self.widen(matrix, &[row as u32], false)?), 0, cols)?;
        self.copy_run(to, cols, &span(x), (tokens.start + token) * cols, cols)?;
        self.copy_run(to, 2 * cols, &span(out), (first + token) * out.width() + row, 1)?;
        for part in parts(matrix).iter().filter(|part| part.format == Format::Int8 && part.rows.contains(&row)) {
            self.copy_run(to, 2 * cols + 1, &part.scales, part.scales.lead / 4 + row - part.rows.start, 1)?;
        }
        audit.sample = Some((sample, matrix.format));
        Ok(())
    }

    pub(super) fn audited_read(&self, buffer: &Buffer) -> Result<Vec<f32>> {
        let sample = lock(&self.audit).sample.take();
        let mut queue = lock(&self.queue);
        let Some((sample, format)) = sample else { return queue.read(&[(&span(buffer), len(buffer))]) };
        let mut values = queue.read(&[(&span(buffer), len(buffer)), (&span(&sample), len(&sample))])?;
        let (operands, &[theirs, scale]) = values[len(buffer)..].split_last_chunk().expect("a product and a scale");
        let (weights, token) = operands.split_at(operands.len() / 2);
        let ours =
            Subnormals::Flush.apply(|| math::dot(weights, token) * if format == Format::Int8 { scale } else { 1.0 });
        if !Subnormals::Flush.are_alike(ours, theirs) {
            return Err(queue.fail(format!("it gave {theirs:e} for a product that is {ours:e}")));
        }
        values.truncate(len(buffer));
        Ok(values)
    }
}
