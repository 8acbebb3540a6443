//! Every copy of every weight.
//!
//! A *piece* is what can be a file by itself: an expert, or a tensor of the trunk. It is read and checksummed in *runs*,
//! each of which lies unbroken in every copy. K3's expert is one run and Granite's two.

use std::collections::HashMap;
use std::fmt::Display;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use deltafin_kernels::{Bytes, Format, Matrix};
use rustix::io::Errno;

use crate::checksums::{self, Sums};
use crate::fingerprints::Fingerprints;
use crate::store::Drive;
use crate::{Repo, Result, StorageError, Store, files, leave_out_of_backups, legacy};

/// Bytes of a published shard.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub shard: usize,
    pub offset: u64,
    pub len: u64,
}

impl Span {
    pub fn end(&self) -> u64 {
        self.offset + self.len
    }
}

pub struct Shard {
    pub name: String,
    /// As published.
    pub len: u64,
    /// Each drive that has it, with the length there.
    pub copies: Vec<(usize, u64)>,
    /// Those that a `setup --full` has put there since.
    pub arrived: AtomicU32,
    /// Its best copy, and why that would lack a tensor.
    pub path: PathBuf,
    pub problem: String,
}

impl Shard {
    pub fn should_hold(&self, tensor: &str) -> StorageError {
        StorageError::damaged(&self.path, format_args!("{}, and should hold tensor `{tensor}`", self.problem))
    }
}

/// A set of copies: bit `2 · drive` for a drive's shard, and the next for its loose file.
pub type Copies = u32;

pub fn shard_copy(drive: usize) -> Copies {
    1 << (2 * drive)
}

pub fn loose_copy(drive: usize) -> Copies {
    2 << (2 * drive)
}

pub fn any_copy(drive: usize) -> Copies {
    3 << (2 * drive)
}

pub fn is_loose(copy: Copies) -> bool {
    copy.trailing_zeros() % 2 == 1
}

pub fn each_copy(copies: Copies) -> impl Iterator<Item = Copies> + Clone {
    (0..Copies::BITS).map(|bit| 1 << bit).filter(move |copy| copies & copy != 0)
}

pub fn drive_of(copy: Copies) -> usize {
    copy.trailing_zeros() as usize / 2
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Tensor,
    /// A tensor each of whose rows is a run.
    Table {
        row_bytes: u64,
    },
    /// Made here from a tensor, and in no shard.
    Derived,
    Expert {
        layer: usize,
        expert: usize,
    },
}

pub struct Piece {
    /// Of its loose file.
    pub name: Box<str>,
    pub kind: Kind,
    /// A loose file is these, one after another.
    pub spans: Box<[Span]>,
    pub loose: AtomicU32,
    /// Copies that have failed lately, which are tried last; and all that have been warned of.
    pub failed: AtomicU32,
    pub reported: AtomicU32,
    /// Copies that hold other weights.
    pub foreign: Copies,
    pub sums: OnceLock<Box<[u32]>>,
}

impl Piece {
    pub fn len(&self) -> u64 {
        self.spans.iter().map(|span| span.len).sum()
    }

    pub fn is_expert(&self) -> bool {
        matches!(self.kind, Kind::Expert { .. })
    }

    pub fn runs(&self) -> usize {
        if let Kind::Table { row_bytes } = self.kind { (self.len() / row_bytes) as usize } else { self.spans.len() }
    }

    /// Where a run lies in its shard, and where it starts in the piece.
    pub fn run(&self, run: usize) -> (Span, u64) {
        match self.kind {
            Kind::Table { row_bytes: len } => {
                (Span { offset: self.spans[0].offset + run as u64 * len, len, ..self.spans[0] }, run as u64 * len)
            }
            _ => (self.spans[run], self.spans[..run].iter().map(|span| span.len).sum()),
        }
    }
}

/// One run of one piece.
#[derive(Clone, Copy, Debug)]
pub struct Part {
    pub piece: usize,
    pub run: usize,
}

/// A matrix within a piece: its values, then its scales.
#[derive(Clone, Copy)]
pub struct Stored {
    pub format: Format,
    pub rows: usize,
    pub cols: usize,
    pub at: usize,
}

