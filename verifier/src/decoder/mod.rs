//! The standard pre-norm decoder: rotary grouped-query attention and SwiGLU. Granite MoE, Qwen3, Qwen3-MoE
//! and Llama are of this kind.

mod config;

use std::cell::Cell;
use std::ops::Range;

use deltafin_kernels::{Activation, Buffer, Pairing, Router, Routes};
use deltafin_kv::LayerShape;
use deltafin_storage::{Config, ExpertShape, Manifest, Weight};

use crate::architecture::{Architecture, Attended, Dense, ExpertLayer};
use crate::clock::Stage;
use crate::stack::Stack;
use crate::{MlpWeights, Module, Ops, Result, RowBytes, Shape};
pub use config::Family;
use config::{Dims, Routing};

struct SelfAttention {
    qkv: [Weight; 3],
    /// For queries and keys.
    head_norms: Option<[Weight; 2]>,
    output: Weight,
}

impl SelfAttention {
    fn declare(module: &mut Module, dims: &Dims) -> Result<Self> {
        let mut project = |name: &str, heads: usize| module.linear(name, heads * dims.head_width, dims.hidden);
        Ok(Self {
            qkv: [project("q_proj", dims.heads)?, project("k_proj", dims.groups)?, project("v_proj", dims.groups)?],
            head_norms: match dims.normed_heads {
                true => Some([module.norm("q_norm", dims.head_width)?, module.norm("k_norm", dims.head_width)?]),
                false => None,
            },
            output: module.linear("o_proj", dims.hidden, dims.heads * dims.head_width)?,
        })
    }

    /// From `x: [rows, hidden]` to the same shape.
    fn forward(&self, stack: &mut Stack, dims: &Dims, angles: &Buffer, x: &Buffer) -> Result<Buffer> {
        let ops = stack.ops;
        let width = dims.head_width;
        let [mut queries, mut keys, values] = ops.project(self.qkv, x)?;
        if let Some([query_norm, key_norm]) = self.head_norms {
            queries = ops.norm(query_norm, &queries, dims.epsilon)?;
            keys = ops.norm(key_norm, &keys, dims.epsilon)?;
        }
        ops.device.rotate(&mut queries, width, angles, Pairing::Halves)?;
        ops.device.rotate(&mut keys, width, angles, Pairing::Halves)?;
        let rows = ops.device.join(&[&keys, &values], dims.groups)?;
        let means = stack.attend(queries, rows, [0..width, width..2 * width], dims.factors.scores)?;
        ops.linear(self.output, &means)
    }
}

enum FeedForward {
    Dense(MlpWeights),
    Moe { router: Weight, experts: usize, per_row: usize, renormalises: bool },
}

impl FeedForward {
    fn declare(layer: &mut Module, index: usize, dims: &Dims) -> Result<Self> {
        let routing = dims.routing.as_ref().filter(|routing| !routing.dense_layers.contains(&index));
        let Some(&Routing { experts: count, per_row, inner, renormalises, .. }) = routing else {
            return Ok(Self::Dense(layer.mlp("mlp", dims.hidden, dims.inner)?));
        };
        let shape = ExpertShape { layer: index, count, per_row, width: dims.hidden, inner };
        let (router, experts) = if dims.family == Family::GraniteMoe {
            let mut module = layer.child("block_sparse_moe");
            let names = ["input_linear.weight", "output_linear.weight"].map(|name| module.name(name));
            (module.exact("router.layer", count, dims.hidden)?, module.manifest.stacked_experts(shape, names)?)
        } else {
            let prefix = layer.name("mlp.experts");
            (layer.exact("mlp.gate", count, dims.hidden)?, layer.manifest.separate_experts(shape, prefix)?)
        };
        Ok(Self::Moe { router, experts, per_row, renormalises })
    }

    /// `x: [rows, hidden]`
    fn route(&self, ops: Ops, x: &Buffer) -> Result<Option<Routes>> {
        let &Self::Moe { router, per_row, renormalises, .. } = self else { return Ok(None) };
        let logits = ops.linear(router, x)?;
        let mut routes = ops.device.route(&logits, Router::Softmax, per_row)?;
        if !renormalises {
            let all = ops.device.route(&logits, Router::Softmax, logits.width())?;
            for (choice, (weight, &expert)) in routes.weights.iter_mut().zip(&routes.experts).enumerate() {
                *weight = all.weights[choice / per_row * all.per_row + expert as usize];
            }
        }
        Ok(Some(routes))
    }
}

struct Layer {
    attention_norm: Weight,
    attention: SelfAttention,
    feed_forward_norm: Weight,
    feed_forward: FeedForward,
}

impl Layer {
    fn declare(layer: &mut Module, index: usize, dims: &Dims) -> Result<Self> {
        Ok(Self {
            attention_norm: layer.norm("input_layernorm", dims.hidden)?,
            attention: SelfAttention::declare(&mut layer.child("self_attn"), dims)?,
            feed_forward_norm: layer.norm("post_attention_layernorm", dims.hidden)?,
            feed_forward: FeedForward::declare(layer, index, dims)?,
        })
    }
}

pub struct Decoder {
    dims: Dims,
    embedding: Weight,
    layers: Vec<Layer>,
    norm: Weight,
    head: Weight,
    /// The last stack's positions and their rotations, which the next layer mostly needs again.
    angles: Cell<Option<(Vec<Range<usize>>, Buffer)>>,
}

