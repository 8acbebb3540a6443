//! The forward passes: Kimi K3 and K3.1 with their vision tower, and a standard decoder.
//!
//! There is one step, [`Model::layer`], for any number of rows of any number of sequences. It is written over the
//! operations of a [`Device`](deltafin_kernels::Device), owns no weights, and takes every dimension from the config.

mod architecture;
mod clock;
mod declare;
mod decoder;
mod k3;
mod layer;
mod mla;
mod model;
mod ops;
mod routed;
mod stack;
mod vision;

pub use architecture::{RowBytes, Sparsity};
pub use declare::{MlpWeights, Module};
pub use k3::{k3_config, k31_config};
pub use mla::Mla;
pub use model::{Blueprint, Model, PassOutput, Shape};
pub use ops::{Ops, Watch};
pub use vision::{ImagePass, PatchReader, TowerShape};

#[derive(Debug, thiserror::Error)]
pub enum ModelError {
    #[error(transparent)]
    Storage(#[from] deltafin_storage::StorageError),
    #[error(transparent)]
    Device(#[from] deltafin_kernels::DeviceError),
    #[error("the pass was cancelled")]
    Cancelled,
}

type Result<T> = std::result::Result<T, ModelError>;
