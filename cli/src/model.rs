//! The flags that choose a model and say how it runs.

use std::path::PathBuf;

use deltafin_engine::{DeviceChoice, DrafterChoice, Engine, Extras, Isa, Options, Source, Spine, Subnormals};
use deltafin_kernels::portable::Api;
use deltafin_server::STAND_IN_NOTICE;

use crate::{Result, size};

#[derive(Clone)]
struct Devices {
    first: DeviceChoice,
    further: Vec<usize>,
    portable: Option<(Api, usize)>,
}

#[derive(clap::Args)]
pub struct Root {
    /// Where models are installed and state is saved [default: $DELTAFIN_ROOT, else the platform's data folder]
    #[arg(long, value_name = "DIR")]
    model_root: Option<PathBuf>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub struct Location {
    /// A folder, or a name that `deltafin list` shows, or a part of one. k3-mini is built in: a tiny stand-in, not Kimi
    /// K3 [default: Kimi K3 or K3.1 if installed, else k3-mini]
    #[arg(long, value_name = "M")]
    model: Option<String>,
    #[command(flatten)]
    root: Root,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub struct ModelArgs {
    #[command(flatten)]
    location: Location,
    /// A further folder of shards or experts; may be repeated. Those that `setup` and `place` wrote to need not be given
    #[arg(long, value_name = "DIR")]
    drive: Vec<PathBuf>,
    /// The whole process's memory, such as 8G. Less is slower, never different [default: nine tenths of what is free]
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    memory: Option<u64>,
    /// Memory for routed experts, such as 512M or 8G; 0 reads every expert in every pass
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    expert_cache: Option<u64>,
    /// Memory for saved prefixes, which later prompts resume from; 0 keeps none [default: a twentieth of the memory]
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    state_memory: Option<u64>,
    /// Disk for saved prefixes, under the model root; 0 neither reads nor writes any [default: 16G]
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    state_disk: Option<u64>,
    /// The longest sequence, prompt and output together [default: 65536, or less if the model needs it]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// The form of the weights outside the routed experts: bf16, as released, or int8, which is smaller, faster and not exact
    #[arg(long, default_value = "bf16")]
    spine: Spine,
    /// Where to compute: auto (any GPUs that help), cpu, cuda, cuda:N, cuda:N,M, metal, vulkan or vulkan:N
    #[arg(long, default_value = "auto", value_parser = parse_devices)]
    device: Devices,
    /// Values below 2^-126: keep, or flush to zero. Each mode has the same bits on every device that offers it [default:
    /// flush on Metal and Vulkan, which can't keep them; else keep]
    #[arg(long, value_name = "MODE")]
    subnormals: Option<Subnormals>,
    /// Each GPU's memory for weights, state and buffers [default: nearly all that is free]
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    gpu_memory: Option<u64>,
    /// Compute threads [default: one per core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// The CPU's instruction set, for diagnosis: auto, scalar, avx2, avx512 or neon
    #[arg(long, default_value = "auto", value_parser = parse_isa)]
    isa: IsaChoice,
    /// The most prompt tokens in one pass, for diagnosis
    #[arg(long, value_name = "N")]
    prefill_chunk: Option<usize>,
    /// What proposes tokens for the model to verify, which changes only speed: auto, off, lookup, dspark or text
    #[arg(long, default_value = "auto")]
    drafter: DrafterChoice,
    /// DSpark's folder [default: the one installed for this model]
    #[arg(long, value_name = "DIR")]
    dspark: Option<PathBuf>,
    /// The folder of a small Qwen3 or Llama model to draft text with; may be repeated [default: those installed for
    /// this model]
    #[arg(long, value_name = "DIR")]
    draft_model: Vec<PathBuf>,
    /// Verify N drafts each round, instead of choosing by cost
    #[arg(long, value_name = "N")]
    draft_width: Option<usize>,
}

#[derive(Clone)]
struct IsaChoice(Option<Isa>);

impl Root {
    pub fn options(&self) -> Options {
        Options { model_root: self.model_root.clone(), ..Options::default() }
    }
}

impl Location {
    pub fn find(&self) -> Result<Source> {
        let source = Source::find(&self.options())?;
        announce(source.stand_in);
        Ok(source)
    }

    fn options(&self) -> Options {
        Options { model: self.model.clone(), ..self.root.options() }
    }
}

impl ModelArgs {
    pub fn options(&self) -> Options {
        Options {
            drives: self.drive.clone(),
            memory: self.memory,
            spine: self.spine,
            expert_cache: self.expert_cache,
            state_memory: self.state_memory,
            state_disk: self.state_disk,
            context: self.context,
            device: self.device.first,
            gpu_memory: self.gpu_memory,
            threads: self.threads,
            isa: self.isa.0,
            prefill_chunk: self.prefill_chunk,
            drafter: self.drafter,
            dspark: self.dspark.clone(),
            draft_models: self.draft_model.clone(),
            draft_width: self.draft_width,
            ..self.location.options()
        }
    }

    pub fn further_cards(&self) -> &[usize] {
        &self.device.further
    }

    pub fn names_metal(&self) -> bool {
        self.device.portable.is_some_and(|(api, _)| api == Api::Metal)
    }

    /// Adds what these flags say of devices.
    pub fn extras(&self, mut extras: Extras) -> Extras {
        if let Some((api, number)) = self.device.portable {
            extras = extras.on_portable(api, number);
        }
        if let Some(subnormals) = self.subnormals {
            extras = extras.with_subnormals(subnormals);
        }
        extras.with_cards(self.further_cards())
    }

    /// `options` are these flags', with what the command adds.
    pub fn open(&self, options: &Options, extras: Extras) -> Result<Engine> {
        let engine = Engine::open_with(options, &self.extras(extras))?;
        announce(engine.served().stand_in);
        Ok(engine)
    }
}

pub fn announce(stand_in: bool) {
    if stand_in {
        tracing::warn!("{STAND_IN_NOTICE}. Choose another model with --model.");
    }
}

fn parse_isa(name: &str) -> std::result::Result<IsaChoice, String> {
    let isa = (name != "auto").then(|| name.parse::<Isa>()).transpose();
    isa.map(IsaChoice).map_err(|error| error.to_string())
}

fn parse_devices(list: &str) -> std::result::Result<Devices, String> {
    let (name, number) = list.split_once(':').unwrap_or((list, "0"));
    let api = [Api::Vulkan, Api::Metal].into_iter().find(|api| api.name() == name);
    if let Some(portable) = api.zip(number.parse().ok()) {
        return Ok(Devices { first: DeviceChoice::Auto, further: Vec::new(), portable: Some(portable) });
    }
    let Some((first, rest)) = list.split_once(',').filter(|_| list.starts_with("cuda:")) else {
        return Ok(Devices { first: list.parse()?, further: Vec::new(), portable: None });
    };
    let number =
        |text: &str| text.trim().parse().map_err(|_| format!("{text:?} is not a card's number, as in cuda:0,1"));
    Ok(Devices {
        first: first.parse()?,
        further: rest.split(',').map(number).collect::<std::result::Result<_, _>>()?,
        portable: None,
    })
}
