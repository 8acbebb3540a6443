//! Installing any model from a hub: a survey that writes nothing, then the small files and headers, then the weights.

mod earlier_tower;
mod shard;
mod space;
mod warming;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use sha2::{Digest, Sha256};

use crate::catalog::{Kind, drive_of, each_copy, loose_copy};
use crate::checkpoint::{INDEX, ONLY_SHARD, listed_shards, saved_header, shards_in_index};
use crate::header::MAX_HEADER_BYTES;
use crate::inspect::Summer;
use crate::records::{self, Install, Published, Record, Remembered};
use crate::store::{is_mounted, refuse_the_other_kimi};
use crate::{Catalog, Config, Progress, Repo, Result, StorageError, Store, checksums, files, hub, macos};
pub use earlier_tower::EarlierTower;
pub use warming::Warming;

const CONFIG: &str = "config.json";
/// A model that lacks it is text only.
pub const PREPROCESSOR: &str = "preprocessor_config.json";
pub const SMALL_FILES: [&str; 9] = [
    CONFIG,
    PREPROCESSOR,
    INDEX,
    "generation_config.json",
    "tokenizer_config.json",
    "tiktoken.model",
    "tokenizer.json",
    "chat_template.jinja",
    "LICENSE",
];
const MAX_SMALL_FILE_BYTES: u64 = 1 << 30;
const MAX_SHARDS: usize = 4096;
const SURVEYORS: usize = 8;

pub struct Setup {
    pub repo: Repo,
    pub config: Config,
    /// The model's own folder first.
    folders: Vec<PathBuf>,
    install: Install,
    /// Whether an install that had ended is gone over, to mend what has been damaged since.
    pub is_repair: bool,
    /// Whether such an install lacks only the vision tower, so that nothing else is fetched or read.
    is_top_up: bool,
    adds_a_drive: bool,
    /// Whether the record of checksums was damaged, so that all that is there must be read again.
    has_lost_sums: bool,
    small: Vec<(String, Published, Option<Vec<u8>>)>,
    /// Each with the folder that it goes to.
    shards: Vec<(String, Published, usize)>,
    _lock: Option<File>,
}

/// K3's last two shards hold only such tensors.
pub fn is_of_the_tower(tensor: &str) -> bool {
    tensor.starts_with("vision_tower.") || tensor.starts_with("mm_projector.")
}

/// The config of an install that lacks the vision tower, if the hub has that.
fn config_without_tower(repo: &Repo, folder: &Path, install: &Install) -> Result<Option<Config>> {
    let is_of_use = |config: &Config| config.has("vision_config") && !install.files.contains_key(PREPROCESSOR);
    let Some(config) = Config::open(folder).ok().filter(is_of_use) else { return Ok(None) };
    Ok(repo.about(PREPROCESSOR)?.map(|_| config))
}

fn small_file(repo: &Repo, name: &str, file: &Published) -> Result<Vec<u8>> {
    if file.size > MAX_SMALL_FILE_BYTES {
        return Err(repo.complain(name, format_args!("it is larger than the limit of {MAX_SMALL_FILE_BYTES} bytes")));
    }
    let bytes = repo.bytes(name, file.size, 0..file.size)?;
    match &file.sha256 {
        Some(expected) if *expected != hex::encode(Sha256::digest(&bytes)) => {
            Err(repo.complain(name, "what it sent doesn't match its SHA-256"))
        }
        _ => Ok(bytes),
    }
}

impl Repo {
    /// Also pins the repository to the commit that `main` now is, so that all files are of one model.
    pub fn config(&mut self) -> Result<Config> {
        let (file, commit) =
            self.about(CONFIG)?.ok_or_else(|| self.complain(CONFIG, "the hub has no such model; check the name"))?;
        if let Some(commit) = commit.filter(|_| self.revision == "main") {
            self.revision = commit;
            if !matches!(self.about(CONFIG), Ok(Some(_))) {
                self.revision = "main".into();
            }
        }
        let json = small_file(self, CONFIG, &file)?;
        Config::parse(Path::new(&self.name).join(CONFIG), json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&json))
    }
}

