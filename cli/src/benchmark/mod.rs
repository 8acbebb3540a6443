//! `deltafin benchmark`. Each arm runs in a process of its own, so that its memory is its own, and the arms take turns,
//! so that all meet the same spells of a noisy machine.

mod report;
mod sample;

use std::process::{Command, Stdio};

use deltafin_engine::{CardSpeeds, Source, Survey};
use serde::Serialize;

use crate::console::{line, note};
use crate::model::ModelArgs;
use crate::{Result, machine};
use sample::Sample;

#[derive(clap::Args)]
pub struct Args {
    /// The length of the prompt of random tokens
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    prompt_tokens: u32,
    /// Decode from this text, with drafts, instead of from 8 random tokens without
    #[arg(long, value_name = "TEXT")]
    prompt: Option<String>,
    /// The tokens to decode
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    max_new: u32,
    /// How often each arm runs
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..=1000))]
    repeats: u32,
    /// Further flags, separated by spaces, to compare with the others; may be repeated, as in --arm='--threads 4' --arm=
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true)]
    arm: Vec<String>,
    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,
    #[arg(long, hide = true)]
    one_sample: bool,
    #[command(flatten)]
    model: ModelArgs,
}

/// In bytes and operations a second.
#[derive(Serialize)]
struct Ceilings {
    memory: f64,
    arithmetic: f64,
    drives: Vec<f64>,
    gpu: Option<CardSpeeds>,
}

fn run_arm(flags: &str) -> Result<Sample> {
    let mut command = Command::new(std::env::current_exe()?);
    let output = command
        .args(std::env::args_os().skip(1))
        .args(flags.split_whitespace())
        .arg("--one-sample")
        .stdin(Stdio::null())
        .output()?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    match stderr.lines().find_map(|line| line.strip_prefix("error: ")) {
        _ if output.status.success() => Ok(serde_json::from_slice(&output.stdout)?),
        cause => {
            Err(format!("the arm {flags:?} failed: {}", cause.map_or(output.status.to_string(), String::from)).into())
        }
    }
}

pub fn benchmark(args: &Args) -> Result<()> {
    if args.one_sample {
        return line(serde_json::to_string(&Sample::take(args)?)?);
    }
    let (options, flags) =
        (args.model.options(), if args.arm.is_empty() { vec![String::new()] } else { args.arm.clone() });
    let survey = Survey::open(Source::find(&options)?, &options)?;
    let (name, drives, threads) =
        (survey.source.name.clone(), machine::drives(&survey)?, machine::threads(options.threads));
    crate::model::announce(survey.source.stand_in);
    let extras = args.model.extras(Default::default());
    let gpu = machine::find_gpu(&options, &extras, &survey.demands)?.map(|(_, speeds)| speeds);
    drop(survey);

    let (mut ceilings, mut arms) =
        (Ceilings { memory: 0.0, arithmetic: 0.0, drives, gpu }, vec![Vec::new(); flags.len()]);
    for repeat in 1..=args.repeats {
        ceilings.memory = ceilings.memory.max(machine::memory(threads));
        ceilings.arithmetic = ceilings.arithmetic.max(machine::arithmetic(threads));
        for (flags, samples) in flags.iter().zip(&mut arms) {
            note(&format!("run {repeat} of {} {flags}\n", args.repeats));
            samples.push(run_arm(flags)?);
        }
    }
    let report = report::Report::new(name, ceilings, &flags, &arms);
    if args.json { line(serde_json::to_string(&report)?) } else { line(&report) }?;
    match report.rejected() {
        Some(flags) => {
            Err(format!("the arm {flags:?} gave other logits than the first, so its figures are rejected").into())
        }
        None => Ok(()),
    }
}
