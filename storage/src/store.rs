//! A model's folders.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::records::{self, Install, Record, Remembered};
use crate::{Config, Result, StorageError, checksums, files, legacy};

/// Each has two bits of a `u32` of copies.
pub const MAX_DRIVES: usize = 16;

/// A folder that may hold shards, and files of single experts and single tensors.
#[derive(Clone)]
pub struct Drive {
    pub path: PathBuf,
    pub experts: PathBuf,
    pub tensors: PathBuf,
    /// Whether we may write to it.
    pub is_ours: bool,
    /// In bytes a second, if the user gave it.
    pub speed: Option<f64>,
}

impl Drive {
    pub fn new(path: PathBuf) -> Self {
        let (experts, tensors) = legacy::loose_folders(&path).unwrap_or_else(|| (path.clone(), path.join("tensors")));
        Self { is_ours: checksums::path(&path).exists(), path, experts, tensors, speed: None }
    }

    pub fn is_there(&self) -> bool {
        is_mounted(&self.path)
    }
}

/// A drive that isn't mounted leaves no folder, or an empty one.
pub fn is_mounted(folder: &Path) -> bool {
    files::names(folder).any(|name| name == ".deltafin" || !name.starts_with('.') && name != "lost+found")
}

/// K3 and K3.1 name and shape their shards and experts alike, so only this keeps one's files from the other.
pub fn refuse_the_other_kimi(drive: &Path, config: &Config) -> Result<()> {
    let kind =
        |config: &Config| ["kimi_k3", "kimi_k31"].iter().position(|&kind| config.text("model_type").ok() == Some(kind));
    let Some(ours) = kind(config) else { return Ok(()) };
    // Loose files without our record are the earlier engine's, which ran only K3.
    let is_earlier =
        || !checksums::path(drive).exists() && (legacy::loose_folders(drive).is_some() || has_experts(drive));
    match Config::open(drive).ok().as_ref().and_then(kind).or_else(|| is_earlier().then_some(0)) {
        Some(theirs) if theirs != ours => {
            let [theirs, ours] = [theirs, ours].map(|kind| ["Kimi K3", "Kimi K3.1"][kind]);
            Err(StorageError::file(
                drive,
                format_args!("holds {theirs}, not {ours}; give each model a folder of its own"),
            ))
        }
        _ => Ok(()),
    }
}

/// Goes by a file's name.
pub fn is_expert(name: &str) -> bool {
    name.starts_with('L') && name.ends_with(".bin")
}

pub fn has_experts(folder: &Path) -> bool {
    files::names(folder).any(|name| is_expert(&name))
}

#[derive(Clone)]
pub struct Store {
    pub config: Config,
    /// The folder of the config and the tokenizer.
    pub meta: PathBuf,
    /// The model's own folder first.
    pub(crate) drives: Vec<Drive>,
    /// The drive for our records: an install's own folder, or one under the model root for a folder of the user's.
    pub(crate) own: Option<usize>,
    pub(crate) install: Option<Install>,
    pub(crate) is_legacy: bool,
    /// Drives that are remembered, and not there.
    absent: Vec<PathBuf>,
    /// Keeps `remove` away.
    _reading: Option<Arc<File>>,
}

impl Store {
    /// A folder by itself, of which nothing is remembered.
    pub fn alone(folder: &Path) -> Result<Self> {
        Self::open(folder, &[], None)
    }

    pub fn open(folder: &Path, drives: &[PathBuf], root: Option<&Path>) -> Result<Self> {
        match Install::load(folder)? {
            Some(install) if !install.complete => {
                let mode = if install.streams { "stream" } else { "full" };
                Err(StorageError::file(
                    folder,
                    format_args!(
                        "is only partly installed; `deltafin setup --{mode} --model {}` goes on",
                        install.repo
                    ),
                ))
            }
            install => {
                let _reading = install.as_ref().and_then(|_| records::lock_to_read(folder)).map(Arc::new);
                Ok(Self { _reading, ..Self::with_install(folder, drives, root, install)? })
            }
        }
    }

    pub(crate) fn with_install(
        folder: &Path,
        drives: &[PathBuf],
        root: Option<&Path>,
        install: Option<Install>,
    ) -> Result<Self> {
        let (meta, is_legacy) = (Self::meta_of(folder), Self::is_earlier_install(folder));
        let (config, own) = (Config::open(&meta)?, install.is_some().then_some(0));
        let mut store = Self {
            config,
            meta,
            drives: vec![Drive::new(folder.into())],
            own,
            install,
            is_legacy,
            absent: Vec::new(),
            _reading: None,
        };
        for drive in drives {
            std::fs::read_dir(drive)
                .map_err(|cause| StorageError::file(drive, format_args!("can't be used as a --drive: {cause}")))?;
            store.add(drive, None)?;
        }
        let adopted = root.filter(|_| own.is_none()).map(|root| adopted_folder(root, folder));
        let remembered = Remembered::load(adopted.as_deref().unwrap_or(folder))?.unwrap_or_default();
        let named = if is_legacy { legacy::drives_in_environment(&mut store.drives[0]) } else { Vec::new() };
        let is_given = |drive: &Path| drives.iter().any(|given| given.canonicalize().is_ok_and(|given| given == drive));
        let remembered =
            remembered.drives.into_iter().map(|drive| (is_mounted(&drive) || is_given(&drive), drive, None));
        for (is_there, drive, speed) in
            remembered.chain(named.into_iter().map(|(drive, speed)| (drive.is_dir(), drive, speed)))
        {
            if is_there {
                store.add(&drive, speed)?;
            } else {
                tracing::warn!("the drive {} is not there; going on without it", drive.display());
                store.absent.push(drive);
            }
        }
        if let Some(adopted) = adopted {
            store.own = Some(store.drives.len());
            store.drives.push(Drive::new(adopted));
        }
        Ok(store)
    }

