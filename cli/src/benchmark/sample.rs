//! One run of one arm.

use std::collections::BTreeMap;

use deltafin_engine::{DrafterChoice, Engine, Event, Extras, Listener, Options, Outcome, Phase, Request};
use deltafin_text::{Grammar, Prompt, Specials};
use nix::sys::resource::{UsageWho, getrusage};
use serde::{Deserialize, Serialize};

use super::Args;
use crate::Result;

const SHORT_PROMPT: usize = 8;

/// A phase, with the least that it has to do.
#[derive(Clone, Serialize, Deserialize)]
pub struct Work {
    pub tokens: f64,
    pub seconds: f64,
    pub bytes_read: f64,
    /// What the drives would give if no read were in vain.
    pub bytes_needed: f64,
    /// Of weights, from memory, and how many of them at most are on the GPU if one is used.
    pub bytes_moved: f64,
    pub bytes_on_card: Option<f64>,
    pub operations: f64,
    pub stages: BTreeMap<String, f64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Sample {
    pub digest: String,
    pub prompt: Work,
    pub decode: Work,
    pub peak_memory: f64,
    pub budget: f64,
}

struct Deaf;

impl Listener for Deaf {
    fn event(&mut self, _: Event) {}

    fn cancelled(&self) -> bool {
        false
    }
}

fn generate(engine: &mut Engine, ids: Vec<u32>, tokens: usize) -> Result<Outcome> {
    let request = Request {
        ignore_eos: true,
        ..Request::new(Prompt { ids, grammar: Grammar::Raw, landmarks: Vec::new() }, tokens)
    };
    Ok(engine.generate(&engine.served().admit(request)?, &mut Deaf)?)
}

fn work(engine: &Engine, phase: &Phase, tokens: usize, head_rows: usize) -> Work {
    let (footprint, plan, passes, tokens) =
        (&engine.demands().footprint, engine.plan(), phase.passes as f64, tokens as f64);
    let (experts, shape) = (phase.experts_needed as f64 * footprint.expert_bytes as f64, &engine.demands().shape);
    let (head, routed) = (
        (shape.vocab * shape.hidden) as f64,
        (footprint.expert_layers * footprint.experts_per_row) as u64 * footprint.expert_weights,
    );
    Work {
        tokens,
        seconds: phase.seconds,
        bytes_read: phase.bytes_read as f64,
        bytes_needed: passes * plan.trunk.streamed as f64
            + phase.expert_reads.min(phase.experts_needed) as f64 * footprint.expert_bytes as f64,
        bytes_moved: passes * (plan.trunk.on_card + plan.trunk.resident + plan.trunk.streamed) as f64 + experts,
        bytes_on_card: plan
            .card
            .as_ref()
            .map(|_| passes * plan.trunk.on_card as f64 + experts.min(passes * plan.expert_cache.card as f64)),
        operations: 2.0 * (tokens * ((footprint.trunk_weights + routed) as f64 - head) + head_rows as f64 * head),
        stages: phase.stages.iter().map(|(&stage, &seconds)| (stage.into(), seconds)).collect(),
    }
}

impl Sample {
    pub fn take(args: &Args) -> Result<Self> {
        let mut options = Options { state_memory: Some(0), state_disk: Some(0), ..args.model.options() };
        // Noise makes a model repeat itself, which would flatter a drafter.
        if args.prompt.is_none() && options.drafter == DrafterChoice::Auto && options.draft_width.is_none() {
            options.drafter = DrafterChoice::Off;
        }
        let mut engine =
            Engine::open_with(&Options { records_no_use: true, ..options }, &args.model.extras(Extras::default()))?;
        engine.fill_cache()?;
        let (served, mut random) = (engine.served(), fastrand::Rng::with_seed(0));
        let mut noise = |tokens: usize| Vec::from_iter((0..tokens).map(|_| random.u32(..served.vocab as u32)));
        let short = args
            .prompt
            .as_ref()
            .map_or_else(|| Ok(noise(SHORT_PROMPT)), |text| served.codec.tokenizer().encode(text, Specials::Allowed))?;
        let decoded = generate(&mut engine, short, args.max_new as usize + 1)?;
        let read = generate(&mut engine, noise(args.prompt_tokens as usize), 1)?;

        let (tokens, peak) = (decoded.ids.len() - 1, getrusage(UsageWho::RUSAGE_SELF)?.max_rss() as f64);
        Ok(Self {
            digest: format!("{}{}", &read.logits_digest[..16], &decoded.logits_digest[..16]),
            prompt: work(&engine, &read.stats.prefill, args.prompt_tokens as usize, 1),
            decode: work(&engine, &decoded.stats.decode, tokens.max(1), tokens),
            peak_memory: if cfg!(target_os = "macos") { peak } else { peak * 1024.0 },
            budget: engine.plan().budget as f64,
        })
    }
}
