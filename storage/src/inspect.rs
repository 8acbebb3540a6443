//! Reading one drive or one copy by itself: to check it, or to time it.

use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};

use crate::catalog::{Copies, Kind, Part, any_copy, drive_of, each_copy, shard_copy};
use crate::read::{Access, PAGE, Slabs, fault, is_zero, nan_scale, slab_len};
use crate::{Catalog, Progress, Result, StorageError, files};

const BLOCK: u64 = 16 << 20;
const CHECKERS: usize = 8;
const PROBE_TIME: Duration = Duration::from_millis(600);
const PROBE_FILE_BYTES: u64 = 256 << 20;
const PROBERS: usize = 3;

/// Hands `sink` some bytes of a file in order, past the page cache.
pub(crate) fn scan(
    access: &Access,
    path: &Path,
    len: Option<u64>,
    bytes: Range<u64>,
    sink: &mut dyn FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    thread_local!(static BLOCKS: Slabs = Slabs::new(u64::MAX));
    let mut slab = BLOCKS.with(|slabs| slabs.take(slab_len(BLOCK)))?;
    for start in bytes.clone().step_by(BLOCK as usize) {
        let lead = start as usize % PAGE;
        let needed = lead + (bytes.end - start).min(BLOCK) as usize;
        match access.read(path, len, start - lead as u64, &mut slab.all()[..needed.next_multiple_of(PAGE)], needed) {
            Ok((filled, _)) if filled >= needed => sink(&slab.all()[lead..needed])?,
            Ok(_) => return Err(StorageError::damaged(path, "is truncated")),
            Err(cause) => return Err(StorageError::damaged(path, format_args!("can't be read: {cause}"))),
        }
    }
    Ok(())
}

/// Takes the checksums of a piece's runs as its bytes go by.
pub(crate) struct Summer<'a> {
    catalog: &'a Catalog,
    part: Part,
    /// Of the run under way.
    done: u64,
    sum: crc32fast::Hasher,
    is_zero: bool,
    is_nan: bool,
    pub sums: Vec<u32>,
}

impl<'a> Summer<'a> {
    pub fn new(catalog: &'a Catalog, piece: usize) -> Self {
        Self {
            catalog,
            part: Part { piece, run: 0 },
            done: 0,
            sum: Default::default(),
            is_zero: true,
            is_nan: false,
            sums: Vec::new(),
        }
    }

    /// Fails, naming the copy if there is one, at the end of a run that is unsound.
    pub fn feed(&mut self, mut bytes: &[u8], copy: Option<Copies>) -> Result<()> {
        while !bytes.is_empty() {
            let len = self.catalog.pieces[self.part.piece].run(self.part.run).0.len;
            let own = bytes.split_off(..bytes.len().min((len - self.done) as usize)).unwrap_or_default();
            self.sum.update(own);
            self.is_zero = self.is_zero && is_zero(own);
            self.is_nan |= nan_scale(self.catalog, self.part, self.done as usize, own).is_some();
            self.done += own.len() as u64;
            if self.done == len {
                let sum = std::mem::take(&mut self.sum).finalize();
                let nan = |copy| {
                    self.is_nan.then(|| {
                        self.catalog.complain(self.part, copy, 0, "or the expert's next holds the scale 255 (NaN)")
                    })
                };
                copy.and_then(|copy| fault(self.catalog, self.part, copy, sum, self.is_zero).or(nan(copy)))
                    .map_or(Ok(()), Err)?;
                self.sums.push(sum);
                (self.part.run, self.done, self.is_zero) = (self.part.run + 1, 0, true);
            }
        }
        Ok(())
    }
}

