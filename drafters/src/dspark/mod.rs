//! DSpark: a few layers that guess a block of tokens at once, from what K3's own layers made of the context.

mod config;
mod layer;

use std::path::Path;
use std::sync::Arc;

use deltafin_kernels::{Buffer, Device, Sampling, best_token};
use deltafin_kv::{RowCache, Sequence};
use deltafin_storage::{CacheRoom, Manifest, Residency, Store, Trunk, Weight};
use deltafin_verifier::{Model, Module, Ops, Shape};

use crate::{Ask, Draft, DraftError, Drafter, Needs, Result};
use config::Dims;
use layer::{Layer, Positions};

/// The rows that it was trained on; no file says so. They see each other, so a shorter block would change every draft.
const BLOCK: usize = 7;
/// Taps wait to be projected together, so that rounds which don't ask DSpark hardly pay for it.
const WAITING_ROWS: usize = 64;

struct DSparkWeights {
    context_projection: Weight,
    context_norm: Weight,
    layers: Vec<Layer>,
    norm: Weight,
    markov_down: Weight,
    markov_up: Weight,
    confidence: Weight,
    confidence_bias: Weight,
}

/// A DSpark that fits its model, and whose weights are still on disk.
pub struct DSparkBlueprint {
    dims: Dims,
    weights: DSparkWeights,
    stored: deltafin_storage::Weights,
    identity: u64,
}

impl DSparkBlueprint {
    pub fn open(folder: &Path, target: &Shape) -> Result<Self> {
        let store = Store::alone(folder)?;
        let dims = Dims::read(&store.config, target)?;
        let Dims { hidden, vocab, markov_rank, .. } = dims;
        let mut manifest = Manifest::open(&store)?;
        let mut root = Module::root(&mut manifest);
        let weights = DSparkWeights {
            context_projection: root.linear("context_proj", hidden, dims.taps.len() * hidden)?,
            context_norm: root.norm("context_norm", hidden)?,
            norm: root.norm("final_norm", hidden)?,
            markov_down: root.linear("markov_head.markov_w1", vocab, markov_rank)?,
            markov_up: root.linear("markov_head.markov_w2", vocab, markov_rank)?,
            confidence: root.linear("confidence_head.proj", 1, hidden + markov_rank)?,
            confidence_bias: root.tensor("confidence_head.proj.bias", &[1])?,
            layers: (0..dims.layers)
                .map(|index| Layer::declare(&mut root.layer(index), &dims))
                .collect::<Result<_>>()?,
        };
        // That one is a copy of the model's.
        let stored = manifest.complete(|name| name != "embed_tokens.weight", false)?;
        let identity = stored.identity[..8].iter().fold(1, |all: u64, &byte| all << 7 ^ u64::from(byte));
        Ok(Self { dims, weights, stored, identity })
    }

    pub fn needs(&self) -> Needs {
        let (dims, tap_bytes) = (&self.dims, (4 * self.dims.taps.len() * self.dims.hidden) as u64);
        Needs {
            weights: self.stored.footprint.trunk(),
            fixed: 2 * WAITING_ROWS as u64 * tap_bytes,
            per_token: (4 * dims.layers * dims.row_width()) as u64,
            per_row: tap_bytes,
        }
    }

    pub fn load(self, device: &Arc<dyn Device>, on_card: bool) -> Result<DSpark> {
        let residency = Residency::whole(&self.stored.footprint, on_card);
        let (trunk, _) = self.stored.load(device, &residency, CacheRoom::default())?;
        Ok(DSpark {
            dims: Arc::new(self.dims),
            weights: Arc::new(self.weights),
            trunk: Arc::new(trunk),
            identity: self.identity,
            waiting: Vec::new(),
            sampling: None,
        })
    }
}

/// A draft, and the logits that chose each of its tokens.
#[derive(Default)]
pub struct Proposal {
    pub draft: Draft,
    pub logits: Vec<Vec<f32>>,
}

pub struct DSpark {
    dims: Arc<Dims>,
    weights: Arc<DSparkWeights>,
    trunk: Arc<Trunk>,
    identity: u64,
    /// The joined taps of the positions that follow the sequence's drafter rows.
    waiting: Vec<Buffer>,
    sampling: Option<Sampling>,
}

impl DSpark {
    fn waiting_rows(&self) -> usize {
        self.waiting.iter().map(Buffer::rows).sum()
    }

    fn positions(&self, device: &dyn Device, first: usize, rows: usize) -> Result<Positions> {
        let rotation = &self.dims.rotation;
        Ok(Positions { first, angles: device.upload(&rotation.table(first..first + rows), rotation.width())? })
    }

