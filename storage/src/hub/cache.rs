//! The cache of Hugging Face's own tools, whose models are opened where they are. It is never written to.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use super::{Repo, variable};
use crate::files;

/// Where those tools keep their files.
pub(super) fn home() -> Option<PathBuf> {
    let caches = || folder("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    folder("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

/// Those tools also take a `~` that no shell has expanded.
pub(super) fn folder(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(variable(name)?);
    path.strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest))).or(Some(path))
}

fn root() -> Option<PathBuf> {
    folder("HF_HUB_CACHE").or_else(|| folder("HUGGINGFACE_HUB_CACHE")).or_else(|| Some(home()?.join("hub")))
}

/// Of those that have weights: the one that `main` names, or else the newest. Many hold only a tokenizer.
fn snapshot(repo: &Path) -> Option<PathBuf> {
    let main = std::fs::read_to_string(repo.join("refs/main")).unwrap_or_default();
    let snapshots = repo.join("snapshots");
    let has_weights = |commit: &String| {
        let folder = snapshots.join(commit);
        folder.join("config.json").exists() && files::names(&folder).any(|name| name.ends_with(".safetensors"))
    };
    let age = |commit: &str| Reverse(snapshots.join(commit).metadata().and_then(|about| about.modified()).ok());
    let best = files::names(&snapshots).filter(has_weights).min_by_key(|commit| (commit != main.trim(), age(commit)));
    best.map(|commit| snapshots.join(commit))
}

/// Each model's hub id and folder.
pub fn cached_models() -> Vec<(String, PathBuf)> {
    let Some(root) = root() else { return Vec::new() };
    let model = |name: String| {
        let id = name.strip_prefix("models--")?.replacen("--", "/", 1);
        Some((id, snapshot(&root.join(name))?)).filter(|(id, _)| Repo::is_id(id))
    };
    files::names(&root).filter_map(model).collect()
}
