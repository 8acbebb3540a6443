//! What the larger operations take and give.

use std::ops::Range;
use std::sync::Arc;

use crate::{Buffer, Matrix};

/// Positions in a page of an attention cache, which is also a block of the softmax.
pub const PAGE_ROWS: usize = 256;

#[derive(Clone, Copy, Debug)]
pub enum Activation {
    /// `g · σ(g) · u`
    Silu,
    /// `gate_cap · tanh(g / gate_cap) · σ(g) · up_cap · tanh(u / up_cap)`
    Situ { gate_cap: f32, up_cap: f32 },
}

impl Activation {
    /// As the GPUs' kernels take it: whether it has caps, and the gate's and the other.
    pub(crate) fn caps(self) -> (bool, [f32; 2]) {
        match self {
            Self::Silu => (false, [0.0; 2]),
            Self::Situ { gate_cap, up_cap } => (true, [gate_cap, up_cap]),
        }
    }
}

/// `z · Φ(z)`, with Φ the normal distribution.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Gelu {
    Exact,
    /// With `Φ(z) = (1 + tanh(√(2/π) · (z + 0.044715 z³))) / 2`.
    Tanh,
}

/// `down · activation(gate · x, up · x)`
#[derive(Clone)]
pub struct Mlp {
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
}

impl Mlp {
    pub(crate) fn matrices(&self) -> [&Matrix; 3] {
        [&self.gate, &self.up, &self.down]
    }

    pub(crate) fn try_map<E>(&self, mut change: impl FnMut(&Matrix) -> Result<Matrix, E>) -> Result<Self, E> {
        Ok(Self { gate: change(&self.gate)?, up: change(&self.up)?, down: change(&self.down)? })
    }
}

/// How a row's router logits become experts and weights.
#[derive(Clone, Copy)]
pub enum Router<'a> {
    /// Scores are sigmoids. The bias only chooses; the chosen scores are normalised to sum to `scale`.
    Sigmoid { bias: &'a Matrix, scale: f32 },
    /// The largest logits are chosen, and weighted by their softmax.
    Softmax,
}

/// Each row's experts in rising order, with their weights. An index into these lists is a *choice*.
#[derive(Clone, Debug, PartialEq)]
pub struct Routes {
    pub per_row: usize,
    pub experts: Vec<u32>,
    pub weights: Vec<f32>,
}

/// One expert and the choices that fell on it.
pub struct ExpertRows<'a> {
    pub mlp: Mlp,
    pub choices: &'a [usize],
}

impl ExpertRows<'_> {
    /// # Panics
    /// Unless it takes rows of `x` through `inner` values to rows of `results`.
    pub(crate) fn assert_fits(&self, x: &Buffer, inner: usize, results: &Buffer) {
        let shapes = self.mlp.matrices().map(|matrix| (matrix.rows(), matrix.cols()));
        assert_eq!(shapes, [(inner, x.width()), (inner, x.width()), (results.width(), inner)]);
        assert!(results.rows().is_multiple_of(x.rows()));
        assert!(self.choices.iter().all(|&choice| choice < results.rows()));
    }
}

/// The shape of latent attention's heads. A head's query is `plain` values, then `shared` ones that meet the cache
/// directly. Its rows of the expansion matrix are `plain` for its key, then `value` for its value.
#[derive(Clone, Copy, Debug)]
pub struct LatentHeads {
    pub count: usize,
    pub plain: usize,
    pub shared: usize,
    pub value: usize,
}

/// Softmax attention over a paged cache.
///
/// A page holds [`PAGE_ROWS`] rows for each group of heads in turn. The heads of a group share those rows, whose
/// `key` and `value` columns may overlap.
pub struct Attention<'a> {
    pub pages: &'a [Arc<Buffer>],
    /// Positions in the cache. The queries belong to the last ones.
    pub len: usize,
    pub key: Range<usize>,
    pub value: Range<usize>,
    pub scale: f32,
    /// Whether a query sees only positions up to its own.
    pub causal: bool,
}

/// Chooses the positions that each row attends to: the `count` with the largest `Σ weight · max(0, query · key)` over the
/// index's heads. Of equal scores the earliest wins.
#[non_exhaustive]
pub struct Index<'a> {
    /// `[rows, heads · key]`
    pub queries: &'a Buffer,
    /// `[rows, heads]`
    pub weights: &'a Buffer,
    /// The cache's columns that hold the key, which all heads share.
    pub key: Range<usize>,
    pub count: usize,
}

impl<'a> Index<'a> {
    pub fn new(queries: &'a Buffer, weights: &'a Buffer, key: Range<usize>, count: usize) -> Self {
        assert!(count > 0 && (queries.rows(), queries.width()) == (weights.rows(), weights.width() * key.len()));
        Self { queries, weights, key, count }
    }
}

/// The small weights of a Kimi Delta Attention layer.
pub struct Kda<'a> {
    /// For q, k and v: `[channels, taps]`.
    pub convolutions: [&'a Matrix; 3],
    pub decay_bias: &'a Matrix,
    /// One value per head; any more are padding.
    pub log_rate: &'a Matrix,
    /// The least a decay's logarithm can be.
    pub decay_floor: f32,
}

/// A KDA layer's projections of the rows of a pass.
pub struct KdaInputs<'a> {
    /// q, k and v before their convolutions.
    pub qkv: &'a [Buffer; 3],
    pub decay: &'a Buffer,
    /// One value per head, before its sigmoid.
    pub strength: &'a Buffer,
}

/// All that a KDA layer remembers.
#[derive(Clone)]
pub struct KdaState {
    /// The last `taps − 1` rows of q, k and v before their convolutions, oldest first.
    pub history: [Buffer; 3],
    /// `[heads · dim, dim]`: each head's matrix, indexed by key channel and then value channel.
    pub memory: Buffer,
}
