//! Declaring a model's tensors, module by module.

use deltafin_kernels::Mlp;
use deltafin_storage::{Manifest, Occasional, StorageError, Trunk, Weight};

type Result<T> = std::result::Result<T, StorageError>;

/// The tensors whose names share a prefix.
pub struct Module<'a> {
    pub manifest: &'a mut Manifest,
    prefix: String,
}

impl<'a> Module<'a> {
    pub fn root(manifest: &'a mut Manifest) -> Self {
        Self { manifest, prefix: String::new() }
    }

    pub fn name(&self, part: &str) -> String {
        format!("{}{part}", self.prefix)
    }

    pub fn child(&mut self, name: &str) -> Module<'_> {
        Module { prefix: format!("{}{name}.", self.prefix), manifest: self.manifest }
    }

    /// Layer `index` of `layers`, which starts a group of weights.
    pub fn layer(&mut self, index: usize) -> Module<'_> {
        self.manifest.start_group();
        self.child(&format!("layers.{index}"))
    }

    pub fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<Weight> {
        let name = self.name(name);
        self.manifest.weight(&name, shape)
    }

    pub fn linear(&mut self, name: &str, outputs: usize, inputs: usize) -> Result<Weight> {
        let name = self.name(&format!("{name}.weight"));
        self.manifest.projection(&name, outputs, inputs)
    }

    pub fn embedding(&mut self, name: &str, vocab: usize, width: usize) -> Result<Weight> {
        let name = self.name(&format!("{name}.weight"));
        self.manifest.table(&name, vocab, width)
    }

    /// A matrix that stays as released under any spine: a router, or one that isn't simply multiplied by.
    pub fn exact(&mut self, name: &str, outputs: usize, inputs: usize) -> Result<Weight> {
        self.tensor(&format!("{name}.weight"), &[outputs, inputs])
    }

    pub fn norm(&mut self, name: &str, width: usize) -> Result<Weight> {
        self.tensor(&format!("{name}.weight"), &[width])
    }

    pub(crate) fn occasional(&mut self, name: &str, shape: &[usize]) -> Result<Occasional> {
        let name = self.name(&format!("{name}.weight"));
        self.manifest.occasional(&name, shape)
    }

    pub fn mlp(&mut self, name: &str, width: usize, inner: usize) -> Result<MlpWeights> {
        let mut mlp = self.child(name);
        Ok(MlpWeights {
            gate: mlp.linear("gate_proj", inner, width)?,
            up: mlp.linear("up_proj", inner, width)?,
            down: mlp.linear("down_proj", width, inner)?,
        })
    }
}

pub struct MlpWeights {
    pub(crate) gate: Weight,
    pub(crate) up: Weight,
    pub(crate) down: Weight,
}

impl MlpWeights {
    pub fn lease(&self, trunk: &Trunk) -> Result<Mlp> {
        Ok(Mlp { gate: trunk.lease(self.gate)?, up: trunk.lease(self.up)?, down: trunk.lease(self.down)? })
    }
}