impl Stored {
    /// A whole tensor, whose rows are its first dimension. A vector is one row.
    pub fn of_shape(format: Format, shape: &[usize]) -> Self {
        let rows = if shape.len() == 1 { 1 } else { shape[0] };
        let cols = shape.iter().skip(usize::from(shape.len() > 1)).product();
        Self { format, rows, cols, at: 0 }
    }

    pub fn values(&self) -> Range<usize> {
        self.at..self.at + self.rows * self.format.bytes(self.cols)
    }

    pub fn scales(&self) -> Range<usize> {
        self.values().end..self.values().end + self.rows * self.format.scale_bytes(self.cols)
    }

    /// `runs` are the piece's.
    pub fn matrix(&self, runs: &[Bytes]) -> Matrix {
        let find = |mut range: Range<usize>| {
            for run in runs {
                if range.end <= run.len() {
                    return run.slice(range);
                }
                range = range.start - run.len()..range.end - run.len();
            }
            unreachable!("a matrix lies inside its piece")
        };
        Matrix::new(self.format, self.rows, self.cols, find(self.values()), find(self.scales()))
    }
}

pub struct ExpertLayer {
    /// Among all the model's layers.
    pub number: usize,
    pub pieces: Range<usize>,
    pub per_row: usize,
    /// Gate, up and down.
    pub matrices: [Stored; 3],
    /// The name of the tensor that holds an expert's byte.
    pub tensor_at: Box<dyn Fn(usize, usize) -> String + Send + Sync>,
}

pub struct Catalog {
    pub store: Store,
    pub(crate) shards: Vec<Shard>,
    pub(crate) pieces: Vec<Piece>,
    pub(crate) layers: Vec<ExpertLayer>,
    /// The last place that has an expert.
    pub(crate) hub: Option<Repo>,
    pub(crate) fingerprints: Fingerprints,
}

/// The drives' loose files and checksums, by name.
#[derive(Default)]
pub struct LooseFiles {
    loose: HashMap<String, Copies>,
    sums: Sums,
}

impl LooseFiles {
    pub fn list(store: &Store) -> Result<Self> {
        let mut loose_files = Self::default();
        for (index, drive) in store.drives.iter().enumerate() {
            checksums::load(&drive.path, &store.config, &mut loose_files.sums)?;
            let mut skipped = 0;
            let experts = files::names(&drive.experts).filter(|name| name.starts_with(['L', '.']));
            for name in experts.chain(files::names(&drive.tensors)) {
                skipped += usize::from(name.ends_with(".part") || name.ends_with(".npz"));
                *loose_files.loose.entry(name).or_default() |= loose_copy(index);
            }
            if skipped > 0 {
                tracing::warn!(
                    "{}: skipping {skipped} unfinished (.part) or outdated (.npz) files",
                    drive.path.display()
                );
            }
        }
        Ok(loose_files)
    }

    pub fn piece(&mut self, name: String, kind: Kind, spans: Box<[Span]>) -> Piece {
        let loose = self.loose.get(&name).copied().unwrap_or(0).into();
        let piece = Piece {
            name: name.into(),
            kind,
            spans,
            loose,
            failed: 0.into(),
            reported: 0.into(),
            foreign: 0,
            sums: OnceLock::new(),
        };
        if let Some(sums) = self.sums.remove(&piece.name).filter(|sums| sums.len() == piece.runs()) {
            piece.sums.get_or_init(|| sums);
        }
        piece
    }
}

impl Catalog {
    pub(crate) fn new(store: Store, shards: Vec<Shard>, pieces: Vec<Piece>, layers: Vec<ExpertLayer>) -> Result<Self> {
        let hub = match &store.install {
            Some(install) if install.streams => Some(Repo::new(&install.repo, Some(&install.revision))?),
            _ => store.is_legacy.then(legacy::repo).transpose()?,
        };
        let hub = hub.map(Repo::known);
        let catalog = Self { store, shards, pieces, layers, hub, fingerprints: Fingerprints::default() };
        let is_to_come = |piece: &Piece| {
            piece.is_expert() && catalog.hub.is_some()
                || catalog.store.install.as_ref().is_some_and(|install| !install.complete)
        };
        let lacking = |index: usize| {
            (0..catalog.pieces[index].spans.len())
                .map(move |span| (index, span))
                .find(|&(index, span)| catalog.copies_of(index, catalog.pieces[index].spans[span]) == 0)
        };
        match (0..catalog.pieces.len()).filter(|&index| !is_to_come(&catalog.pieces[index])).find_map(lacking) {
            Some((piece, run)) => Err(catalog.absent(Part { piece, run })),
            None => Ok(catalog),
        }
    }

