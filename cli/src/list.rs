//! `deltafin list`.

use std::path::{Path, PathBuf};

use deltafin_engine::{Known, Options, Source, earlier_install, known_models};
use deltafin_storage::{Config, Installed, K3_REPO, Size, Store};
use deltafin_verifier::Blueprint;
use serde::Serialize;

use crate::Result;
use crate::console::line;
use crate::model::Root;

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    root: Root,
}

#[derive(Serialize)]
struct Entry {
    name: String,
    /// `installed`, `hugging-face-cache`, `earlier-install` or `built-in`.
    origin: &'static str,
    default: bool,
    bytes: u64,
    complete: bool,
    /// How it stands, in words.
    state: String,
    drives: Vec<Drive>,
}

#[derive(Serialize)]
struct Drive {
    path: PathBuf,
    bytes: u64,
}

/// Where a model is, and what it lacks.
type Survey = (Vec<Drive>, Option<String>);

pub fn list(args: &Args) -> Result<()> {
    let entries = entries(&args.root.options());
    if args.json {
        return line(serde_json::json!({"models": serde_json::to_value(entries)?}));
    }
    let width = entries.iter().map(|entry| entry.name.len()).max().unwrap_or(0);
    for Entry { name, origin, default, bytes, state, drives, .. } in entries {
        let size = if origin == "built-in" { "built in".into() } else { Size(bytes).to_string() };
        let place = if origin == "hugging-face-cache" { ", in the Hugging Face cache" } else { "" };
        line(format_args!("{name:width$}  {size:>10}  {state}{place}{}", if default { " (the default)" } else { "" }))?;
        for Drive { path, bytes } in drives {
            line(format_args!("    {} in {}", Size(bytes), path.display()))?;
        }
    }
    Ok(())
}

fn entries(options: &Options) -> Vec<Entry> {
    let default = Source::on_disk(options).ok().flatten().map(|source| source.folder);
    let entry = |name: &str, folder: &Path, origin, survey: Result<Survey>| {
        let unknown = |cause: Box<dyn std::error::Error>| (Vec::new(), Some(format!("unusable: {cause}")));
        let (drives, lack) = survey.unwrap_or_else(unknown);
        Entry {
            name: name.into(),
            origin,
            default: default.as_deref() == Some(folder),
            bytes: drives.iter().map(|drive| drive.bytes).sum(),
            complete: lack.is_none(),
            state: lack.unwrap_or_else(|| "complete".into()),
            drives,
        }
    };
    let mut entries = Vec::from_iter(known_models(options).iter().map(|known| match known.is_installed {
        true => entry(&known.name, &known.folder, "installed", of_install(known)),
        false => entry(&known.name, &known.folder, "hugging-face-cache", of_folder(&known.folder)),
    }));
    entries
        .extend(earlier_install(options).map(|folder| entry(K3_REPO, &folder, "earlier-install", of_folder(&folder))));
    let built_in = entry("k3-mini", Path::new(""), "built-in", Ok((Vec::new(), None)));
    entries.push(Entry { default: default.is_none(), state: "a tiny stand-in, not Kimi K3".into(), ..built_in });
    entries
}

/// From its records and its files' lengths.
fn of_install(Known { name, folder, .. }: &Known) -> Result<Survey> {
    let Some(installed) = Installed::open(folder)? else { return of_folder(folder) };
    let drives = installed.holdings()?.into_iter().map(|held| Drive { path: held.folder, bytes: held.bytes });
    let setup = format!("`deltafin setup --model {name}`");
    let lack = match (installed.lost_files().len(), installed.absent_drives().first()) {
        _ if !installed.is_finished() => Some(format!("partly installed; {setup} goes on")),
        (0, _) if installed.streams() => {
            let footprint = Blueprint::imagine(&Config::open(folder)?, false)?.weights.footprint;
            experts_lacking(installed.loose_experts(), footprint.expert_layers * footprint.experts_per_layer)
        }
        (0, _) => None,
        (lost, Some(drive)) => Some(format!("lacks {lost} of its files, and {} is not there", drive.display())),
        (lost, None) => Some(format!("lacks {lost} of its files; {setup} mends it")),
    };
    Ok((drives.collect(), lack))
}

fn experts_lacking(present: usize, all: usize) -> Option<String> {
    (present < all).then(|| format!("has {present} of {all} experts, and fetches the rest as needed"))
}

/// From its shards' headers.
fn of_folder(folder: &Path) -> Result<Survey> {
    let lacking = || -> Result<_> {
        let (missing, all) = Blueprint::open(&Store::alone(folder)?, false)?.weights.catalog()?.missing_experts();
        Ok(experts_lacking(all - missing, all))
    };
    let lack = lacking().unwrap_or_else(|cause| Some(format!("unusable: {cause}")));
    Ok((vec![Drive { path: folder.into(), bytes: bytes_under(folder) }], lack))
}

/// A link counts as the file that it leads to, and is not followed to a folder.
fn bytes_under(folder: &Path) -> u64 {
    let bytes = |entry: std::fs::DirEntry| match entry.file_type().is_ok_and(|kind| kind.is_dir()) {
        true => bytes_under(&entry.path()),
        false => entry.path().metadata().map_or(0, |about| about.len()),
    };
    folder.read_dir().into_iter().flatten().flatten().map(bytes).sum()
}
