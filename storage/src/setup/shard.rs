//! Downloading one shard: resumed from what is there, hashed and checksummed as it goes by, and renamed when it is sound.

use std::collections::{BTreeMap, VecDeque};
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::catalog::Span;
use crate::inspect::{Summer, scan};
use crate::read::Access;
use crate::records::Published;
use crate::{Catalog, Progress, Repo, Result, StorageError, checksums, leave_out_of_backups};

fn partial(folder: &Path, name: &str) -> PathBuf {
    folder.join(format!("{name}.partial"))
}

fn len(path: &Path) -> u64 {
    path.metadata().map_or(0, |about| about.len())
}

/// The bytes of a shard that a folder has, whole or in part.
pub fn present(folder: &Path, name: &str) -> u64 {
    len(&folder.join(name)).max(len(&partial(folder, name)))
}

/// Follows a shard's bytes from its start.
struct Reckoning<'a> {
    at: u64,
    hash: Sha256,
    /// The runs still to end, in the file's order, each with its piece.
    runs: VecDeque<(Span, usize)>,
    summers: BTreeMap<usize, Summer<'a>>,
}

impl<'a> Reckoning<'a> {
    fn new(catalog: &'a Catalog, name: &str) -> Self {
        let in_order = |spans: &[Span]| {
            spans.is_sorted_by_key(|span| span.offset)
                && spans.iter().all(|span| catalog.shards[span.shard].name == name)
        };
        let pieces = (0..catalog.pieces.len()).filter(|&piece| in_order(&catalog.pieces[piece].spans));
        let mut runs: Vec<_> = pieces
            .clone()
            .flat_map(|piece| catalog.pieces[piece].spans.iter().map(move |&span| (span, piece)))
            .collect();
        runs.sort_by_key(|(span, _)| span.offset);
        Self {
            at: 0,
            hash: Sha256::new(),
            runs: runs.into(),
            summers: pieces.map(|piece| (piece, Summer::new(catalog, piece))).collect(),
        }
    }

    fn sha256(&self) -> String {
        hex::encode(self.hash.clone().finalize())
    }

    fn feed(&mut self, bytes: &[u8]) -> Result<()> {
        let (start, end) = (self.at, self.at + bytes.len() as u64);
        self.hash.update(bytes);
        for (span, piece) in self.runs.iter().take_while(|(span, _)| span.offset < end) {
            let own = &bytes[(span.offset.max(start) - start) as usize..(span.end().min(end) - start) as usize];
            self.summers.get_mut(piece).map_or(Ok(()), |summer| summer.feed(own, None))?;
        }
        while self.runs.pop_front_if(|(span, _)| span.end() <= end).is_some() {}
        self.at = end;
        Ok(())
    }
}

pub struct Target<'a> {
    pub repo: &'a Repo,
    pub catalog: &'a Catalog,
    pub name: &'a str,
    pub file: &'a Published,
    pub folder: &'a Path,
    /// Whether a file of this name that is there and differs is ours to replace.
    pub is_ours: bool,
}

impl Target<'_> {
    pub fn present(&self) -> u64 {
        len(&self.folder.join(self.name))
    }

    /// The checksums are recorded in `home`.
    pub fn fetch(&self, home: &Path, progress: Progress) -> Result<()> {
        let (path, partial) = (self.folder.join(self.name), partial(self.folder, self.name));
        let mut earlier = None;
        if path.exists() {
            let mut reckoning = Reckoning::new(self.catalog, self.name);
            let read = scan(&Access::default(), &path, Some(self.file.size), 0..self.file.size, &mut |bytes| {
                reckoning.feed(bytes)
            });
            if read.is_ok() && self.is_sound(&reckoning, None) {
                progress(self.file.size);
                return self.record(home, &reckoning);
            }
            if !self.is_ours {
                return Err(StorageError::file(
                    &path,
                    "is not the published file, and was not put here by setup; move it away",
                ));
            }
            tracing::warn!("{} is damaged; fetching it again", path.display());
            earlier = Some(reckoning.sha256());
        }
        // What a kill left may be damaged, and so may one transfer. A second failure from the start is the hub's.
        for is_last in [false, true] {
            let reckoning = self.download(&partial, if is_last { &|_| {} } else { progress })?;
            if self.is_sound(&reckoning, earlier.as_deref()) {
                self.record(home, &reckoning)?;
                return fs::rename(&partial, &path).map_err(StorageError::unwritable(&path));
            }
            earlier = Some(reckoning.sha256());
            fs::remove_file(&partial).map_err(StorageError::unwritable(&partial))?;
        }
        Err(self
            .repo
            .complain(self.name, "what it sent, twice, doesn't match its SHA-256 or the checksums recorded before"))
    }

    fn download(&self, partial: &Path, progress: Progress) -> Result<Reckoning<'_>> {
        let (failed, size) = (StorageError::unwritable(partial), self.file.size);
        let mut reckoning = Reckoning::new(self.catalog, self.name);
        let mut file = File::options().create(true).append(true).open(partial).map_err(&failed)?;
        leave_out_of_backups(partial);
        let have = len(partial).min(size);
        file.set_len(have).map_err(&failed)?;
        let mut follow = |bytes: &[u8]| reckoning.feed(bytes).map(|()| progress(bytes.len() as u64));
        scan(&Access::default(), partial, None, 0..have, &mut follow)?;
        self.repo.read_patiently(self.name, size, have..size, &mut |bytes| {
            file.write_all(bytes).map_err(&failed).and_then(|()| follow(bytes))
        })?;
        file.sync_data().map_err(&failed).map(|()| reckoning)
    }

    /// The hub's hash outweighs our checksums, which may be what is damaged. Without one, so does an `earlier` copy that
    /// is the same.
    fn is_sound(&self, reckoning: &Reckoning, earlier: Option<&str>) -> bool {
        let agrees = |(&piece, summer): (&usize, &Summer)| {
            self.catalog.pieces[piece].sums.get().is_none_or(|sums| **sums == summer.sums)
        };
        match &self.file.sha256 {
            Some(expected) => *expected == reckoning.sha256(),
            None => reckoning.summers.iter().all(agrees) || earlier == Some(&reckoning.sha256()),
        }
    }

    fn record(&self, home: &Path, reckoning: &Reckoning) -> Result<()> {
        let pieces = reckoning.summers.iter().map(|(&piece, summer)| (&self.catalog.pieces[piece], &summer.sums[..]));
        let unrecorded = pieces.filter(|(piece, sums)| piece.sums.get().is_none_or(|recorded| **recorded != **sums));
        checksums::append(home, unrecorded.map(|(piece, sums)| (&*piece.name, sums)))
    }
}
