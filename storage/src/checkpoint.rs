//! Where each tensor lies in the published shards, and which drives have those.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};
use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};

use crate::catalog::{Shard, Span};
use crate::config::read_json_text;
use crate::header::{self, Entry};
use crate::legacy::{self, Tensors};
use crate::{Result, StorageError, Store, files, records};

pub const INDEX: &str = "model.safetensors.index.json";
pub const ONLY_SHARD: &str = "model.safetensors";
/// K3's is 60 MB.
const MAX_INDEX_BYTES: u64 = 1 << 30;
const HEADER_READERS: usize = 4;

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// Each tensor's name and its shard's.
struct WeightMap<'a>(Vec<(Text<'a>, Text<'a>)>);

impl<'de> Deserialize<'de> for WeightMap<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for WeightMap<'de> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object of file names")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> std::result::Result<Self, A::Error> {
        while let Some(member) = members.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

#[derive(Deserialize)]
#[serde(bound(deserialize = "WeightMap<'a>: Deserialize<'de>"))]
struct Index<'a> {
    weight_map: WeightMap<'a>,
}

/// The shards that an index names for the tensors that are `wanted`.
pub fn shards_in_index(path: &Path, json: &str, wanted: impl Fn(&str) -> bool) -> Result<Vec<String>> {
    let index: Index =
        serde_json::from_str(json).map_err(|cause| StorageError::damaged(path, format_args!("is damaged: {cause}")))?;
    let mut files = BTreeSet::new();
    for (_, Text(file)) in index.weight_map.0.iter().filter(|(name, _)| wanted(&name.0)) {
        if files.insert(&**file) && Path::new(&**file).file_name() != Some((**file).as_ref()) {
            return Err(StorageError::damaged(path, format_args!("names {file:?}, which is no file name")));
        }
    }
    Ok(files.into_iter().map(String::from).collect())
}

/// `None` if the folder has no index.
pub fn listed_shards(folder: &Path, wanted: impl Fn(&str) -> bool) -> Result<Option<Vec<String>>> {
    let path = folder.join(INDEX);
    match read_json_text(&path, MAX_INDEX_BYTES) {
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Ok(None),
        text => shards_in_index(&path, &text.map_err(StorageError::unreadable(&path))?, wanted).map(Some),
    }
}

pub fn saved_header(folder: &Path, shard: &str) -> PathBuf {
    records::path(folder, "headers").join(format!("{shard}.header"))
}

/// The copies of a shard that agree with the first sound header. An install keeps one of its own, which comes first.
fn find_shard(store: &Store, name: &str) -> (Shard, Tensors) {
    let home = &store.drives[0].path;
    let mut shard = Shard {
        name: name.into(),
        path: home.join(name),
        len: 0,
        copies: Vec::new(),
        arrived: 0.into(),
        problem: "is missing".into(),
    };
    let parsed = |json: Vec<u8>| header::parse(&json).map(|tensors| (json, tensors));
    let mut known = header::read(&saved_header(home, name)).and_then(|(_, json)| parsed(json)).ok();
    let mut unusable = Vec::new();
    for (drive, path) in
        store.drives.iter().map(|drive| drive.path.join(name)).enumerate().filter(|(_, path)| path.exists())
    {
        let agreed = header::read(&path).and_then(|(len, json)| match &known {
            Some((known, _)) if *known == json => Ok(len),
            Some(_) => Err("has another header than the model's other copy".into()),
            None => parsed(json).map(|header| known = Some(header)).map(|()| len),
        });
        match agreed {
            Ok(len) => shard.copies.push((drive, len)),
            Err(problem) => unusable.push((path, problem)),
        }
    }
    let tensors = known.map(|(_, tensors)| tensors).unwrap_or_default();
    shard.len = tensors.last().map_or(0, |(_, entry)| entry.data_offsets.1);
    if let Some(&(drive, len)) = shard.copies.iter().max_by_key(|&&(drive, len)| (len, std::cmp::Reverse(drive))) {
        (shard.path, shard.problem) = (store.drives[drive].path.join(name), format!("is truncated at byte {len}"));
        let short = shard.copies.iter().filter(|copy| copy.1 < len.min(shard.len));
        unusable.extend(
            short.map(|&(drive, len)| (store.drives[drive].path.join(name), format!("is truncated at byte {len}"))),
        );
        unusable.iter().for_each(|(path, problem)| tracing::warn!("{}: {problem}; using another copy", path.display()));
    } else if let Some(first) = unusable.into_iter().next() {
        (shard.path, shard.problem) = first;
    }
    (shard, tensors)
}

/// A tensor as its shard describes it.
pub struct Tensor<'a> {
    name: &'a str,
    pub entry: &'a mut Entry,
    shard: usize,
    path: &'a Path,
}

