//! `deltafin serve` and `deltafin-server`.

use std::net::TcpListener;

use clap::builder::RangedU64ValueParser;
use deltafin_server::{Loading, Origin, Settings};

use crate::model::ModelArgs;
use crate::requests::RequestArgs;
use crate::{Result, console, signals, size};

pub const DEFAULT_HOST: &str = "127.0.0.1";
pub const DEFAULT_PORT: u16 = 8000;
const MAX_QUEUE: u64 = 4096;
const SPARE_CONNECTIONS: usize = 240;

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on. Without --api-key, anyone who can reach it can use the model
    #[arg(long, default_value = DEFAULT_HOST)]
    host: String,
    /// The port; 0 picks a free one
    #[arg(long, default_value_t = DEFAULT_PORT)]
    port: u16,
    /// Clients must send this as `Authorization: Bearer KEY` or `x-api-key`. Other users can see a flag, so prefer the variable
    #[arg(long, value_name = "KEY", env = "DELTAFIN_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// Let web pages from this origin call the server, such as http://localhost:3000; may be repeated
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<Origin>,
    /// The most open connections; further ones get a 503 [default: 240 more than --queue and --parallel]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=1 << 20))]
    max_connections: Option<usize>,
    /// The largest request body
    #[arg(long, value_name = "SIZE", default_value = "128MiB", value_parser = size::parse)]
    max_request_bytes: u64,
    /// How many requests may wait besides those that run; further ones get a 429
    #[arg(long, value_name = "N", default_value_t = Settings::default().queue)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(..=MAX_QUEUE))]
    queue: usize,
    #[command(flatten)]
    requests: RequestArgs,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn serve(args: Args) -> Result<()> {
    // Not parsed by clap, which would print a faulty key.
    let api_key = args.api_key.as_deref().map(str::parse).transpose()?;
    // Bound first: a busy port should not cost a model's loading time.
    let listener = TcpListener::bind((args.host.as_str(), args.port)).map_err(|error| {
        format!("cannot listen on {} port {}: {error}; choose another --host or --port", args.host, args.port)
    })?;
    let address = listener.local_addr()?;
    if api_key.is_none() && !address.ip().to_canonical().is_loopback() {
        tracing::warn!(
            "WARNING: {address} is open to other machines and has NO API KEY: anyone who reaches it can use the \
             model. Set --api-key or DELTAFIN_API_KEY."
        );
    }
    let cannot_start = |error| format!("cannot start the server: {error}");
    let loading = Loading::start(listener).map_err(cannot_start)?;
    let engine = args.requests.open(&args.model)?;
    let settings = Settings {
        max_request_bytes: usize::try_from(args.max_request_bytes).unwrap_or(usize::MAX),
        queue: args.queue,
        api_key,
        origins: args.allow_origin,
        host: args.host,
        max_connections: args.max_connections.unwrap_or(args.queue + engine.parallel() + SPARE_CONNECTIONS),
        ..args.requests.settings()
    };

    // A panic's message may quote a request. Its client is told it, and the log is not.
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!("panicked at {}", panic.location().map_or("an unknown place".into(), ToString::to_string));
    }));
    let mut stop_requests = signals::stop_requests()?;
    let grace = settings.timings.stop_grace;
    console::queue_notices()?;
    let server = loading.serve(engine, settings, args.requests.decoding()).map_err(cannot_start)?;
    tracing::info!("listening on http://{address}");
    stop_requests.forever().next();
    server.stop();
    console::flush_notices(grace);
    Ok(())
}
