use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use memmap2::MmapMut;

use crate::buffer::Line;
use crate::card::CardMemory;

/// Weights that share one MXFP4 scale.
pub const MXFP4_GROUP: usize = 32;

/// How weights are stored. All are little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    F32,
    Bf16,
    /// Two E2M1 codes a byte, the even column in the low nibble, and an E8M0 scale for every 32 columns.
    Mxfp4,
    /// A signed byte a weight, and an F32 for each row that multiplies its sums.
    Int8,
    /// What [`Device::pack`](crate::Device::pack) makes of BF16, with a base for each row as its scale.
    Packed,
}

pub const FORMATS: [Format; 5] = [Format::F32, Format::Bf16, Format::Mxfp4, Format::Int8, Format::Packed];

impl Format {
    /// Bytes of `cols` weights, scales apart.
    pub const fn bytes(self, cols: usize) -> usize {
        match self {
            Self::F32 => cols * 4,
            Self::Bf16 => cols * 2,
            Self::Mxfp4 => cols / 2,
            Self::Int8 => cols,
            Self::Packed => cols / 2 * 3,
        }
    }

    /// Bytes of a row's scales.
    pub const fn scale_bytes(self, cols: usize) -> usize {
        match self {
            Self::F32 | Self::Bf16 => 0,
            Self::Mxfp4 => cols / MXFP4_GROUP,
            Self::Int8 => 4,
            Self::Packed => 1,
        }
    }
}

/// The weight that an MXFP4 code stands for under a scale. Scale 0 is the subnormal 2⁻¹²⁷ and 255 is NaN.
pub(crate) const fn mxfp4_weight(code: u8, scale: u8) -> f32 {
    let magnitude = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][code as usize & 7];
    let factor = match scale {
        0 => f32::from_bits(1 << 22),
        255 => return f32::NAN,
        _ => f32::from_bits((scale as u32) << 23),
    };
    if code & 8 == 0 { magnitude * factor } else { -(magnitude * factor) }
}

/// For each scale, the weights of its 16 codes. A table, as the product would differ where subnormals are flushed.
pub(crate) static MXFP4_WEIGHTS: [Line; 256] = {
    let mut tables = [Line::ZERO; 256];
    let mut entry = 0;
    while entry < 256 * 16 {
        tables[entry / 16].0[entry % 16] = mxfp4_weight((entry % 16) as u8, (entry / 16) as u8);
        entry += 1;
    }
    tables
};

/// A row-major `[rows, cols]` matrix in its stored form; a vector is one row. It is a lease: whoever lent the bytes
/// gets them back when the last clone is dropped.
#[derive(Clone)]
pub struct Matrix {
    pub(crate) format: Format,
    rows: usize,
    cols: usize,
    pub(crate) values: Bytes,
    pub(crate) scales: Bytes,
    /// In place of those two: a card's memory, and where in it they start.
    pub(crate) on_card: Option<(Arc<dyn CardMemory>, [u64; 2])>,
}

impl Matrix {
    /// `scales` is empty unless the format has them.
    ///
    /// # Panics
    /// If the lengths don't fit the shape, or the format is [`Packed`](Format::Packed), whose bytes are trusted.
    pub fn new(format: Format, rows: usize, cols: usize, values: Bytes, scales: Bytes) -> Self {
        assert!(format != Format::Packed);
        assert_eq!(values.len(), rows * format.bytes(cols));
        assert_eq!(scales.len(), rows * format.scale_bytes(cols));
        assert!(format != Format::Mxfp4 || cols.is_multiple_of(MXFP4_GROUP));
        Self { format, rows, cols, values, scales, on_card: None }
    }

    pub(crate) fn packed(rows: usize, cols: usize, values: Bytes, bases: Bytes) -> Self {
        Self { format: Format::Packed, rows, cols, values, scales: bases, on_card: None }
    }

    pub(crate) fn moved_to(&self, memory: Arc<dyn CardMemory>, starts: [usize; 2]) -> Self {
        let on_card = Some((memory, starts.map(|start| start as u64)));
        Self { values: Bytes::new(), scales: Bytes::new(), on_card, ..*self }
    }

    /// Whether both are the same bytes in the host's memory. While one is held, no other matrix can have its address.
    pub(crate) fn is(&self, other: &Self) -> bool {
        let name = |of: &Self| (of.values.as_ptr_range(), of.scales.as_ptr_range(), of.format, of.rows);
        name(self) == name(other)
    }

    /// With values that start a mapping of their own, which a driver can be given. Packed weights have one already.
    pub(crate) fn in_own_mapping(&self) -> Option<Self> {
        if self.format == Format::Packed {
            return Some(self.clone());
        }
        let mut own = MmapMut::map_anon(self.values.len()).ok()?;
        #[cfg(target_os = "linux")]
        own.advise(memmap2::Advice::HugePage).ok();
        own.copy_from_slice(&self.values);
        Some(Self {
            values: Bytes::from_owner(own),
            scales: Bytes::copy_from_slice(&self.scales),
            on_card: None,
            ..*self
        })
    }

