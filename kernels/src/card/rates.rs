//! How fast the bus and the processor are, which decides who multiplies the weights that aren't on the card.

use std::time::Instant;

use bytes::Bytes;

use super::{Card, Result};
use crate::{Buffer, Device, Format, Matrix};

const SIDE: usize = 2048;
/// More than the processor's caches hold.
const LARGE_BYTES: usize = 256 << 20;
const TOKENS: usize = 16;
const ROUNDS: usize = 3;
/// Of one round.
const UPLOADS: usize = 4;

/// In bytes and operations a second, as measured.
#[derive(Clone, Copy, Debug)]
pub struct Rates {
    pub upload: f64,
    processor_bytes: f64,
    /// MXFP4 takes more instructions a byte.
    processor_expert_bytes: f64,
    processor_operations: f64,
}

impl Rates {
    /// The processor's, when it has nothing else to do.
    pub(super) fn job_seconds(&self, weights: &[&Matrix], tokens: usize) -> f64 {
        weights.iter().map(|matrix| self.processor_seconds(matrix, tokens)).sum()
    }

    /// For one row, with the bus and the processor both at work.
    pub(super) fn shared_seconds(&self, bytes: u64, slowness: f64) -> f64 {
        bytes as f64 / (self.upload + self.processor_bytes / slowness)
    }

    fn processor_seconds(&self, matrix: &Matrix, tokens: usize) -> f64 {
        let rate = if matrix.format == Format::Mxfp4 { self.processor_expert_bytes } else { self.processor_bytes };
        let operations = 2 * matrix.rows() * matrix.cols() * tokens;
        (matrix.bytes() as f64 / rate).max(operations as f64 / self.processor_operations)
    }
}

fn best_rate(amount: u64, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    (0..ROUNDS).try_fold(0.0, |best: f64, _| {
        let start = Instant::now();
        work().map(|()| best.max(amount as f64 / start.elapsed().as_secs_f64()))
    })
}

/// Measured when first needed.
pub(crate) fn rates(card: &impl Card) -> Result<Rates> {
    if let Some(rates) = card.pace().rates.get() {
        return Ok(*rates);
    }
    let bytes = Bytes::from(vec![0x3c; LARGE_BYTES]);
    let matrix = |format: Format, len: usize| {
        let rows = len / format.bytes(SIDE);
        Matrix::new(format, rows, SIDE, bytes.slice(..len), vec![120; rows * format.scale_bytes(SIDE)].into())
    };
    // Each is uploaded once, since a card's cache may keep what it has read of the host's memory.
    let pinned = (0..ROUNDS * UPLOADS).map(|_| card.settle(matrix(Format::Bf16, 2 * SIDE * SIDE), false));
    let pinned = pinned.collect::<Result<Vec<_>>>()?;
    let (small, mut unsent) = (&pinned[0], pinned.iter());
    let multiply =
        |matrix: &Matrix, tokens| card.processor().linears(&[matrix], &Buffer::zeros(tokens, SIDE)).map(drop);
    let reading = |matrix: Matrix| best_rate(matrix.bytes(), || multiply(&matrix, 1));
    let upload = || card.carry(&Vec::from_iter(unsent.by_ref().take(UPLOADS)));
    let rates = Rates {
        upload: best_rate(UPLOADS as u64 * small.bytes(), upload)?,
        processor_bytes: reading(matrix(Format::Bf16, LARGE_BYTES))?,
        processor_expert_bytes: reading(matrix(Format::Mxfp4, LARGE_BYTES))?,
        processor_operations: best_rate((2 * SIDE * SIDE * TOKENS) as u64, || multiply(small, TOKENS))?,
    };
    card.helpers().iter().try_for_each(|helper| self::rates(helper).map(drop))?;
    Ok(*card.pace().rates.get_or_init(|| rates))
}
