//! `deltafin plan`: what a machine would make of a model.

use deltafin_engine::{
    Card, CardSpeeds, Demands, DeviceChoice, Forecast, Options, Plan, Source, Speeds, Spine, Survey, budget,
    install_folder,
};
use deltafin_storage::{Config, K3_REPO, K31_REPO, Placement, Repo, Size, Usage, probe_folder};
use serde_json::{Value, json};

use crate::Result;
use crate::console::line;
use crate::machine::{self, gigabytes, parse_giga};
use crate::model::ModelArgs;

/// A change that gains less than this is not worth naming.
const LEAST_GAIN: f64 = 1.03;
/// For a `--gpu-memory` on a machine without a GPU: a fast consumer card on PCIe 4.
const ASSUMED_GPU: CardSpeeds = CardSpeeds { memory: 1e12, arithmetic: 6e13, upload: 25e9 };
/// An M4 Max, whose products are taken to reach the share of the peak that CUDA's do.
const ASSUMED_MAC: CardSpeeds = CardSpeeds { memory: 440e9, arithmetic: 5.6e12, upload: 440e9 };
const ASSUMED: &str = "assumed";
/// What a card of 24 GB has to spare.
const ADVISED_CARD: u64 = 22 << 30;

#[derive(clap::Args)]
pub struct Args {
    /// A drive's read speed in GB/s; repeat it for several drives [default: those of this machine, measured]
    #[arg(long, value_name = "GBPS", value_parser = parse_giga)]
    drive_speed: Vec<f64>,
    /// The memory's read speed in GB/s [default: measured]
    #[arg(long, value_name = "GBPS", value_parser = parse_giga)]
    memory_speed: Option<f64>,
    /// The processor's peak F32 speed in GFLOP/s [default: measured]
    #[arg(long, value_name = "N", value_parser = parse_giga)]
    gflops: Option<f64>,
    /// The speed of the GPU's memory in GB/s [default: measured, or assumed for a GPU that isn't here]
    #[arg(long, value_name = "GBPS", value_parser = parse_giga)]
    gpu_speed: Option<f64>,
    /// The GPU's F32 speed in GFLOP/s: its peak under CUDA, and a product's under Metal or Vulkan [default: likewise]
    #[arg(long, value_name = "N", value_parser = parse_giga)]
    gpu_gflops: Option<f64>,
    /// The length of the prompt. Decoding is predicted for the tokens after it
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = clap::value_parser!(u32).range(1..))]
    prompt_tokens: u32,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
}

/// A model on a machine.
#[derive(Clone)]
struct Case {
    demands: Demands,
    budget: u64,
    speeds: Speeds,
    gpu_name: String,
    /// The expert cache on the cards after the first.
    further_cache: u64,
    prompt_tokens: usize,
}

impl Case {
    fn forecast(&self, options: &Options) -> Result<Forecast> {
        let mut plan = Plan::new(&self.demands, self.budget, options)?;
        if plan.card.is_some() {
            plan.expert_cache.card += self.further_cache;
        }
        Ok(Forecast::new(&self.demands, &plan, self.speeds, self.prompt_tokens))
    }
}

/// The model if it is here, and its config. Without `--model` it is K3, installed or not.
fn find(options: &Options) -> Result<(String, Option<Survey>, Config)> {
    let source = match (Source::on_disk(options), options.model.as_deref()) {
        (Ok(None), None) | (Err(_), Some(K3_REPO)) => {
            return Ok((K3_REPO.into(), None, deltafin_verifier::k3_config()?));
        }
        (Err(_), Some(K31_REPO)) => return Ok((K31_REPO.into(), None, deltafin_verifier::k31_config()?)),
        (Err(_), Some(name)) if Repo::is_id(name) => {
            tracing::info!(
                "{name} is not on this machine, so the hub is asked for its config.json, and for nothing else"
            );
            return Ok((name.into(), None, Repo::new(name, None)?.config()?));
        }
        _ => Source::find(options)?,
    };
    let survey = Survey::open(source, options)?;
    let (name, config) = (survey.source.name.clone(), survey.store.config.clone());
    Ok((name, Some(survey), config))
}

struct Placed {
    name: String,
    speeds: Option<CardSpeeds>,
    is_cuda: bool,
}

