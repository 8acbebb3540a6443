//! A layer of DSpark. Its latent attention differs from K3's: it rotates, has no gate and sees the whole block.

use deltafin_kernels::{Activation, Attention, Buffer};
use deltafin_kv::RowCache;
use deltafin_storage::Weight;
use deltafin_verifier::{Mla, MlpWeights, Module, Ops};

use super::config::Dims;
use crate::Result;

pub struct Layer {
    attention_norm: Weight,
    attention: Mla,
    mlp_norm: Weight,
    mlp: MlpWeights,
}

/// Where some consecutive rows lie, and their rotations.
pub struct Positions {
    pub first: usize,
    pub angles: Buffer,
}

impl Layer {
    pub fn declare(layer: &mut Module, dims: &Dims) -> Result<Self> {
        let Dims { hidden, heads, query_rank, latent_rank, epsilon, .. } = *dims;
        let ranks = [query_rank, latent_rank];
        Ok(Self {
            attention_norm: layer.norm("input_layernorm", hidden)?,
            attention: Mla::declare(&mut layer.child("self_attn"), hidden, heads, ranks, epsilon, false)?,
            mlp_norm: layer.norm("post_attention_layernorm", hidden)?,
            mlp: layer.mlp("mlp", hidden, dims.inner)?,
        })
    }

    /// Stores the rows that attention will see of `x: [rows, hidden]`.
    pub fn remember(&self, ops: Ops, cache: &mut RowCache, at: &Positions, x: &Buffer) -> Result<()> {
        let rows = self.attention.cache_rows(ops, x, Some(&at.angles))?;
        Ok(cache.write(ops.device, at.first, &rows)?)
    }

    /// `stream: [rows, hidden]`. The block's own rows go past the end of the cache, where the context's next rows will
    /// overwrite them.
    pub fn forward(
        &self,
        ops: Ops,
        dims: &Dims,
        cache: &mut RowCache,
        at: &Positions,
        stream: &mut Buffer,
    ) -> Result<()> {
        let device = ops.device;
        let x = ops.norm(self.attention_norm, stream, dims.epsilon)?;
        let attended = self.attention.forward(ops, &x, Some(&at.angles), |queries, rows| {
            cache.write(device, at.first, &rows)?;
            let attention = Attention {
                pages: cache.pages(),
                len: at.first + rows.rows(),
                key: 0..dims.row_width(),
                value: 0..dims.latent_rank,
                scale: dims.scale,
                causal: false,
            };
            Ok(device.attend(&queries, &attention)?)
        })?;
        device.add(stream, &attended, 1.0)?;

        let x = ops.norm(self.mlp_norm, stream, dims.epsilon)?;
        Ok(device.add(stream, &ops.mlp(&self.mlp, Activation::Silu, &x)?, 1.0)?)
    }
}
