//! The prefixes on disk. There is no index and no lock, so any number of processes can share a folder: names say what
//! files hold, and modification times say when they were last used.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use deltafin_kernels::{Device, PAGE_ROWS};

use super::contents::{drafter_shape, put_recurrent, put_rows, take_recurrent, take_rows};
use super::files::{self, Source};
use super::keys::{Hashes, Key};
use super::paused;
use super::room::{self, PAGES, PASSES, PREFIXES, REPLIES};
use crate::{LayerShape, Segment, Sequence};

/// A file's header and checksum.
const FRAME_BYTES: u64 = 100;

pub struct Disk {
    folder: PathBuf,
    budget: u64,
    identity: [u8; 32],
    device: Arc<dyn Device>,
    shapes: Vec<LayerShape>,
}

/// A prefix's own key, and those of its pages.
pub struct Files {
    prefix: Key,
    pages: Vec<Key>,
}

impl Disk {
    pub fn new(
        folder: PathBuf,
        budget: u64,
        identity: [u8; 32],
        device: Arc<dyn Device>,
        shapes: &[LayerShape],
    ) -> Self {
        Self { folder, budget, identity, device, shapes: shapes.to_vec() }
    }

    pub fn folder(&self) -> impl std::fmt::Display {
        self.folder.display()
    }

    fn path(&self, kind: &str, key: &Key) -> PathBuf {
        self.folder.join(kind).join(key.to_string())
    }

    fn files_of(&self, tokens: &[u32], drafter: Option<u64>) -> Files {
        let mut hashes = Hashes::new(&self.identity, tokens);
        let pages = (1..=tokens.len() / PAGE_ROWS).map(|page| hashes.key(page * PAGE_ROWS, drafter)).collect();
        Files { pages, prefix: hashes.key(tokens.len(), drafter) }
    }

    /// The files of a kind whose tokens begin these, the shortest first.
    fn prefixes_of(&self, kind: &str, tokens: &[u32]) -> Vec<Key> {
        let names = fs::read_dir(self.folder.join(kind)).into_iter().flatten().flatten();
        let mut keys: Vec<_> = names.filter_map(|entry| Key::parse(entry.file_name().to_str()?)).collect();
        keys.retain(|key| (1..=tokens.len()).contains(&key.len));
        keys.sort_by_key(|key| key.len);
        let mut hashes = Hashes::new(&self.identity, tokens);
        keys.retain(|key| hashes.key(key.len, key.drafter) == *key);
        keys
    }

    /// The longest sound prefix of `tokens` that is longer than `known`, and the files that count as used.
    pub fn longest(
        &self,
        tokens: &[u32],
        known: Option<&Sequence>,
        landmarks: &[usize],
        drafter: Option<u64>,
    ) -> (Option<Sequence>, Vec<Files>) {
        let mut keys = self.prefixes_of(PREFIXES, tokens);
        keys.retain(|key| drafter.is_none() || key.drafter == drafter);
        let files = |key: &Key| self.files_of(&tokens[..key.len], key.drafter);
        let known_len = known.map_or(0, |known| known.tokens.len());
        let mut longer = keys.iter().rev().take_while(|key| key.len > known_len);
        let found = longer.find_map(|key| self.load(&tokens[..key.len], &files(key), known));
        let len = found.as_ref().map_or(known_len, |found| found.tokens.len());
        (found, keys.iter().rev().filter(|key| key.len == len || landmarks.contains(&key.len)).map(files).collect())
    }

    /// Pages that `known` has in memory are shared with it, and not read.
    fn load(&self, tokens: &[u32], files: &Files, known: Option<&Sequence>) -> Option<Sequence> {
        let (device, drafter) = (&*self.device, files.prefix.drafter);
        let mut sequence = match known.filter(|known| known.drafter() == drafter) {
            Some(known) => known.clone(),
            None => Sequence::new(device, &self.shapes).ok()?,
        };
        let shared = sequence.tokens.len() / PAGE_ROWS;
        sequence.keep_pages(shared);
        for page in &files.pages[shared..] {
            self.read(PAGES, page, |source| take_rows(source, device, &mut sequence, PAGE_ROWS))?;
        }
        self.read(PREFIXES, &files.prefix, |source| {
            take_rows(source, device, &mut sequence, tokens.len() % PAGE_ROWS)?;
            take_recurrent(source, device, &mut sequence)
        })?;
        sequence.tokens = tokens.to_vec();
        (sequence.drafter_rows.owner, sequence.drafter_rows.len) =
            drafter.map_or((0, 0), |owner| (owner, tokens.len()));
        Some(sequence)
    }

    fn read<T>(&self, kind: &str, key: &Key, body: impl FnOnce(&mut Source) -> io::Result<T>) -> Option<T> {
        let path = self.path(kind, key);
        let error = match files::read(&path, key, body) {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        // A missing file was evicted, perhaps by another process.
        if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) {
            tracing::warn!("skipping the saved state {}: {error}", path.display());
        }
        if error.kind() == ErrorKind::InvalidData {
            fs::remove_file(path).ok();
        }
        None
    }

    /// Makes each page newer than all that depend on it, which protects those of a prefix that has no links.
    pub fn touch(&self, files: &Files) {
        let pages = files.pages.iter().rev().map(|key| self.path(PAGES, key));
        for path in [self.path(PREFIXES, &files.prefix)].into_iter().chain(pages) {
            File::open(path).and_then(|file| file.set_modified(SystemTime::now())).ok();
        }
    }

