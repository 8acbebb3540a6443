//! Compiling the kernels with NVRTC, so that building needs no CUDA toolkit.

use std::ffi::{CString, c_char};
use std::path::Path;
use std::ptr::{null, null_mut};

use cudarc::nvrtc::sys;

use super::Result;
use crate::DeviceError;

macro_rules! files {
    ($($name:literal),*) => { concat!($("#line 1 \"", $name, "\"\n", include_str!(concat!("kernels/", $name))),*) };
}

const SOURCE: &str =
    files!("math.cuh", "formats.cuh", "products.cu", "panels.cu", "rows.cu", "attention.cu", "latent.cu", "kda.cu");
/// What makes the card's arithmetic the processor's.
const OPTIONS: [&str; 5] = ["--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true"];

pub const NVRTC_REMEDY: &str = "NVRTC 12 or later, no newer than the driver, must be on LD_LIBRARY_PATH. It comes with the CUDA \
    toolkit, or from pip as nvidia-cuda-nvrtc; for a CUDA 12 driver or a Volta card, as nvidia-cuda-nvrtc-cu12";

/// A folder for compiled kernels, as compiling takes seconds.
#[derive(Clone, Copy)]
pub struct Shelf<'a> {
    pub folder: &'a Path,
    pub may_write: bool,
}

/// Opens the kernels that are on the shelf, or else new ones. Each file starts with the hash of the rest.
pub fn with_kernels<T>(capability: u32, shelf: Option<Shelf>, open: impl Fn(&[u8]) -> Result<T>) -> Result<T> {
    let recipe = blake3::hash(format!("{capability} {OPTIONS:?} {SOURCE}").as_bytes());
    let name = format!("{:.32}.cubin", recipe.to_hex().as_str());
    let kept = shelf.and_then(|shelf| std::fs::read(shelf.folder.join(&name)).ok()).unwrap_or_default();
    let sound = kept.split_first_chunk().filter(|(hash, code)| blake3::hash(code).as_bytes() == *hash);
    if let Some(opened @ Ok(_)) = sound.map(|(_, code)| open(code)) {
        return opened;
    }
    let code = compile(capability)?;
    if let Some(Shelf { folder, may_write: true }) = shelf {
        // Failing to keep it costs only time, and so does a torn file.
        let file = [&blake3::hash(&code).as_bytes()[..], &code].concat();
        std::fs::create_dir_all(folder).and_then(|()| std::fs::write(folder.join(name), file)).ok();
    }
    open(&code)
}

/// Machine code for cards of this compute capability, such as 90.
pub fn compile(capability: u32) -> Result<Vec<u8>> {
    let mut version = 0;
    // SAFETY: the first call only tries to load a library, and the second writes two numbers.
    if unsafe { !sys::is_culib_present() || sys::nvrtcVersion(&mut version, &mut 0).result().is_err() } || version < 12
    {
        return Err(DeviceError(format!("libnvrtc.so is missing or too old. {NVRTC_REMEDY}")));
    }
    let text = |text: &str| CString::new(text).expect("no NUL in our own text");
    let (source, target) = (text(SOURCE), format!("--gpu-architecture=sm_{capability}"));
    let options: Vec<_> = OPTIONS.into_iter().chain([&*target]).map(text).collect();
    let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
    let mut program = null_mut();
    // SAFETY: the strings outlive the calls, each buffer has the size that NVRTC asked for, and the program is used only
    // between its creation and its destruction.
    unsafe {
        sys::nvrtcCreateProgram(&mut program, source.as_ptr(), c"deltafin".as_ptr(), 0, null(), null())
            .result()
            .map_err(|error| DeviceError(format!("NVRTC failed: {error:?}")))?;
        let status = sys::nvrtcCompileProgram(program, options.len() as i32, options.as_ptr()).result();
        let take = |size: unsafe fn(_, *mut usize) -> _, get: unsafe fn(_, *mut c_char) -> _| {
            let mut len = 0;
            let _: sys::nvrtcResult = size(program, &mut len);
            let mut bytes = vec![0u8; len.max(1)];
            let _: sys::nvrtcResult = get(program, bytes.as_mut_ptr().cast());
            bytes
        };
        let result = status.map(|()| take(sys::nvrtcGetCUBINSize, sys::nvrtcGetCUBIN)).map_err(|error| {
            let log = take(sys::nvrtcGetProgramLogSize, sys::nvrtcGetProgramLog);
            DeviceError(format!(
                "NVRTC can't compile for this card ({error:?}): {:.500}. {NVRTC_REMEDY}",
                String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n'])
            ))
        });
        sys::nvrtcDestroyProgram(&mut program);
        result
    }
}