impl Setup {
    /// `accept` sees the config before anything else is asked of the hub.
    pub fn survey<E: From<StorageError>>(
        name: &str,
        folder: &Path,
        drives: &[PathBuf],
        streams: bool,
        accept: impl FnOnce(&Config) -> std::result::Result<(), E>,
    ) -> std::result::Result<Self, E> {
        let before = Install::load(folder)?;
        let mut repo = Repo::new(name, before.as_ref().map(|install| &*install.revision))?;
        let before = before.unwrap_or(Install { streams: true, ..Install::default() });
        // A full install is never cut back to a streaming one.
        let streams = streams && (before.streams || !before.complete);
        let is_again = before.complete && before.streams == streams;
        let own_config = if is_again { config_without_tower(&repo, folder, &before)? } else { None };
        let is_top_up = own_config.is_some();
        let config = own_config.map_or_else(|| repo.config(), Ok)?;
        accept(&config)?;
        let install =
            Install { repo: name.into(), revision: repo.revision.clone(), streams, complete: false, ..before };

        let remembered = Remembered::load(folder)?.unwrap_or_default().drives;
        let (remembered, absent): (Vec<_>, Vec<_>) = remembered.into_iter().partition(|drive| is_mounted(drive));
        let known_folders = 1 + remembered.len();
        let mut folders = vec![folder.to_owned()];
        for drive in remembered.into_iter().chain(drives.to_vec()) {
            let resolve = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
            folders.extend(Some(drive).filter(|drive| folders.iter().all(|known| resolve(known) != resolve(drive))));
        }
        folders[1..].iter().try_for_each(|drive| refuse_the_other_kimi(drive, &config))?;
        let is_lost = |name: &String| folders.iter().all(|folder| !folder.join(name).exists());
        let lacks_files = before.streams || install.files.keys().any(is_lost) || !before.complete;
        if let Some(drive) = absent.first().filter(|_| lacks_files) {
            let problem = format!(
                "holds part of this model, and is missing or empty; connect or mount it. To fetch that part again \
                 instead, take the drive out of {}",
                records::path(folder, Remembered::NAME).display()
            );
            return Err(StorageError::file(drive, problem).into());
        }
        let mut setup = Self {
            repo,
            config,
            adds_a_drive: folders.len() > known_folders,
            folders,
            install,
            is_repair: is_again && !is_top_up,
            is_top_up,
            has_lost_sums: false,
            small: Vec::new(),
            shards: Vec::new(),
            _lock: None,
        };
        setup.list_files()?;
        Ok(setup)
    }

    fn list_files(&mut self) -> Result<()> {
        let repo = &self.repo;
        let wanted = if self.is_top_up { &[PREPROCESSOR][..] } else { &SMALL_FILES };
        let found = files::in_parallel(wanted, SURVEYORS, |&name| {
            Ok(repo.about(name)?.map(|(file, _)| (name.to_owned(), file, None)))
        })?;
        self.small = found.into_iter().flatten().collect();
        let mut names = vec![ONLY_SHARD.to_owned()];
        let sees = self.small.iter().any(|(name, ..)| name == PREPROCESSOR);
        if self.is_top_up {
            names = listed_shards(&self.folders[0], is_of_the_tower)?.unwrap_or_default();
        } else if let Some((_, file, content)) = self.small.iter_mut().find(|(name, ..)| name == INDEX) {
            let json = String::from_utf8_lossy(content.insert(small_file(repo, INDEX, file)?));
            let is_used = |tensor: &str| sees || !is_of_the_tower(tensor);
            names = shards_in_index(&Path::new(&repo.name).join(INDEX), json.trim_start_matches('\u{feff}'), is_used)?;
        }
        if names.len() > MAX_SHARDS || !names.iter().all(|name| hub::is_plain(name) && name.ends_with(".safetensors")) {
            return Err(
                repo.complain(INDEX, format_args!("it must name at most {MAX_SHARDS} plain .safetensors files"))
            );
        }
        let describe = |name: &String| match repo.about(name)? {
            Some((file, _)) => Ok((name.clone(), file, 0)),
            None => Err(repo.complain(name, "the hub has no such file, and only safetensors weights can be used")),
        };
        self.shards = files::in_parallel(&names, SURVEYORS, describe)?;
        Ok(())
    }

