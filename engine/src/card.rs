//! Finding an NVIDIA GPU and readying it.

use std::fmt::Display;
use std::str::FromStr;

use deltafin_kernels::Cpu;
use deltafin_kernels::cuda::{Cuda, Gpu, Shelf};
use deltafin_storage::Size;

use crate::source::model_root;
use crate::{Demands, EngineError, Options, Plan, Result, budget};

/// Left free by default, for the allocator's gaps and for a desktop: this much, and a fiftieth.
const MARGIN: u64 = 384 << 20;

const MOST_CARDS: usize = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeviceChoice {
    #[default]
    Auto,
    Cpu,
    Cuda(usize),
}

impl FromStr for DeviceChoice {
    type Err = String;

    fn from_str(name: &str) -> std::result::Result<Self, String> {
        match (name, name.strip_prefix("cuda:").map(str::parse)) {
            ("auto", _) => Ok(Self::Auto),
            ("cpu", _) => Ok(Self::Cpu),
            ("cuda", _) => Ok(Self::Cuda(0)),
            (_, Some(Ok(number))) => Ok(Self::Cuda(number)),
            _ => Err(format!(
                "unknown device {name:?}: use auto, cpu, cuda or cuda:N, several cards as in cuda:0,1, \
                     metal, vulkan or vulkan:N"
            )),
        }
    }
}

/// A GPU, and how much of its memory may be used.
#[derive(Clone)]
pub struct Card {
    pub gpu: Gpu,
    pub budget: u64,
}

fn unusable(cause: impl Display) -> EngineError {
    EngineError::Setup(format!("--device cuda can't be used: {cause}"))
}

/// The budget of one of `shares` equal parts of a GPU.
pub(crate) fn usable(free: u64, shares: usize, options: &Options) -> u64 {
    let usable = free.saturating_sub(MARGIN + free / 50) / shares as u64;
    if options.gpu_memory > Some(usable) {
        tracing::warn!("--gpu-memory is more than the GPU can spare; using {}", Size(usable));
    }
    options.gpu_memory.unwrap_or(usable).min(usable)
}

impl Card {
    /// An error if a GPU was asked for by name, and else a notice.
    pub fn do_without(options: &Options, cause: impl Display) -> Result<()> {
        if options.device != DeviceChoice::Auto {
            return Err(unusable(cause));
        }
        tracing::info!("going without a GPU: {cause}");
        Ok(())
    }

    pub fn find(options: &Options) -> Result<Option<Self>> {
        let number = match options.device {
            DeviceChoice::Cuda(number) => number,
            DeviceChoice::Auto if options.isa.is_none() && options.gpu_memory != Some(0) => 0,
            _ => return Ok(None),
        };
        let gpu = match Gpu::find(number) {
            Ok(gpu) => gpu,
            Err(cause) => return Self::do_without(options, cause).map(|()| None),
        };
        Ok(Some(Self::of(gpu, options, 1)))
    }

    /// One of `shares` equal parts of a GPU.
    fn of(gpu: Gpu, options: &Options, shares: usize) -> Self {
        // The driver counts the host's page cache as taken. The plan divides one budget between the two.
        let free = budget(options.memory).ok().filter(|_| gpu.is_integrated).unwrap_or(gpu.free);
        Self { budget: usable(free, shares, options), gpu }
    }

    /// The first card, and then those of these `further` numbers. With [`DeviceChoice::Auto`], all that there are.
    pub fn find_all(options: &Options, further: &[usize]) -> Result<Vec<Self>> {
        match options.device {
            DeviceChoice::Cuda(first) if !further.is_empty() => {
                let numbers = [&[first], further].concat();
                if numbers.len() > MOST_CARDS {
                    return Err(EngineError::Setup(format!("--device may name at most {MOST_CARDS} cards")));
                }
                let find = |&number: &usize| {
                    let shares = numbers.iter().filter(|&&other| other == number).count();
                    Ok(Self::of(Gpu::find(number).map_err(unusable)?, options, shares))
                };
                numbers.iter().map(find).collect()
            }
            _ => {
                let mut cards = Vec::from_iter(Self::find(options)?);
                if options.device == DeviceChoice::Auto && !cards.is_empty() {
                    let others = (1..MOST_CARDS).map_while(|number| Gpu::find(number).ok());
                    cards.extend(others.map(|gpu| Self::of(gpu, options, 1)));
                }
                Ok(cards)
            }
        }
    }

    /// Of the cards after the first, those that are to be used, each with the bytes of experts that it keeps. One that
    /// wasn't asked for by name is used only if it fits and the first can't hold all the experts.
    pub fn helpers(further: &[Self], demands: &Demands, plan: &Plan, options: &Options) -> Result<Vec<(Self, u64)>> {
        let is_named = options.device != DeviceChoice::Auto;
        if plan.card.is_none() || !is_named && demands.footprint.fits_all_experts(plan.expert_cache.card) {
            return Ok(Vec::new());
        }
        let working = crate::plan::helper_bytes(demands);
        let mut helpers = Vec::new();
        for card in further {
            match card.budget.checked_sub(working) {
                Some(_) if options.expert_cache.is_some() => helpers.push((card.clone(), 0)),
                Some(room) => helpers.push((card.clone(), room.min(plan.all_experts))),
                None if is_named => {
                    let (name, needed, has) = (&card.gpu.name, Size(working), Size(card.budget));
                    return Err(EngineError::Setup(format!("a further card needs {needed}, and {name} may use {has}")));
                }
                None => {}
            }
        }
        Ok(helpers)
    }

    /// The compiled kernels are kept under the model root if `may_write`.
    pub fn open(&self, options: &Options, may_write: bool) -> Result<Cuda> {
        self.open_with(&[], options, may_write)
    }

    pub(crate) fn open_with(&self, helpers: &[(Self, u64)], options: &Options, may_write: bool) -> Result<Cuda> {
        let folder = model_root(options).ok().map(|root| root.join("kernels"));
        let shelf = folder.as_deref().map(|folder| Shelf { folder, may_write });
        let mut cuda = Cuda::open(&self.gpu, shelf, self.budget, Cpu::new(options.isa, options.threads)?)?;
        helpers.iter().try_for_each(|(card, _)| cuda.add_card(&card.gpu, shelf, card.budget))?;
        Ok(cuda)
    }
}
