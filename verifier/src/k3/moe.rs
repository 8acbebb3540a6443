//! Routed experts in a latent space, plus a shared MLP.

use deltafin_kernels::{Buffer, Router, Routes};
use deltafin_storage::{ExpertShape, Weight};

use super::config::{Dims, MoeDims};
use crate::architecture::Dense;
use crate::{MlpWeights, Module, Ops, Result};

impl MoeDims {
    /// Each expert's result, their input, sum and its norm, and the router's logits.
    pub fn values_per_row(&self) -> usize {
        (self.per_row + 3) * self.latent + self.experts
    }
}

pub struct MoeRouter {
    pub gate: Weight,
    bias: Weight,
}

impl MoeRouter {
    pub fn declare(module: &mut Module, dims: &Dims) -> Result<Self> {
        Ok(Self {
            gate: module.exact("gate", dims.moe.experts, dims.hidden)?,
            bias: module.tensor("gate.e_score_correction_bias", &[dims.moe.experts])?,
        })
    }

    pub fn route(&self, ops: Ops, dims: &Dims, x: &Buffer) -> Result<Routes> {
        let router = Router::Sigmoid { bias: &ops.lease(self.bias)?, scale: dims.moe.scale };
        Ok(ops.device.route(&ops.linear(self.gate, x)?, router, dims.moe.per_row)?)
    }
}

pub struct MoeLayer {
    pub router: MoeRouter,
    pub down: Weight,
    pub shared: Option<MlpWeights>,
    norm: Weight,
    pub up: Weight,
    pub experts: usize,
}

impl MoeLayer {
    pub fn declare(module: &mut Module, dims: &Dims, layer: usize, router: MoeRouter) -> Result<Self> {
        let MoeDims { experts, per_row, latent, inner, shared, .. } = dims.moe;
        let hidden = dims.hidden;
        let shape = ExpertShape { layer, count: experts, per_row, width: latent, inner };
        let prefix = module.name("experts");
        Ok(Self {
            router,
            down: module.linear("routed_expert_down_proj", latent, hidden)?,
            shared: (shared > 0).then(|| module.mlp("shared_experts", hidden, shared * inner)).transpose()?,
            norm: module.norm("routed_expert_norm", latent)?,
            up: module.linear("routed_expert_up_proj", hidden, latent)?,
            experts: module.manifest.mxfp4_experts(shape, prefix)?,
        })
    }

    /// `x: [rows, hidden]`. The experts' input is `[rows, latent]`.
    pub fn dense(&self, ops: Ops, dims: &Dims, x: &Buffer) -> Result<Dense> {
        // Beside a card this may be the processor's, which then starts without waiting for the projection's upload.
        let shared = self.shared.as_ref().map(|mlp| ops.mlp(mlp, dims.activation, x)).transpose()?;
        let latent = ops.linear(self.down, x)?;
        Ok(Dense { output: shared, expert_input: Some(latent) })
    }

    /// From `routed: [rows, latent]` to `[rows, hidden]`.
    pub fn output(&self, ops: Ops, dims: &Dims, routed: &Buffer, shared: Option<Buffer>) -> Result<Buffer> {
        let mut result = ops.linear(self.up, &ops.norm(self.norm, routed, dims.epsilon)?)?;
        if let Some(shared) = shared {
            ops.device.add(&mut result, &shared, 1.0)?;
        }
        Ok(result)
    }
}
