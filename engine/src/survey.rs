//! All that can be known of a model before any weight is read.

use deltafin_drafters::Needs;
use deltafin_kernels::Cpu;
use deltafin_kernels::portable::Api;
use deltafin_storage::{Config, Footprint, Store};
use deltafin_verifier::{Blueprint, RowBytes, Shape, Sparsity, TowerShape};

use crate::drafter_set::DrafterSet;
use crate::plan::Pools;
use crate::{Card, DeviceChoice, Isa, Options, Plan, PortableCard, Result, Source, Spine};

/// A packed trunk wins where memory is short, or slower than the unpacking: with AVX-512, or with this many threads.
const THREADS_THAT_OUTRUN_MEMORY: usize = 8;

/// What the memory plan has to find room for.
#[derive(Clone)]
pub struct Demands {
    pub shape: Shape,
    pub footprint: Footprint,
    pub(crate) row_bytes: RowBytes,
    /// Between one row and one token of its context.
    pub(crate) attention_operations: u64,
    pub(crate) sparsity: Option<Sparsity>,
    pub(crate) tower: Option<TowerShape>,
    pub(crate) drafters: Needs,
    pub(crate) threads: usize,
    /// The memory of the GPU that it is to run on.
    pub card: Option<u64>,
    /// Whether that is the host's memory too.
    pub(crate) is_one_pool: bool,
    /// If it is a Metal or Vulkan device: whether it was asked for by name.
    pub(crate) portable: Option<bool>,
    /// What macOS lets the GPU hold. The host's weights count too, as kernels read them in place.
    pub(crate) wired_limit: Option<u64>,
    pub(crate) largest_buffer: Option<u64>,
    pub(crate) takes_requests: bool,
}

impl Demands {
    /// Of a model whose files aren't here, without drafters.
    pub fn imagine(config: &Config, options: &Options) -> Result<Self> {
        let mut blueprint = Blueprint::imagine(config, options.spine == Spine::Int8)?;
        blueprint.weights.pack();
        Ok(Self::of(&blueprint, options))
    }

    pub fn run_on(&mut self, card: Option<&Card>) {
        self.card = card.map(|card| card.budget);
        self.is_one_pool = card.is_some_and(|card| card.gpu.is_integrated);
        self.portable = None;
        self.wired_limit = None;
        self.largest_buffer = None;
    }

    pub fn run_on_portable(&mut self, card: &PortableCard) {
        self.card = Some(card.budget);
        self.is_one_pool = card.adapter.is_unified;
        self.portable = Some(card.is_named);
        self.wired_limit = (Api::OWN == Api::Metal).then_some(card.adapter.free);
        self.largest_buffer = Some(card.adapter.largest_buffer());
    }

    pub fn is_one_pool(&self) -> bool {
        self.is_one_pool
    }

    /// A Mac that isn't this machine, whose GPU may hold so many bytes.
    pub fn run_on_a_mac(&mut self, bytes: u64) {
        self.card = Some(bytes);
        self.is_one_pool = true;
        self.portable = Some(false);
        self.wired_limit = Some(bytes);
    }

    /// Goes without a GPU that there is too little memory for, on either side, unless it was asked for by name.
    pub fn drop_unfit_card(&mut self, budget: u64, options: &Options) -> Result<()> {
        if self.card.is_some()
            && let Err(cause) = Plan::new(self, budget, options)
        {
            self.card = None;
            if self.portable == Some(true) {
                return Err(crate::portable::unusable(Api::OWN, cause));
            }
            // What is wrong without the card too is not its doing.
            if options.device == DeviceChoice::Auto {
                Plan::new(self, budget, options)?;
            }
            Card::do_without(options, cause)?;
        }
        Ok(())
    }

    fn of(blueprint: &Blueprint, options: &Options) -> Self {
        Self {
            shape: blueprint.shape(),
            footprint: blueprint.weights.footprint.clone(),
            row_bytes: blueprint.row_bytes(),
            attention_operations: blueprint.attention_operations(),
            sparsity: blueprint.sparsity(),
            tower: blueprint.tower().and_then(|tower| tower.ok()),
            drafters: Needs::default(),
            threads: deltafin_kernels::threads(options.threads),
            card: None,
            is_one_pool: false,
            portable: None,
            wired_limit: None,
            largest_buffer: None,
            takes_requests: false,
        }
    }
}

pub struct Survey {
    pub source: Source,
    pub store: Store,
    pub blueprint: Blueprint,
    pub demands: Demands,
}

impl Survey {
    pub fn open(source: Source, options: &Options) -> Result<Self> {
        options.check()?;
        let store = source.store(options)?;
        let blueprint = Blueprint::open(&store, options.spine == Spine::Int8)?;
        Ok(Self { demands: Demands::of(&blueprint, options), source, store, blueprint })
    }

    /// The name under which a server offers it, unless it is given another.
    pub fn served_name(&self) -> String {
        self.source.served_name(&self.demands)
    }

    /// Whether it has all the dimensions of the released Kimi K3.
    pub fn is_real_k3(&self) -> bool {
        // The real files pad some vectors, so both are counted from their configs.
        let weights = |config: &Config| Some(Blueprint::imagine(config, false).ok()?.weights.footprint.trunk_weights);
        let k3 = || weights(&deltafin_verifier::k3_config().ok()?);
        crate::source::is_real_k3(&self.demands.shape) && k3().is_some_and(|k3| weights(&self.store.config) == Some(k3))
    }

    /// With the drafters that there is room for, which become part of the demands.
    pub fn plan(&mut self, budget: u64, options: &Options) -> Result<Plan> {
        self.plan_with_drafters(budget, options, true).map(|(plan, ..)| plan)
    }

    pub(crate) fn plan_with_drafters(
        &mut self,
        budget: u64,
        options: &Options,
        may_pack: bool,
    ) -> Result<(Plan, Pools, DrafterSet)> {
        self.demands.drop_unfit_card(budget, options)?;
        let plan_with = |drafters| Plan::new(&Demands { drafters, ..self.demands.clone() }, budget, options);
        plan_with(Needs::default())?;
        let drafter_set = DrafterSet::find(options, &self.source, &self.demands, |needs| plan_with(needs).map(drop))?;
        self.demands.drafters = drafter_set.needs();
        let plain = Plan::new(&self.demands, budget, options)?;
        let is_short = plain.trunk.streamed > 0
            || options.expert_cache.is_none() && plain.expert_cache.total() < plain.all_experts;
        let isa = options.isa.or(Isa::available().next()).unwrap_or(Isa::Scalar);
        let wins = match plain.card {
            Some(_) => plain.trunk.resident > 0 || options.expert_cache.is_none() && plain.expert_cache.memory > 0,
            None => isa == Isa::Avx512 || self.demands.threads >= THREADS_THAT_OUTRUN_MEMORY,
        };
        if may_pack && isa != Isa::Scalar && (wins || is_short) {
            self.blueprint.weights.pack_as_sampled(&Cpu::new(None, Some(1))?);
            self.demands.footprint = self.blueprint.weights.footprint.clone();
        }
        let (plan, pools) = Plan::with_pools(&self.demands, budget, options)?;
        Ok((plan, pools, drafter_set))
    }
}
