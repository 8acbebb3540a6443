//! Latent attention, always in the absorbed form: the cache holds one latent per token, and no key or value is ever
//! expanded. K3's is gated and has no positions; DSpark's rotates.

use deltafin_kernels::{Buffer, LatentHeads, Pairing};
use deltafin_storage::Weight;

use crate::{Module, Ops, Result};

pub struct Mla {
    heads: LatentHeads,
    latent_rank: usize,
    epsilon: f32,
    query_down: Weight,
    query_norm: Weight,
    query_up: Weight,
    latent_down: Weight,
    latent_norm: Weight,
    expansion: Weight,
    gate: Option<Weight>,
    output: Weight,
}

impl Mla {
    /// `epsilon` is for the two inner norms.
    pub fn declare(
        module: &mut Module,
        hidden: usize,
        heads: LatentHeads,
        [query_rank, latent_rank]: [usize; 2],
        epsilon: f32,
        is_gated: bool,
    ) -> Result<Self> {
        Ok(Self {
            heads,
            latent_rank,
            epsilon,
            query_down: module.linear("q_a_proj", query_rank, hidden)?,
            query_norm: module.norm("q_a_layernorm", query_rank)?,
            query_up: module.linear("q_b_proj", heads.count * (heads.plain + heads.shared), query_rank)?,
            latent_down: module.linear("kv_a_proj_with_mqa", latent_rank + heads.shared, hidden)?,
            latent_norm: module.norm("kv_a_layernorm", latent_rank)?,
            expansion: module.exact("kv_b_proj", heads.count * (heads.plain + heads.value), latent_rank)?,
            gate: is_gated.then(|| module.linear("g_proj", heads.count * heads.value, hidden)).transpose()?,
            output: module.linear("o_proj", hidden, heads.count * heads.value)?,
        })
    }

    /// The expansion first, as only a card that does the attention can use it.
    pub(crate) fn projections(&self) -> Vec<Weight> {
        let all = [self.expansion, self.latent_down, self.query_down, self.query_up, self.output];
        all.into_iter().chain(self.gate).collect()
    }

    /// What attention will see of `x: [rows, hidden]`, as `[rows, latent_rank + shared]`.
    pub fn cache_rows(&self, ops: Ops, x: &Buffer, angles: Option<&Buffer>) -> Result<Buffer> {
        self.rows_of(ops, &ops.linear(self.latent_down, x)?, angles)
    }

    fn rows_of(&self, ops: Ops, latent: &Buffer, angles: Option<&Buffer>) -> Result<Buffer> {
        let device = ops.device;
        let normed = ops.norm(self.latent_norm, &device.columns(latent, 0..self.latent_rank)?, self.epsilon)?;
        let shared = device.columns(latent, self.latent_rank..latent.width())?;
        let mut rows = device.join(&[&normed, &shared], 1)?;
        if let Some(angles) = angles {
            device.rotate(&mut rows, latent.width(), angles, Pairing::Adjacent)?;
        }
        Ok(rows)
    }

    /// From `x: [rows, hidden]` to the same shape. `attend` takes the absorbed queries and the
    /// [cache's rows](Self::cache_rows), and gives each head's mean of latents.
    pub fn forward(
        &self,
        ops: Ops,
        x: &Buffer,
        angles: Option<&Buffer>,
        attend: impl FnOnce(Buffer, Buffer) -> Result<Buffer>,
    ) -> Result<Buffer> {
        self.forward_with_latent(ops, x, angles, |queries, rows, _| attend(queries, rows))
    }

    /// Here `attend` also gets the queries' normed latent, `[rows, query_rank]`.
    pub(crate) fn forward_with_latent(
        &self,
        ops: Ops,
        x: &Buffer,
        angles: Option<&Buffer>,
        attend: impl FnOnce(Buffer, Buffer, &Buffer) -> Result<Buffer>,
    ) -> Result<Buffer> {
        let device = ops.device;
        let (query, latent, gate) = match self.gate {
            Some(gate) => ops.project([self.query_down, self.latent_down, gate], x).map(|[q, l, g]| (q, l, Some(g)))?,
            None => ops.project([self.query_down, self.latent_down], x).map(|[q, l]| (q, l, None))?,
        };
        let query = ops.norm(self.query_norm, &query, self.epsilon)?;
        let mut queries = ops.linear(self.query_up, &query)?;
        if let Some(angles) = angles {
            device.rotate(&mut queries, self.heads.plain + self.heads.shared, angles, Pairing::Adjacent)?;
        }
        let expansion = ops.lease(self.expansion)?;
        let absorbed = device.absorb_keys(&expansion, self.heads, &queries)?;
        let means = attend(absorbed, self.rows_of(ops, &latent, angles)?, &query)?;
        let mut values = device.expand_values(&expansion, self.heads, &means)?;
        if let Some(gate) = gate {
            device.gate(&mut values, &gate)?;
        }
        ops.linear(self.output, &values)
    }
}
