//! Writing files that appear whole or not at all, and working through many.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use tempfile::NamedTempFile;

use crate::{Result, StorageError};

/// Starts the names of files that are being written, or whose writer was killed. A writer holds its file's lock.
const UNFINISHED: &str = ".unfinished-";

pub fn make_folder(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).map_err(StorageError::unwritable(folder))
}

pub fn unfinished_in(folder: &Path) -> io::Result<NamedTempFile> {
    let file =
        tempfile::Builder::new().prefix(UNFINISHED).permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
    // Where there are no locks, nothing is taken for abandoned either.
    file.as_file().lock().ok();
    Ok(file)
}

pub fn write_with(path: &Path, body: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    let failed = StorageError::unwritable(path);
    make_folder(folder)?;
    let file = unfinished_in(folder).map_err(&failed)?;
    let mut writer = BufWriter::new(file.as_file());
    body(&mut writer)?;
    writer.into_inner().map_err(io::Error::from).and_then(File::sync_data).map_err(&failed)?;
    file.persist(path).map(drop).map_err(|error| failed(error.error))
}

pub fn write(path: &Path, parts: &[impl AsRef<[u8]>]) -> Result<()> {
    write_with(path, |file| {
        parts.iter().try_for_each(|part| file.write_all(part.as_ref())).map_err(StorageError::unwritable(path))
    })
}

/// Writes a file that appears whole or not at all, and clears its folder of what killed writers have left.
pub fn write_whole(path: &Path, parts: &[impl AsRef<[u8]>]) -> Result<()> {
    path.parent().inspect(|folder| remove_unfinished(folder));
    write(path, parts)
}

/// The names in a folder; none if it can't be listed.
pub fn names(folder: &Path) -> impl Iterator<Item = String> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|entry| entry.file_name().into_string().ok())
}

pub fn remove_unfinished(folder: &Path) {
    for path in names(folder).filter(|name| name.starts_with(UNFINISHED)).map(|name| folder.join(name)) {
        if path.is_file() && File::open(&path).is_ok_and(|file| file.try_lock().is_ok()) {
            fs::remove_file(path).ok();
        }
    }
}

/// The folder itself or, if it is yet to be made, the one that it will be in.
pub fn nearest_existing(folder: &Path) -> &Path {
    folder.ancestors().find(|folder| folder.exists()).unwrap_or(Path::new("."))
}

/// The file system that holds a folder or will, and the bytes free on it.
pub fn free_space(folder: &Path) -> Result<(u64, u64)> {
    let folder = nearest_existing(folder);
    let space = rustix::fs::statvfs(folder).map_err(io::Error::from).map_err(StorageError::unreadable(folder))?;
    Ok((
        folder.metadata().map_err(StorageError::unreadable(folder))?.dev(),
        space.f_bavail.saturating_mul(space.f_frsize),
    ))
}

/// The results in the items' order. No item is begun after one has failed.
pub fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    workers: usize,
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let next = AtomicUsize::new(0);
    let worker = || {
        let indexes =
            std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|&index| index < items.len());
        let done = indexes
            .map(|index| (index, work(&items[index]).inspect_err(|_| next.store(items.len(), Ordering::Relaxed))));
        done.collect::<Vec<_>>()
    };
    let mut results = std::thread::scope(|scope| {
        let others: Vec<_> = (1..workers.min(items.len()))
            .flat_map(|_| std::thread::Builder::new().spawn_scoped(scope, worker))
            .collect();
        let mut results = worker();
        for other in others {
            results.extend(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        results
    });
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
