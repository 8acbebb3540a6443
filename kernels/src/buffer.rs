use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use crate::allocator::{self, or_unwind};
use crate::card::CardMemory;

pub(crate) const LANES: usize = 16;

/// Sixteen values that fill one cache line.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Line(pub [f32; LANES]);

impl Line {
    pub const ZERO: Self = Self([0.0; LANES]);
}

/// Rows of F32 activations or state. Only the [`Device`](crate::Device) that made a buffer looks into it.
///
/// Without memory for it, a clone or an operation unwinds with a [`DeviceError`](crate::DeviceError).
pub struct Buffer {
    rows: usize,
    width: usize,
    /// Empty if they are on a card, where clones share them until one is written to.
    values: Vec<f32>,
    pub(crate) on_card: Option<Arc<dyn CardMemory>>,
}

impl Clone for Buffer {
    fn clone(&self) -> Self {
        Self { values: or_unwind(allocator::copy_of(&self.values)), on_card: self.on_card.clone(), ..*self }
    }
}

impl Buffer {
    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub(crate) fn zeros(rows: usize, width: usize) -> Self {
        Self::of_shape(or_unwind(allocator::zeros(rows * width)), rows, width)
    }

    pub(crate) fn of_shape(values: Vec<f32>, rows: usize, width: usize) -> Self {
        assert_eq!(values.len(), rows * width);
        Self { rows, width, values, on_card: None }
    }

    pub(crate) fn from_values(values: Vec<f32>, width: usize) -> Self {
        assert!(values.len().is_multiple_of(width));
        Self { rows: values.len() / width, width, values, on_card: None }
    }

    pub(crate) fn sharing(memory: Arc<dyn CardMemory>, rows: usize, width: usize) -> Self {
        Self { rows, width, values: Vec::new(), on_card: Some(memory) }
    }

    /// The same values, cut into another number of rows.
    pub(crate) fn with_rows(self, rows: usize) -> Self {
        assert!((self.rows * self.width).is_multiple_of(rows));
        Self { rows, width: self.rows * self.width / rows, ..self }
    }

    pub(crate) fn values(&self) -> &[f32] {
        &self.values
    }

    pub(crate) fn values_mut(&mut self) -> &mut [f32] {
        &mut self.values
    }

    #[inline]
    pub(crate) fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.width..][..self.width]
    }

    #[inline]
    pub(crate) fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.width..][..self.width]
    }
}
