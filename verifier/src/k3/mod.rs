//! Kimi K3's text model, and K3.1's, which adds an indexer to latent attention.
//!
//! It has no ordinary residual stream. A row carries the sums of its finished blocks of layers and the running sum of
//! the block under way, and each sublayer reads a softmax mixture of them all.

mod config;
mod indexer;
mod kda;
mod moe;

use deltafin_kernels::Buffer;
use deltafin_kv::LayerShape;
use deltafin_storage::{Config, Manifest, Weight};

use crate::architecture::{Architecture, Attended, Dense, ExpertLayer};
use crate::clock::Stage;
use crate::stack::Stack;
use crate::{Mla, MlpWeights, Module, Ops, Result, RowBytes, Shape, Sparsity};
use config::{Dims, MlaDims};
pub use config::{k3_config, k31_config};
use indexer::Indexer;
use kda::KdaLayer;
use moe::{MoeLayer, MoeRouter};

/// Moonshot's code uses this in both of MLA's inner norms, whatever `rms_norm_eps` is.
const INNER_EPSILON: f32 = 1e-6;

/// How a sublayer, or the head, reads a row: a mixture over depth, and a norm.
struct Reader {
    mix_norm: Weight,
    mix_projection: Weight,
    norm: Weight,
}

impl Reader {
    fn declare(module: &mut Module, mix: &str, norm: &str, hidden: usize) -> Result<Self> {
        Ok(Self {
            mix_norm: module.norm(&format!("{mix}_norm"), hidden)?,
            mix_projection: module.exact(&format!("{mix}_proj"), 1, hidden)?,
            norm: module.norm(norm, hidden)?,
        })
    }

    /// `blocks` and `running` are each `[rows, hidden]`.
    fn read(&self, ops: Ops, blocks: &[&Buffer], running: &Buffer, epsilon: f32) -> Result<Buffer> {
        let sources = [blocks, &[running]].concat();
        let mixed = ops.device.mix(&sources, &ops.lease(self.mix_norm)?, &ops.lease(self.mix_projection)?, epsilon)?;
        ops.norm(self.norm, &mixed, epsilon)
    }
}

enum Attention {
    Kda(KdaLayer),
    Mla(Mla, Option<Box<Indexer>>),
}

impl Attention {
    fn declare(module: &mut Module, index: usize, dims: &Dims) -> Result<Self> {
        let MlaDims { heads, query_rank, latent_rank } = dims.mla;
        Ok(match dims.layer_is_kda[index] {
            true => Self::Kda(KdaLayer::declare(module, dims)?),
            false => {
                let mla = Mla::declare(module, dims.hidden, heads, [query_rank, latent_rank], INNER_EPSILON, true)?;
                let indexer = dims.index.map(|own| Indexer::declare(&mut module.child("indexer"), dims, own));
                Self::Mla(mla, indexer.transpose()?.map(Box::new))
            }
        })
    }

    /// From `x: [rows, hidden]` to the same shape.
    fn forward(&self, stack: &mut Stack, dims: &Dims, x: &Buffer) -> Result<Buffer> {
        let MlaDims { heads, latent_rank, .. } = dims.mla;
        match self {
            Self::Kda(kda) => kda.forward(stack, dims, x),
            Self::Mla(mla, indexer) => mla.forward_with_latent(stack.ops, x, None, |queries, rows, query_latent| {
                let scale = 1.0 / ((heads.plain + heads.shared) as f32).sqrt();
                let columns = [0..latent_rank + heads.shared, 0..latent_rank];
                match indexer.as_ref().map(|indexer| indexer.forward(stack.ops, x, query_latent)).transpose()? {
                    Some(selection) => stack.attend_sparse(queries, rows, columns, scale, selection),
                    None => stack.attend(queries, rows, columns, scale),
                }
            }),
        }
    }
}

enum FeedForward {
    Dense(MlpWeights),
    Moe(MoeLayer),
}

struct Layer {
    attention_reader: Reader,
    attention: Attention,
    feed_forward_reader: Reader,
    feed_forward: FeedForward,
}

impl Layer {
    fn moe(&self) -> Option<&MoeLayer> {
        if let FeedForward::Moe(moe) = &self.feed_forward { Some(moe) } else { None }
    }

