//! A drive's checksums: after a heading, lines of a name, the CRC-32 of each of its runs, and a full stop.
//!
//! Lines are only ever appended, each with one write, so processes can share the file and a kill tears at most one line.
//! A name's last line counts, and one without sums withdraws them. A folder that has the file is one that we may write to.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Write as _;
use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use crate::{Config, Result, StorageError, files, macos, records};

const MAX_FILE_BYTES: u64 = 1 << 30;

pub type Sums = HashMap<Box<str>, Box<[u32]>>;

pub fn path(drive: &Path) -> PathBuf {
    records::path(drive, "checksums")
}

const HEADING: &str = "deltafin checksums 1 for config ";
/// Between two drives, so many are damaged lines. More mean other weights.
const MOST_DISAGREEMENTS: usize = 2;

fn heading(config: &Config) -> String {
    format!("{HEADING}{}", config.hash())
}

/// `None` if there is no such file. A damaged byte costs only its line.
fn read(drive: &Path) -> Result<Option<String>> {
    let path = path(drive);
    let mut bytes = Vec::new();
    match File::open(&path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)) {
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        Err(cause) => Err(StorageError::unreadable(&path)(cause)),
        Ok(_) => Ok(Some(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').into())),
    }
}

/// Whether a file's heading is whole, and another config's.
fn is_foreign(text: &str, config: &Config) -> bool {
    let ours = heading(config);
    let theirs = text.lines().next().unwrap_or_default();
    let differences = theirs.bytes().zip(ours.bytes()).filter(|(a, b)| a != b).count();
    theirs.starts_with(HEADING) && theirs.len() == ours.len() && differences > MOST_DISAGREEMENTS
}

/// Makes a folder one of this model's drives.
pub fn claim(drive: &Path, config: &Config) -> Result<()> {
    files::make_folder(drive)?;
    if path(drive).exists() {
        return load(drive, config, &mut Sums::new());
    }
    files::write(&path(drive), &[heading(config) + "\n"])
}

/// The same for a folder that a user has named.
pub fn claim_drive(drive: &Path, config: &Config) -> Result<()> {
    let is_new = !path(drive).exists();
    claim(drive, config)?;
    if is_new {
        macos::leave_unindexed(drive, false);
    }
    Ok(())
}

/// Gives a file whose heading is damaged a new one, and says whether it had to.
pub fn mend(drive: &Path, config: &Config) -> Result<bool> {
    let is_damaged = |text: &String| text.lines().next() != Some(&heading(config)) && !is_foreign(text, config);
    let Some(text) = read(drive)?.filter(is_damaged) else { return Ok(false) };
    files::write(&path(drive), &[heading(config) + "\n", text]).map(|()| true)
}

pub fn append<'a>(drive: &Path, entries: impl IntoIterator<Item = (&'a str, &'a [u32])>) -> Result<()> {
    let (path, mut lines) = (path(drive), String::new());
    for (name, sums) in entries {
        let sums = sums
            .iter()
            .fold(String::new(), |mut text, sum| write!(text, " {sum:08x}").map(|()| text).unwrap_or_default());
        lines += &format!("\n{name}{sums} .");
    }
    File::options()
        .append(true)
        .open(&path)
        .and_then(|mut file| file.write_all(lines.as_bytes()))
        .map_err(StorageError::unwritable(&path))
}

/// All that a drive has ever had a checksum of.
pub fn names(drive: &Path) -> Result<BTreeSet<String>> {
    let text = read(drive)?.unwrap_or_default();
    Ok(text.lines().filter_map(|line| line.strip_suffix(" .")?.split(' ').next()).map(String::from).collect())
}

pub fn are_of_one_model(one: &Path, other: &Path) -> Result<bool> {
    let heading = |drive| read(drive).map(|text| text.and_then(|text| text.lines().next().map(String::from)));
    Ok(heading(one)?.zip(heading(other)?).is_some_and(|(one, other)| one == other))
}

/// Adds a drive's checksums to those of the drives before it, which count where they disagree.
pub fn load(drive: &Path, config: &Config, all: &mut Sums) -> Result<()> {
    let Some(text) = read(drive)? else { return Ok(()) };
    let foreign = || {
        StorageError::file(
            drive,
            "was filled for another model or config.json; give each model a folder of its own, or empty this one if that model is gone",
        )
    };
    let mut lines = text.lines();
    if is_foreign(&text, config) {
        return Err(foreign());
    }
    if lines.next() != Some(&heading(config)) {
        return Err(StorageError::file(
            &path(drive),
            "is damaged, though the weights may well be sound. `deltafin setup` mends an install's; for a model \
             folder of your own, delete this file and the copies on its drive, and run `deltafin place` again",
        ));
    }
    let parse = |line: &str| {
        let mut words = line.strip_suffix(" .")?.split(' ');
        Some((words.next()?.into(), words.map(|sum| u32::from_str_radix(sum, 16).ok()).collect::<Option<_>>()?))
    };
    let mut disagreements = 0;
    for (name, sums) in lines.filter_map(parse).collect::<Sums>().into_iter().filter(|(_, sums)| !sums.is_empty()) {
        disagreements += usize::from(*all.entry(name).or_insert_with(|| sums.clone()) != sums);
    }
    if disagreements > MOST_DISAGREEMENTS { Err(foreign()) } else { Ok(()) }
}
