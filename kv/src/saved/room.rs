//! Making room in the folder of saved state, within its budget and within what the disk can spare.

use std::collections::HashSet;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::eviction::{self, Contents, MOST_PREFIXES, PageId, SavedFile};
use super::files::{self, UNFINISHED};
use super::keys::Key;

pub const PREFIXES: &str = "prefixes";
pub const PAGES: &str = "pages";
pub const PASSES: &str = "passes";
pub const REPLIES: &str = "replies";
/// For each prefix, its pages.
const LINKS: &str = "links";

/// An unfinished file this old has lost its writer.
const ABANDONED: Duration = Duration::from_secs(600);
/// The disk keeps a tenth of itself free, or this if that is less.
const MOST_MARGIN: u64 = 2 << 30;

pub fn page_id(page: &Key) -> PageId {
    PageId::from_le_bytes(*page.hash.as_bytes().first_chunk().expect("a longer hash")) ^ page.drafter.unwrap_or(0)
}

pub fn write_links(folder: &Path, prefix: &Key, pages: &[PageId]) -> io::Result<()> {
    if pages.is_empty() || folder.join(LINKS).join(prefix.to_string()).exists() {
        return Ok(());
    }
    files::write(&folder.join(LINKS), prefix, [0; 2], |sink| sink.put(pages))
}

fn read_links(folder: &Path, prefix: &Key) -> Option<Vec<PageId>> {
    let path = folder.join(LINKS).join(prefix.to_string());
    match prefix.len / deltafin_kernels::PAGE_ROWS {
        0 => Some(Vec::new()),
        pages => files::read(&path, prefix, |source| source.take(pages)).ok(),
    }
}

/// Files that we didn't name are left alone.
fn list(folder: &Path, kind: &'static str, now: SystemTime) -> io::Result<Vec<(&'static str, Key, u64, Duration)>> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder.join(kind))?;
    let mut found = Vec::new();
    for entry in fs::read_dir(folder.join(kind))?.flatten() {
        let (Ok(name), Ok(about)) = (entry.file_name().into_string(), entry.metadata()) else { continue };
        let idle = now.duration_since(about.modified()?).unwrap_or_default();
        let is_stray = kind == LINKS && idle > ABANDONED && !folder.join(PREFIXES).join(&name).exists();
        if is_stray || name.starts_with(UNFINISHED) && idle > ABANDONED {
            fs::remove_file(entry.path()).ok();
        }
        found.extend(Key::parse(&name).map(|key| (kind, key, about.len(), idle)));
    }
    Ok(found)
}

/// The most that all the files may take, of which `taken` is there now.
fn limit(budget: u64, taken: u64, free: u64, size: u64) -> u64 {
    budget.min(taken.saturating_add(free).saturating_sub(MOST_MARGIN.min(size / 10)))
}

/// For `needed` bytes more. The `spared` pages stay.
pub fn make(folder: &Path, budget: u64, needed: u64, spared: &[PageId]) -> io::Result<()> {
    let now = SystemTime::now();
    list(folder, LINKS, now)?;
    let found = [PREFIXES, PASSES, REPLIES, PAGES].map(|kind| list(folder, kind, now));
    let found = found.into_iter().collect::<io::Result<Vec<_>>>()?.concat();
    let taken: u64 = found.iter().map(|&(_, _, bytes, _)| bytes).sum();
    let disk = rustix::fs::statvfs(folder)?;
    let [free, size] = [disk.f_bavail, disk.f_blocks].map(|blocks| blocks.saturating_mul(disk.f_frsize));
    let staying = HashSet::<&PageId>::from_iter(spared);
    let stays = |(kind, key, ..): &&(&str, Key, u64, Duration)| *kind == PAGES && staying.contains(&page_id(key));
    let least: u64 = found.iter().filter(stays).map(|&(_, _, bytes, _)| bytes).sum();
    // What can't fit even alone must not cost the states that do.
    let room = limit(budget, taken, free, size).checked_sub(needed).filter(|&room| least <= room);
    let room = room.ok_or_else(|| io::Error::new(io::ErrorKind::StorageFull, "the disk is nearly full"))?;
    if taken <= room && found.iter().filter(|(kind, ..)| *kind != PAGES).count() < MOST_PREFIXES {
        return Ok(());
    }
    let describe = |&(kind, key, bytes, idle): &(&str, Key, u64, Duration)| {
        let contents = match kind {
            PAGES => Contents::Page(page_id(&key)),
            PREFIXES => Contents::Prefix(read_links(folder, &key)),
            _ => Contents::Work,
        };
        // A reply's tokens take some bytes each, and cost far more than a prompt's.
        SavedFile { contents, tokens: if kind == REPLIES { bytes as usize } else { key.len }, bytes, idle }
    };
    for index in eviction::choose(&Vec::from_iter(found.iter().map(describe)), room, spared) {
        let (kind, key, ..) = found[index];
        let path = |kind: &str| -> PathBuf { folder.join(kind).join(key.to_string()) };
        fs::remove_file(path(kind)).ok();
        if kind == PREFIXES {
            fs::remove_file(path(LINKS)).ok();
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::saved::keys::Hashes;

    #[test]
    fn what_cannot_fit_beside_its_own_pages_evicts_nothing() {
        let (folder, tokens) = (tempfile::tempdir().unwrap(), [7; 300]);
        let [page, prefix] = [256, 300].map(|len| Hashes::new(&[0; 32], &tokens).key(len, None));
        let paths =
            [(PAGES, page), (PREFIXES, prefix)].map(|(kind, key)| folder.path().join(kind).join(key.to_string()));
        make(folder.path(), 1000, 0, &[]).unwrap();
        paths.iter().for_each(|path| fs::write(path, [0; 400]).unwrap());
        assert!(make(folder.path(), 1000, 601, &[page_id(&page)]).is_err() && paths[1].exists());
        assert!(make(folder.path(), 1000, 600, &[page_id(&page)]).is_ok() && !paths[1].exists());
    }

    #[test]
    fn a_small_disk_keeps_a_tenth_of_itself_and_a_large_one_two_gibibytes() {
        const GIB: u64 = 1 << 30;
        assert_eq!(limit(16 * GIB, 7 * GIB, 0, 10 * GIB), 6 * GIB);
        assert_eq!(limit(16 * GIB, GIB, 5 * GIB, 2000 * GIB), 4 * GIB);
        assert_eq!(limit(16 * GIB, 0, GIB, 2000 * GIB), 0);
        assert_eq!(limit(16 * GIB, 0, 900 * GIB, 2000 * GIB), 16 * GIB);
    }
}
