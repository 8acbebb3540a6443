//! Kimi Delta Attention: a recurrent state of fixed size.

use deltafin_kernels::{Buffer, Kda};
use deltafin_storage::Weight;

use super::config::{Dims, KdaDims};
use crate::stack::Stack;
use crate::{Module, Result};

impl KdaDims {
    /// Five projections, the output and its norm, and the record of the update.
    pub fn values_per_row(&self) -> usize {
        10 * self.heads * self.dim
    }
}

pub struct KdaLayer {
    qkv: [Weight; 3],
    convolutions: [Weight; 3],
    decay_down: Weight,
    decay_up: Weight,
    decay_bias: Weight,
    log_rate: Weight,
    strength: Weight,
    gate: Weight,
    norm: Weight,
    output: Weight,
}

impl KdaLayer {
    pub fn declare(module: &mut Module, dims: &Dims) -> Result<Self> {
        let KdaDims { heads, dim, taps, .. } = dims.kda;
        let hidden = dims.hidden;
        let width = heads * dim;
        let mut project = |name: &str| module.linear(name, width, hidden);
        let qkv = [project("q_proj")?, project("k_proj")?, project("v_proj")?];
        let gate = project("g_proj")?;
        let mut convolve = |name: &str| module.tensor(&format!("{name}_conv1d.weight"), &[width, 1, taps]);
        let convolutions = [convolve("q")?, convolve("k")?, convolve("v")?];
        let log_rate = module.name("A_log");
        Ok(Self {
            qkv,
            convolutions,
            decay_down: module.linear("f_a_proj", dim, hidden)?,
            decay_up: module.linear("f_b_proj", width, dim)?,
            decay_bias: module.tensor("dt_bias", &[width])?,
            log_rate: module.manifest.padded_vector(&log_rate, heads)?,
            strength: module.linear("b_proj", heads, hidden)?,
            gate,
            norm: module.norm("o_norm", dim)?,
            output: module.linear("o_proj", hidden, width)?,
        })
    }

    /// The small ones first: handing them to the processor costs more than they take.
    pub fn projections(&self) -> Vec<Weight> {
        let [q, k, v] = self.qkv;
        vec![self.decay_down, self.strength, self.decay_up, self.output, self.gate, q, k, v]
    }

    /// From `x: [rows, hidden]` to the same shape.
    pub fn forward(&self, stack: &mut Stack, dims: &Dims, x: &Buffer) -> Result<Buffer> {
        let ops = stack.ops;
        let [q, k, v] = self.qkv;
        let [q, k, v, gate, decay, strength] = ops.project([q, k, v, self.gate, self.decay_down, self.strength], x)?;
        let decay = ops.linear(self.decay_up, &decay)?;

        let [q_taps, k_taps, v_taps] = self.convolutions.map(|taps| ops.lease(taps));
        let kda = Kda {
            convolutions: [&q_taps?, &k_taps?, &v_taps?],
            decay_bias: &ops.lease(self.decay_bias)?,
            log_rate: &ops.lease(self.log_rate)?,
            decay_floor: dims.kda.decay_floor,
        };
        let recalled = stack.scan(&kda, [q, k, v, decay, strength])?;

        let mut normed = ops.norm(self.norm, &recalled, dims.epsilon)?;
        ops.device.gate(&mut normed, &gate)?;
        ops.linear(self.output, &normed)
    }
}
