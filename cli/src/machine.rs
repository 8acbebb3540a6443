//! Measuring this machine's ceilings.

use deltafin_engine::{Card, CardSpeeds, Demands, DeviceChoice, Extras, Options, PortableCard, Survey};
use deltafin_kernels::ceilings;
pub use deltafin_kernels::threads;
use deltafin_storage::probe_folder;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::Result;

/// Larger than any processor's caches.
const MEMORY_PROBE_BYTES: usize = 600 << 20;
const TRIES: usize = 3;

fn best(measure: impl Fn() -> f64) -> f64 {
    1e9 * (0..TRIES).map(|_| measure()).fold(0.0, f64::max)
}

/// Bytes a second.
pub fn memory(threads: usize) -> f64 {
    let bytes = vec![1; MEMORY_PROBE_BYTES];
    best(|| ceilings::memory(&bytes, threads))
}

/// Operations a second.
pub fn arithmetic(threads: usize) -> f64 {
    best(|| ceilings::arithmetic(threads))
}

pub fn card(card: &Card, options: &Options) -> Result<CardSpeeds> {
    let cuda = card.open(options, false)?;
    let memory = cuda.copy_speed(MEMORY_PROBE_BYTES.min(card.budget as usize / 4))?;
    Ok(CardSpeeds { memory, arithmetic: card.gpu.arithmetic, upload: cuda.rates()?.upload })
}

pub enum Gpu {
    Cuda(Card),
    Portable(PortableCard),
}

impl Gpu {
    pub fn name(&self) -> &str {
        match self {
            Self::Cuda(card) => &card.gpu.name,
            Self::Portable(card) => &card.adapter.name,
        }
    }

    pub fn add_to(&self, demands: &mut Demands) {
        match self {
            Self::Cuda(card) => demands.run_on(Some(card)),
            Self::Portable(card) => demands.run_on_portable(card),
        }
    }
}

/// Without a notice for a missing driver, as Metal or Vulkan may still be had.
pub fn find_cuda(options: &Options, extras: &Extras) -> Result<Option<Card>> {
    let is_missing = || options.device == DeviceChoice::Auto && deltafin_kernels::cuda::Gpu::find(0).is_err();
    if !extras.allows_cuda(options)? || is_missing() { Ok(None) } else { Ok(Card::find(options)?) }
}

/// The GPU that an engine would use, with its speeds.
pub fn find_gpu(options: &Options, extras: &Extras, demands: &Demands) -> Result<Option<(Gpu, CardSpeeds)>> {
    if let Some(found) = find_cuda(options, extras)? {
        match card(&found, options) {
            Ok(speeds) => return Ok(Some((Gpu::Cuda(found), speeds))),
            Err(cause) => Card::do_without(options, cause)?,
        }
    }
    let Some(found) = PortableCard::find(options, extras, Some(demands))? else { return Ok(None) };
    match found.open(options).and_then(|device| found.measure(&device)) {
        Ok(speeds) => Ok(Some((Gpu::Portable(found), speeds))),
        Err(cause) => Ok(found.do_without(cause).map(|()| None)?),
    }
}

/// The default of 256 on a Mac, or 1,024 elsewhere, is only a convention. A Mac refuses more than its own limit.
pub fn allow_many_files() {
    let Ok((now, most)) = getrlimit(Resource::RLIMIT_NOFILE) else { return };
    let wanted = [1 << 20, 1 << 16, 10_240].map(|files| most.min(files));
    for files in wanted {
        if files <= now || setrlimit(Resource::RLIMIT_NOFILE, files, most).is_ok() {
            return;
        }
    }
}

pub fn describe_card(CardSpeeds { memory, arithmetic, upload }: CardSpeeds) -> String {
    format!("memory {}, {:.0} GFLOP/s, uploads {}", gigabytes(memory), arithmetic / 1e9, gigabytes(upload))
}

/// The bytes a second of each of a model's drives. One that holds nothing yet is timed with a scratch file.
pub fn drives(survey: &Survey) -> Result<Vec<f64>> {
    let catalog = survey.blueprint.weights.catalog()?;
    let speed =
        |(drive, folder)| Ok(catalog.probe(drive)?.map_or_else(|| probe_folder(folder), |(speed, _)| Ok(speed))?);
    survey.store.folders().into_iter().enumerate().map(speed).collect()
}

pub fn gigabytes(speed: f64) -> String {
    format!("{:.2} GB/s", speed / 1e9)
}

/// Parses a speed in thousands of millions a second.
pub fn parse_giga(text: &str) -> std::result::Result<f64, String> {
    let speed = text.trim().parse::<f64>().ok().filter(|speed| (1e-3..=1e7).contains(speed));
    speed.map(|speed| speed * 1e9).ok_or_else(|| "expected a number from 0.001 to 10000000, such as 7.1".into())
}
