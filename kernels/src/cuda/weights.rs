//! Getting weights to the kernels: they live on the card, or are uploaded for one operation, or are left to the processor.

use std::collections::VecDeque;
use std::sync::{MutexGuard, PoisonError};
use std::time::Instant;

use bytemuck::{Pod, Zeroable};
use bytes::Bytes;

use super::driver::{Event, Stream};
use super::{Cuda, Result};
use crate::{Buffer, Device, Format, Matrix};

/// Uploads that the kernels have not got to yet, each of which holds memory on both sides.
pub(super) const UPLOAD_AHEAD_BYTES: u64 = 256 << 20;
/// A smaller matrix is always uploaded: handing rows to the processor and back would take longer.
const SMALL_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct MatrixArgs {
    values: u64,
    scales: u64,
    pub format: u32,
    pub rows: u32,
    pub cols: u32,
    unused: u32,
}

/// Uploads in order, each with its source and the point at which the kernels have got to it.
pub type Uploads = VecDeque<(Event, Vec<Matrix>)>;

/// In bytes and operations a second, as measured.
#[derive(Clone, Copy, Debug)]
pub struct Rates {
    pub upload: f64,
    processor_bytes: f64,
    processor_operations: f64,
}

impl MatrixArgs {
    /// # Panics
    /// If the matrix is not on the card.
    pub fn of(matrix: &Matrix) -> Self {
        let (memory, scales_at) = matrix.on_card.as_ref().expect("a matrix on the card");
        let (rows, cols) = (matrix.rows() as u32, matrix.cols() as u32);
        Self {
            values: memory.address,
            scales: memory.address + scales_at,
            format: matrix.format as u32,
            rows,
            cols,
            unused: 0,
        }
    }
}