    pub(crate) fn copies_of(&self, piece: usize, span: Span) -> Copies {
        let piece = &self.pieces[piece];
        let shard = &self.shards[span.shard];
        let long_enough = shard.copies.iter().filter(|&&(_, len)| len >= span.end());
        let shards = long_enough.fold(shard.arrived.load(Relaxed), |copies, &(drive, _)| copies | shard_copy(drive));
        (piece.loose.load(Relaxed) | if piece.kind == Kind::Derived { 0 } else { shards }) & !piece.foreign
    }

    /// Takes up the shards with which a `setup --full` is filling a streaming install. It removes the loose files that
    /// they replace.
    pub(crate) fn notice_new_shards(&self) {
        if !self.store.install.as_ref().is_some_and(|install| install.streams) {
            return;
        }
        let is_new = |(_, shard): &(usize, &Shard)| shard.copies.is_empty() && shard.arrived.load(Relaxed) == 0;
        for (index, shard) in self.shards.iter().enumerate().filter(is_new) {
            let has_it =
                |drive: &Drive| drive.path.join(&shard.name).metadata().is_ok_and(|file| file.len() >= shard.len);
            let Some(drive) = self.store.drives.iter().position(has_it) else { continue };
            shard.arrived.store(shard_copy(drive), Relaxed);
            let is_replaced =
                |piece: &&Piece| piece.kind != Kind::Derived && piece.spans.iter().all(|span| span.shard == index);
            self.pieces.iter().filter(is_replaced).for_each(|piece| _ = piece.loose.fetch_and(!loose_copy(0), Relaxed));
        }
    }

    /// Whether such a shard holds a piece.
    pub(crate) fn has_arrived(&self, piece: usize) -> bool {
        self.pieces[piece].spans.iter().all(|span| self.shards[span.shard].arrived.load(Relaxed) != 0)
    }

    pub(crate) fn copies(&self, part: Part) -> Copies {
        self.copies_of(part.piece, self.pieces[part.piece].run(part.run).0)
    }

    /// Those that have all of a piece.
    pub(crate) fn whole_copies(&self, piece: usize) -> Copies {
        self.pieces[piece].spans.iter().fold(!0, |copies, &span| copies & self.copies_of(piece, span))
    }

    pub(crate) fn is_local(&self, piece: usize) -> bool {
        self.pieces[piece].spans.iter().all(|&span| self.copies_of(piece, span) != 0)
    }

    /// The experts that only the hub has, and all the model's.
    pub fn missing_experts(&self) -> (usize, usize) {
        let experts = || self.layers.iter().flat_map(|layer| layer.pieces.clone());
        (experts().filter(|&piece| !self.is_local(piece)).count(), experts().count())
    }

    pub(crate) fn loose_path(&self, piece: usize, drive: usize) -> PathBuf {
        let (piece, drive) = (&self.pieces[piece], &self.store.drives[drive]);
        if piece.is_expert() { &drive.experts } else { &drive.tensors }.join(&*piece.name)
    }

    /// A copy's file, the run's offset in it, and for a loose file the length that it must have.
    pub(crate) fn locate(&self, part: Part, copy: Copies) -> (PathBuf, u64, Option<u64>) {
        let (piece, drive) = (&self.pieces[part.piece], drive_of(copy));
        let (span, at) = piece.run(part.run);
        match copy == loose_copy(drive) {
            true => (self.loose_path(part.piece, drive), at, Some(piece.len())),
            false => (self.store.drives[drive].path.join(&self.shards[span.shard].name), span.offset, None),
        }
    }

    pub(crate) fn tensor_at(&self, part: Part, offset: u64) -> String {
        let piece = &self.pieces[part.piece];
        match piece.kind {
            Kind::Expert { layer, expert } => {
                (self.layers[layer].tensor_at)(expert, (piece.run(part.run).1 + offset) as usize)
            }
            _ => piece.name.to_string(),
        }
    }

    /// An error about a copy of the tensor that holds a run's byte.
    pub(crate) fn complain(&self, part: Part, copy: Copies, offset: u64, problem: impl Display) -> StorageError {
        StorageError::damaged(
            &self.locate(part, copy).0,
            format_args!("tensor `{}` {problem}", self.tensor_at(part, offset)),
        )
    }