    pub fn is_on_card(&self) -> bool {
        self.on_card.is_some()
    }

    /// Which of the device's cards has it.
    pub fn card(&self) -> Option<usize> {
        self.on_card.as_ref().map(|(memory, _)| memory.card_number())
    }

    /// In the host's memory.
    pub fn bytes(&self) -> u64 {
        (self.values.len() + self.scales.len()) as u64
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    /// Writes a row as [`Format::Int8`], and returns its scale: the largest weight becomes ±127.
    pub fn quantise_row(&self, row: usize, codes: &mut [u8]) -> f32 {
        let mut weights = vec![0.0; self.cols];
        self.view().widen(row, 0, &mut weights);
        // By their bits, so that a NaN reaches the scale and isn't lost.
        let largest = f32::from_bits(weights.iter().map(|weight| weight.abs().to_bits()).max().unwrap_or(0));
        let scale = largest / 127.0;
        for (code, weight) in codes.iter_mut().zip(weights) {
            let steps = weight / scale;
            *code = (steps + 0.5f32.copysign(steps)) as i8 as u8;
        }
        scale
    }

    pub(crate) fn view(&self) -> View<'_> {
        assert!(!self.is_on_card());
        let Self { format, rows, cols, .. } = *self;
        View { format, rows, cols, stride: format.bytes(cols), values: &self.values, scales: &self.scales }
    }

    /// All the weights, row after row. For vectors and other small tensors.
    pub(crate) fn widened(&self) -> Vec<f32> {
        let mut all = vec![0.0; self.rows * self.cols];
        let whole = View { rows: 1, cols: all.len(), stride: self.values.len(), ..self.view() };
        whole.widen(0, 0, &mut all);
        all
    }
}

/// Borrowed rows of weights. Every row lies inside `values`, and its scales inside `scales`: the products rely on it.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    format: Format,
    rows: usize,
    cols: usize,
    stride: usize,
    values: &'a [u8],
    scales: &'a [u8],
}

impl<'a> View<'a> {
    /// Some columns of F32 rows, such as the keys in a page of the attention cache.
    pub fn of_columns(rows: &'a [f32], width: usize, columns: Range<usize>) -> Self {
        assert!(columns.end <= width && rows.len() >= width);
        let values = bytemuck::cast_slice(&rows[columns.start..]);
        Self {
            format: Format::F32,
            rows: rows.len() / width,
            cols: columns.len(),
            stride: width * 4,
            values,
            scales: &[],
        }
    }

    pub fn slice(self, rows: Range<usize>) -> Self {
        assert!(rows.start < rows.end && rows.end <= self.rows);
        let (values, scales) = self.starting_at(rows.start);
        Self { rows: rows.len(), values, scales, ..self }
    }

    pub fn format(&self) -> Format {
        self.format
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    /// Bytes from one row to the next.
    pub fn stride(&self) -> usize {
        self.stride
    }

    /// The values and the scales from the start of a row onwards.
    #[inline(always)]
    pub fn starting_at(&self, row: usize) -> (&'a [u8], &'a [u8]) {
        (&self.values[row * self.stride..], &self.scales[row * self.format.scale_bytes(self.cols)..])
    }

    /// What an [`Int8`](Format::Int8) row's sums are multiplied by.
    #[inline(always)]
    pub fn row_scale(&self, row: usize) -> f32 {
        f32::from_le_bytes(self.scales.as_chunks().0[row])
    }

    /// Writes a row's weights from column `first` on, without a row's scale. This is the definition of each format.
    #[inline(always)]
    pub fn widen(&self, row: usize, first: usize, out: &mut [f32]) {
        assert!(row < self.rows && first + out.len() <= self.cols);
        let (values, scales) = self.starting_at(row);
        match self.format {
            Format::F32 => {
                for (weight, bytes) in out.iter_mut().zip(values[first * 4..].as_chunks().0) {
                    *weight = f32::from_le_bytes(*bytes);
                }
            }
            Format::Bf16 => {
                for (weight, bytes) in out.iter_mut().zip(values[first * 2..].as_chunks().0) {
                    *weight = f32::from_bits(u32::from(u16::from_le_bytes(*bytes)) << 16);
                }
            }
            Format::Packed => {
                for (weight, col) in out.iter_mut().zip(first..) {
                    *weight = crate::packing::weight(values, scales[0], col);
                }
            }
            Format::Int8 => {
                for (weight, &code) in out.iter_mut().zip(&values[first..]) {
                    *weight = f32::from(code as i8);
                }
            }
            Format::Mxfp4 => {
                for (weight, col) in out.iter_mut().zip(first..) {
                    let code = (values[col / 2] >> (4 * (col % 2))) & 15;
                    *weight = MXFP4_WEIGHTS[usize::from(scales[col / MXFP4_GROUP])].0[usize::from(code)];
                }
            }
        }
    }
}
