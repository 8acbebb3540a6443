//! Weights as the kernels see them, and readying those that are used again and again.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use bytes::Bytes;

use super::driver::{Memory, Stream};
use super::{Cuda, Result};
use crate::card::SMALL_BYTES;
use crate::cpu::pack::pack_into;
use crate::{Buffer, Device, Format, Matrix};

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

impl MatrixArgs {
    /// # Panics
    /// If the matrix is not on the card.
    pub fn of(matrix: &Matrix) -> Self {
        Self::of_rows(matrix, 0, matrix.rows())
    }

    pub fn of_rows(matrix: &Matrix, first: usize, rows: usize) -> Self {
        assert!(first + rows <= matrix.rows());
        let (memory, [values_at, scales_at]) = matrix.on_card.as_ref().expect("a matrix on the card");
        let memory = memory.own::<Memory>();
        let (format, cols) = (matrix.format, matrix.cols());
        Self {
            values: memory.address + values_at + (first * format.bytes(cols)) as u64,
            scales: memory.address + scales_at + (first * format.scale_bytes(cols)) as u64,
            format: format as u32,
            rows: rows as u32,
            cols: cols as u32,
            unused: 0,
        }
    }

    /// Activations in the place of weights.
    pub fn of_values(values: u64, rows: usize, cols: usize) -> Self {
        Self { values, scales: 0, format: Format::F32 as u32, rows: rows as u32, cols: cols as u32, unused: 0 }
    }
}

impl Cuda {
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
        // For one upload, pinning in place is quicker than the driver's copy, and a copy of our own is not.
        if matrix.bytes() > SMALL_BYTES && (!on_card || matrix.format == Format::Packed) {
            matrix = self.pinned(matrix);
        }
        if on_card { Ok(self.on_card(&[&matrix])?.remove(0)) } else { Ok(matrix) }
    }

    /// Fresh memory would have to be zeroed and pinned, which takes longer than the packing and the upload together.
    pub(super) fn packed_on_card(&self, matrix: &Matrix, staging: &mut [u8]) -> Result<Option<(Matrix, u64)>> {
        let Some((len, bases)) = pack_into(&self.cpu, matrix, staging) else { return Ok(None) };
        let bases_at = len.next_multiple_of(16);
        let memory = self.allocate(bases_at + bases.len(), Stream::Compute)?;
        // SAFETY: the stream is waited for while both are still borrowed, also after a failure.
        let write = |at, bytes| unsafe { self.card.write(&memory, at, bytes, Stream::Compute) };
        let written = write(0, &staging[..len]).and_then(|()| write(bases_at, &bases));
        self.card.finish().and(written)?;
        let shape = Matrix::packed(matrix.rows(), matrix.cols(), Bytes::new(), Bytes::new());
        Ok(Some((shape.moved_to(Arc::new(memory), [0, bases_at]), (len + bases.len()) as u64)))
    }

    fn pinned(&self, matrix: Matrix) -> Matrix {
        let Some(mut matrix) = matrix.in_own_mapping() else { return matrix };
        let len = matrix.values.len();
        let values = std::mem::take(&mut matrix.values);
        // SAFETY: the values start their own mapping, and keep it.
        let pinned = unsafe { self.card.pin(values.as_ptr(), len, values) };
        matrix.values = pinned.map_or_else(|values| values, Bytes::from_owner);
        matrix
    }
}
