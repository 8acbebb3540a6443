//! A drive's checksums: after a heading, lines of a name, the CRC-32 of each of its runs, and a full stop.
//!
//! Lines are only ever appended, each with one write, so processes can share the file and a kill tears at most one line.
//! A folder that has the file is one that we may write to.

use std::collections::HashMap;
use std::fmt::Write as _;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use crate::config::read_json_text;
use crate::{Config, Result, StorageError, files, records};

const MAX_FILE_BYTES: u64 = 1 << 30;

pub type Sums = HashMap<Box<str>, Box<[u32]>>;

pub fn path(drive: &Path) -> PathBuf {
    records::path(drive, "checksums")
}

fn heading(config: &Config) -> String {
    format!("deltafin checksums 1 for config {}", config.hash())
}

/// Makes a folder one of this model's drives.
pub fn claim(drive: &Path, config: &Config) -> Result<()> {
    files::make_folder(drive)?;
    if path(drive).exists() {
        load(drive, config, &mut Sums::new())
    } else {
        files::write(&path(drive), &[heading(config) + "\n"])
    }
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

/// Adds a drive's checksums to those of the drives before it, with which they must agree.
pub fn load(drive: &Path, config: &Config, all: &mut Sums) -> Result<()> {
    let path = path(drive);
    let text = match read_json_text(&path, MAX_FILE_BYTES) {
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => return Ok(()),
        other => other.map_err(StorageError::unreadable(&path))?,
    };
    let foreign = || {
        StorageError::file(
            drive,
            "was filled for another model or config.json; give each model a folder of its own, or delete this one",
        )
    };
    let mut lines = text.lines();
    if lines.next() != Some(&heading(config)) {
        return Err(foreign());
    }
    let parse = |line: &str| {
        let mut words = line.strip_suffix(" .")?.split(' ');
        Some((words.next()?.into(), words.map(|sum| u32::from_str_radix(sum, 16).ok()).collect::<Option<_>>()?))
    };
    for (name, sums) in lines.filter_map(parse).collect::<Sums>() {
        if *all.entry(name).or_insert_with(|| sums.clone()) != sums {
            return Err(foreign());
        }
    }
    Ok(())
}
