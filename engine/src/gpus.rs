//! Choosing what an engine computes on: CUDA's cards, else a Metal or Vulkan device, else the processor.

use std::sync::Arc;

use deltafin_kernels::cuda::Gpu;
use deltafin_kernels::portable::Api;
use deltafin_kernels::{Cpu, Device, DeviceError, Subnormals};
use deltafin_storage::Size;

use crate::{Card, Demands, DeviceChoice, EngineError, Extras, Options, Plan, PortableCard, Result};

/// What is still to be tried.
pub(crate) enum Gpus {
    /// The first has the trunk.
    Cuda(Vec<Card>),
    /// A Metal or Vulkan device, if the model is worth one. With the reason that CUDA is not used.
    Undecided(Option<DeviceError>),
    Portable(Box<PortableCard>),
    None,
}

pub(crate) struct Opened {
    pub device: Arc<dyn Device>,
    /// As `--device` has it.
    pub kind: &'static str,
    pub subnormals: Subnormals,
    /// Of the first GPU.
    pub name: Option<String>,
    /// For people.
    pub description: String,
    /// The bytes of experts on each card after the first.
    pub further_cache: Vec<u64>,
}

impl Gpus {
    pub fn find(options: &Options, extras: &Extras) -> Result<Self> {
        if !extras.allows_cuda(options)? {
            return Ok(Self::Undecided(None));
        }
        let looks = options.device == DeviceChoice::Auto && options.isa.is_none() && options.gpu_memory != Some(0);
        if looks && let Err(cause) = Gpu::find(0) {
            return Ok(Self::Undecided(Some(cause)));
        }
        let cards = Card::find_all(options, &extras.further_cards)?;
        Ok(if cards.is_empty() { Self::None } else { Self::Cuda(cards) })
    }

    /// Makes the GPU part of the demands.
    pub fn choose(&mut self, demands: &mut Demands, options: &Options, extras: &Extras) -> Result<()> {
        if let Self::Undecided(why_not_cuda) = self {
            let found = PortableCard::find(options, extras, Some(demands))?;
            match (&found, why_not_cuda) {
                (None, Some(cause)) => Card::do_without(options, cause)?,
                (Some(card), Some(cause)) if card.adapter.name.contains("NVIDIA") => {
                    tracing::warn!("using Vulkan, which is slower than CUDA: {cause}");
                }
                _ => {}
            }
            *self = found.map_or(Self::None, |card| Self::Portable(card.into()));
        }
        match self {
            Self::Cuda(cards) => demands.run_on(cards.first()),
            Self::Portable(card) => demands.run_on_portable(card),
            _ => {}
        }
        Ok(())
    }

    /// Goes on to the next choice, unless the one that failed was named.
    pub fn fall_back(&mut self, cause: DeviceError, options: &Options) -> Result<()> {
        *self = match &*self {
            Self::Cuda(cards) if cards.len() == 1 && options.device == DeviceChoice::Auto => {
                Self::Undecided(Some(cause))
            }
            Self::Cuda(cards) => Card::do_without(options, cause).map(|()| Self::Cuda(cards[..1].into()))?,
            Self::Portable(card) => card.do_without(cause).map(|()| Self::None)?,
            _ => return Err(EngineError::Device(cause)),
        };
        Ok(())
    }

    pub fn open(&self, demands: &Demands, plan: &Plan, options: &Options, extras: &Extras) -> Result<Opened> {
        let subnormals = extras.subnormals.unwrap_or_default();
        let cpu = Cpu::with_subnormals(options.isa, options.threads, subnormals)?;
        let plural = if cpu.threads() == 1 { "" } else { "s" };
        let threads = format!("{} thread{plural} ({})", cpu.threads(), cpu.isa());
        let mut opened = Opened {
            device: Arc::new(cpu),
            kind: "cpu",
            subnormals,
            name: None,
            description: threads.clone(),
            further_cache: Vec::new(),
        };
        let shares_work = !demands.footprint.fits_all_experts(plan.expert_cache.card);
        match (self, &plan.card) {
            (Self::Cuda(cards), Some(planned)) => {
                let helpers = Card::helpers(&cards[1..], demands, plan, options)?;
                let card = Card { budget: planned.budget, ..cards[0].clone() };
                let cuda = card.open_with(&helpers, options, true)?;
                if shares_work {
                    cuda.rates()?;
                }
                let name = |(card, room): &(Card, u64)| format!(", {} for {} of experts", card.gpu.name, Size(*room));
                let further = String::from_iter(helpers.iter().map(name));
                opened = Opened {
                    device: Arc::new(cuda),
                    kind: "cuda",
                    description: format!("{}{further} and {threads}", card.gpu.name),
                    name: Some(card.gpu.name),
                    further_cache: helpers.iter().map(|(_, room)| *room).collect(),
                    ..opened
                };
            }
            (Self::Portable(card), Some(planned)) => {
                let card = PortableCard { budget: planned.budget, ..(**card).clone() };
                let device = card.open(options)?;
                if !card.is_named || shares_work && !device.reads_in_place() {
                    card.measure(&device)?;
                }
                opened = Opened {
                    device,
                    kind: Api::OWN.name(),
                    subnormals: Subnormals::Flush,
                    description: format!("{} ({}) and {threads}", card.adapter.name, Api::OWN.name()),
                    name: Some(card.adapter.name),
                    ..opened
                };
            }
            _ => {}
        }
        if opened.subnormals == Subnormals::Flush {
            opened.description += ", subnormals flushed";
        }
        Ok(opened)
    }
}
