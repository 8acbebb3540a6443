//! `--drafter auto` against no drafts and against fixed widths.
//!
//! `cargo bench -p deltafin-engine -- [SETTING]...` prints a table and fails if a target is missed. The settings are
//! mini-cached, mini-disk, mini-delayed, granite-cached and granite-disk. Granite's need the folders of Granite and
//! SmolLM2-135M-Instruct in `DELTAFIN_GRANITE` and `DELTAFIN_SMOLLM`. Engines live through a setting, as in a server.
//! `--each` also prints each prompt's seconds, and what the drafters did. `--sampled` draws tokens at temperature 1 and
//! top_p 0.95, where the only target is to be no slower than without drafts.

mod prompts;
mod race;

use std::process::ExitCode;
use std::time::Duration;

use deltafin_engine::DrafterChoice::{self, Auto, Dspark, Lookup, Off, Text};
use deltafin_engine::{Admitted, Engine, Options, Request, Sampling};
use deltafin_text::{Chat, Grammar, Prompt, Specials};

const OF_NO_DRAFTS: f64 = 0.97;
const OF_THE_BEST_WIDTH: f64 = 0.95;

struct Workload {
    name: &'static str,
    prompts: &'static [&'static str],
    tokens: usize,
    /// Whose width is chosen by cost, and its least gain.
    drafter: DrafterChoice,
    target: f64,
    fixed: Vec<(DrafterChoice, usize)>,
}

struct Setting {
    options: Options,
    delay: Duration,
    repeats: usize,
    workloads: Vec<Workload>,
}

fn workload(
    name: &'static str,
    prompts: &'static [&str],
    tokens: usize,
    fixed: &[(DrafterChoice, &[usize])],
) -> Workload {
    let fixed = fixed.iter().flat_map(|&(drafter, widths)| widths.iter().map(move |&width| (drafter, width))).collect();
    Workload { name, prompts, tokens, drafter: Auto, target: OF_NO_DRAFTS, fixed }
}

fn mini(expert_cache: Option<u64>, delay: Duration) -> Setting {
    let fixed = [(Lookup, &[2, 8, 32][..]), (Dspark, &[1, 3, 5, 7]), (Text, &[2, 5])];
    let chat = || workload("prose", &prompts::MINI_CHAT, 96, &fixed);
    let code = || workload("code", &prompts::CODE, 96, &fixed);
    let mut workloads = vec![chat(), code(), workload("edit", &prompts::MINI_EDIT, 96, &fixed)];
    if !delay.is_zero() {
        workloads.push(Workload { drafter: Dspark, target: 2.7, fixed: Vec::new(), ..chat() });
        workloads.push(Workload { drafter: Text, target: 2.0, fixed: Vec::new(), ..code() });
    }
    let model_root = Some(env!("CARGO_TARGET_TMPDIR").into());
    let options = Options { model: Some("k3-mini".into()), model_root, expert_cache, ..Options::default() };
    Setting { options, delay, repeats: if delay.is_zero() { 5 } else { 1 }, workloads }
}

/// Every arm holds its own copy of the weights, which limits their number; on disk, patience does.
fn granite(cached: bool) -> Option<Setting> {
    let (model, smollm) = (std::env::var("DELTAFIN_GRANITE").ok()?, std::env::var_os("DELTAFIN_SMOLLM")?);
    let (tokens, target) = if cached { (96, 2.0) } else { (40, OF_NO_DRAFTS) };
    let fresh = [(Lookup, &[2][..]), (Text, if cached { &[1, 2, 4] } else { &[1, 4] })];
    let copied = [(Lookup, if cached { &[8, 16, 32, 64][..] } else { &[8, 32, 64] })];
    let workloads = vec![
        workload("prose", &prompts::PROSE[..if cached { 7 } else { 3 }], tokens, &fresh),
        workload("code", &prompts::CODE[..3], tokens, &fresh),
        Workload { target, ..workload("edit", &prompts::EDIT, 2 * tokens, &copied) },
    ];
    let (expert_cache, draft_models) = (Some(if cached { u64::MAX } else { 0 }), vec![smollm.into()]);
    let options = Options {
        model: Some(model),
        model_root: Some(env!("CARGO_TARGET_TMPDIR").into()),
        expert_cache,
        draft_models,
        context: Some(1024),
        ..Options::default()
    };
    Some(Setting { options, delay: Duration::ZERO, repeats: 1, workloads })
}