    /// Empty if the sequence was partly read without DSpark, or is near the end of DSpark's positions.
    pub fn proposal(&mut self, model: &Model, sequence: &mut Sequence, anchor: u32, limit: usize) -> Result<Proposal> {
        self.settle(model, sequence)?;
        let (dims, position) = (&self.dims, sequence.tokens().len());
        if sequence.drafter_rows.len != position || position + BLOCK > dims.max_context {
            return Ok(Proposal::default());
        }
        let ops = Ops { device: &**model.device(), trunk: &self.trunk };
        let mut block = [dims.mask; BLOCK];
        block[0] = anchor;
        let (mut stream, at) = (model.embed(&block)?, self.positions(ops.device, position, BLOCK)?);
        for (layer, cache) in self.weights.layers.iter().zip(&mut sequence.drafter_rows.layers) {
            layer.forward(ops, dims, cache, &at, &mut stream)?;
        }
        let states = ops.norm(self.weights.norm, &ops.device.rows(&stream, 0..limit.min(BLOCK))?, dims.epsilon)?;
        self.choose_in_turn(ops, &states, &model.head(&states)?, anchor, position + 1)
    }

    /// The rows were computed together, so a low-rank term tells each which token came before it. The first
    /// guess is for `position`.
    fn choose_in_turn(
        &self,
        ops: Ops,
        states: &Buffer,
        head: &Buffer,
        anchor: u32,
        position: usize,
    ) -> Result<Proposal> {
        let (device, weights, mut proposal) = (ops.device, &self.weights, Proposal::default());
        let bias = device.download(&device.embed(&ops.lease(weights.confidence_bias)?, &[0])?)?[0];
        for row in 0..states.rows() {
            let before = proposal.draft.tokens.last().copied().unwrap_or(anchor);
            let before = device.embed(&ops.lease(weights.markov_down)?, &[before])?;
            let mut logits = ops.linear(weights.markov_up, &before)?;
            device.add(&mut logits, &device.rows(head, row..row + 1)?, 1.0)?;
            let logits = device.download(&logits)?;
            let evidence = device.join(&[&device.rows(states, row..row + 1)?, &before], 1)?;
            let log_odds = device.download(&ops.linear(weights.confidence, &evidence)?)?[0] + bias;
            let token = match self.sampling {
                Some(sampling) => sampling.choose(&logits, position + row),
                None => best_token(&logits),
            };
            proposal.draft.tokens.push(token.filter(|_| !log_odds.is_nan()).ok_or(DraftError::NotANumber)?);
            proposal.draft.confidence.push(1.0 / (1.0 + (-log_odds).exp()));
            proposal.logits.push(logits);
        }
        Ok(proposal)
    }
}

impl Drafter for DSpark {
    fn fork(&self) -> Option<Box<dyn Drafter>> {
        Some(Box::new(Self {
            dims: self.dims.clone(),
            weights: self.weights.clone(),
            trunk: self.trunk.clone(),
            identity: self.identity,
            waiting: Vec::new(),
            sampling: None,
        }))
    }

    fn begin(&mut self, _: &[u32]) {
        self.waiting.clear();
    }

    fn sample_with(&mut self, sampling: Option<Sampling>) {
        self.sampling = sampling;
    }

    fn propose(&mut self, ask: Ask) -> Result<Draft> {
        Ok(self.proposal(ask.model, ask.sequence, ask.history[ask.history.len() - 1], ask.limit)?.draft)
    }

    fn taps(&self) -> &[usize] {
        &self.dims.taps
    }

    fn rows_owner(&self) -> Option<u64> {
        Some(self.identity)
    }

    fn observe(&mut self, model: &Model, sequence: &mut Sequence, taps: &[Buffer], rows: usize) -> Result<()> {
        self.observe_tile(model, sequence, taps, rows, 0)
    }

    fn observe_tile(
        &mut self,
        model: &Model,
        sequence: &mut Sequence,
        taps: &[Buffer],
        rows: usize,
        rows_after: usize,
    ) -> Result<()> {
        if sequence.drafter_rows.len + self.waiting_rows() + rows + rows_after != sequence.tokens().len() {
            return Ok(());
        }
        let device = &**model.device();
        let joined = device.join(&taps.iter().collect::<Vec<_>>(), 1)?;
        self.waiting.push(if rows == joined.rows() { joined } else { device.rows(&joined, 0..rows)? });
        if self.waiting_rows() >= WAITING_ROWS { self.settle(model, sequence) } else { Ok(()) }
    }

    fn settle(&mut self, model: &Model, sequence: &mut Sequence) -> Result<()> {
        let waiting = std::mem::take(&mut self.waiting);
        let (ops, dims) = (Ops { device: &**model.device(), trunk: &self.trunk }, &self.dims);
        let projected = match waiting.as_slice() {
            [] => return Ok(()),
            [taps] => ops.linear(self.weights.context_projection, taps)?,
            several => ops.linear(self.weights.context_projection, &ops.device.stack(several)?)?,
        };
        let context = ops.norm(self.weights.context_norm, &projected, dims.epsilon)?;
        let rows = &mut sequence.drafter_rows;
        let at = self.positions(ops.device, rows.len, context.rows())?;
        rows.layers.resize(dims.layers, RowCache::new(1, dims.row_width()));
        for (layer, cache) in self.weights.layers.iter().zip(&mut rows.layers) {
            layer.remember(ops, cache, &at, &context)?;
        }
        rows.owner = self.identity;
        rows.len += context.rows();
        Ok(())
    }
}
