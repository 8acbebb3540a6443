use std::path::PathBuf;
use std::str::FromStr;

use deltafin_kernels::portable::Api;
use deltafin_kernels::{Isa, Subnormals};

use crate::{DeviceChoice, EngineError, Result};

/// The most drafts in one pass.
pub(crate) const MAX_DRAFT_WIDTH: usize = 1024;
const MAX_DRAFT_MODELS: usize = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DrafterChoice {
    #[default]
    Auto,
    Off,
    Lookup,
    Dspark,
    Text,
}

impl FromStr for DrafterChoice {
    type Err = String;

    fn from_str(name: &str) -> std::result::Result<Self, String> {
        match name {
            "auto" => Ok(Self::Auto),
            "off" => Ok(Self::Off),
            "lookup" => Ok(Self::Lookup),
            "dspark" => Ok(Self::Dspark),
            "text" => Ok(Self::Text),
            _ => Err(format!("unknown drafter {name:?}: use auto, off, lookup, dspark or text")),
        }
    }
}

/// The form of the trunk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Spine {
    /// As released.
    #[default]
    Bf16,
    /// Rounded by row, which changes the logits.
    Int8,
}

impl Spine {
    pub fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::Int8 => "int8",
        }
    }
}

impl FromStr for Spine {
    type Err = String;

    fn from_str(name: &str) -> std::result::Result<Self, String> {
        [Self::Bf16, Self::Int8]
            .into_iter()
            .find(|spine| spine.name() == name)
            .ok_or_else(|| format!("unknown spine {name:?}: use bf16 or int8"))
    }
}

/// How to open a model. Each field is the command-line flag of the same name; `None` is that flag's default.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub model: Option<String>,
    pub model_root: Option<PathBuf>,
    pub drives: Vec<PathBuf>,
    pub memory: Option<u64>,
    pub spine: Spine,
    pub expert_cache: Option<u64>,
    pub state_memory: Option<u64>,
    pub state_disk: Option<u64>,
    /// The memo is off unless both are above zero.
    pub response_memo_entries: u64,
    pub response_memo_bytes: u64,
    pub context: Option<usize>,
    pub device: DeviceChoice,
    pub gpu_memory: Option<u64>,
    pub threads: Option<usize>,
    pub isa: Option<Isa>,
    pub prefill_chunk: Option<usize>,
    pub drafter: DrafterChoice,
    pub dspark: Option<PathBuf>,
    pub draft_models: Vec<PathBuf>,
    pub draft_width: Option<usize>,
    pub router_trace: Option<PathBuf>,
    /// For runs whose routes say nothing of real use.
    pub records_no_use: bool,
}

/// What else an engine is opened with.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Extras {
    pub(crate) further_cards: Vec<usize>,
    pub(crate) takes_requests: bool,
    pub(crate) portable: Option<(Api, usize)>,
    pub(crate) subnormals: Option<Subnormals>,
}

impl Extras {
    /// The cards of these numbers, beside the one that [`Options::device`] names. They run experts.
    pub fn with_cards(self, further: &[usize]) -> Self {
        Self { further_cards: further.into(), ..self }
    }

    /// The Metal or Vulkan device of this number, whatever [`Options::device`] says.
    pub fn on_portable(self, api: Api, number: usize) -> Self {
        Self { portable: Some((api, number)), ..self }
    }

    /// By default they are flushed on Metal and Vulkan, and kept elsewhere.
    pub fn with_subnormals(self, subnormals: Subnormals) -> Self {
        Self { subnormals: Some(subnormals), ..self }
    }

    /// An error if CUDA was named all the same.
    pub fn allows_cuda(&self, options: &Options) -> Result<bool> {
        let flushes = self.subnormals == Some(Subnormals::Flush);
        if flushes && self.portable.is_none() && matches!(options.device, DeviceChoice::Cuda(_)) {
            return Err(EngineError::Setup("CUDA keeps subnormals; use --device vulkan or cpu to flush them".into()));
        }
        Ok(!flushes && self.portable.is_none())
    }

    /// Part of the memory is for the bodies of requests, and what is made of them.
    pub fn taking_requests(self) -> Self {
        Self { takes_requests: true, ..self }
    }
}

impl Options {
    pub(crate) fn check(&self) -> Result<()> {
        let problem = match *self {
            Self { context: Some(0 | 1), .. } => "--context must be at least 2".into(),
            Self { prefill_chunk: Some(0), .. } => "--prefill-chunk must be at least 1".into(),
            Self { drafter: DrafterChoice::Off, draft_width: Some(1..), .. } => {
                "--draft-width needs a drafter, but --drafter is off".into()
            }
            Self { draft_width: Some(width), .. } if width > MAX_DRAFT_WIDTH => {
                format!("--draft-width must be at most {MAX_DRAFT_WIDTH}")
            }
            _ if self.draft_models.len() > MAX_DRAFT_MODELS => {
                format!("--draft-model may be given at most {MAX_DRAFT_MODELS} times")
            }
            _ => return Ok(()),
        };
        Err(EngineError::Setup(problem))
    }
}
