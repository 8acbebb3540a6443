//! The `deltafin` and `deltafin-server` programs. Tokens and JSON go to stdout, all else to stderr.

mod batch;
mod benchmark;
mod chat;
mod client;
mod config;
mod console;
mod doctor;
mod examples;
mod input;
mod known_answer;
mod list;
mod machine;
mod meter;
mod mirror;
mod model;
mod place;
mod plan;
mod remove;
mod report;
mod requests;
mod run;
mod sampling;
mod serve;
mod setup;
mod signals;
mod size;
mod status;
mod tokenize;
mod upgrade;
mod warm;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use config::Parsed;

/// A failure's text is the whole message that the user sees.
type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Runs Kimi K3 exactly, on one machine
#[derive(Parser)]
#[command(name = "deltafin", version, after_help = examples::ALL)]
enum Command {
    /// Continue one prompt, or answer it as a chat
    #[command(after_help = examples::RUN)]
    Run(run::Args),
    /// Talk to a running server's model in the terminal, or else load one
    #[command(after_help = examples::CHAT)]
    Chat(chat::Args),
    /// Serve an OpenAI-compatible API
    #[command(after_help = examples::SERVE)]
    Serve(serve::Args),
    /// Show what a running server is doing
    #[command(after_help = examples::STATUS)]
    Status(status::Args),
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
    /// List the models on this machine, with their sizes and drives
    #[command(after_help = examples::LIST)]
    List(list::Args),
    /// Remove an installed model, after saying what will go
    #[command(after_help = examples::REMOVE)]
    Remove(remove::Args),
    /// Serve the installed models to other machines' `setup`
    #[command(after_help = examples::MIRROR)]
    Mirror(mirror::Args),
    /// Fetch the most used experts that a --stream install lacks
    #[command(after_help = examples::WARM)]
    WarmExpertCache(warm::Args),
    /// Spread and replicate experts over several drives
    #[command(after_help = examples::PLACE)]
    Place(place::Args),
    /// Check the machine, the kernels and the install, offline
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
    let Parsed { command, names_model } = config::parse(&Command::command());
    execute(command, names_model)
}

pub fn server_main() -> ExitCode {
    let Parsed { command: ServerCommand { args }, names_model } = config::parse(&Command::command());
    execute(Command::Serve(args), names_model)
}

fn execute(command: Command, names_model: bool) -> ExitCode {
    deltafin_kernels::portable::skip_mesas_device_layer();
    console::show_notices();
    machine::allow_many_files();
    let done = |result: Result<()>| result.map(|()| ExitCode::SUCCESS);
    let result = match command {
        Command::Run(args) => run::run(&args),
        Command::Chat(args) => done(chat::chat(&args, names_model)),
        Command::Status(args) => done(status::status(&args)),
        Command::List(args) => done(list::list(&args)),
        Command::Remove(args) => done(remove::remove(&args)),
        Command::Mirror(args) => done(mirror::mirror(&args)),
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
    clap_complete::generate(shell, &mut config::with_flag(Command::command()), "deltafin", &mut script);
    console::print(&String::from_utf8(script)?).map(drop)
}