    /// The same for a read that failed. Only a missing or misshapen file is to be fetched again for that.
    pub(crate) fn unreadable(&self, part: Part, copy: Copies, offset: u64, cause: std::io::Error) -> StorageError {
        let path = self.locate(part, copy).0;
        let tensor = self.tensor_at(part, offset);
        let is_out_of_files = matches!(Errno::from_io_error(&cause), Some(Errno::MFILE | Errno::NFILE));
        let remedy = match cause.kind() {
            kind if is_out_of_files || matches!(kind, ErrorKind::TimedOut | ErrorKind::OutOfMemory) => {
                return StorageError::System { what: format!("read tensor `{tensor}` of {}", path.display()), cause };
            }
            ErrorKind::NotFound if !self.store.drives[drive_of(copy)].is_there() => "connect or mount its drive",
            ErrorKind::NotFound | ErrorKind::Other => "restore the file or download it again",
            _ => "check the file and its drive",
        };
        StorageError::file(&path, format_args!("tensor `{tensor}` can't be read: {cause}; {remedy}"))
    }

    pub(crate) fn absent(&self, part: Part) -> StorageError {
        let span = self.pieces[part.piece].run(part.run).0;
        let shard = &self.shards[span.shard];
        if let Some(error) = self.store.blame_an_absent_drive(&self.tensor_at(part, 0)) {
            return error;
        }
        if self.hub.is_some() {
            return self.complain(part, loose_copy(0), 0, "is missing");
        }
        let longest = shard.copies.iter().map(|copy| copy.1).max().unwrap_or(0);
        shard.should_hold(&self.tensor_at(part, longest.saturating_sub(span.offset)))
    }

    /// Writes a piece's loose file to one of our drives.
    pub(crate) fn keep(
        &self,
        piece: usize,
        drive: usize,
        write: impl FnOnce(&std::path::Path) -> Result<Box<[u32]>>,
    ) -> Result<()> {
        let path = self.loose_path(piece, drive);
        let sums = write(&path)?;
        let piece = &self.pieces[piece];
        leave_out_of_backups(&path);
        checksums::append(&self.store.drives[drive].path, [(&*piece.name, &*sums)])?;
        piece.sums.get_or_init(|| sums);
        piece.loose.fetch_or(loose_copy(drive), Relaxed);
        piece.failed.fetch_and(!loose_copy(drive), Relaxed);
        Ok(())
    }

    pub(crate) fn keep_runs(&self, piece: usize, drive: usize, runs: &[Bytes]) -> Result<()> {
        self.keep(piece, drive, |path| {
            files::write(path, runs).map(|()| runs.iter().map(|run| crc32fast::hash(run)).collect())
        })
    }

    /// Tells models apart without reading them: an install by its revision, and a user's folder by its files' sizes and
    /// times and a sample of each shard. [`Weights::identity`](crate::Weights::identity) goes by their contents too.
    pub fn identity(&self) -> [u8; 32] {
        let mut hasher = blake3::Hasher::new();
        hasher.update(self.store.config.hash().as_bytes());
        if let Some(install) = self.store.install.as_ref().filter(|install| install.revision != "main") {
            return hasher.update(format!("{}@{}", install.repo, install.revision).as_bytes()).finalize().into();
        }
        let shards = self
            .shards
            .iter()
            .filter(|shard| !shard.copies.is_empty())
            .map(|shard| (shard.path.clone(), Some(shard.len / 2)));
        // The tower may come later, and was no part of the identities that have been released.
        let counts = |piece: &Piece| piece.kind == Kind::Tensor && !crate::setup::is_of_the_tower(&piece.name);
        let tensors = (0..self.pieces.len()).filter(|&piece| self.store.is_legacy && counts(&self.pieces[piece]));
        for (path, middle) in shards.chain(tensors.map(|piece| (self.loose_path(piece, 0), None))) {
            let mut sample = [0; 4096];
            middle.map(|middle| std::fs::File::open(&path).and_then(|file| file.read_at(&mut sample, middle)));
            let about = path.metadata().map(|about| (about.len(), about.modified().ok())).ok();
            hasher.update(format!("{about:?}").as_bytes()).update(&sample);
        }
        hasher.finalize().into()
    }
}
