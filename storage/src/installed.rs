//! What `setup` and `place` have put on the drives for one model: for listing it, serving it to others, and removing it.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use crate::records::{self, Install, Record, Remembered};
use crate::setup::SMALL_FILES;
use crate::store::{is_expert, is_mounted};
use crate::{Result, StorageError, checksums, files, hub, macos};

pub struct Installed {
    install: Install,
    /// Those that are there, the model's own folder first.
    folders: Vec<PathBuf>,
    absent: Vec<PathBuf>,
    /// The drives of other installs.
    shared: Vec<PathBuf>,
}

/// A file as the hub gave it.
#[non_exhaustive]
pub struct InstalledFile {
    pub path: PathBuf,
    pub sha256: Option<String>,
}

/// Our files in one folder.
#[non_exhaustive]
pub struct Holding {
    pub folder: PathBuf,
    pub files: Vec<PathBuf>,
    pub bytes: u64,
}

impl Installed {
    /// `None` if `setup` has not been there.
    pub fn open(folder: &Path) -> Result<Option<Self>> {
        let Some(install) = Install::load(folder)? else { return Ok(None) };
        let drives = Remembered::load(folder)?.unwrap_or_default().drives;
        let (present, absent): (Vec<_>, _) = drives.into_iter().partition(|drive| is_mounted(drive));
        Ok(Some(Self { install, folders: [vec![folder.into()], present].concat(), absent, shared: Vec::new() }))
    }

    /// A model with the same config may use a drive too. Only this one's shards are then its own there.
    pub fn share_drives_with(&mut self, other: &Self) {
        self.shared.extend_from_slice(&other.folders);
    }

    /// A drive may also have been emptied since, and given to another model.
    fn owns(&self, folder: &PathBuf) -> Result<bool> {
        let home = &self.folders[0];
        Ok(folder == home || !self.shared.contains(folder) && checksums::are_of_one_model(home, folder)?)
    }

    /// Refuses if a running program has the model open.
    pub fn check_unused(&self) -> Result<()> {
        match records::is_being_read(&self.folders[0]) {
            true => Err(StorageError::file(&self.folders[0], "is in use by a running deltafin; stop that first")),
            false => Ok(()),
        }
    }

    pub fn revision(&self) -> &str {
        &self.install.revision
    }

    /// Whether `setup` has ended.
    pub fn is_finished(&self) -> bool {
        self.install.complete
    }

    pub fn streams(&self) -> bool {
        self.install.streams
    }

    /// Its drives that are not connected.
    pub fn absent_drives(&self) -> &[PathBuf] {
        &self.absent
    }

    /// The first copy that has its length.
    pub fn file(&self, name: &str) -> Option<InstalledFile> {
        let published = self.install.files.get(name).filter(|_| hub::is_plain(name))?;
        let is_whole = |path: &PathBuf| path.metadata().is_ok_and(|about| about.len() == published.size);
        let path = self.folders.iter().map(|folder| folder.join(name)).find(is_whole)?;
        Some(InstalledFile { path, sha256: published.sha256.clone() })
    }

    /// Those that had arrived, and that no drive has whole now.
    pub fn lost_files(&self) -> Vec<&str> {
        self.install.files.keys().map(String::as_str).filter(|name| self.file(name).is_none()).collect()
    }

    /// How many experts have a file of their own.
    pub fn loose_experts(&self) -> usize {
        let names = self.folders.iter().flat_map(|folder| files::names(folder));
        BTreeSet::from_iter(names.filter(|name| is_expert(name))).len()
    }

    /// What we wrote, and nothing that a user did.
    pub fn holdings(&self) -> Result<Vec<Holding>> {
        let home = &self.folders[0];
        let headers = files::names(&records::path(home, "headers"));
        let shards = BTreeSet::from_iter(headers.filter_map(|name| name.strip_suffix(".header").map(String::from)));
        let mut holdings = Vec::new();
        for folder in &self.folders {
            let mut paths = Vec::new();
            if self.owns(folder)? {
                let loose = checksums::names(folder)?.into_iter().filter(|name| hub::is_plain(name));
                paths.extend(loose.map(|name| folder.join(if is_expert(&name) { "" } else { "tensors" }).join(name)));
                paths.extend(shards.iter().map(|name| folder.join(format!("{name}.partial"))));
                let small = SMALL_FILES.iter().filter(|&&name| folder == home && !self.install.found.contains(name));
                paths.extend(small.map(|name| folder.join(name)));
            }
            if folder == home || checksums::are_of_one_model(home, folder)? {
                let ours = shards.iter().filter(|name| self.was_fetched_to(name, folder));
                paths.extend(ours.map(|name| folder.join(name)));
            }
            paths.retain(|path| path.is_file());
            let bytes = paths.iter().flat_map(|path| path.metadata()).map(|about| about.len()).sum();
            holdings.push(Holding { folder: folder.clone(), files: paths, bytes });
        }
        Ok(holdings)
    }

    /// `setup` fetches a shard once, so any later drive's copy is the user's. So is all of a drive with its own config,
    /// and a drive's shard that `setup` refused or never reached.
    fn was_fetched_to(&self, shard: &str, folder: &Path) -> bool {
        let first = self.folders.iter().find(|folder| folder.join(shard).exists());
        let is_users = folder != self.folders[0]
            && (folder.join("config.json").exists() || !self.install.files.contains_key(shard));
        first.is_some_and(|first| first == folder) && !is_users && !self.install.found.contains(shard)
    }

    /// Removes the [holdings](Self::holdings) and our records. If it is cut short, it can be run again.
    pub fn remove(self) -> Result<()> {
        let home = &self.folders[0];
        let _lock = records::lock(home)?;
        self.check_unused()?;
        let holdings = self.holdings()?;
        // Once our copies are gone, a user's would be the first.
        let is_ours = |name: &&String| holdings.iter().any(|held| held.files.contains(&held.folder.join(name)));
        let others = self.install.files.keys().filter(|name| !is_ours(name)).cloned();
        Install { complete: false, found: others.chain(self.install.found.clone()).collect(), ..self.install.clone() }
            .save(home)?;

        // The model's own folder goes last, as it has the records.
        for Holding { folder, files, .. } in holdings.iter().rev() {
            files.iter().try_for_each(|path| fs::remove_file(path).map_err(StorageError::unwritable(path)))?;
            if !self.owns(folder)? {
                continue;
            }
            let tensors = folder.join("tensors");
            [folder, &tensors].into_iter().for_each(|folder| files::remove_unfinished(folder));
            fs::remove_dir(tensors).ok();
            let records = records::path(folder, "");
            fs::remove_dir_all(&records).map_err(StorageError::unwritable(&records))?;
        }
        // These stay if a user has put anything in them.
        macos::remove_empty_folder(home);
        home.parent().map(fs::remove_dir);
        Ok(())
    }
}