impl Decoder {
    pub fn declare(config: &Config, family: Family, manifest: &mut Manifest) -> Result<Self> {
        let dims = Dims::read(config, family)?;
        let mut root = Module::root(manifest);
        let mut body = root.child("model");
        let declare = if dims.tied_head { Module::linear } else { Module::embedding };
        let embedding = declare(&mut body, "embed_tokens", dims.vocab, dims.hidden)?;
        let layers = (0..dims.layers)
            .map(|index| Layer::declare(&mut body.layer(index), index, &dims))
            .collect::<Result<_>>()?;
        body.manifest.start_group();
        let norm = body.norm("norm", dims.hidden)?;
        let head = if dims.tied_head { embedding } else { root.linear("lm_head", dims.vocab, dims.hidden)? };
        Ok(Self { dims, embedding, layers, norm, head, angles: Cell::new(None) })
    }

    fn angles(&self, stack: &Stack) -> Result<Buffer> {
        let positions = Vec::from_iter(stack.positions());
        let angles = match self.angles.take() {
            Some((known, angles)) if known == positions => angles,
            _ => {
                let tables = positions.iter().flat_map(|tile| self.dims.rotation.table(tile.clone()));
                stack.ops.device.upload(&Vec::from_iter(tables), self.dims.head_width)?
            }
        };
        self.angles.set(Some((positions, angles.clone())));
        Ok(angles)
    }
}

impl Architecture for Decoder {
    /// Older checkpoints also store the rotation's frequencies, which follow from the config.
    fn is_weight(&self, tensor: &str) -> bool {
        tensor.starts_with("model.") && !tensor.ends_with("inv_freq")
    }

    fn shape(&self) -> Shape {
        let dims = &self.dims;
        let attention = (2 * dims.heads + 4 * dims.groups) * dims.head_width;
        let feed_forward = dims.routing.as_ref().map_or(dims.hidden, |routing| routing.per_row * dims.hidden);
        Shape {
            vocab: dims.vocab,
            hidden: dims.hidden,
            has_taps: false,
            max_context: dims.max_context,
            layers: vec![LayerShape::Attention { groups: dims.groups, width: 2 * dims.head_width }; dims.layers],
            bytes_per_row: self.row_bytes().carried + 4 * attention.max(feed_forward) as u64,
            weights_beside_reads: 0,
        }
    }

    fn row_bytes(&self) -> RowBytes {
        let stream = 4 * self.dims.hidden as u64;
        RowBytes { carried: 4 * stream, routed: if self.dims.routing.is_some() { 2 * stream } else { 0 } }
    }

    fn attention_operations(&self) -> u64 {
        (4 * self.dims.layers * self.dims.heads * self.dims.head_width) as u64
    }

    fn embed(&self, ops: Ops, tokens: &[u32]) -> Result<Buffer> {
        let mut rows = ops.embed(self.embedding, tokens)?;
        ops.device.scale(&mut rows, self.dims.factors.embedding)?;
        Ok(rows)
    }

    fn starts_block(&self, _layer: usize) -> bool {
        false
    }

    fn experts(&self, layer: usize) -> Option<ExpertLayer> {
        let FeedForward::Moe { experts, .. } = self.layers[layer].feed_forward else { return None };
        Some(ExpertLayer { index: experts, activation: Activation::Silu })
    }

    fn attention(&self, stack: &mut Stack, streams: &[&Buffer]) -> Result<Attended> {
        let ops = stack.ops;
        let dims = &self.dims;
        let layer = &self.layers[stack.layer];
        let mut running = streams[0].clone();
        if let Some(experts) = self.experts(stack.layer).filter(|experts| stack.wants_a_guess(experts.index)) {
            let early = ops.norm(layer.feed_forward_norm, &running, dims.epsilon)?;
            layer.feed_forward.route(ops, &early)?.inspect(|routes| stack.guess(experts.index, routes));
        }
        let angles = self.angles(stack)?;
        let x = ops.norm(layer.attention_norm, &running, dims.epsilon)?;
        ops.device.add(&mut running, &layer.attention.forward(stack, dims, &angles, &x)?, dims.factors.residual)?;
        stack.lap(Stage::Attention);

        let x = ops.norm(layer.feed_forward_norm, &running, dims.epsilon)?;
        Ok(Attended { routes: layer.feed_forward.route(ops, &x)?, running, x })
    }

    fn dense(&self, ops: Ops, layer: usize, x: Buffer) -> Result<Dense> {
        Ok(match &self.layers[layer].feed_forward {
            FeedForward::Dense(mlp) => Dense { output: Some(ops.mlp(mlp, Activation::Silu, &x)?), expert_input: None },
            FeedForward::Moe { .. } => Dense { output: None, expert_input: Some(x) },
        })
    }

    fn merge(
        &self,
        ops: Ops,
        _layer: usize,
        running: &mut Buffer,
        dense: Option<Buffer>,
        routed: Option<Buffer>,
    ) -> Result<()> {
        let output = dense.or(routed).expect("a feed-forward output");
        Ok(ops.device.add(running, &output, self.dims.factors.residual)?)
    }

    fn finish(&self, ops: Ops, streams: &[&Buffer]) -> Result<Buffer> {
        ops.norm(self.norm, streams[0], self.dims.epsilon)
    }

    fn logits(&self, ops: Ops, states: &Buffer) -> Result<Buffer> {
        let mut logits = ops.linear(self.head, states)?;
        ops.device.scale(&mut logits, self.dims.factors.logits)?;
        Ok(logits)
    }
}
