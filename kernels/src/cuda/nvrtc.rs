//! Finding NVRTC, which is not part of the driver, and calling it.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use libloading::Library;

use super::Result;
use crate::DeviceError;

pub const NVRTC_REMEDY: &str = "Install NVRTC 12 or later, no newer than the driver: the CUDA toolkit, or `pip install \
    nvidia-cuda-nvrtc` (for a CUDA 12 driver or a Volta card, nvidia-cuda-nvrtc-cu12). If it is somewhere unusual, name \
    its folder in LD_LIBRARY_PATH";

const NAMES: [&str; 3] = ["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"];
const LEAST_VERSION: c_int = 12;
/// Under a toolkit's, an environment's or a Python's prefix.
const FOLDERS: [&str; 3] = ["lib64", "lib", "lib*/python3*/*-packages/nvidia/*/lib"];

type Program = *mut c_void;
type Status = c_int;

pub struct Nvrtc {
    library: Library,
    /// It asks for them by name alone, which finds them only if they are loaded.
    _builtins: Vec<Library>,
    version: c_int,
    capabilities: Vec<c_int>,
}

fn matching(folder: &Path, pattern: &str) -> impl Iterator<Item = PathBuf> + use<> {
    let pattern = format!("{}/{pattern}", glob::Pattern::escape(&folder.to_string_lossy()));
    glob::glob(&pattern).into_iter().flatten().flatten()
}

/// What the loader finds, and then what the toolkit, conda and pip have put where it doesn't look.
fn candidates() -> impl Iterator<Item = PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(std::env::var_os);
    let programs = Vec::from_iter(std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()));
    let prefixes = named
        .map(PathBuf::from)
        .chain(programs.into_iter().filter_map(|folder| Some(folder.parent()?.to_owned())))
        .chain(std::env::home_dir().map(|home| home.join(".local")))
        .chain(matching(Path::new("/usr/local"), "cuda*"))
        .chain(["/opt/cuda", "/usr/local", "/usr"].map(PathBuf::from))
        .filter(|prefix| prefix.is_absolute());
    let found =
        prefixes.flat_map(|prefix| FOLDERS.map(|folder| matching(&prefix, &format!("{folder}/libnvrtc.so.1?"))));
    NAMES.into_iter().map(PathBuf::from).chain(found.flatten())
}

impl Nvrtc {
    /// One that knows the card, or else one that knows an older card. `newest` is the driver's major version.
    pub fn find(capability: u32, newest: u32) -> Result<Self> {
        let mut older = None;
        let is_usable = |nvrtc: &Self| (LEAST_VERSION..=newest as c_int).contains(&nvrtc.version);
        for nvrtc in candidates().filter_map(|path| Self::open(&path)).filter(is_usable) {
            match nvrtc.nearest(capability) {
                Some(known) if known == capability => return Ok(nvrtc),
                Some(_) => older = older.or(Some(nvrtc)),
                None => {}
            }
        }
        older.ok_or_else(|| {
            DeviceError(format!("no libnvrtc.so was found that suits the driver and the card. {NVRTC_REMEDY}"))
        })
    }

    fn open(path: &Path) -> Option<Self> {
        // SAFETY: a library of this name is NVRTC, whose functions have these signatures and fill what they are given.
        unsafe {
            let library = Library::new(path).ok()?;
            let folder = path.parent().filter(|_| path.is_absolute());
            let builtins = folder.into_iter().flat_map(|folder| matching(folder, "libnvrtc-builtins.so.*"));
            let _builtins = builtins.filter_map(|path| Library::new(&path).ok()).collect();
            let mut version = 0;
            library.get::<unsafe extern "C" fn(&mut c_int, &mut c_int) -> Status>("nvrtcVersion").ok()?(
                &mut version,
                &mut 0,
            );
            let mut count = 0;
            library.get::<unsafe extern "C" fn(&mut c_int) -> Status>("nvrtcGetNumSupportedArchs").ok()?(&mut count);
            let mut capabilities = vec![0; count as usize];
            library.get::<unsafe extern "C" fn(*mut c_int) -> Status>("nvrtcGetSupportedArchs").ok()?(
                capabilities.as_mut_ptr(),
            );
            Some(Self { library, _builtins, version, capabilities })
        }
    }

    /// Of the cards that it knows, the newest that is no newer.
    fn nearest(&self, capability: u32) -> Option<u32> {
        self.capabilities.iter().map(|&known| known as u32).filter(|&known| known <= capability).max()
    }

    /// Machine code; or for a card that is newer than this NVRTC, PTX, which the driver translates.
    pub fn compile(&self, source: &str, options: &[&str], capability: u32) -> Result<Vec<u8>> {
        let nearest = self.nearest(capability).unwrap_or(capability);
        let (target, output) = if nearest == capability { ("sm", "CUBIN") } else { ("compute", "PTX") };
        let text = |text: &str| CString::new(text).expect("no NUL in our own text");
        let source = text(source);
        let target = format!("--gpu-architecture={target}_{nearest}");
        let options = Vec::from_iter(options.iter().copied().chain([&*target]).map(text));
        let options = Vec::from_iter(options.iter().map(|option| option.as_ptr()));
        // SAFETY: the strings outlive the call.
        let compiled = unsafe { self.run(&source, &options, output) };
        compiled
            .unwrap_or_else(|cause| Err(cause.to_string()))
            .map_err(|log| DeviceError(format!("NVRTC can't compile for this card: {log:.500}. {NVRTC_REMEDY}")))
    }

    /// The inner error is the compiler's log.
    ///
    /// # Safety
    /// The options must be live C strings.
    unsafe fn run(
        &self,
        source: &CString,
        options: &[*const c_char],
        output: &str,
    ) -> std::result::Result<std::result::Result<Vec<u8>, String>, libloading::Error> {
        type Texts = *const *const c_char;
        type Create = unsafe extern "C" fn(&mut Program, *const c_char, *const c_char, c_int, Texts, Texts) -> Status;
        // SAFETY: these are NVRTC's signatures, each buffer has the size that it asked for, and the program is used only
        // between its creation and its destruction.
        unsafe {
            let create = self.library.get::<Create>("nvrtcCreateProgram")?;
            let compile =
                self.library.get::<unsafe extern "C" fn(Program, c_int, Texts) -> Status>("nvrtcCompileProgram")?;
            let destroy = self.library.get::<unsafe extern "C" fn(&mut Program) -> Status>("nvrtcDestroyProgram")?;
            let mut program = null_mut();
            create(&mut program, source.as_ptr(), c"deltafin".as_ptr(), 0, null(), null());
            let is_compiled = compile(program, options.len() as c_int, options.as_ptr()) == 0;
            let part = if is_compiled { output } else { "ProgramLog" };
            let size = self
                .library
                .get::<unsafe extern "C" fn(Program, &mut usize) -> Status>(&format!("nvrtcGet{part}Size"))?;
            let get =
                self.library.get::<unsafe extern "C" fn(Program, *mut u8) -> Status>(&format!("nvrtcGet{part}"))?;
            let mut len = 0;
            size(program, &mut len);
            let mut bytes = vec![0; len.max(1)];
            get(program, bytes.as_mut_ptr());
            destroy(&mut program);
            let log = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_end_matches(['\0', '\n']).to_owned();
            Ok(if is_compiled { Ok(bytes) } else { Err(log(&bytes)) })
        }
    }
}