impl Cuda {
    /// Waits until no more than `ahead` bytes are, and lets go of the sources that have been copied.
    pub(super) fn catch_up(&self, ahead: u64) -> Result<MutexGuard<'_, Uploads>> {
        let mut uploads = self.uploads.lock().unwrap_or_else(PoisonError::into_inner);
        while let Some((reached, _)) = uploads.front() {
            if uploads.iter().flat_map(|(_, sources)| sources).map(Matrix::bytes).sum::<u64>() > ahead {
                reached.wait()?;
            } else if !reached.has_passed() {
                break;
            }
            uploads.pop_front();
        }
        Ok(uploads)
    }

    /// The matrices on the card. The host doesn't wait for those that have to be uploaded; the kernels do.
    pub(super) fn on_card(&self, matrices: &[&Matrix]) -> Result<Vec<Matrix>> {
        let sources: Vec<_> =
            matrices.iter().filter(|matrix| !matrix.is_on_card()).map(|&matrix| matrix.clone()).collect();
        if sources.is_empty() {
            return Ok(matrices.iter().map(|&matrix| matrix.clone()).collect());
        }
        let (mut uploads, mut memories) = (self.catch_up(UPLOAD_AHEAD_BYTES)?, Vec::new());
        let scales_at = |matrix: &Matrix| matrix.values.len().next_multiple_of(16);
        let written = sources.iter().try_for_each(|matrix| {
            memories.push(self.card.allocate(scales_at(matrix) + matrix.scales.len(), Stream::Uploads)?);
            let parts = [(0, &matrix.values), (scales_at(matrix), &matrix.scales)]
                .into_iter()
                .filter(|(_, bytes)| !bytes.is_empty());
            // SAFETY: the sources are kept in `uploads` until the kernels have passed this point.
            parts.into_iter().try_for_each(|(at, bytes)| unsafe {
                self.card.write(&memories[memories.len() - 1], at, bytes, Stream::Uploads)
            })
        });
        // Also after a failure, as what was begun is freed in the kernels' order.
        self.card.await_uploads()?;
        uploads.push_back((self.card.mark(Stream::Compute)?, sources));
        written?;
        let mut memories = memories.into_iter();
        let moved = |&matrix: &&Matrix| match matrix.is_on_card() {
            true => matrix.clone(),
            false => matrix.moved_to(memories.next().expect("one for each source"), scales_at(matrix) as u64),
        };
        Ok(matrices.iter().map(moved).collect())
    }

    /// A vector or another small tensor, as F32.
    pub(super) fn small(&self, matrix: &Matrix) -> Result<Buffer> {
        match &matrix.on_card {
            Some((memory, _)) if matrix.format == Format::F32 => {
                Ok(Buffer::sharing(memory.clone(), matrix.rows(), matrix.cols()))
            }
            Some(_) => self.embed(matrix, &Vec::from_iter(0..matrix.rows() as u32)),
            None => self.upload(&matrix.widened(), matrix.cols()),
        }
    }

    pub(super) fn settled(&self, mut matrix: Matrix, on_card: bool) -> Result<Matrix> {
        if on_card && matrix.rows() == 1 && matrix.format == Format::Bf16 && !matrix.is_on_card() {
            let values = bytemuck::cast_slice(&matrix.widened()).to_vec();
            matrix = Matrix::new(Format::F32, 1, matrix.cols(), values.into(), Bytes::new());
        }
        if on_card {
            return Ok(self.on_card(&[&matrix])?.remove(0));
        }
        if matrix.bytes() > SMALL_BYTES {
            // They may follow the values, and a copy must not cross the end of pinned pages.
            matrix.scales = Bytes::copy_from_slice(&matrix.scales);
            let values = std::mem::take(&mut matrix.values);
            // SAFETY: the bytes keep their pages, and the driver refuses pages that are pinned already.
            matrix.values = unsafe { self.card.pin(values.as_ptr(), values.len(), values) }
                .map_or_else(|values| values, Bytes::from_owner);
        }
        Ok(matrix)
    }

    /// Whether the processor would be done with these weights before they had been uploaded. The bits are the same.
    pub(super) fn suits_processor(&self, matrices: &[&Matrix], tokens: usize) -> Result<bool> {
        let bytes: u64 = matrices.iter().map(|matrix| matrix.bytes()).sum();
        if bytes <= SMALL_BYTES || matrices.iter().any(|matrix| matrix.is_on_card()) {
            return Ok(false);
        }
        let (rates, operations) =
            (self.rates()?, matrices.iter().map(|matrix| 2 * matrix.rows() * matrix.cols() * tokens).sum::<usize>());
        let seconds = (bytes as f64 / rates.processor_bytes).max(operations as f64 / rates.processor_operations);
        Ok(seconds < bytes as f64 / rates.upload || matrices.iter().any(|matrix| matrix.bytes() > UPLOAD_AHEAD_BYTES))
    }

    /// Measured when first needed, on more than the processor's caches hold.
    pub fn rates(&self) -> Result<Rates> {
        const SIDE: usize = 2048;
        const COUNT: usize = 32;
        if let Some(rates) = self.rates.get() {
            return Ok(*rates);
        }
        let plain = |rows| Matrix::new(Format::Bf16, rows, SIDE, vec![0x3c; 2 * rows * SIDE].into(), Bytes::new());
        let (large, small) = (plain(COUNT * SIDE), self.settled(plain(SIDE), false)?);
        let best = |amount: usize, work: &dyn Fn() -> Result<()>| {
            (0..3).try_fold(0.0, |best: f64, _| {
                let start = Instant::now();
                work().map(|()| best.max(amount as f64 / start.elapsed().as_secs_f64()))
            })
        };
        let multiply = |matrix: &Matrix, tokens| self.cpu.linears(&[matrix], &Buffer::zeros(tokens, SIDE)).map(drop);
        let rates = Rates {
            upload: best(4 * small.bytes() as usize, &|| {
                (0..4).try_for_each(|_| self.on_card(&[&small]).map(drop)).and_then(|()| self.card.finish())
            })?,
            processor_bytes: best(large.bytes() as usize, &|| multiply(&large, 1))?,
            processor_operations: best(2 * SIDE * SIDE * 16, &|| multiply(&small, 16))?,
        };
        Ok(*self.rates.get_or_init(|| rates))
    }
}