    /// The router and its reader are in the attention's group, since they also run before it, to guess.
    fn declare(layer: &mut Module, index: usize, dims: &Dims) -> Result<Self> {
        let attention_reader = Reader::declare(layer, "self_attention_res", "input_layernorm", dims.hidden)?;
        let feed_forward_reader = Reader::declare(layer, "mlp_res", "post_attention_layernorm", dims.hidden)?;
        let router = (index >= dims.dense_layers)
            .then(|| MoeRouter::declare(&mut layer.child("block_sparse_moe"), dims))
            .transpose()?;
        let attention = Attention::declare(&mut layer.child("self_attn"), index, dims)?;
        layer.manifest.start_group();
        let feed_forward = match router {
            None => FeedForward::Dense(layer.mlp("mlp", dims.hidden, dims.dense_inner)?),
            Some(router) => {
                FeedForward::Moe(MoeLayer::declare(&mut layer.child("block_sparse_moe"), dims, index, router)?)
            }
        };
        Ok(Self { attention_reader, attention, feed_forward_reader, feed_forward })
    }
}

pub struct K3 {
    dims: Dims,
    embedding: Weight,
    layers: Vec<Layer>,
    head_reader: Reader,
    head: Weight,
}

impl K3 {
    pub fn declare(config: &Config, manifest: &mut Manifest) -> Result<Self> {
        let dims = Dims::read(config)?;
        let mut root = Module::root(manifest);
        let mut text = root.child("language_model");
        let mut body = text.child("model");
        let embedding = body.embedding("embed_tokens", dims.vocab, dims.hidden)?;
        let layers = (0..dims.layer_is_kda.len()).map(|index| Layer::declare(&mut body.layer(index), index, &dims));
        let layers = layers.collect::<Result<_>>()?;
        body.manifest.start_group();
        let head_reader = Reader::declare(&mut body, "output_attn_res", "norm", dims.hidden)?;
        let head = text.linear("lm_head", dims.vocab, dims.hidden)?;
        Ok(Self { dims, embedding, layers, head_reader, head })
    }
}

impl Architecture for K3 {
    fn is_weight(&self, tensor: &str) -> bool {
        tensor.starts_with("language_model.")
    }

    fn shape(&self) -> Shape {
        let Dims { hidden, kda, mla, moe, index, .. } = self.dims;
        let cached = mla.latent_rank + mla.heads.shared + index.map_or(0, |index| index.width);
        let layer = |&is_kda: &bool| match is_kda {
            true => LayerShape::Kda { heads: kda.heads, dim: kda.dim, taps: kda.taps },
            false => LayerShape::Attention { groups: 1, width: cached },
        };
        let attention = mla.values_per_row() + index.map_or(0, |index| index.values_per_row(&mla));
        let sublayer = kda.values_per_row().max(attention).max(moe.values_per_row());
        Shape {
            vocab: self.dims.vocab,
            hidden,
            has_taps: true,
            max_context: self.dims.max_context,
            layers: self.dims.layer_is_kda.iter().map(layer).collect(),
            bytes_per_row: self.row_bytes().carried + 4 * sublayer as u64,
            weights_beside_reads: (self.layers.len().saturating_sub(self.dims.dense_layers)
                * hidden
                * (moe.latent + 3 * moe.shared * moe.inner)) as u64,
        }
    }

    fn row_bytes(&self) -> RowBytes {
        let streams = self.layers.len().div_ceil(self.dims.block) + 1;
        RowBytes { carried: (4 * (streams + 3) * self.dims.hidden) as u64, routed: 8 * self.dims.moe.latent as u64 }
    }

    fn attention_operations(&self) -> u64 {
        let MlaDims { heads, latent_rank, .. } = self.dims.mla;
        (2 * self.dims.mla_layers() * heads.count * (2 * latent_rank + heads.shared)) as u64
    }

    fn sparsity(&self) -> Option<Sparsity> {
        let index = self.dims.index?;
        let keys = (self.dims.mla_layers() * index.width) as u64;
        Some(Sparsity {
            positions: index.count,
            index_operations: 2 * index.heads as u64 * keys,
            index_bytes: 4 * keys,
        })
    }

