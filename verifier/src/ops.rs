//! What every architecture computes with.

use std::ops::ControlFlow;

use deltafin_kernels::{Activation, Buffer, Device, Matrix};
use deltafin_storage::{Trunk, Weight};

use crate::{MlpWeights, Result};

/// Hears how many layers of a pass are done, before the first and after each. `Break` cancels the pass.
pub type Watch<'a> = &'a mut dyn FnMut(usize) -> ControlFlow<()>;

/// The device's operations, on weights that are leased for as long as each one takes.
#[derive(Clone, Copy)]
pub struct Ops<'a> {
    pub device: &'a dyn Device,
    pub trunk: &'a Trunk,
}

impl Ops<'_> {
    pub fn lease(&self, weight: Weight) -> Result<Matrix> {
        Ok(self.trunk.lease(weight)?)
    }

    pub fn embed(&self, table: Weight, tokens: &[u32]) -> Result<Buffer> {
        let (rows, places) = self.trunk.rows(table, tokens)?;
        Ok(self.device.embed(&rows, &places)?)
    }

    pub fn linear(&self, weight: Weight, x: &Buffer) -> Result<Buffer> {
        Ok(self.device.linear(&self.lease(weight)?, x)?)
    }

    /// Several projections of the same rows.
    pub fn project<const N: usize>(&self, weights: [Weight; N], x: &Buffer) -> Result<[Buffer; N]> {
        let leases = weights.into_iter().map(|weight| self.lease(weight)).collect::<Result<Vec<_>>>()?;
        Ok(self.device.project(std::array::from_fn(|index| &leases[index]), x)?)
    }

    pub fn norm(&self, weight: Weight, x: &Buffer, epsilon: f32) -> Result<Buffer> {
        Ok(self.device.rms_norm(x, &self.lease(weight)?, epsilon)?)
    }

    pub fn mlp(&self, weights: &MlpWeights, activation: Activation, x: &Buffer) -> Result<Buffer> {
        Ok(self.device.mlp(&weights.lease(self.trunk)?, activation, x)?)
    }
}
