//! Looking at and damaging what is on disk.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde_json::Value;

/// Every file under a folder, with its contents.
pub fn snapshot(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let entries = folder.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path());
    entries
        .flat_map(|path| if path.is_dir() { snapshot(&path) } else { [(path.clone(), fs::read(path).unwrap())].into() })
        .collect()
}

pub fn name(path: &Path) -> &str {
    path.file_name().unwrap().to_str().unwrap()
}

/// The loose experts in a folder.
pub fn experts_in(folder: &Path) -> Vec<PathBuf> {
    let files = folder.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path());
    files.filter(|path| name(path).starts_with('L') && name(path).ends_with(".bin")).collect()
}

pub fn shards_in(folder: &Path) -> Vec<PathBuf> {
    snapshot(folder).into_keys().filter(|path| name(path).ends_with(".safetensors")).collect()
}

pub fn edit(path: impl AsRef<Path>, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(&path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

/// A shard's tensors in the order of their data: the name, the header's entry, and the bytes of the file.
pub fn tensors(shard: &[u8]) -> Vec<(String, Value, Range<usize>)> {
    let start = 8 + u64::from_le_bytes(*shard.first_chunk().unwrap()) as usize;
    let header: BTreeMap<String, Value> = serde_json::from_slice(&shard[8..start]).unwrap();
    let end = |entry: &Value, end: usize| start + entry["data_offsets"][end].as_u64().unwrap() as usize;
    let mut all =
        Vec::from_iter(header.into_iter().map(|(name, entry)| (name, entry.clone(), end(&entry, 0)..end(&entry, 1))));
    all.sort_by_key(|(_, _, bytes)| bytes.start);
    all
}

/// Applies `change` to each tensor of a model's shards that has this in its name.
pub fn spoil(folder: &Path, part: &str, change: fn(&mut [u8])) {
    for shard in shards_in(folder) {
        edit(shard, |bytes| {
            tensors(bytes)
                .into_iter()
                .filter(|tensor| tensor.0.contains(part))
                .for_each(|tensor| change(&mut bytes[tensor.2]))
        });
    }
}

/// Changes a folder's shards, and leaves their sizes and times as they were.
pub fn keeping_times(folder: &Path, change: impl FnOnce()) {
    let times =
        Vec::from_iter(shards_in(folder).into_iter().map(|shard| (shard.metadata().unwrap().modified(), shard)));
    change();
    for (time, shard) in times {
        fs::File::open(shard).unwrap().set_modified(time.unwrap()).unwrap();
    }
}

/// Opening it waits until something opens its other end.
pub fn replace_with_a_pipe(file: &Path) {
    fs::remove_file(file).unwrap();
    assert!(std::process::Command::new("mkfifo").arg(file).status().unwrap().success());
}
