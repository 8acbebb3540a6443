//! The vision tower for an install of the earlier engine. It goes into our own folder, as that one is never written to.

use std::ops::Range;

use super::{PREPROCESSOR, is_of_the_tower, small_file};
use crate::records::Published;
use crate::{Progress, Repo, Result, StorageError, Store, checksums, files, legacy};

struct Tensor {
    name: Box<str>,
    shard: String,
    shard_len: u64,
    bytes: Range<u64>,
}

pub struct EarlierTower<'a> {
    store: &'a Store,
    repo: Repo,
    settings: Published,
    missing: Vec<Tensor>,
}

impl<'a> EarlierTower<'a> {
    /// `None` if the model has no tower, or has all of it.
    pub fn lacking(store: &'a Store) -> Result<Option<Self>> {
        let (mut missing, mut has_tower) = (Vec::new(), false);
        for (shard, tensors) in legacy::inventory(&store.meta)? {
            let shard_len = tensors.iter().map(|(_, entry)| entry.data_offsets.1).max().unwrap_or(0);
            for (name, entry) in tensors.into_iter().filter(|(name, _)| is_of_the_tower(name)) {
                has_tower = true;
                if !store.drives.iter().any(|drive| drive.tensors.join(&*name).exists()) {
                    let bytes = entry.data_offsets.0..entry.data_offsets.1;
                    missing.push(Tensor { name, shard: shard.clone(), shard_len, bytes });
                }
            }
        }
        missing.retain(|tensor| crate::hub::is_plain(&tensor.name) && crate::hub::is_plain(&tensor.shard));
        if !has_tower || missing.is_empty() && store.preprocessor_folder().is_some() {
            return Ok(None);
        }
        let repo = legacy::repo()?;
        Ok(repo.about(PREPROCESSOR)?.map(|(settings, _)| Self { store, repo, settings, missing }))
    }

    pub fn bytes(&self) -> u64 {
        self.missing.iter().map(|tensor| tensor.bytes.end - tensor.bytes.start).sum()
    }

    pub fn fetch(&self, workers: usize, progress: Progress) -> Result<()> {
        let (repo, own) = (&self.repo, &self.store.drives[self.store.claim_own()?]);
        let fetch = |Tensor { name, shard, shard_len, bytes }: &Tensor| {
            let (path, mut sum) = (own.tensors.join(&**name), crc32fast::Hasher::new());
            files::write_with(&path, |file| {
                repo.read_patiently(shard, *shard_len, bytes.clone(), &mut |bytes| {
                    progress(bytes.len() as u64);
                    sum.update(bytes);
                    file.write_all(bytes).map_err(StorageError::unwritable(&path))
                })
            })?;
            checksums::append(&own.path, [(&**name, &[sum.finalize()][..])])
        };
        files::in_parallel(&self.missing, workers, fetch)?;
        files::write(&own.path.join(PREPROCESSOR), &[small_file(repo, PREPROCESSOR, &self.settings)?])
    }
}