fn request(engine: &Engine, workload: &Workload, text: &str, seed: u64) -> Admitted {
    let served = engine.served();
    let prompt = if workload.name == "code" {
        let ids = served.codec.tokenizer().encode(text, Specials::AsText).expect("a prompt");
        Prompt { ids, grammar: Grammar::Raw, landmarks: Vec::new() }
    } else {
        // Without a system message, Granite's template inserts the date.
        let system = serde_json::json!({"role": "system", "content": "You are a helpful assistant."});
        let chat = serde_json::json!({"messages": [system, {"role": "user", "content": text}]});
        served.codec.render(&Chat::from_json(&chat.to_string()).expect("a chat")).expect("a prompt")
    };
    let admitted = served.admit(Request::new(prompt, workload.tokens)).expect("a request");
    match Sampling::new(1.0, seed).filter(|_| has_flag("--sampled")) {
        Some(sampling) => admitted.sampled(sampling.with_top_p(0.95)),
        None => admitted,
    }
}

fn has_flag(flag: &str) -> bool {
    std::env::args().any(|argument| argument == flag)
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Returns whether every target was met.
fn measure(name: &str, setting: &Setting) -> bool {
    let open = |drafter, draft_width| {
        Engine::open(&Options {
            drafter,
            draft_width,
            state_memory: Some(0),
            state_disk: Some(0),
            ..setting.options.clone()
        })
        .expect("a model")
    };
    let (mut off, mut auto, mut met) = (open(Off, None), open(Auto, None), true);
    for workload in &setting.workloads {
        let mut named = (workload.drafter != Auto).then(|| open(workload.drafter, None));
        let (widths, target) =
            if has_flag("--sampled") { (&[][..], OF_NO_DRAFTS) } else { (&workload.fixed[..], workload.target) };
        let mut fixed: Vec<_> = widths.iter().map(|&(drafter, width)| open(drafter, Some(width))).collect();
        let mut seconds: Vec<Vec<f64>> = Vec::new();
        for (seed, text) in (0..).zip(workload.prompts.repeat(setting.repeats)) {
            let request = request(&off, workload, text, seed);
            let arms = [&mut off, named.as_mut().unwrap_or(&mut auto)].into_iter().chain(&mut fixed);
            let results = race::race(arms.collect(), &request, setting.delay);
            assert!(results.iter().all(|(outcome, _)| outcome.logits_digest == results[0].0.logits_digest));
            seconds.push(results.iter().map(|(_, seconds)| *seconds).collect());
            if has_flag("--each") {
                let drafters = results[1].0.stats.drafters.iter();
                let drafters = drafters.map(|d| {
                    format!("{} {}/{} in {} asks, {:.3} s", d.name, d.accepted, d.drafted, d.asked, d.seconds)
                });
                println!("  {:.3?} {}", seconds[seconds.len() - 1], Vec::from_iter(drafters).join("; "));
            }
        }
        let ratios = |arm: usize, against: usize| seconds.iter().map(move |times| times[against] / times[arm]);
        let (gain, worst) = (median(ratios(1, 0)), ratios(1, 0).fold(f64::MAX, f64::min));
        let of_best = (2..2 + fixed.len()).map(|arm| median(ratios(1, arm))).reduce(f64::min);
        let good = gain >= target && of_best.is_none_or(|ratio| ratio >= OF_THE_BEST_WIDTH);
        met &= good;
        print!(
            "{name:14} {:5} {:?} {gain:.2}x (worst pair {worst:.2}x, target {target})",
            workload.name, workload.drafter
        );
        of_best.inspect(|ratio| print!(", {ratio:.2}x the best of"));
        for (arm, (drafter, width)) in (2..).zip(widths) {
            print!(" {drafter:?}{width}={:.2}", median(ratios(arm, 0)));
        }
        println!(": {}", if good { "met" } else { "MISSED" });
    }
    met
}

fn main() -> ExitCode {
    let wanted: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let settings = [
        ("mini-cached", Some(mini(None, Duration::ZERO))),
        ("mini-disk", Some(mini(Some(0), Duration::ZERO))),
        ("mini-delayed", Some(mini(None, Duration::from_millis(10)))),
        ("granite-cached", granite(true)),
        ("granite-disk", granite(false)),
    ];
    let mut met = true;
    for (name, setting) in
        settings.iter().filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|part| name.contains(part)))
    {
        match setting {
            Some(setting) => met &= measure(name, setting),
            None => println!("{name}: NOT RUN; set DELTAFIN_GRANITE and DELTAFIN_SMOLLM"),
        }
    }
    if met { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