impl Tensor<'_> {
    pub fn complain(&self, problem: impl Display) -> StorageError {
        StorageError::damaged(self.path, format_args!("tensor `{}` {problem}", self.name))
    }

    /// Where its data lies, once it is known to have this shape.
    pub fn claim(self, shape: &[usize], item_bytes: usize) -> Result<Span> {
        if !self.entry.shape.iter().copied().eq(shape.iter().map(|&size| size as u64)) {
            let problem =
                format!("tensor `{}` has shape {:?}, but config.json implies {shape:?}", self.name, self.entry.shape);
            return Err(StorageError::file(self.path, format_args!("{problem}; use files of one model")));
        }
        let (begin, end) = self.entry.data_offsets;
        if self.entry.shape.iter().try_fold(item_bytes as u64, |bytes, &size| bytes.checked_mul(size))
            != Some(end - begin)
        {
            return Err(self.complain(format_args!("has {} bytes, which doesn't fit its shape {shape:?}", end - begin)));
        }
        self.entry.declared = true;
        Ok(Span { shard: self.shard, offset: begin, len: end - begin })
    }
}

pub struct Checkpoint {
    store: Store,
    /// Those that didn't open too. It matters only if a tensor is needed from one: K3's last two hold the vision tower.
    pub shards: Vec<Shard>,
    tensors: HashMap<Box<str>, (Entry, usize), foldhash::fast::RandomState>,
}

impl Checkpoint {
    pub fn open(store: &Store) -> Result<Self> {
        let found = if store.is_legacy {
            let shard = |(name, tensors): (String, Tensors)| {
                let len = tensors.iter().map(|(_, entry)| entry.data_offsets.1).max().unwrap_or(0);
                (
                    Shard {
                        name,
                        path: store.meta.join(legacy::INVENTORY),
                        len,
                        copies: Vec::new(),
                        arrived: 0.into(),
                        problem: String::new(),
                    },
                    tensors,
                )
            };
            legacy::inventory(&store.meta)?.into_iter().map(shard).collect()
        } else {
            let names = listed_shards(&store.meta, |_| true)?.unwrap_or_else(|| vec![ONLY_SHARD.into()]);
            files::in_parallel(&names, HEADER_READERS, |name| Ok(find_shard(store, name)))?
        };
        let mut all =
            HashMap::with_capacity_and_hasher(found.iter().map(|(_, tensors)| tensors.len()).sum(), Default::default());
        let mut shards: Vec<Shard> = Vec::new();
        for (shard, tensors) in found {
            for (name, entry) in tensors {
                if let Some((_, other)) = all.get(&name) {
                    let other = shards.get(*other).unwrap_or(&shard);
                    return Err(StorageError::damaged(
                        &shard.path,
                        format_args!("holds tensor `{name}`, which is also in {}", other.path.display()),
                    ));
                }
                all.insert(name, (entry, shards.len()));
            }
            shards.push(shard);
        }
        Ok(Self { store: store.clone(), shards, tensors: all })
    }

    pub fn with_tensor<T>(&mut self, name: &str, read: impl FnOnce(Tensor) -> Result<T>) -> Result<T> {
        match self.tensors.get_mut(name) {
            Some((entry, shard)) => read(Tensor { name, entry, shard: *shard, path: &self.shards[*shard].path }),
            None => Err(self.explain_absence(name)?),
        }
    }

    pub fn spans(&self) -> impl Iterator<Item = (&str, Span)> {
        self.tensors.iter().map(|(name, (Entry { data_offsets: (begin, end), .. }, shard))| {
            (&**name, Span { shard: *shard, offset: *begin, len: end - begin })
        })
    }

    /// A weight that the config leaves out would make it silently another model.
    pub fn refuse_undeclared(&self, is_weight: impl Fn(&str) -> bool) -> Result<()> {
        let undeclared = self.tensors.iter().filter(|(name, (entry, _))| {
            !entry.declared && entry.data_offsets.0 < entry.data_offsets.1 && is_weight(name)
        });
        let Some((name, (_, shard))) = undeclared.min_by_key(|(name, _)| *name) else { return Ok(()) };
        let problem = format!("holds tensor `{name}`, for which config.json has no place; use files of one model");
        Err(StorageError::file(&self.shards[*shard].path, problem))
    }

    /// The index is read again for this, rather than kept in memory.
    fn explain_absence(&self, name: &str) -> Result<StorageError> {
        let unlisted = |list: &str| {
            StorageError::file(
                &self.store.meta.join(list),
                format_args!("lists no tensor `{name}`, which config.json implies; use files of one model"),
            )
        };
        if self.store.is_legacy {
            return Ok(unlisted(legacy::INVENTORY));
        }
        let listed = listed_shards(&self.store.meta, |listed| listed == name)?;
        if listed.is_none() && !self.shards[0].path.exists() {
            return Ok(StorageError::file(
                &self.store.meta,
                format_args!("has neither {INDEX} nor {ONLY_SHARD}, so tensor `{name}` can't be found"),
            ));
        }
        Ok(match self.shards.iter().find(|shard| listed.as_ref().is_none_or(|listed| listed.contains(&shard.name))) {
            None => unlisted(INDEX),
            Some(shard) if shard.copies.is_empty() => {
                self.store.blame_an_absent_drive(name).unwrap_or_else(|| shard.should_hold(name))
            }
            Some(shard) => StorageError::damaged(&shard.path, format_args!("lacks tensor `{name}`")),
        })
    }
}
