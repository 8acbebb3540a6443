//! `deltafin mirror`.

use std::net::TcpListener;

use deltafin_engine::{Known, install_folder, known_models};
use deltafin_storage::Store;

use crate::Result;
use crate::model::Root;

#[derive(clap::Args)]
pub struct Args {
    /// The address and port to listen on; 0.0.0.0:8081 is open to other machines
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8081")]
    listen: String,
    /// Clients must have this as their HF_TOKEN. Other users can see a flag, so prefer the variable
    #[arg(long, value_name = "KEY", env = "DELTAFIN_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    #[command(flatten)]
    root: Root,
}

pub fn mirror(args: &Args) -> Result<()> {
    let options = args.root.options();
    let key = args.api_key.as_deref().map(str::parse).transpose()?;
    let installed = known_models(&options).into_iter().filter(|known| known.is_installed);
    let (whole, partial): (Vec<_>, Vec<_>) =
        installed.partition(|known| Store::is_ready(&known.folder) && !Store::is_streaming_install(&known.folder));
    for Known { name, .. } in partial {
        tracing::warn!(
            "{name} is left out, as it is not all here; `deltafin setup --full --model {name}` fetches the rest"
        );
    }
    let names = Vec::from_iter(whole.into_iter().map(|known| known.name));
    if names.is_empty() {
        return Err("no model is installed whole, so there is nothing to serve; see `deltafin setup`".into());
    }
    let listener = TcpListener::bind(&args.listen)
        .map_err(|error| format!("cannot listen on {}: {error}; choose another --listen", args.listen))?;
    tracing::info!("serving {} to those who have this address as their HF_ENDPOINT", names.join(", "));
    tracing::info!("listening on http://{}", listener.local_addr()?);
    Ok(deltafin_server::mirror(listener, install_folder(&options, "")?, key)?)
}
