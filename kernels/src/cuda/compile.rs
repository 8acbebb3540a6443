//! Compiling the kernels with NVRTC, so that building needs no CUDA toolkit.

use std::path::Path;

use super::nvrtc::Nvrtc;
use super::{Gpu, Result};

macro_rules! files {
    ($($name:literal),*) => { concat!($("#line 1 \"", $name, "\"\n", include_str!(concat!("kernels/", $name))),*) };
}

const SOURCE: &str = files!(
    "math.cuh",
    "formats.cuh",
    "products.cu",
    "mxfp4.cu",
    "panels.cu",
    "rows.cu",
    "attention.cu",
    "latent.cu",
    "sparse.cu",
    "kda.cu"
);
/// What makes the card's arithmetic the processor's.
const OPTIONS: [&str; 5] = ["--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true"];

/// A folder for compiled kernels, as compiling takes seconds.
#[derive(Clone, Copy)]
pub struct Shelf<'a> {
    pub folder: &'a Path,
    pub may_write: bool,
}

/// Opens the kernels that are on the shelf, or else new ones. Each file starts with the hash of the rest.
pub fn with_kernels<T>(gpu: &Gpu, shelf: Option<Shelf>, open: impl Fn(&[u8]) -> Result<T>) -> Result<T> {
    let capability = gpu.capability;
    let recipe = blake3::hash(format!("{capability} {OPTIONS:?} {SOURCE}").as_bytes());
    let name = format!("{:.32}.cubin", recipe.to_hex().as_str());
    let kept = shelf.and_then(|shelf| std::fs::read(shelf.folder.join(&name)).ok()).unwrap_or_default();
    let sound = kept.split_first_chunk().filter(|(hash, code)| blake3::hash(code).as_bytes() == *hash);
    if let Some(opened @ Ok(_)) = sound.map(|(_, code)| open(code)) {
        return opened;
    }
    let code = Nvrtc::find(capability, gpu.driver)?.compile(SOURCE, &OPTIONS, capability)?;
    if let Some(Shelf { folder, may_write: true }) = shelf {
        // Failing to keep it costs only time, and so does a torn file.
        let file = [&blake3::hash(&code).as_bytes()[..], &code].concat();
        std::fs::create_dir_all(folder).and_then(|()| std::fs::write(folder.join(name), file)).ok();
    }
    open(&code)
}

/// Code for cards of this compute capability, such as 90.
pub fn compile(capability: u32) -> Result<Vec<u8>> {
    Nvrtc::find(capability, u16::MAX.into())?.compile(SOURCE, &OPTIONS, capability)
}