impl Catalog {
    /// Hands `sink` one copy of a piece, and gives its checksums if it is sound.
    pub(crate) fn read_copy(
        &self,
        piece: usize,
        copy: Copies,
        access: &Access,
        sink: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<Box<[u32]>> {
        let mut summer = Summer::new(self, piece);
        for (run, span) in self.pieces[piece].spans.iter().enumerate() {
            let (path, offset, len) = self.locate(Part { piece, run }, copy);
            scan(access, &path, len, offset..offset + span.len, &mut |bytes| {
                summer.feed(bytes, Some(copy)).and_then(|()| sink(bytes))
            })?;
        }
        Ok(summer.sums.into())
    }

    pub(crate) fn accesses(&self) -> Vec<Access> {
        self.store.drives.iter().map(|_| Access::default()).collect()
    }

    /// The files that the hub gave a hash for, where they are.
    fn published(&self) -> Vec<(PathBuf, &crate::records::Published)> {
        let place = |name: &String| match self.shards.iter().find(|shard| shard.name == *name) {
            Some(shard) if !shard.copies.is_empty() => {
                shard.copies.iter().map(|&(drive, _)| self.store.drives[drive].path.join(name)).collect()
            }
            _ => vec![self.store.meta.join(name)],
        };
        let files = self.store.install.iter().flat_map(|install| &install.files);
        files.flat_map(|(name, file)| place(name).into_iter().map(move |path| (path, file))).collect()
    }

    /// The copies that no file's hash covers.
    fn unpublished(&self, piece: usize) -> Copies {
        let name = &self.shards[self.pieces[piece].spans[0].shard].name;
        let is_hashed = self
            .store
            .install
            .as_ref()
            .and_then(|install| install.files.get(name))
            .is_some_and(|file| file.sha256.is_some());
        let shards = (0..self.store.drives.len()).fold(0, |all, drive| all | shard_copy(drive));
        self.whole_copies(piece) & if is_hashed { !shards } else { !0 }
    }

    /// What a deep [`check`](Self::check) reads, and how much of that has no recorded hash or checksum to be held to.
    pub fn bytes_to_check(&self) -> (u64, u64) {
        let bytes = |piece: usize| u64::from(self.unpublished(piece).count_ones()) * self.pieces[piece].len();
        let pieces = 0..self.pieces.len();
        let published: u64 = self.published().iter().map(|(_, file)| file.size).sum();
        (
            published + pieces.clone().map(bytes).sum::<u64>(),
            pieces.filter(|&piece| self.pieces[piece].sums.get().is_none()).map(bytes).sum(),
        )
    }

    /// What is wrong with any copy of anything: its length, and if `deep`, its contents. It writes nothing.
    pub fn check(&self, deep: bool, progress: Progress) -> Result<Vec<StorageError>> {
        let has_len = |path: &Path, len: u64| match path.metadata().map(|about| about.len()) {
            Ok(actual) if actual == len => Ok(()),
            Ok(actual) => Err(StorageError::damaged(path, format_args!("has {actual} bytes, not {len}"))),
            Err(cause) => Err(StorageError::damaged(path, format_args!("can't be read: {cause}"))),
        };
        let check_file = |(path, file): &(PathBuf, &crate::records::Published)| {
            has_len(path, file.size)?;
            let (Some(expected), mut hash) = (file.sha256.as_ref().filter(|_| deep), Sha256::new()) else {
                return Ok(());
            };
            scan(&Access::default(), path, None, 0..file.size, &mut |bytes| {
                hash.update(bytes);
                progress(bytes.len() as u64);
                Ok(())
            })?;
            if hex::encode(hash.finalize()) == *expected {
                Ok(())
            } else {
                Err(StorageError::damaged(path, "doesn't match its SHA-256"))
            }
        };
        let accesses = self.accesses();
        let check_piece = |piece: usize| {
            let mut first = None;
            let mut check_copy = |copy: Copies| {
                let (path, _, len) = self.locate(Part { piece, run: 0 }, copy);
                len.map_or(Ok(()), |len| has_len(&path, len))?;
                let mut count = |bytes: &[u8]| {
                    progress(bytes.len() as u64);
                    Ok(())
                };
                let sums =
                    deep.then(|| self.read_copy(piece, copy, &accesses[drive_of(copy)], &mut count)).transpose()?;
                match first.get_or_insert_with(|| (sums.clone(), path.clone())) {
                    (theirs, other) if *theirs != sums => {
                        Err(StorageError::damaged(&path, format_args!("differs from {}", other.display())))
                    }
                    _ => Ok(()),
                }
            };
            Vec::from_iter(each_copy(self.unpublished(piece)).filter_map(|copy| check_copy(copy).err()))
        };
        let files = files::in_parallel(&self.published(), CHECKERS, |file| Ok(check_file(file).err()))?;
        let pieces =
            files::in_parallel(&Vec::from_iter(0..self.pieces.len()), CHECKERS, |&piece| Ok(check_piece(piece)))?;
        Ok(self.conflicts().chain(files.into_iter().flatten()).chain(pieces.into_iter().flatten()).collect())
    }

    /// A drive's bytes a second, and whether it is read directly. `None` if it holds nothing of the model.
    pub fn probe(&self, drive: usize) -> Result<Option<(f64, bool)>> {
        let held = |piece: usize| Some((piece, each_copy(self.whole_copies(piece) & any_copy(drive)).next()?));
        let mut pieces: Vec<_> = (0..self.pieces.len())
            .filter_map(held)
            .filter(|&(piece, _)| !matches!(self.pieces[piece].kind, Kind::Table { .. }))
            .collect();
        // The experts if there are any, in an order that no read-ahead can follow.
        let has_experts = pieces.iter().any(|&(piece, _)| self.pieces[piece].is_expert());
        pieces.retain(|&(piece, _)| self.pieces[piece].is_expert() == has_experts);
        pieces.sort_by_key(|(piece, _)| piece.reverse_bits());
        let extent = |&(piece, copy): &(usize, Copies)| {
            let (path, offset, _) = self.locate(Part { piece, run: 0 }, copy);
            (path, offset..offset + self.pieces[piece].spans[0].len.min(2 * BLOCK))
        };
        (!pieces.is_empty()).then(|| time_reads(&Vec::from_iter(pieces.iter().take(4096).map(extent)))).transpose()
    }
}

fn time_reads(extents: &[(PathBuf, Range<u64>)]) -> Result<(f64, bool)> {
    let (access, next, start) = (Access::default(), AtomicUsize::new(0), Instant::now());
    let read = |(): &()| {
        let mut bytes = 0;
        while bytes == 0 || start.elapsed() < PROBE_TIME {
            let (path, range) = &extents[next.fetch_add(1, Relaxed) % extents.len()];
            scan(&access, path, None, range.clone(), &mut |_| Ok(()))?;
            bytes += range.end - range.start;
        }
        Ok(bytes)
    };
    let bytes: u64 = files::in_parallel(&[(); PROBERS], PROBERS, read)?.iter().sum();
    Ok((bytes as f64 / start.elapsed().as_secs_f64(), access.is_direct()))
}

/// The bytes a second at which a folder, made or not, would be read. It writes a file there, and removes it again.
pub fn probe_folder(folder: &Path) -> Result<f64> {
    let (folder, mut noise) = (files::nearest_existing(folder), vec![0; PAGE << 8]);
    let len = (files::free_space(folder)?.1 / 2).clamp(noise.len() as u64, PROBE_FILE_BYTES) / noise.len() as u64
        * noise.len() as u64;
    blake3::Hasher::new().finalize_xof().fill(&mut noise);
    let write = || {
        files::remove_unfinished(folder);
        let mut file = files::unfinished_in(folder)?;
        (0..len).step_by(noise.len()).try_for_each(|_| file.write_all(&noise))?;
        file.as_file().sync_data().map(|()| file)
    };
    let file = write().map_err(StorageError::unwritable(folder))?;
    Ok(time_reads(&Vec::from_iter(
        (0..len).step_by(BLOCK as usize).map(|start| (file.path().into(), start..len.min(start + BLOCK))),
    ))?
    .0)
}
