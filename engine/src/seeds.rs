//! The seeds that we chose for unfinished replies. A retry needs its first attempt's seed to go on from that.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::{Admitted, memo};

const FORMAT_VERSION: u32 = 1;
const MOST_KEPT: usize = 256;
/// Any client's numbers hold these exactly.
const SEEDS: std::ops::Range<u64> = 0..1 << 48;

type Key = [u8; 32];

struct Entry {
    key: Key,
    seed: u64,
    /// Whether a client still waits for it, so that the same request again is no retry.
    is_claimed: bool,
}

pub struct Seeds {
    /// The oldest first.
    entries: Mutex<Vec<Entry>>,
    file: Option<PathBuf>,
}

/// Dropped without [`finish`](Self::finish), it leaves its seed to a retry.
#[non_exhaustive]
pub struct SeedClaim {
    seeds: Arc<Seeds>,
    key: Key,
    seed: u64,
}

impl Seeds {
    /// A file that can't be read holds none.
    pub fn open(state_folder: Option<&Path>) -> Arc<Self> {
        let file = state_folder.map(|folder| folder.join("seeds"));
        let read = |file| postcard::from_bytes::<(u32, Vec<(Key, u64)>)>(&std::fs::read(file).ok()?).ok();
        let stored = file.as_ref().and_then(read).filter(|(version, _)| *version == FORMAT_VERSION);
        let entries = stored.into_iter().flat_map(|(_, seeds)| seeds);
        let entries = entries.map(|(key, seed)| Entry { key, seed, is_claimed: false }).collect();
        Arc::new(Self { entries: Mutex::new(entries), file })
    }

    fn entries(&self) -> MutexGuard<'_, Vec<Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn claim(self: &Arc<Self>, requests: &[Admitted]) -> SeedClaim {
        let mut hasher = blake3::Hasher::new();
        requests.iter().for_each(|Admitted(task)| _ = hasher.update(&memo::key(task)));
        let key = hasher.finalize().into();
        let mut entries = self.entries();
        let left = entries.iter().position(|entry| entry.key == key && !entry.is_claimed);
        let seed = left.map_or_else(|| fastrand::u64(SEEDS), |index| entries.remove(index).seed);
        entries.push(Entry { key, seed, is_claimed: true });
        SeedClaim { seeds: self.clone(), key, seed }
    }

    pub fn save(&self) -> std::io::Result<()> {
        let seeds = Vec::from_iter(self.entries().iter().map(|entry| (entry.key, entry.seed)));
        let Some(file) = self.file.as_ref().filter(|file| !seeds.is_empty() || file.exists()) else { return Ok(()) };
        let mut unfinished = tempfile::NamedTempFile::new_in(file.parent().unwrap_or(file))?;
        unfinished.write_all(&postcard::to_stdvec(&(FORMAT_VERSION, seeds)).map_err(std::io::Error::other)?)?;
        Ok(unfinished.persist(file).map(drop)?)
    }
}

impl SeedClaim {
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// The reply is complete or not wanted, so the same request again gets another seed.
    pub fn finish(self) {
        self.seeds.entries().retain(|entry| (entry.key, entry.seed) != (self.key, self.seed));
    }
}

impl Drop for SeedClaim {
    fn drop(&mut self) {
        let mut entries = self.seeds.entries();
        let own = entries.iter_mut().filter(|entry| (entry.key, entry.seed) == (self.key, self.seed));
        own.for_each(|entry| entry.is_claimed = false);
        if entries.iter().filter(|entry| !entry.is_claimed).count() > MOST_KEPT
            && let Some(oldest) = entries.iter().position(|entry| !entry.is_claimed)
        {
            entries.remove(oldest);
        }
    }
}
