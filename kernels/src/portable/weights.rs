//! Weights as the kernels see them: in place where the card reads the host's memory, and else copied.

use std::ops::Range;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use bytes::Bytes;

use super::kernels::Kernel;
use super::memory::{Block, Import, Span, WORD};
use super::native::Resident;
use super::{Portable, Result, len, span};
use crate::buffer::LANES;
use crate::card::{Card, CardMemory, SMALL_BYTES, Sharing, lock};
use crate::{Buffer, Device, Format, Matrix, Mlp};

/// As many rows as one binding holds.
#[derive(Clone)]
pub struct Part {
    pub format: Format,
    pub rows: Range<usize>,
    pub cols: usize,
    /// In bytes.
    pub stride: usize,
    pub values: Span,
    pub scales: Span,
    /// Of packed rows after these, which their escapes' distances count.
    skipped: usize,
}

impl Part {
    /// Activations in the place of weights: some columns of each row.
    pub fn of_columns(buffer: &Buffer, columns: Range<usize>) -> Self {
        let values = Span { lead: 4 * columns.start, ..span(buffer) };
        let (rows, cols, stride) = (0..buffer.rows(), columns.len(), 4 * buffer.width());
        Self { format: Format::F32, rows, cols, stride, scales: span(buffer), values, skipped: 0 }
    }

    /// Whether its rows are whole steps of the lanes, and can be loaded in words.
    pub fn is_even(&self) -> bool {
        let are_aligned = [self.values.lead, self.stride].iter().all(|bytes| bytes.is_multiple_of(WORD));
        self.cols > 0 && self.cols.is_multiple_of(LANES) && are_aligned
    }

    /// `Weights` of `formats.wgsl`, for some of its own rows.
    pub fn arguments(&self, rows: Range<usize>) -> [usize; 8] {
        let scale_stride = self.format.scale_bytes(self.cols);
        let (values_at, scales_at) =
            (self.values.lead + rows.start * self.stride, self.scales.lead + rows.start * scale_stride);
        [self.format as usize, rows.len(), self.cols, values_at, self.stride, scales_at, scale_stride, self.skipped]
    }
}

/// How weights come to be where the kernels read them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stay {
    /// In the host's memory if it is imported, and else as `Kept`.
    InPlace,
    Kept,
    /// For the next operation.
    Briefly,
    /// Ahead of need, from weights that are resident anyway.
    Staged,
}

#[derive(Default)]
struct Weights {
    parts: Vec<Part>,
    blocks: Vec<Arc<Block>>,
    resident: Vec<Resident>,
    /// A vector as F32, on the host and on the card.
    vector: Option<(Matrix, Buffer)>,
}

impl RefUnwindSafe for Weights {}

impl CardMemory for Weights {}

fn weights(matrix: &Matrix) -> Option<&Weights> {
    matrix.on_card.as_ref().map(|(memory, _)| memory.own())
}

/// # Panics
/// If the matrix is not on the card.
pub fn parts(matrix: &Matrix) -> &[Part] {
    &weights(matrix).expect("a matrix on the card").parts
}

struct Imported {
    values: Bytes,
    _import: Import,
}

impl AsRef<[u8]> for Imported {
    fn as_ref(&self) -> &[u8] {
        &self.values
    }
}

fn padded_len(run: &Bytes) -> usize {
    run.len().next_multiple_of(WORD)
}

impl Portable {
    /// These runs of bytes, one after another and each from a whole word.
    fn place(&self, runs: &[Bytes], stay: Stay, blocks: &mut Vec<Arc<Block>>) -> Result<Span> {
        let sources = Vec::from_iter(runs.iter().map(|run| (self.memory.find(run), run)));
        if let (Stay::InPlace, [(Some(span), _)]) = (stay, &sources[..]) {
            return Ok(span.clone());
        }
        let bytes = runs.iter().map(padded_len).sum();
        self.pace.note_upload(bytes as u64);
        let imported = sources.iter().map(|(span, run)| Some((span.clone()?, padded_len(run)))).collect();
        if let (Stay::Briefly | Stay::Staged, Some(imported)) = (stay, imported)
            && let Some(span) = lock(&self.queue).send(imported, stay == Stay::Staged)?
        {
            return Ok(span);
        }
        let block = self.block(bytes)?;
        let (out, mut at) = (block.span(), 0);
        // A barrier comes between two copies into one block, so neighbours go as one.
        for neighbours in
            sources.chunk_by(|(a, _), (b, _)| a.as_ref().zip(b.as_ref()).is_some_and(|(a, b)| a.runs_into(b)))
        {
            let bytes = neighbours.iter().map(|(_, run)| padded_len(run)).sum();
            let mut queue = lock(&self.queue);
            match &Vec::from_iter(neighbours.iter().filter_map(|(span, _)| span.as_ref()))[..] {
                [first, rest @ ..] => {
                    queue.carry(&out, at, &Span { size: (first.lead + bytes) as u64, ..(*first).clone() }, bytes)?;
                    queue.hold(rest);
                }
                [] => queue.write(&out, at, neighbours[0].1)?,
            }
            at += bytes;
        }
        blocks.push(Arc::new(block));
        Ok(out)
    }

