//! `deltafin run`: one prompt, one answer.

mod printer;
mod progress;
mod prompt;
mod report;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::Ordering;

use deltafin_engine::{Extras, Options, Request};

use crate::model::ModelArgs;
use crate::sampling::SamplingArgs;
use crate::{Result, console, signals};
pub use printer::Printer;
use prompt::PromptArgs;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    prompt: PromptArgs,
    /// The most tokens to generate, reasoning included [default: until a stop token, a plain loop or the end of the context]
    #[arg(long, value_name = "N")]
    max_new: Option<usize>,
    /// Go on past stop tokens
    #[arg(long)]
    ignore_eos: bool,
    #[command(flatten)]
    sampling: SamplingArgs,
    /// Report speed, reads and drafts on stderr
    #[arg(long)]
    stats: bool,
    /// Print one JSON object at the end instead of streaming text
    #[arg(long)]
    json: bool,
    /// Write each layer's routed experts to this file, as lines of JSON, for `place` and `warm-expert-cache`
    #[arg(long, value_name = "FILE")]
    router_trace: Option<PathBuf>,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    // Read first: a mistyped path should not cost a model's loading time.
    let input = args.prompt.read()?;
    let options = Options { router_trace: args.router_trace.clone(), ..args.model.options() };
    let mut engine = args.model.open(&options, Extras::default())?;
    // By now a program that writes to the pipe has had time to.
    args.prompt.warn_of_piped_text();
    let served = engine.served();
    let (prompt, outline, guide) = input.encode(&served)?;
    let prompt_ids = prompt.ids.clone();
    let mut request = Request::new(prompt, args.max_new.unwrap_or(served.context));
    request.ignore_eos = args.ignore_eos;
    request.guide = guide;
    let mut admitted = served.admit(request).map_err(|refusal| refusal.to_string())?.with_images(outline.images())?;
    let sampling = args.sampling.sampling();
    if let Some(sampling) = sampling {
        admitted = admitted.sampled(sampling);
    }
    if args.max_new.is_none() && !args.ignore_eos {
        admitted = admitted.ending_loops();
    }

    let interrupted = signals::stop_flag()?;
    let mut printer = Printer::new(!args.json, &interrupted);
    let outcome = engine.generate(&admitted, &mut printer);
    let cycle = printer.cycle;
    let reply = printer.finish()?;
    let outcome = outcome?;

    if let Some(tokens) = cycle {
        tracing::warn!("the reply was ended, as it kept repeating the same {tokens} tokens; --max-new lets it go on");
    }
    if args.json {
        let mut report = report::json(&prompt_ids, &outcome, &reply, args.prompt.is_chat());
        if let Some(sampling) = sampling {
            report["seed"] = sampling.seed().into();
        }
        if cycle.is_some() {
            report["finish_detail"] = "repetition".into();
        }
        console::print(&format!("{report}\n"))?;
    }
    if args.stats {
        console::note(&report::stats(prompt_ids.len(), &outcome));
    }
    Ok(if interrupted.load(Ordering::Relaxed) { signals::INTERRUPTED.into() } else { ExitCode::SUCCESS })
}