/// Puts this machine's GPU into the demands, or the one that the flags describe.
fn place_on_gpu(args: &Args, options: &Options, budget: u64, demands: &mut Demands) -> Result<Placed> {
    let mut placed = Placed { name: ASSUMED.into(), speeds: None, is_cuda: false };
    // A card of a given size may be imagined, so this machine's own is not held to that size.
    let any_size = Options { gpu_memory: options.gpu_memory.filter(|&bytes| bytes == 0), ..options.clone() };
    if args.model.names_metal() && !cfg!(target_os = "macos") {
        // macOS gives the GPU about four fifths of the memory, and a budget is at most nine tenths of it.
        demands.run_on_a_mac(budget / 10 * 9);
        placed.speeds = Some(ASSUMED_MAC);
    } else if let Some((gpu, speeds)) = machine::find_gpu(&any_size, &args.model.extras(Default::default()), demands)? {
        gpu.add_to(demands);
        placed =
            Placed { name: gpu.name().into(), speeds: Some(speeds), is_cuda: matches!(gpu, machine::Gpu::Cuda(_)) };
    } else if options.gpu_memory > Some(0) && options.device == DeviceChoice::Auto {
        placed.speeds = Some(ASSUMED_GPU);
    }
    if let Some(speeds) = &mut placed.speeds {
        demands.card = options.gpu_memory.or(demands.card);
        speeds.memory = args.gpu_speed.unwrap_or(speeds.memory);
        speeds.arithmetic = args.gpu_gflops.unwrap_or(speeds.arithmetic);
    }
    Ok(placed)
}

pub fn plan(args: &Args) -> Result<()> {
    let options = args.model.options();
    let (name, mut survey, config) = find(&options)?;
    let budget = options.memory.map_or_else(|| budget(None), Ok)?;
    let mut demands = match &survey {
        Some(survey) => survey.demands.clone(),
        None => Demands::imagine(&config, &options)?,
    };
    let Placed { name: gpu_name, speeds: gpu, is_cuda } = place_on_gpu(args, &options, budget, &mut demands)?;
    match &mut survey {
        Some(survey) => {
            survey.demands = demands;
            survey.plan(budget, &options)?;
            demands = survey.demands.clone();
        }
        None => demands.drop_unfit_card(budget, &options)?,
    }
    let plan = Plan::new(&demands, budget, &options)?;

    let (drives, speeds) = measure(args, &options, &name, survey.as_ref(), &plan)?;
    let cards = if is_cuda { Card::find_all(&options, args.model.further_cards())? } else { Vec::new() };
    let helpers = Card::helpers(cards.get(1..).unwrap_or_default(), &demands, &plan, &options)?;
    let case = Case {
        speeds: Speeds { gpu: demands.card.and(gpu), ..speeds },
        demands,
        budget,
        gpu_name,
        further_cache: helpers.iter().map(|(_, room)| room).sum(),
        prompt_tokens: args.prompt_tokens as usize,
    };

    let forecast = case.forecast(&options)?;
    let advice = advice(&case, &drives, &config, &options, forecast.tokens_per_second)?;
    if !args.json {
        return describe(args, &name, &case, &drives, &plan, forecast, &advice);
    }
    let [memory, gpu_memory] = divisions(&plan);
    line(json!({
        "model": name,
        "disk": on_disk(&case.demands),
        "context": plan.context,
        "memory": memory,
        "gpu_memory": gpu_memory,
        "drives": drives,
        "speeds": case.speeds,
        "forecast": forecast,
        "advice": Vec::from_iter(advice.iter().map(|(change, gain)| json!({"change": change, "gain": gain}))),
    }))
}

/// Each drive's speed, and the host's speeds, as far as no flag gives them.
fn measure(
    args: &Args,
    options: &Options,
    name: &str,
    survey: Option<&Survey>,
    plan: &Plan,
) -> Result<(Vec<f64>, Speeds)> {
    let drives = match survey {
        _ if !args.drive_speed.is_empty() => args.drive_speed.clone(),
        Some(survey) => machine::drives(survey)?,
        None => [install_folder(options, name)?]
            .iter()
            .chain(&options.drives)
            .map(|folder| probe_folder(folder))
            .collect::<std::result::Result<_, _>>()?,
    };
    let [experts, trunk] =
        match survey.filter(|survey| args.drive_speed.is_empty() || survey.store.folders().len() == drives.len()) {
            Some(Survey { blueprint, .. }) => {
                Placement::present(&blueprint.weights, &Usage::open(blueprint.weights.catalog()?, &[])?, &plan.trunk)?
                    .speeds(&drives)
            }
            None => [drives.iter().sum(); 2],
        };
    let threads = machine::threads(options.threads);
    let memory = args.memory_speed.unwrap_or_else(|| machine::memory(threads));
    let arithmetic = args.gflops.unwrap_or_else(|| machine::arithmetic(threads));
    Ok((drives, Speeds { memory, arithmetic, experts, trunk, gpu: None }))
}

/// Of the host's memory, and of the card's.
fn divisions(plan: &Plan) -> [Value; 2] {
    let memory = json!({
        "budget": plan.budget,
        "floor": plan.floor,
        "working": plan.working,
        "saved_prefixes": plan.state_memory,
        "expert_cache": plan.expert_cache.memory,
        "trunk_resident": plan.trunk.resident,
        "trunk_streamed": plan.trunk.streamed,
        "trunk_ring": plan.trunk.ring,
    });
    let card = plan.card.as_ref().map(|card| {
        json!({
            "budget": card.budget,
            "floor": card.floor,
            "working": card.working,
            "trunk": plan.trunk.on_card,
            "expert_cache": plan.expert_cache.card,
        })
    });
    [memory, card.into()]
}

