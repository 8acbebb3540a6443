use std::collections::VecDeque;
use std::fs::DirBuilder;
use std::num::NonZeroUsize;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use deltafin_kernels::{ARITHMETIC_VERSION, Cpu, Device, Isa, Subnormals};
use deltafin_kv::{Prefixes, Room};
use deltafin_storage::{StorageError, Trace, leave_out_of_backups};
use deltafin_text::Codec;
use deltafin_verifier::{Model, ModelError};

use crate::drafting::Drafting;
use crate::error::catch_panic;
use crate::events::Blocking;
use crate::gpus::{Gpus, Opened};
use crate::loans::Loans;
use crate::memo::Replies;
use crate::plan::{Pools, Usage};
use crate::recent::Recent;
use crate::runner::{Paused, Runner};
use crate::scores::PromptScores;
use crate::seeds::Seeds;
use crate::source::model_root;
use crate::{
    Admitted, Demands, DrafterChoice, EngineError, Extras, Listener, Options, Outcome, Plan, Result, Served, Source,
    Spine, Stats, Survey, budget,
};

/// About thirty of K3's prefixes.
const DEFAULT_STATE_DISK: u64 = 16 << 30;

/// A loaded model, and all that generates with it.
pub struct Engine {
    pub(crate) model: Model,
    pub(crate) drafting: Drafting,
    pub(crate) prefixes: Prefixes,
    pub(crate) replies: Replies,
    pub(crate) scores: PromptScores,
    pub(crate) recent: Recent,
    pub(crate) seeds: Arc<Seeds>,
    /// The oldest first.
    pub(crate) paused: VecDeque<Paused>,
    pub(crate) pools: Pools,
    pub(crate) lasting_fault: Arc<OnceLock<String>>,
    loans: Loans,
    parallel: usize,
    served: Arc<Served>,
    demands: Demands,
    isa: Isa,
    /// As `--device` has it.
    kind: &'static str,
}

impl Engine {
    /// Everything that can be wrong with the options or the files' layout is found before any weight is read.
    pub fn open(options: &Options) -> Result<Self> {
        Self::open_with(options, &Extras::default())
    }

    pub fn open_with(options: &Options, extras: &Extras) -> Result<Self> {
        options.check()?;
        let source = Source::find(options)?;
        let mut gpus = Gpus::find(options, extras)?;
        let mut may_pack = true;
        loop {
            match catch_panic(|| Self::load(source.clone(), &mut gpus, options, extras, may_pack)).flatten() {
                Err(EngineError::Model(ModelError::Storage(error @ StorageError::Unpackable))) if may_pack => {
                    tracing::warn!("{error}; loading them again as they are");
                    may_pack = false;
                }
                Err(
                    EngineError::Device(cause)
                    | EngineError::Model(ModelError::Device(cause) | ModelError::Storage(StorageError::Device(cause))),
                ) => gpus.fall_back(cause, options)?,
                loaded => return loaded,
            }
        }
    }

    fn load(source: Source, gpus: &mut Gpus, options: &Options, extras: &Extras, may_pack: bool) -> Result<Self> {
        let isa = Cpu::new(options.isa, options.threads).map_err(|cause| EngineError::Setup(cause.to_string()))?.isa();
        let mut survey = Survey::open(source, options)?;
        gpus.choose(&mut survey.demands, options, extras)?;
        survey.demands.takes_requests = extras.takes_requests;
        let codec = survey.codec()?;
        check_vocabulary(&survey.source, &codec, survey.demands.shape.vocab)?;
        let (plan, pools, drafter_set) = survey.plan_with_drafters(budget(options.memory)?, options, may_pack)?;
        let codec = survey.limit_images(codec, &pools);
        let trace = options.router_trace.as_deref().map(Trace::create).transpose()?;

        let Survey { source, blueprint, demands, .. } = survey;
        let spine = options.spine;
        let shape = demands.shape.clone();
        let name = source.served_name(&demands);
        let Opened { device, kind, subnormals, name: gpu, description: processors, further_cache } =
            gpus.open(&demands, &plan, options, extras)?;
        tracing::info!("{} on {processors}; {plan}", name.escape_debug());
        if spine == Spine::Int8 {
            tracing::warn!("--spine int8 rounds the trunk, so the output is not exactly the released model's");
        }
        if let (missing @ 1.., all) = blueprint.weights.catalog()?.missing_experts() {
            tracing::warn!(
                "{missing} of {all} experts are on no drive, and are fetched from the hub when first needed"
            );
        }
        let mode = if subnormals == Subnormals::Flush { ", subnormals flushed" } else { "" };
        let identity = blake3::derive_key(
            &format!("{}, arithmetic {ARITHMETIC_VERSION}{mode}", spine.name()),
            &blueprint.weights.identity,
        );
        let mut model = blueprint.load(device, &plan.trunk, plan.expert_cache)?;
        model.set_tile_rows(pools.tile_rows);
        model.experts.use_further_cards(further_cache);
        if plan.card.is_some() {
            model.experts.reserve()?;
        }
        model.experts.trace = trace;
        model.experts.usage.is_recorded = !options.records_no_use;
        let slots = drafter_set.load(&model, plan.card.as_ref().is_some_and(|card| card.holds_drafters), &codec)?;
        let mut drafting = Drafting::new(slots, plan.widest_draft, options.draft_width);
        if let Some(root) =
            model_root(options).ok().filter(|_| !options.records_no_use && options.draft_width.is_none())
        {
            drafting.remember_in(&root, &format!("{identity:?} {gpu:?} {}", demands.threads));
        }
        model.set_taps(drafting.taps());
        let room = Room { memory: plan.state_memory, disk: state_folder(options) };
        if let Some((folder, _)) = room.disk.as_ref().filter(|_| cfg!(target_os = "macos")) {
            DirBuilder::new().recursive(true).mode(0o700).create(folder).ok();
            leave_out_of_backups(folder);
        }
        let seeds = Seeds::open(room.disk.as_ref().map(|(folder, _)| folder.as_path()));
        let host: Arc<dyn Device> = Arc::new(Cpu::new(None, Some(1))?);
        let mut prefixes = Prefixes::open(host.clone(), &shape.layers, identity, room)
            .map_err(|cause| EngineError::Setup(format!("can't start the thread that saves state: {cause}")))?;
        if let Some(card) = &plan.card {
            prefixes = prefixes.beside(model.device().clone(), host, card.marks);
        }
        let replies = Replies::new(options.response_memo_entries, options.response_memo_bytes);
        let served = Arc::new(Served {
            name,
            stand_in: source.stand_in,
            context: plan.context,
            vocab: shape.vocab,
            codec,
            drafts: options.drafter != DrafterChoice::Off,
            spine,
            processors,
            plan,
            drives: model.experts.gauge(),
        });
        Ok(Self {
            model,
            drafting,
            prefixes,
            replies,
            scores: PromptScores::default(),
            recent: Recent::default(),
            seeds,
            paused: VecDeque::new(),
            pools,
            lasting_fault: Arc::default(),
            loans: Loans::default(),
            parallel: pools.parallel(),
            served,
            demands,
            isa,
            kind,
        })
    }

