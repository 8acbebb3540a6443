//! Declaring a layer's experts, in each of the ways that checkpoints store them.

use deltafin_kernels::Format;

use super::{MAX_PIECES, Manifest, too_large};
use crate::catalog::{ExpertLayer, Kind, Span, Stored};
use crate::{Result, StorageError};

/// A layer's experts: each is an MLP from `width` to `inner` and back, and a row uses `per_row` of them.
#[derive(Clone, Copy)]
pub struct ExpertShape {
    /// Among all the model's layers.
    pub layer: usize,
    pub count: usize,
    pub per_row: usize,
    pub width: usize,
    pub inner: usize,
}

impl Manifest {
    /// A layer of MXFP4 experts, whose modules are `<prefix>.<expert>.w1` (gate), `w2` (down) and `w3` (up). Returns the
    /// layer's number among those with experts.
    pub fn mxfp4_experts(&mut self, shape: ExpertShape, prefix: String) -> Result<usize> {
        let ExpertShape { width, inner, .. } = shape;
        let gate = Stored { format: Format::Mxfp4, rows: inner, cols: width, at: 0 };
        let down = Stored { rows: width, cols: inner, at: gate.scales().end, ..gate };
        let up = Stored { at: down.scales().end, ..gate };
        let parts = [("w1", gate), ("w2", down), ("w3", up)].map(|(module, matrix)| {
            [(module, "packed", matrix.rows, matrix.values()), (module, "scale", matrix.rows, matrix.scales())]
        });
        let tensor_at = {
            let parts = parts.clone();
            move |expert: usize, at: usize| {
                let (module, part, ..) =
                    parts.as_flattened().iter().find(|part| at < part.3.end).unwrap_or(&parts[2][1]);
                format!("{prefix}.{expert}.{module}.weight_{part}")
            }
        };
        let first = self.pieces.len();
        for expert in 0..shape.count {
            let mut spans = Vec::new();
            for (_, _, rows, bytes) in parts.as_flattened() {
                spans.push(self.span(&tensor_at(expert, bytes.start), &[*rows, bytes.len() / rows], true)?.1);
            }
            self.add_expert(shape, expert, spans)?;
        }
        Ok(self.add_layer(shape, first, [gate, up, down], Box::new(tensor_at)))
    }

    /// The same for experts that are stacked in two tensors: gate rows and then up rows in the first, down in the second.
    pub fn stacked_experts(&mut self, shape: ExpertShape, names: [String; 2]) -> Result<usize> {
        let ExpertShape { count, width, inner, .. } = shape;
        let (format, inputs) = self.span(&names[0], &[count, 2 * inner, width], false)?;
        let (down_format, outputs) = self.span(&names[1], &[count, width, inner], false)?;
        let gate = Stored { format, rows: inner, cols: width, at: 0 };
        let up = Stored { at: gate.values().end, ..gate };
        let down = Stored { format: down_format, rows: width, cols: inner, at: up.values().end };
        let first = self.pieces.len();
        for expert in 0..count {
            let share = |stack: Span| Span {
                offset: stack.offset + stack.len / count as u64 * expert as u64,
                len: stack.len / count as u64,
                ..stack
            };
            self.add_expert(shape, expert, vec![share(inputs), share(outputs)])?;
        }
        Ok(self.add_layer(
            shape,
            first,
            [gate, up, down],
            Box::new(move |_, at| names[usize::from(at >= down.at)].clone()),
        ))
    }

    /// The same for experts of floats, whose modules are `<prefix>.<expert>.gate_proj`, `up_proj` and `down_proj`.
    pub fn separate_experts(&mut self, shape: ExpertShape, prefix: String) -> Result<usize> {
        let ExpertShape { width, inner, .. } = shape;
        let name = move |expert: usize, module: &str| format!("{prefix}.{expert}.{module}_proj.weight");
        let (format, _) = self.span(&name(0, "down"), &[width, inner], false)?;
        // Shards hold their tensors in the order of the names, which makes an expert one run.
        let down = Stored { format, rows: width, cols: inner, at: 0 };
        let gate = Stored { format, rows: inner, cols: width, at: down.values().end };
        let up = Stored { at: gate.values().end, ..gate };
        let parts = [("down", down), ("gate", gate), ("up", up)];
        let first = self.pieces.len();
        for expert in 0..shape.count {
            let mut spans = Vec::new();
            for (module, matrix) in parts {
                let tensor = name(expert, module);
                match self.span(&tensor, &[matrix.rows, matrix.cols], false)? {
                    (own, span) if own == format => spans.push(span),
                    _ => {
                        return Err(StorageError::Refused(format!(
                            "tensor `{tensor}` has another type than its layer's"
                        )));
                    }
                }
            }
            self.add_expert(shape, expert, spans)?;
        }
        let tensor_at = move |expert: usize, at: usize| name(expert, parts[(at / gate.at).min(2)].0);
        Ok(self.add_layer(shape, first, [gate, up, down], Box::new(tensor_at)))
    }

    fn add_expert(&mut self, shape: ExpertShape, expert: usize, mut spans: Vec<Span>) -> Result<()> {
        spans.dedup_by(|next, run| {
            let adjoins = (next.shard, next.offset) == (run.shard, run.end());
            run.len += if adjoins { next.len } else { 0 };
            adjoins
        });
        let kind = Kind::Expert { layer: self.layers.len(), expert };
        self.pieces.push(self.loose_files.piece(format!("L{}-E{expert}.bin", shape.layer), kind, spans.into()));
        if self.pieces.len() > MAX_PIECES { Err(too_large()) } else { Ok(()) }
    }

    fn add_layer(
        &mut self,
        shape: ExpertShape,
        first: usize,
        matrices: [Stored; 3],
        tensor_at: Box<dyn Fn(usize, usize) -> String + Send + Sync>,
    ) -> usize {
        self.layers.push(ExpertLayer {
            number: shape.layer,
            pieces: first..self.pieces.len(),
            per_row: shape.per_row,
            matrices,
            tensor_at,
        });
        self.layers.len() - 1
    }
}