fn on_disk(Demands { footprint, .. }: &Demands) -> u64 {
    footprint.trunk()
        + footprint.table
        + (footprint.expert_layers * footprint.experts_per_layer) as u64 * footprint.expert_bytes
}

/// Changes, with what each multiplies the speed by, the best first.
fn advice(case: &Case, drives: &[f64], config: &Config, options: &Options, now: f64) -> Result<Vec<(String, f64)>> {
    let (speeds, all, fastest) = (case.speeds, drives.iter().sum::<f64>(), drives.iter().copied().fold(0.0, f64::max));
    let at = |speeds| Case { speeds, ..case.clone() };
    let mut changes = vec![
        (format!("twice the memory ({})", Size(2 * case.budget)), Case { budget: 2 * case.budget, ..case.clone() }),
        (
            format!("one more drive of {}", gigabytes(fastest)),
            at(Speeds { experts: speeds.experts + fastest, trunk: speeds.trunk + fastest, ..speeds }),
        ),
        (
            "`deltafin place`, so that all the drives share the reads".into(),
            at(Speeds { experts: all, trunk: all, ..speeds }),
        ),
        (
            "a processor and memory twice as fast".into(),
            at(Speeds { memory: 2.0 * speeds.memory, arithmetic: 2.0 * speeds.arithmetic, ..speeds }),
        ),
    ];
    let on = |card, gpu| {
        let mut moved = at(Speeds { gpu, ..speeds });
        moved.demands.card = card;
        moved
    };
    changes.extend(match case.demands.card {
        Some(_) if case.demands.is_one_pool() => vec![("--device cpu".into(), on(None, None))],
        None => vec![("a GPU of 24 GB".into(), on(Some(ADVISED_CARD), Some(ASSUMED_GPU)))],
        Some(bytes) => vec![
            ("--device cpu".into(), on(None, None)),
            (format!("a GPU with twice the memory ({})", Size(2 * bytes)), on(Some(2 * bytes), speeds.gpu)),
            ("a second GPU like it".into(), Case { further_cache: case.further_cache + bytes * 7 / 8, ..case.clone() }),
        ],
    });
    if options.spine == Spine::Bf16 {
        let mut rounded = case.clone();
        rounded.demands.footprint =
            Demands::imagine(config, &Options { spine: Spine::Int8, ..options.clone() })?.footprint;
        changes.push(("--spine int8, which is not exact".into(), rounded));
    }
    let gain = |(change, case): (String, Case)| {
        Some((change, case.forecast(options).ok()?.tokens_per_second / now)).filter(|(_, gain)| *gain >= LEAST_GAIN)
    };
    let mut gains: Vec<_> = changes.into_iter().filter_map(gain).collect();
    gains.sort_by(|a, b| b.1.total_cmp(&a.1));
    Ok(gains)
}

fn describe(
    args: &Args,
    name: &str,
    case: &Case,
    drives: &[f64],
    plan: &Plan,
    forecast: Forecast,
    advice: &[(String, f64)],
) -> Result<()> {
    let Forecast { cache_hits, bytes_per_token, tokens_per_second, seconds_to_first_token } = forecast;
    let drives = Vec::from_iter(drives.iter().copied().map(gigabytes)).join(" + ");
    line(format_args!("model     {}, {} on disk", name.escape_debug(), Size(on_disk(&case.demands))))?;
    line(format_args!(
        "machine   memory {}, {:.0} GFLOP/s, drives {drives}",
        gigabytes(case.speeds.memory),
        case.speeds.arithmetic / 1e9
    ))?;
    if let Some(gpu) = case.speeds.gpu {
        line(format_args!("GPU       {}: {}", case.gpu_name, machine::describe_card(gpu)))?;
    }
    line(format_args!("plan      {plan}"))?;
    line(format_args!("floor     {} of memory", Size(plan.floor)))?;
    line("\nPredicted, without drafts:")?;
    line(format_args!(
        "  {} read per token, with {:.0}% of experts from the cache",
        Size(bytes_per_token),
        100.0 * cache_hits
    ))?;
    line(format_args!("  {tokens_per_second:.3} tokens a second ({:.2} s a token)", 1.0 / tokens_per_second))?;
    line(format_args!(
        "  {seconds_to_first_token:.1} s to the first token after a prompt of {} tokens",
        args.prompt_tokens
    ))?;
    if !advice.is_empty() {
        line("\nWhat would help most:")?;
    }
    advice.iter().try_for_each(|(change, gain)| line(format_args!("  {gain:.2}x  {change}")))
}