    pub fn demands(&self) -> &Demands {
        &self.demands
    }

    pub fn plan(&self) -> &Plan {
        &self.served.plan
    }

    /// The memory that the plan has for requests outside the model, if it was [asked to](Extras::taking_requests).
    pub fn request_memory(&self) -> Option<u64> {
        self.demands.takes_requests.then_some(self.pools.for_requests)
    }

    /// Reads all the experts now, if the cache has room for them all.
    pub fn fill_cache(&mut self) -> Result<()> {
        Ok(self.model.experts.fill()?)
    }

    pub fn served(&self) -> Arc<Served> {
        self.served.clone()
    }

    /// The most requests that a [`Queue`](crate::Queue) runs at once. By default, as many as there is memory for.
    pub fn parallel(&self) -> usize {
        self.parallel
    }

    /// Requests that there is no memory for still wait.
    pub fn set_parallel(&mut self, requests: NonZeroUsize) {
        self.parallel = requests.get();
    }

    /// Runs one request alone. A cancelled request is no error: its outcome holds what was generated.
    pub fn generate(&mut self, request: &Admitted, listener: &mut dyn Listener) -> Result<Outcome> {
        let served = self.served();
        let mut result = None;
        let mut runner = Runner::new(self, &served, None);
        runner.add(request.clone(), 0, Box::new(Blocking { listener, result: &mut result }));
        while !runner.is_idle() {
            runner.step();
        }
        drop(runner);
        result.expect("every request ends with a result")
    }

    pub(crate) fn layers(&self) -> usize {
        self.demands.shape.layers.len()
    }

    /// Whether states are saved, and serve only prompts that hold all their tokens.
    pub(crate) fn needs_landmarks(&self) -> bool {
        self.prefixes.is_on() && self.pools.sizes.recurrent > 0
    }

    pub(crate) fn blank_stats(&self) -> Stats {
        Stats { device: self.kind, isa: self.isa.name(), spine: self.served.spine.name(), ..Stats::default() }
    }

    /// Borrows the memory for this, and gives back what it doesn't need.
    pub(crate) fn cover(&mut self, usage: Usage) {
        self.loans.cover(usage, true, &self.pools, &self.demands.footprint, &mut self.model);
    }

    /// Only borrows, before something is loaded.
    pub(crate) fn cover_at_least(&mut self, usage: Usage) {
        self.loans.cover(usage, false, &self.pools, &self.demands.footprint, &mut self.model);
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.model.experts.usage.save(true);
        self.drafting.save(true);
        // Without them a retry only starts its reply anew.
        self.seeds.save().ok();
    }
}

/// Where prefixes are kept on disk, and their room. Without a model root there is no such place.
fn state_folder(options: &Options) -> Option<(PathBuf, u64)> {
    let bytes = Some(options.state_disk.unwrap_or(DEFAULT_STATE_DISK)).filter(|&bytes| bytes > 0)?;
    Some((model_root(options).ok()?.join("state"), bytes))
}

/// A vocabulary may be padded past its tokenizer's ids, but never falls short of them.
fn check_vocabulary(source: &Source, codec: &Codec, vocab: usize) -> Result<()> {
    let last_id = codec.tokenizer().vocab_size().saturating_sub(1);
    match codec.stop_tokens().iter().map(|&id| id as usize).fold(last_id, usize::max) {
        id if id < vocab => Ok(()),
        id => Err(EngineError::Setup(format!(
            "{}: the tokenizer or `eos_token_id` uses id {id}, but config.json's vocabulary has {vocab} ids; \
             use files of one model",
            source.folder.display()
        ))),
    }
}