    fn add(&mut self, path: &Path, speed: Option<f64>) -> Result<()> {
        let resolved = path.canonicalize().map_err(StorageError::unreadable(path))?;
        if self.drives.iter().any(|known| known.path.canonicalize().is_ok_and(|known| known == resolved)) {
            return Ok(());
        }
        if self.drives.len() + 1 == MAX_DRIVES {
            return Err(StorageError::file(
                path,
                format_args!("is one drive too many: the limit is {}", MAX_DRIVES - 1),
            ));
        }
        refuse_the_other_kimi(path, &self.config)?;
        self.drives.push(Drive { speed, ..Drive::new(path.into()) });
        Ok(())
    }

    /// For a tensor that no drive has.
    pub(crate) fn blame_an_absent_drive(&self, tensor: &str) -> Option<StorageError> {
        let drives = Vec::from_iter(self.absent.iter().map(|drive| drive.display().to_string()));
        (!drives.is_empty()).then(|| {
            StorageError::Refused(format!(
                "tensor `{tensor}` is on none of the drives that are there, and {} is missing or empty; connect or mount it",
                drives.join(" or ")
            ))
        })
    }

    /// What writers that were killed have left in our folders.
    pub(crate) fn remove_unfinished(&self) {
        let ours = self.drives.iter().enumerate().filter(|&(index, drive)| drive.is_ours || self.own == Some(index));
        for (_, Drive { path, experts, tensors, .. }) in ours {
            let records = [records::path(path, ""), records::path(path, "headers")];
            [experts, tensors].into_iter().chain(&records).for_each(|folder| files::remove_unfinished(folder));
        }
    }

    /// Whether the folder was filled by the earlier Deltafin engine. It is never written to.
    pub fn is_earlier_install(folder: &Path) -> bool {
        folder.join(legacy::META).is_dir()
    }

    /// Whether a model is there, and not in the middle of being installed.
    pub fn is_ready(folder: &Path) -> bool {
        Self::meta_of(folder).join("config.json").exists()
            && !matches!(Install::load(folder), Ok(Some(Install { complete: false, .. })))
    }

    /// Whether `setup` has put a model there, or begun to, whose experts are fetched as they are needed.
    pub fn is_streaming_install(folder: &Path) -> bool {
        matches!(Install::load(folder), Ok(Some(Install { streams: true, .. })))
    }

    pub fn meta_of(folder: &Path) -> PathBuf {
        if Self::is_earlier_install(folder) { folder.join(legacy::META) } else { folder.into() }
    }

    /// The one that says how the model wants its images, if any does.
    pub fn preprocessor_folder(&self) -> Option<&Path> {
        [&*self.meta].into_iter().chain(self.records()).find(|folder| folder.join(crate::setup::PREPROCESSOR).exists())
    }

    /// The `K3_*` variables that are set and mean nothing to this engine.
    pub fn unused_variables(&self) -> Vec<String> {
        legacy::unused_variables(self.is_legacy)
    }

    /// The drives that the user knows of.
    pub fn folders(&self) -> Vec<&Path> {
        self.drives[..self.shown()].iter().map(|drive| &*drive.path).collect()
    }

    pub(crate) fn shown(&self) -> usize {
        self.own.filter(|&own| own > 0).unwrap_or(self.drives.len())
    }

    pub(crate) fn records(&self) -> Option<&Path> {
        self.own.map(|own| &*self.drives[own].path)
    }

    /// The drive of our records, ready to be written to.
    pub(crate) fn claim_own(&self) -> Result<usize> {
        let own = self
            .own
            .ok_or_else(|| StorageError::Refused("there is no model root to write to: give --model-root".into()))?;
        checksums::claim(&self.drives[own].path, &self.config).map(|()| own)
    }

    /// Adds drives to those that are opened with the model.
    pub(crate) fn remember(&self, drives: impl IntoIterator<Item = usize>) -> Result<()> {
        let own = &self.drives[self.claim_own()?].path;
        let mut remembered = Remembered::load(own)?.unwrap_or_default();
        for path in drives.into_iter().filter(|&drive| drive > 0).map(|drive| &self.drives[drive].path) {
            let resolved = path.canonicalize().map_err(StorageError::unreadable(path))?;
            remembered.drives.extend(Some(resolved).filter(|drive| !remembered.drives.contains(drive)));
        }
        remembered.save(own)
    }
}

fn adopted_folder(root: &Path, folder: &Path) -> PathBuf {
    let resolved = folder.canonicalize().unwrap_or_else(|_| folder.into());
    root.join("adopted").join(&blake3::hash(resolved.as_os_str().as_encoded_bytes()).to_hex()[..16])
}
