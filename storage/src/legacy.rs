//! Installs of the earlier Deltafin engine and its fork: a file for each tensor and each expert, and no shards.

use std::collections::{BTreeMap, HashMap};
use std::env;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::config::read_json_text;
use crate::header::{Entry, MAX_HEADER_BYTES};
use crate::store::Drive;
use crate::{K3_REPO, Repo, Result, StorageError};

pub const META: &str = "k3-meta";
pub const INVENTORY: &str = "tensor_inventory_offsets.json";
/// K3's is 109 MB.
const MAX_INVENTORY_BYTES: u64 = 1 << 30;
/// In the order of their speeds in `K3_SPLIT_ETA_GBPS`, where the root's comes last.
const FORK_DRIVES: [&str; 3] = ["K3_EXPERT_HOT_DIR", "K3_EXPERT_DIR_C", "K3_EXPERT_DIR_B"];
const OTHER_VARIABLES: [&str; 4] = ["K3_SPLIT_ETA_GBPS", "K3_STORAGE_HOMES", "K3_HF_HOST", "K3_HF_PATH"];

/// The folders of experts and of tensors, if this one is laid out the earlier way.
pub fn loose_folders(folder: &Path) -> Option<(PathBuf, PathBuf)> {
    let (experts, tensors) = (folder.join("k3-experts"), folder.join("k3-resident/tensors"));
    (experts.is_dir() || tensors.is_dir()).then_some((experts, tensors))
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

fn gigabytes(text: &str) -> Option<f64> {
    text.trim().parse::<f64>().ok().filter(|speed| (1e-3..1e4).contains(speed)).map(|speed| speed * 1e9)
}

/// Each with its speed, if one is given. Sets the root's.
pub fn drives_in_environment(root: &mut Drive) -> Vec<(PathBuf, Option<f64>)> {
    let speeds = variable("K3_SPLIT_ETA_GBPS").unwrap_or_default();
    let speed = |index: usize| speeds.split(',').nth(index).and_then(gigabytes);
    root.speed = speed(FORK_DRIVES.len());
    let fork = FORK_DRIVES.iter().enumerate().filter_map(|(index, name)| Some((variable(name)?.into(), speed(index))));
    let homes = variable("K3_STORAGE_HOMES").unwrap_or_default();
    let home = |home: &str| match home.rsplit_once('@').and_then(|(path, speed)| Some((path, gigabytes(speed)?))) {
        Some((path, speed)) => (path.into(), Some(speed)),
        None => (home.into(), None),
    };
    fork.chain(homes.split(',').map(str::trim).filter(|home| !home.is_empty()).map(home)).collect()
}

pub fn unused_variables(is_legacy: bool) -> Vec<String> {
    let is_used = |name: &str| is_legacy && (FORK_DRIVES.contains(&name) || OTHER_VARIABLES.contains(&name));
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    names.filter(|name| name.starts_with("K3_") && !is_used(name)).collect()
}

/// Where an install that was never filled gets its experts.
pub fn repo() -> Result<Repo> {
    let endpoint =
        variable("K3_HF_HOST").map(|host| if host.contains("://") { host } else { format!("https://{host}") });
    match variable("K3_HF_PATH").as_deref().and_then(|path| path.trim_matches('/').split_once("/resolve/")) {
        Some((name, revision)) => Repo::at(endpoint, name, Some(revision)),
        None => Repo::at(endpoint, K3_REPO, None),
    }
}

#[derive(Deserialize)]
struct Listed<'a> {
    dtype: Box<str>,
    shape: Box<[u64]>,
    offsets: (u64, u64),
    shard: &'a str,
    hlen: u64,
}

pub type Tensors = Vec<(Box<str>, Entry)>;

/// The tensors of each shard that the install was cut from.
pub fn inventory(meta: &Path) -> Result<BTreeMap<String, Tensors>> {
    let path = meta.join(INVENTORY);
    let text = read_json_text(&path, MAX_INVENTORY_BYTES).map_err(StorageError::unreadable(&path))?;
    let listed: HashMap<Box<str>, Listed> = serde_json::from_str(&text)
        .map_err(|cause| StorageError::damaged(&path, format_args!("is damaged: {cause}")))?;
    let mut shards: BTreeMap<&str, Tensors> = BTreeMap::new();
    for (name, Listed { dtype, shape, offsets: (begin, end), shard, hlen }) in listed {
        if begin > end || end > u64::MAX / 4 || hlen > MAX_HEADER_BYTES {
            return Err(StorageError::damaged(
                &path,
                format_args!("places `{name}` at {begin}..{end}, after {hlen} bytes"),
            ));
        }
        let entry = Entry { dtype, shape, data_offsets: (8 + hlen + begin, 8 + hlen + end), declared: false };
        shards.entry(shard).or_default().push((name, entry));
    }
    Ok(shards.into_iter().map(|(shard, tensors)| (shard.into(), tensors)).collect())
}
