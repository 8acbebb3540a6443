//! The `deltafin` and `deltafin-server` programs. Tokens and JSON go to stdout, all else to stderr.

mod batch;
mod benchmark;
mod console;
mod doctor;
mod examples;
mod input;
mod known_answer;
mod machine;
mod meter;
mod model;
mod place;
mod plan;
mod report;
mod requests;
mod run;
mod sampling;
mod serve;
mod setup;
mod signals;
mod size;
mod tokenize;
mod upgrade;
mod warm;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// A failure's text is the whole message that the user sees.
type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Runs Kimi K3 exactly, on one machine
#[derive(Parser)]
#[command(name = "deltafin", version, after_help = examples::ALL)]
enum Command {
    /// Continue one prompt, or answer it as a chat
    #[command(after_help = examples::RUN)]
    Run(run::Args),
    /// Serve an OpenAI-compatible API
    #[command(after_help = examples::SERVE)]
    Serve(serve::Args),
    /// Answer a file of requests in OpenAI's batch format; the same command resumes it
    #[command(after_help = examples::BATCH)]
    Batch(batch::Args),
    /// Read {"prompt": TEXT} or a chat request on stdin, and print {"tokens": [...]}
    #[command(after_help = examples::TOKENIZE)]
    Tokenize(tokenize::Args),
    /// Predict memory, reads and speed, for this machine or another, before anything is downloaded
    #[command(after_help = examples::PLAN)]
    Plan(plan::Args),
    /// Download Kimi K3 or another model, or check or mend an install
    #[command(after_help = examples::SETUP)]
    Setup(setup::Args),
    /// Download the two Qwen3 models that draft raw text for Kimi K3
    #[command(after_help = examples::SETUP_QWEN)]
    SetupQwen(setup::Common),
    /// Fetch the most used experts that a --stream install lacks
    #[command(after_help = examples::WARM)]
    WarmExpertCache(warm::Args),
    /// Spread and replicate experts over several drives
    #[command(after_help = examples::PLACE)]
    Place(place::Args),
    /// Check the machine, the kernels and the install, offline and without writing
    #[command(after_help = examples::DOCTOR)]
    Doctor(doctor::Args),
    /// Measure the machine's ceilings, and a model's speed beside its floors
    #[command(after_help = examples::BENCHMARK, args_override_self = true)]
    Benchmark(benchmark::Args),
    /// In a git checkout, fast-forward and rebuild; elsewhere, print the command to use
    #[command(after_help = examples::UPGRADE)]
    Upgrade,
    /// Print a shell's completion script
    #[command(after_help = examples::COMPLETIONS)]
    Completions { shell: clap_complete::Shell },
}

/// Serves an OpenAI-compatible API; the same as `deltafin serve`
#[derive(Parser)]
#[command(name = "deltafin-server", version, after_help = examples::SERVE)]
struct ServerCommand {
    #[command(flatten)]
    args: serve::Args,
}

pub fn main() -> ExitCode {
    execute(Command::parse())
}

pub fn server_main() -> ExitCode {
    execute(Command::Serve(ServerCommand::parse().args))
}

fn execute(command: Command) -> ExitCode {
    console::show_notices();
    machine::allow_many_files();
    let done = |result: Result<()>| result.map(|()| ExitCode::SUCCESS);
    let result = match command {
        Command::Run(args) => run::run(&args),
        Command::Serve(args) => done(serve::serve(args)),
        Command::Batch(args) => batch::batch(&args),
        Command::Tokenize(args) => done(tokenize::tokenize(&args)),
        Command::Plan(args) => done(plan::plan(&args)),
        Command::Setup(args) => done(setup::setup(&args)),
        Command::SetupQwen(args) => done(setup::setup_qwen(&args)),
        Command::WarmExpertCache(args) => done(warm::warm(&args)),
        Command::Place(args) => done(place::place(&args)),
        Command::Benchmark(args) => done(benchmark::benchmark(&args)),
        Command::Upgrade => done(upgrade::upgrade()),
        Command::Completions { shell } => done(completions(shell)),
        Command::Doctor(args) => done(doctor::doctor(&args)),
    };
    result.unwrap_or_else(|error| {
        console::note(&format!("error: {error}\n"));
        ExitCode::FAILURE
    })
}

fn completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "deltafin", &mut script);
    console::print(&String::from_utf8(script)?).map(drop)
}