    fn in_place_or(&self, stay: Stay) -> Stay {
        if self.reads_in_place() { Stay::InPlace } else { stay }
    }

    /// A copy of an expert that takes only one of a kernel's bindings. `None` for other MLPs, and if none is needed.
    fn in_one_block(&self, mlp: &Mlp, stay: Stay) -> Result<Option<Mlp>> {
        let matrices = mlp.matrices();
        let mut runs = Vec::from_iter(matrices.iter().flat_map(|of| [of.values.clone(), of.scales.clone()]));
        let is_far = |matrix: &&Matrix| matrix.format == Format::Mxfp4 && self.bytes_to_upload(matrix) > 0;
        if !matrices.iter().all(is_far) || runs.iter().map(padded_len).sum::<usize>() as u64 > self.memory.largest {
            return Ok(None);
        }
        runs.sort_by_key(|run| run.as_ptr());
        let mut blocks = Vec::new();
        let whole = self.place(&runs, stay, &mut blocks)?;
        let mut resident =
            Vec::from_iter((stay == Stay::Kept).then(|| self.memory.native.keep_resident(&whole.buffer)));
        let span_of = |own: &Bytes| {
            let before = runs.iter().take_while(|run| run.as_ptr_range() != own.as_ptr_range());
            Span { lead: before.map(padded_len).sum(), ..whole.clone() }
        };
        let [gate, up, down] = matrices.map(|matrix| {
            let (format, cols) = (matrix.format, matrix.cols());
            let (values, scales) = (span_of(&matrix.values), span_of(&matrix.scales));
            let part =
                Part { format, rows: 0..matrix.rows(), cols, stride: format.bytes(cols), values, scales, skipped: 0 };
            let resident = std::mem::take(&mut resident);
            matrix.moved_to(
                Arc::new(Weights { parts: vec![part], blocks: blocks.clone(), resident, vector: None }),
                [0; 2],
            )
        });
        Ok(Some(Mlp { gate, up, down }))
    }

    pub(super) fn mlp_on_card(&self, mlp: &Mlp) -> Result<Mlp> {
        let apart = || mlp.try_map(|matrix| self.on_card(matrix));
        self.in_one_block(mlp, Stay::Briefly)?.map_or_else(apart, Ok)
    }

    pub(super) fn kept_expert(&self, mlp: &Mlp) -> Result<Mlp> {
        let apart = || mlp.try_map(|matrix| self.kept(matrix, self.in_place_or(Stay::Kept)));
        self.in_one_block(mlp, Stay::Kept)?.map_or_else(apart, Ok)
    }

    fn lay_out(&self, matrix: &Matrix, stay: Stay) -> Result<Weights> {
        let (format, rows, cols) = (matrix.format, matrix.rows(), matrix.cols());
        let (stride, scale_stride) = (format.bytes(cols), format.scale_bytes(cols));
        let escapes = matrix.values.slice(rows * stride..);
        let most_rows = ((self.memory.largest as usize).saturating_sub(escapes.len()) / stride.max(1)).max(1);
        let mut weights = Weights::default();
        for first in (0..rows).step_by(most_rows) {
            let end = rows.min(first + most_rows);
            let runs = match end == rows || escapes.is_empty() {
                true => vec![matrix.values.slice(first * stride..end * stride + escapes.len())],
                false => vec![matrix.values.slice(first * stride..end * stride), escapes.clone()],
            };
            let values = self.place(&runs, stay, &mut weights.blocks)?;
            let scales = match matrix.scales.slice(first * scale_stride..end * scale_stride) {
                none if none.is_empty() => Span { lead: 0, lease: none, ..values.clone() },
                scales => self.place(&[scales], stay, &mut weights.blocks)?,
            };
            let skipped = if escapes.is_empty() { 0 } else { (rows - end) * stride };
            weights.parts.push(Part { format, rows: first..end, cols, stride, values, scales, skipped });
        }
        Ok(weights)
    }