    pub fn write(&self, sequence: &Sequence) -> io::Result<()> {
        let (device, len, drafter) = (&*self.device, sequence.tokens.len(), drafter_shape(sequence));
        let files = self.files_of(&sequence.tokens, sequence.drafter());
        let total = |bytes: fn(LayerShape) -> u64| self.shapes.iter().copied().map(bytes).sum::<u64>();
        let per_token = total(LayerShape::bytes_per_token) + 4 * u64::from(drafter[0] * drafter[1]);
        let page_bytes = FRAME_BYTES + PAGE_ROWS as u64 * per_token;
        let own_bytes = FRAME_BYTES + total(LayerShape::fixed_bytes) + (len % PAGE_ROWS) as u64 * per_token;
        if own_bytes + files.pages.len() as u64 * page_bytes > self.budget {
            return Ok(());
        }
        self.touch(&files);
        let missing: Vec<_> =
            (0..files.pages.len()).filter(|&page| !self.path(PAGES, &files.pages[page]).exists()).collect();
        let is_new = !self.path(PREFIXES, &files.prefix).exists();
        let pages = Vec::from_iter(files.pages.iter().map(room::page_id));
        let needed = missing.len() as u64 * page_bytes + if is_new { own_bytes } else { 0 };
        room::make(&self.folder, self.budget, needed, &pages)?;
        room::write_links(&self.folder, &files.prefix, &pages)?;
        for page in missing {
            let body = |sink: &mut files::Sink| put_rows(sink, device, sequence, page, PAGE_ROWS);
            files::write(&self.folder.join(PAGES), &files.pages[page], drafter, body)?;
        }
        if is_new {
            files::write(&self.folder.join(PREFIXES), &files.prefix, drafter, |sink| {
                put_rows(sink, device, sequence, files.pages.len(), len % PAGE_ROWS)?;
                put_recurrent(sink, device, sequence)
            })?;
        }
        self.touch(&files);
        Ok(())
    }

    /// False if it is larger than the whole budget.
    pub fn write_pass(
        &self,
        device: &dyn Device,
        sequence: &Sequence,
        segment: &Segment,
        drafter: Option<u64>,
    ) -> io::Result<bool> {
        let Some(stream) = segment.tiles[0].streams.first() else { return Ok(false) };
        let hidden = stream.load(device).map_err(io::Error::other)?.width();
        let bytes = FRAME_BYTES + paused::bytes(&self.shapes, sequence, segment, hidden);
        if bytes > self.budget {
            return Ok(false);
        }
        room::make(&self.folder, self.budget, bytes, &[])?;
        let tokens = [sequence.tokens(), segment.tokens()].concat();
        let key = Hashes::new(&self.identity, &tokens).key(tokens.len(), drafter);
        let body = |sink: &mut files::Sink| paused::put(sink, device, sequence, segment, hidden);
        files::write(&self.folder.join(PASSES), &key, drafter_shape(sequence), body).map(|()| true)
    }

    /// The longest paused pass over a prefix of `tokens` that is longer than `known`.
    pub fn find_pass(&self, tokens: &[u32], known: usize, drafter: Option<u64>) -> Option<Key> {
        self.prefixes_of(PASSES, tokens).into_iter().rfind(|key| key.drafter == drafter && key.len > known)
    }

    pub fn read_pass(
        &self,
        device: &dyn Device,
        tokens: &[u32],
        known: usize,
        drafter: Option<u64>,
        offloads: bool,
    ) -> Option<(Sequence, Segment)> {
        let key = self.find_pass(tokens, known, drafter)?;
        let mut sequence = Sequence::new(device, &self.shapes).ok()?;
        let segment = self
            .read(PASSES, &key, |source| paused::take(source, device, &mut sequence, &tokens[..key.len], offloads))?;
        if let Some(owner) = drafter.filter(|_| !sequence.drafter_rows.layers.is_empty()) {
            sequence.drafter_rows.owner = owner;
            sequence.drafter_rows.len = sequence.tokens.len();
        }
        Some((sequence, segment))
    }

    pub fn remove_pass(&self, tokens: &[u32], drafter: Option<u64>) {
        let key = Hashes::new(&self.identity, tokens).key(tokens.len(), drafter);
        fs::remove_file(self.path(PASSES, &key)).ok();
    }

    fn reply_key(&self, request: &[u8; 32]) -> Key {
        Key { len: 0, hash: blake3::keyed_hash(&self.identity, request), drafter: None }
    }

    pub fn write_reply(&self, request: &[u8; 32], reply: &[u8]) -> io::Result<()> {
        let bytes = FRAME_BYTES + 8 + reply.len() as u64;
        if bytes > self.budget {
            return Ok(());
        }
        room::make(&self.folder, self.budget, bytes, &[])?;
        files::write(&self.folder.join(REPLIES), &self.reply_key(request), [0; 2], |sink| {
            sink.put(&[reply.len() as u64])?;
            sink.put(reply)
        })
    }

    pub fn read_reply(&self, request: &[u8; 32]) -> Option<Vec<u8>> {
        self.read(REPLIES, &self.reply_key(request), |source| {
            let len = source.take::<u64>(1)?[0];
            source.take(len as usize)
        })
    }

    pub fn remove_reply(&self, request: &[u8; 32]) {
        fs::remove_file(self.path(REPLIES, &self.reply_key(request))).ok();
    }
}
