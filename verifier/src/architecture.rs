//! What a model's own code provides. It owns no loop: it sees one [`Stack`] of rows at one layer.

use deltafin_kernels::{Activation, Buffer, Routes};
use deltafin_storage::Weight;

use crate::stack::Stack;
use crate::{Ops, Result, Shape};

/// A layer's routed experts.
#[derive(Clone, Copy)]
pub struct ExpertLayer {
    /// Among the layers that have experts.
    pub index: usize,
    pub activation: Activation,
}

/// A stack's rows after a layer's attention.
pub struct Attended {
    /// `[rows, hidden]`, with the attention's result added.
    pub running: Buffer,
    /// `[rows, hidden]`, for the feed-forward part.
    pub x: Buffer,
    pub routes: Option<Routes>,
}

/// All of the feed-forward part that doesn't need the experts, and so runs while they are read.
pub struct Dense {
    /// `[rows, hidden]`, of a dense or shared MLP.
    pub output: Option<Buffer>,
    pub expert_input: Option<Buffer>,
}

/// The bytes of a row's activations, besides what operations take while they run.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RowBytes {
    /// From layer to layer, and between a layer's parts. They are part of [`Shape::bytes_per_row`].
    pub carried: u64,
    /// The experts' input and their sum, which stay on the card even when the rest is offloaded.
    pub routed: u64,
}

/// Of attention that sees only the positions that an indexer chooses.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Sparsity {
    /// The most that a row attends to.
    pub positions: usize,
    /// What all layers' indexers take between one row and one token of its context.
    pub index_operations: u64,
    pub index_bytes: u64,
}

/// A layer is `attention`, `dense`, its experts and `merge`, in that order. `streams` are as in a
/// [`Tile`](deltafin_kv::Tile).
pub trait Architecture: Send {
    /// Whether a tensor of this name in the checkpoint is one that the model should have declared.
    fn is_weight(&self, tensor: &str) -> bool;

    fn shape(&self) -> Shape;

    fn row_bytes(&self) -> RowBytes;

    /// Of all layers, between one row and one token of its context.
    fn attention_operations(&self) -> u64;

    fn sparsity(&self) -> Option<Sparsity> {
        None
    }

    /// The projections between a layer's routes and the next layer's that are worth uploading early, the best first.
    fn upcoming_weights(&self, _layer: usize) -> Vec<Weight> {
        Vec::new()
    }

    /// The other projections that run while the layer's experts are read.
    fn dense_weights(&self, _layer: usize) -> Vec<Weight> {
        Vec::new()
    }

    fn embed(&self, ops: Ops, tokens: &[u32]) -> Result<Buffer>;

    /// Whether the layer starts a new running sum, and keeps the last one.
    fn starts_block(&self, layer: usize) -> bool;

    fn experts(&self, layer: usize) -> Option<ExpertLayer>;

    fn attention(&self, stack: &mut Stack, streams: &[&Buffer]) -> Result<Attended>;

    fn dense(&self, ops: Ops, layer: usize, x: Buffer) -> Result<Dense>;

    /// Adds the feed-forward part to the running sum. `routed` is each row's weighted sum of its experts.
    fn merge(
        &self,
        ops: Ops,
        layer: usize,
        running: &mut Buffer,
        dense: Option<Buffer>,
        routed: Option<Buffer>,
    ) -> Result<()>;

    /// The rows' states after the final norm.
    fn finish(&self, ops: Ops, streams: &[&Buffer]) -> Result<Buffer>;

    fn logits(&self, ops: Ops, states: &Buffer) -> Result<Buffer>;
}