    pub(super) fn placed(&self, matrix: &Matrix, stay: Stay) -> Result<Matrix> {
        Ok(matrix.moved_to(Arc::new(self.lay_out(matrix, stay)?), [0; 2]))
    }

    pub(super) fn staged_copy(&self, matrix: &Matrix) -> Option<Matrix> {
        lock(&self.staged).iter().find(|(source, _)| source.is(matrix)).map(|(_, copy)| copy.clone())
    }

    pub(super) fn on_card(&self, matrix: &Matrix) -> Result<Matrix> {
        if matrix.is_on_card() {
            return Ok(matrix.clone());
        }
        self.staged_copy(matrix).map_or_else(|| self.placed(matrix, self.in_place_or(Stay::Briefly)), Ok)
    }

    pub(super) fn stage(&self, weights: &[&Matrix], bytes_before: u64, seconds: f64) -> Result<()> {
        lock(&self.staged).clear();
        self.upload_ahead(weights, bytes_before, seconds, |matrix| {
            let copy = self.placed(matrix, Stay::Staged);
            Ok(copy.map(|copy| lock(&self.staged).push((matrix.clone(), copy))).is_ok())
        })?;
        // Without a copy engine the uploads are kernels.
        if lock(&self.queue).has_bus() { Ok(()) } else { self.start() }
    }

    /// For as long as the result lives. A slab that the weights lie in goes with them.
    fn kept(&self, matrix: &Matrix, stay: Stay) -> Result<Matrix> {
        if matrix.is_on_card() {
            return Ok(matrix.clone());
        }
        let mut weights = self.lay_out(matrix, stay)?;
        // What is read in place is resident with its import.
        weights.resident =
            weights.blocks.iter().map(|block| self.memory.native.keep_resident(&block.span().buffer)).collect();
        if matrix.rows() == 1 {
            let copy = Matrix::new(
                Format::F32,
                1,
                matrix.cols(),
                bytemuck::cast_slice(&matrix.widened()).to_vec().into(),
                Bytes::new(),
            );
            weights.vector = Some((copy, self.upload(&matrix.widened(), matrix.cols())?));
        }
        Ok(matrix.moved_to(Arc::new(weights), [0; 2]))
    }

    pub(super) fn settled(&self, mut matrix: Matrix, on_card: bool) -> Result<Matrix> {
        // One copy to the card is as quick as one into a mapping.
        let stays = !on_card || self.reads_in_place() && matrix.format == Format::Packed;
        if stays && matrix.bytes() > SMALL_BYTES && self.memory.imports_freely() {
            matrix = self.imported(matrix);
        }
        if on_card { self.kept(&matrix, if stays { Stay::InPlace } else { Stay::Kept }) } else { Ok(matrix) }
    }

    fn imported(&self, matrix: Matrix) -> Matrix {
        let Some(mut own) = matrix.in_own_mapping() else { return matrix };
        let values = own.values.clone();
        // SAFETY: the values start their own mapping, and keep it.
        if let Some(import) = unsafe { self.memory.import(values.as_ptr(), values.len(), Box::new(values.clone())) } {
            own.values = Bytes::from_owner(Imported { values, _import: import });
        }
        own
    }

    pub(super) fn widen(&self, table: &Matrix, ids: &[u32], is_scaled: bool) -> Result<Buffer> {
        assert!(ids.iter().all(|&id| (id as usize) < table.rows()));
        let (out, list) = (self.blank(ids.len(), table.cols())?, self.list(ids)?);
        for part in parts(table) {
            let bindings = [&part.values, &part.scales, &span(&out), &list.span()];
            let arguments = [&part.arguments(0..part.rows.len())[..], &[len(&out), part.rows.start, is_scaled.into()]];
            lock(&self.queue).for_each(Kernel::Widen, len(&out), &bindings, &arguments.concat(), 0)?;
        }
        Ok(out)
    }

    /// A vector or another small tensor, as F32.
    pub(super) fn small(&self, matrix: &Matrix) -> Result<Buffer> {
        match weights(matrix) {
            Some(Weights { vector: Some((_, widened)), .. }) => Ok(widened.clone()),
            Some(_) => self.widen(matrix, &Vec::from_iter(0..matrix.rows() as u32), false),
            None => self.upload(&matrix.widened(), matrix.cols()),
        }
    }

    pub(super) fn vector_on_host<'a>(&self, vector: &'a Matrix) -> &'a Matrix {
        weights(vector).map_or(vector, |weights| &weights.vector.as_ref().expect("a settled vector").0)
    }
}
