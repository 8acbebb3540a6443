//! Tiles of several segments, one below another. Products take all their rows at once; only attention, KDA's scan and
//! positions go by segment.

use std::ops::Range;

use deltafin_kernels::{Attention, Buffer, Device, Index, Kda, KdaInputs, Matrix, Routes};
use deltafin_kv::{Extension, Sequence};
use deltafin_storage::{Experts, Weight};

use crate::clock::{Clock, Stage};
use crate::{Ops, Result};

/// A tile's place in a stack.
pub struct Span {
    pub segment: usize,
    pub tile: usize,
    /// Of the tile's first row, in its segment.
    pub first: usize,
    pub rows: Range<usize>,
}

/// What is made of a router that is run before attention.
#[derive(Clone, Copy)]
pub enum Guessing {
    None,
    /// Each row's surest experts are read.
    ByRow,
    /// Those are read that several rows would take.
    Union,
}

/// What an indexer makes of a stack's rows.
pub struct Selection {
    /// `[rows, heads · width]`
    pub queries: Buffer,
    /// `[rows, heads]`
    pub weights: Buffer,
    /// `[rows, width]`
    pub keys: Buffer,
    /// The positions that each row selects.
    pub count: usize,
}

pub struct Stack<'a, 'b> {
    pub ops: Ops<'a>,
    pub layer: usize,
    pub experts: &'a mut Experts,
    pub clock: &'a mut Clock,
    pub guessing: Guessing,
    pub spans: &'a [Span],
    /// By segment.
    pub states: &'a mut [(&'b mut Extension, &'b mut Sequence)],
}

/// The parts' rows, one part below another. A lone part is not copied.
pub fn stacked(device: &dyn Device, mut parts: Vec<Buffer>) -> Result<Buffer> {
    if parts.len() == 1 { Ok(parts.remove(0)) } else { Ok(device.stack(&parts)?) }
}

impl Stack<'_, '_> {
    pub fn lap(&mut self, stage: Stage) {
        self.clock.lap(stage, self.ops.trunk);
    }

    /// Whether this router is run a whole layer early, and not just before its own attention. That is less exact, but a
    /// card's attention is over too soon to keep the drives busy.
    pub fn guesses_ahead(&self, router: Weight) -> bool {
        let trunk = self.ops.trunk;
        let is_on_card = trunk.is_resident() && trunk.resident(router).is_some_and(Matrix::is_on_card);
        is_on_card && matches!(self.guessing, Guessing::ByRow)
    }

    pub fn wants_a_guess(&mut self, experts: usize) -> bool {
        match self.guessing {
            Guessing::None => false,
            Guessing::ByRow => self.experts.wants_a_guess(experts),
            Guessing::Union => self.experts.reads_ahead(),
        }
    }

    pub fn guess(&mut self, experts: usize, routes: &Routes) {
        match self.guessing {
            Guessing::None => {}
            Guessing::ByRow => self.experts.guess(experts, routes),
            Guessing::Union => self.experts.guess_union(experts, routes),
        }
    }

    /// Each tile's positions in its own sequence.
    pub fn positions(&self) -> impl Iterator<Item = Range<usize>> {
        self.spans.iter().map(|span| {
            let first = self.states[span.segment].1.tokens().len() + span.first;
            first..first + span.rows.len()
        })
    }

    /// Gives `work` each tile's rows of the inputs in turn, with its first row, and stacks the results.
    fn by_tile<const N: usize>(
        &mut self,
        inputs: [Buffer; N],
        mut work: impl FnMut(&mut Extension, &mut Sequence, usize, [Buffer; N]) -> Result<Buffer>,
    ) -> Result<Buffer> {
        let device = self.ops.device;
        if let [span] = self.spans {
            let (extension, sequence) = &mut self.states[span.segment];
            return work(extension, sequence, span.first, inputs);
        }
        let mut results = Vec::new();
        for span in self.spans {
            let mut own = Vec::new();
            for input in &inputs {
                own.push(device.rows(input, span.rows.clone())?);
            }
            let own = own.try_into().unwrap_or_else(|_| unreachable!("one for each input"));
            let (extension, sequence) = &mut self.states[span.segment];
            results.push(work(extension, sequence, span.first, own)?);
        }
        stacked(device, results)
    }

    /// Adds `rows` to their caches, and lets each query attend to its own row and all before it.
    pub fn attend(
        &mut self,
        queries: Buffer,
        rows: Buffer,
        [key, value]: [Range<usize>; 2],
        scale: f32,
    ) -> Result<Buffer> {
        let device = self.ops.device;
        let layer = self.layer;
        self.by_tile([queries, rows], |extension, sequence, first, [queries, rows]| {
            let len = sequence.tokens().len() + first + rows.rows();
            let pages = extension.write_tile(device, sequence, layer, first, &rows)?.pages();
            let attention = Attention { pages, len, key: key.clone(), value: value.clone(), scale, causal: true };
            Ok(device.attend(&queries, &attention)?)
        })
    }

    /// The same over the positions that each query selects. The index's keys are cached after the rows.
    pub fn attend_sparse(
        &mut self,
        queries: Buffer,
        rows: Buffer,
        [key, value]: [Range<usize>; 2],
        scale: f32,
        selection: Selection,
    ) -> Result<Buffer> {
        let device = self.ops.device;
        let layer = self.layer;
        let index_key = rows.width()..rows.width() + selection.keys.width();
        let inputs = [queries, device.join(&[&rows, &selection.keys], 1)?, selection.queries, selection.weights];
        self.by_tile(inputs, |extension, sequence, first, [queries, rows, index_queries, weights]| {
            let len = sequence.tokens().len() + first + rows.rows();
            let pages = extension.write_tile(device, sequence, layer, first, &rows)?.pages();
            let attention = Attention { pages, len, key: key.clone(), value: value.clone(), scale, causal: true };
            let index = Index::new(&index_queries, &weights, index_key.clone(), selection.count);
            Ok(device.attend_sparse(&queries, &attention, &index)?)
        })
    }

    /// KDA's recurrence, on q, k, v, the decay and the strength. Gives `[rows, heads · dim]`.
    pub fn scan(&mut self, kda: &Kda, inputs: [Buffer; 5]) -> Result<Buffer> {
        let device = self.ops.device;
        let layer = self.layer;
        self.by_tile(inputs, |extension, sequence, first, [q, k, v, decay, strength]| {
            let qkv = [q, k, v];
            let inputs = KdaInputs { qkv: &qkv, decay: &decay, strength: &strength };
            let (recalled, updates) = device.kda_scan(kda, &inputs, extension.kda_state(sequence, layer, first))?;
            extension.record_tile(device, sequence, layer, first, qkv, updates)?;
            Ok(recalled)
        })
    }
}