    fn rereads(&self) -> bool {
        self.is_repair || self.has_lost_sums
    }

    pub fn streams(&self) -> bool {
        self.install.streams
    }

    pub fn is_top_up(&self) -> bool {
        self.is_top_up
    }

    /// Writes all but the weights, and gives the store that they will be in.
    pub fn prepare(&mut self) -> Result<Store> {
        let (home, repo) = (&self.folders[0], &self.repo);
        macos::leave_unindexed(home, true);
        self._lock = Some(records::lock(home)?);
        if Install::load(home)?.is_none() && !checksums::path(home).exists() {
            let names = self.small.iter().map(|(name, ..)| name).chain(self.shards.iter().map(|(name, ..)| name));
            self.install.found.extend(names.filter(|name| home.join(name).exists()).cloned());
        }
        // An install that works goes on working while it is mended or filled.
        if !Install::load(home)?.is_some_and(|before| before.complete) {
            self.install.save(home)?;
        }
        for folder in &self.folders {
            self.has_lost_sums |= checksums::mend(folder, &self.config)?;
        }
        checksums::claim(home, &self.config)?;
        self.folders[1..].iter().try_for_each(|folder| checksums::claim_drive(folder, &self.config))?;
        for (name, file, content) in &mut self.small {
            let content = content.take().map_or_else(|| small_file(repo, name, file), Ok)?;
            files::write(&home.join(&*name), &[&content])?;
            self.install.files.insert(
                name.clone(),
                Published { size: file.size, sha256: Some(hex::encode(Sha256::digest(content))) },
            );
        }
        let save_header = |(name, file, _): &(String, Published, usize)| {
            if !self.is_repair && saved_header(home, name).exists() {
                return Ok(());
            }
            let length = repo.bytes(name, file.size, 0..file.size.min(8))?.try_into().map(u64::from_le_bytes).ok();
            let length = length.filter(|&length| length <= MAX_HEADER_BYTES && 8 + length <= file.size);
            let length = length.ok_or_else(|| repo.complain(name, "it is not a safetensors file"))?;
            files::write(&saved_header(home, name), &[repo.bytes(name, file.size, 0..8 + length)?])
        };
        files::in_parallel(&self.shards, SURVEYORS, save_header)?;
        let store = Store::with_install(home, &self.folders[1..], None, Some(self.install.clone()))?;
        store.remove_unfinished();
        store.remember(0..store.drives.len()).map(|()| store)
    }

    /// The bytes that [`fill`](Self::fill) reports in all.
    pub fn total(&self, catalog: &Catalog) -> u64 {
        match self.install.streams {
            true => catalog.pieces.iter().filter(|piece| !piece.is_expert()).map(|piece| piece.len()).sum(),
            false => self.shards.iter().map(|(_, file, _)| file.size).sum(),
        }
    }