    fn upcoming_weights(&self, layer: usize) -> Vec<Weight> {
        let mut weights = Vec::from_iter(self.layers[layer].moe().into_iter().flat_map(|moe| [moe.down, moe.up]));
        let Some(next) = self.layers.get(layer + 1) else { return [weights, vec![self.head]].concat() };
        weights.extend(next.moe().map(|moe| moe.router.gate));
        weights.extend(match &next.attention {
            Attention::Kda(kda) => kda.projections(),
            Attention::Mla(mla, indexer) => {
                mla.projections().into_iter().chain(indexer.iter().flat_map(|indexer| indexer.projections())).collect()
            }
        });
        weights
    }

    fn dense_weights(&self, layer: usize) -> Vec<Weight> {
        let shared = self.layers[layer].moe().and_then(|moe| moe.shared.as_ref());
        shared.map(|mlp| vec![mlp.gate, mlp.up, mlp.down]).unwrap_or_default()
    }

    fn embed(&self, ops: Ops, tokens: &[u32]) -> Result<Buffer> {
        ops.embed(self.embedding, tokens)
    }

    fn starts_block(&self, layer: usize) -> bool {
        layer.is_multiple_of(self.dims.block)
    }

    fn experts(&self, layer: usize) -> Option<ExpertLayer> {
        let moe = self.layers[layer].moe()?;
        Some(ExpertLayer { index: moe.experts, activation: self.dims.activation })
    }

    fn attention(&self, stack: &mut Stack, streams: &[&Buffer]) -> Result<Attended> {
        let ops = stack.ops;
        let dims = &self.dims;
        let layer = &self.layers[stack.layer];
        let (&before, finished) = streams.split_last().expect("a running sum");
        let x = layer.attention_reader.read(ops, finished, before, dims.epsilon)?;
        let (blocks, mut running) = match self.starts_block(stack.layer) {
            true => (streams, ops.device.zeros(x.rows(), dims.hidden)?),
            false => (finished, before.clone()),
        };
        let moe = layer.moe();
        if let Some(moe) = moe.filter(|moe| !stack.guesses_ahead(moe.router.gate) && stack.wants_a_guess(moe.experts)) {
            let early = layer.feed_forward_reader.read(ops, blocks, &running, dims.epsilon)?;
            stack.guess(moe.experts, &moe.router.route(ops, dims, &early)?);
            stack.lap(Stage::Routing);
        }
        ops.device.add(&mut running, &layer.attention.forward(stack, dims, &x)?, 1.0)?;
        stack.lap(Stage::Attention);

        let x = layer.feed_forward_reader.read(ops, blocks, &running, dims.epsilon)?;
        let routes = moe.map(|moe| moe.router.route(ops, dims, &x)).transpose()?;
        if let Some(next) = self.layers.get(stack.layer + 1)
            && let Some(moe) = next.moe().filter(|moe| stack.guesses_ahead(moe.router.gate))
            && stack.wants_a_guess(moe.experts)
        {
            let early = next.feed_forward_reader.read(ops, blocks, &running, dims.epsilon)?;
            stack.experts.guess_ahead(moe.experts, &moe.router.route(ops, dims, &early)?);
        }
        Ok(Attended { running, x, routes })
    }

    fn dense(&self, ops: Ops, layer: usize, x: Buffer) -> Result<Dense> {
        match &self.layers[layer].feed_forward {
            FeedForward::Dense(mlp) => {
                Ok(Dense { output: Some(ops.mlp(mlp, self.dims.activation, &x)?), expert_input: None })
            }
            FeedForward::Moe(moe) => moe.dense(ops, &self.dims, &x),
        }
    }

    fn merge(
        &self,
        ops: Ops,
        layer: usize,
        running: &mut Buffer,
        dense: Option<Buffer>,
        routed: Option<Buffer>,
    ) -> Result<()> {
        let output = match (&self.layers[layer].feed_forward, routed) {
            (FeedForward::Moe(moe), Some(routed)) => moe.output(ops, &self.dims, &routed, dense)?,
            _ => dense.expect("a dense layer's output"),
        };
        Ok(ops.device.add(running, &output, 1.0)?)
    }

    fn finish(&self, ops: Ops, streams: &[&Buffer]) -> Result<Buffer> {
        let (running, blocks) = streams.split_last().expect("a running sum");
        self.head_reader.read(ops, blocks, running, self.dims.epsilon)
    }

    fn logits(&self, ops: Ops, states: &Buffer) -> Result<Buffer> {
        ops.linear(self.head, states)
    }
}
