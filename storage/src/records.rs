//! What is remembered of a model, as JSON in a folder's `.deltafin/`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::config::read_json_text;
use crate::{Result, StorageError, files};

const FORMAT_VERSION: u64 = 1;
const MAX_RECORD_BYTES: u64 = 256 << 20;

pub fn path(folder: &Path, name: &str) -> PathBuf {
    folder.join(".deltafin").join(name)
}

/// Held by whoever installs or places a model, until it is dropped or the process ends.
pub fn lock(folder: &Path) -> Result<File> {
    let path = path(folder, "lock");
    files::make_folder(path.parent().unwrap_or(folder))?;
    let file = File::create(&path).map_err(StorageError::unwritable(&path))?;
    match file.try_lock() {
        Err(std::fs::TryLockError::WouldBlock) => {
            Err(StorageError::file(folder, "is being changed by another deltafin; wait for it to end"))
        }
        _ => Ok(file),
    }
}

/// Held by whoever reads an install. A file system without locks gives none.
pub fn lock_to_read(folder: &Path) -> Option<File> {
    File::open(path(folder, "")).ok().filter(|records| records.try_lock_shared().is_ok())
}

/// Whether anyone holds that.
pub fn is_being_read(folder: &Path) -> bool {
    let is_held = |records: File| matches!(records.try_lock(), Err(std::fs::TryLockError::WouldBlock));
    File::open(path(folder, "")).is_ok_and(is_held)
}

pub trait Record: Serialize + DeserializeOwned {
    const NAME: &str;

    fn load(folder: &Path) -> Result<Option<Self>> {
        let path = path(folder, Self::NAME);
        let text = match read_json_text(&path, MAX_RECORD_BYTES) {
            Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => return Ok(None),
            other => other.map_err(StorageError::unreadable(&path))?,
        };
        let damaged = |cause| {
            StorageError::file(&path, format_args!("is damaged: {cause}; delete it, and run again what wrote it"))
        };
        let value: serde_json::Value = serde_json::from_str(&text).map_err(damaged)?;
        if value["version"] != FORMAT_VERSION {
            return Err(StorageError::file(
                &path,
                format_args!("has format {}, which this release can't read; upgrade", value["version"]),
            ));
        }
        serde_json::from_value(value).map_err(damaged)
    }

    fn save(&self, folder: &Path) -> Result<()> {
        let path = path(folder, Self::NAME);
        let mut value = serde_json::to_value(self).map_err(|cause| StorageError::unwritable(&path)(cause.into()))?;
        value["version"] = FORMAT_VERSION.into();
        files::write(&path, &[value.to_string()])
    }
}

/// What `setup` fetched, or is fetching.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Install {
    pub repo: String,
    pub revision: String,
    /// Whether experts are fetched as they are needed.
    pub streams: bool,
    pub complete: bool,
    /// Those that have arrived whole.
    pub files: BTreeMap<String, Published>,
    /// Those that a user had put there already, and that are never removed.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub found: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Published {
    pub size: u64,
    pub sha256: Option<String>,
}

impl Record for Install {
    const NAME: &str = "install.json";
}

/// The drives that `setup` or `place` wrote to.
#[derive(Default, Serialize, Deserialize)]
pub struct Remembered {
    pub drives: Vec<PathBuf>,
}

impl Record for Remembered {
    const NAME: &str = "drives.json";
}
