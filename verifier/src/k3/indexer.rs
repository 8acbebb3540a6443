//! K3.1's indexer, which chooses the positions that a layer's latent attention sees.

use std::cell::OnceCell;

use deltafin_kernels::{Buffer, Bytes, Format, Matrix};
use deltafin_storage::Weight;

use super::config::{Dims, IndexDims};
use crate::stack::Selection;
use crate::{Module, Ops, Result};

pub struct Indexer {
    dims: IndexDims,
    epsilon: f32,
    query: Weight,
    key: Weight,
    key_norm: Weight,
    key_bias: Weight,
    head_weights: Weight,
    /// `[width, width]`. A product with it has a key's sum in every column.
    ones: OnceCell<Matrix>,
}

impl Indexer {
    pub fn declare(module: &mut Module, all: &Dims, dims: IndexDims) -> Result<Self> {
        Ok(Self {
            dims,
            epsilon: all.epsilon,
            query: module.linear("wq_b", dims.heads * dims.width, all.mla.query_rank)?,
            key: module.exact("wk", dims.width, all.hidden)?,
            key_norm: module.norm("k_norm", dims.width)?,
            key_bias: module.tensor("k_norm.bias", &[dims.width])?,
            head_weights: module.exact("weights_proj", dims.heads, all.hidden)?,
            ones: OnceCell::new(),
        })
    }

    pub fn projections(&self) -> [Weight; 3] {
        [self.key, self.head_weights, self.query]
    }

    /// From `x: [rows, hidden]` and attention's own normed `query_latent`.
    pub fn forward(&self, ops: Ops, x: &Buffer, query_latent: &Buffer) -> Result<Selection> {
        let IndexDims { heads, width, count } = self.dims;
        let [keys, mut weights] = ops.project([self.key, self.head_weights], x)?;
        ops.device.scale(&mut weights, 1.0 / ((heads * width) as f32).sqrt())?;
        Ok(Selection {
            queries: ops.linear(self.query, query_latent)?,
            weights,
            keys: self.layer_norm(ops, keys)?,
            count,
        })
    }

    /// An RMS norm of what is left without the mean, and a bias.
    fn layer_norm(&self, ops: Ops, mut keys: Buffer) -> Result<Buffer> {
        let sums = ops.device.linear(self.ones(ops)?, &keys)?;
        ops.device.add(&mut keys, &sums, -1.0 / self.dims.width as f32)?;
        let mut keys = ops.norm(self.key_norm, &keys, self.epsilon)?;
        // Normed, a row of ones is the norm's weight.
        let ones = ops.device.upload(&vec![1.0; self.dims.width], self.dims.width)?;
        let biases = ops.device.gather(&ops.norm(self.key_bias, &ones, 0.0)?, &vec![0; keys.rows()])?;
        ops.device.add(&mut keys, &biases, 1.0)?;
        Ok(keys)
    }

    fn ones(&self, ops: Ops) -> Result<&Matrix> {
        if let Some(ones) = self.ones.get() {
            return Ok(ones);
        }
        let width = self.dims.width;
        let values = 1f32.to_le_bytes().repeat(width * width);
        let ones = ops.device.settle(Matrix::new(Format::F32, width, width, values.into(), Bytes::new()), true)?;
        Ok(self.ones.get_or_init(|| ones))
    }
}
