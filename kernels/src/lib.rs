//! The arithmetic of a forward pass: one small set of operations ([`Device`]) over opaque [`Buffer`]s.
//!
//! Activations are F32; weights stay as stored and are widened in registers. Every reduction has one order, so a
//! result never depends on the instruction set, the threads or the rows that share a call:
//!
//! | Reduction | Order |
//! |---|---|
//! | along a row | 16 FMA chains, lane = k mod 16, the tail padded with zeros; then lanes 8, 4, 2 and 1 apart are added |
//! | down columns | one FMA chain per output, in rising index |
//! | softmax | blocks of 256 from position 0, each with its own maximum and sums, merged in rising order |
//! | a row's experts | rising expert id |
//! | an index's heads | one FMA chain, in rising head |
//!
//! [`Subnormals`] are kept by default, only explicit FMAs fuse, and ties go to the lowest id.

#[allow(unsafe_code)]
mod allocator;
mod buffer;
mod card;
#[allow(unsafe_code)]
pub mod ceilings;
#[allow(unsafe_code)]
mod cpu;
#[allow(unsafe_code)]
pub mod cuda;
mod device;
mod logits;
mod math;
mod matrix;
mod operands;
mod packing;
#[allow(unsafe_code)]
pub mod portable;
mod rotation;
mod sampling;
mod softmax;
mod sparse;
#[allow(unsafe_code)]
mod subnormals;
mod trials;

pub use allocator::Allocator;
pub use buffer::Buffer;
pub use bytes::Bytes;
pub use cpu::{Cpu, Isa, threads};
pub use device::{Device, DeviceError, Pin, SideJob};
pub use logits::{best_token, log_sum_exp};
pub use matrix::{Format, MXFP4_GROUP, Matrix};
pub use operands::{
    Activation, Attention, ExpertRows, Gelu, Index, Kda, KdaInputs, KdaState, LatentHeads, Mlp, PAGE_ROWS, Router,
    Routes,
};
pub use rotation::{Pairing, Rotation};
pub use sampling::Sampling;
pub use subnormals::Subnormals;
pub use trials::check_operations;

/// Changes whenever any result's bits do, so that no state is resumed under another arithmetic.
pub const ARITHMETIC_VERSION: u32 = 1;