    pub fn fill(self, catalog: &Catalog, workers: usize, progress: Progress) -> Result<()> {
        let (home, install) = (&self.folders[0], Mutex::new(self.install.clone()));
        let is_in_use = Install::load(home)?.is_some_and(|before| before.complete);
        let fetch_shard = |(name, file, folder): &(String, Published, usize)| {
            let target = shard::Target {
                repo: &self.repo,
                catalog,
                name,
                file,
                folder: &self.folders[*folder],
                is_ours: *folder == 0 || self.install.files.contains_key(name),
            };
            if self.install.files.get(name) == Some(file) && !self.rereads() && target.present() == file.size {
                progress(file.size);
                return Ok(());
            }
            let was_there = !target.is_ours && target.present() > 0;
            target.fetch(home, progress)?;
            let mut install = install.lock().unwrap_or_else(PoisonError::into_inner);
            install.found.extend(was_there.then(|| name.clone()));
            install.files.insert(name.clone(), file.clone());
            // A top-up is recorded only at its end, so that one which is cut short is still known for one.
            if self.is_top_up {
                return Ok(());
            }
            Install { complete: is_in_use, streams: is_in_use && !self.is_repair, ..install.clone() }.save(home)
        };
        if !self.install.streams {
            files::in_parallel(&self.shards, workers, fetch_shard)?;
        }
        let accesses = catalog.accesses();
        let settle = |&piece: &usize| self.settle_loose(catalog, piece, &accesses, progress);
        files::in_parallel(&Vec::from_iter(0..catalog.pieces.len()), workers, settle)?;
        Install { complete: true, ..install.into_inner().unwrap_or_else(PoisonError::into_inner) }.save(home)?;

        // What a streaming install had fetched is in the shards now.
        let was_streaming = is_in_use && !self.is_repair && !self.is_top_up && !self.install.streams;
        if was_streaming && self.adds_a_drive && records::is_being_read(home) {
            tracing::warn!(
                "a running deltafin doesn't know the new drive, so what was streamed is kept beside the shards; \
                 restart it to use that drive"
            );
            return Ok(());
        }
        for piece in (0..catalog.pieces.len()).filter(|_| was_streaming) {
            std::fs::remove_file(catalog.loose_path(piece, 0)).ok();
        }
        Ok(())
    }

    /// Removes a piece's damaged files, which the hub or the shards replace, and fetches it if it is of a streamed trunk.
    fn settle_loose(
        &self,
        catalog: &Catalog,
        piece: usize,
        accesses: &[crate::read::Access],
        progress: Progress,
    ) -> Result<()> {
        let about = &catalog.pieces[piece];
        let mut is_there = false;
        for copy in each_copy(catalog.whole_copies(piece)).filter(|&copy| copy == loose_copy(drive_of(copy))) {
            let drive = &catalog.store.drives[drive_of(copy)];
            match self.rereads().then(|| catalog.read_copy(piece, copy, &accesses[drive_of(copy)], &mut |_| Ok(()))) {
                Some(Err(error)) if drive.is_ours => {
                    tracing::warn!("{error}. Removing it");
                    let path = catalog.loose_path(piece, drive_of(copy));
                    std::fs::remove_file(&path).map_err(StorageError::unwritable(&path))?;
                }
                Some(Ok(sums)) if self.install.streams && about.sums.get().is_none() => {
                    checksums::append(&self.folders[0], [(&*about.name, &*sums)])?;
                    is_there = true;
                }
                checked => is_there |= checked.is_none_or(|checked| checked.is_ok()),
            }
        }
        // It may be the checksum that was damaged, and it would then refuse what is fetched in its place too.
        if self.install.streams && !is_there && about.sums.get().is_some() {
            self.folders.iter().try_for_each(|folder| checksums::append(folder, [(&*about.name, &[][..])]))?;
        }
        if !self.install.streams || !matches!(about.kind, Kind::Tensor | Kind::Table { .. }) {
            return Ok(());
        }
        if is_there {
            progress(about.len());
            return Ok(());
        }
        let (span, mut summer) = (about.spans[0], Summer::new(catalog, piece));
        let shard = &catalog.shards[span.shard];
        catalog.keep(piece, catalog.drive_for(piece)?, |path| {
            let written = files::write_with(path, |file| {
                self.repo.read_patiently(&shard.name, shard.len, span.offset..span.end(), &mut |bytes| {
                    progress(bytes.len() as u64);
                    summer.feed(bytes, None)?;
                    file.write_all(bytes).map_err(StorageError::unwritable(path))
                })
            });
            written.map(|()| summer.sums.into())
        })
    }
}
