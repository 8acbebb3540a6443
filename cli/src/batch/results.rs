//! The file of results. It is also the record of what is done, so a killed run needs nothing else to resume.

use std::collections::HashSet;
use std::fs::{File, TryLockError};
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::input::BOM;
use crate::Result;

/// How each result starts.
const OPENING: &[u8] = br#"{"id":"batch_req_"#;

#[derive(Serialize)]
pub struct ResultLine {
    pub id: String,
    pub custom_id: Option<String>,
    pub response: Option<Response>,
    pub error: Option<LineError>,
}

#[derive(Serialize)]
pub struct Response {
    pub status_code: u16,
    pub request_id: String,
    pub body: Value,
}

#[derive(Serialize)]
pub struct LineError {
    pub code: &'static str,
    pub message: String,
    pub line: usize,
}

#[derive(Deserialize)]
struct Known {
    id: String,
}

pub struct Results {
    name: String,
    file: File,
    done: HashSet<String>,
}

impl Results {
    /// Locked until it is dropped. A last line that a kill tore is taken away.
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let failed = |error: io::Error| format!("cannot use {name}: {error}");
        let mut file = File::options().read(true).append(true).create(true).open(path).map_err(failed)?;
        if !file.metadata().map_err(failed)?.is_file() {
            return Err(format!("{name} must be a plain file, since a later run reads it to resume").into());
        }
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(format!("another deltafin is writing {name}; wait for it to end").into());
        }
        let mut done = HashSet::new();
        let mut reader = BufReader::new(file.try_clone().map_err(failed)?);
        let mut start = 0;
        for number in 1.. {
            let mut line = Vec::new();
            if reader.read_until(b'\n', &mut line).map_err(failed)? == 0 {
                break;
            }
            let is_ended = line.ends_with(b"\n");
            let text = line.strip_prefix(BOM).unwrap_or(&line).trim_ascii();
            // After a power cut, what was never written may read as zeros.
            let is_ours = text.iter().zip(OPENING).all(|(byte, expected)| byte == expected || *byte == 0);
            match serde_json::from_slice::<Known>(text).ok().filter(|known| known.id.starts_with("batch_req_")) {
                Some(Known { id }) => {
                    done.insert(id);
                    file.write_all(if is_ended { b"" } else { b"\n" }).map_err(failed)?;
                }
                None if text.is_empty() => {}
                None if is_ours && !is_ended => file.set_len(start).map_err(failed)?,
                None => {
                    return Err(
                        format!("line {number} of {name} is not a batch's result; choose another --output").into()
                    );
                }
            }
            start += line.len() as u64;
        }
        Ok(Self { name, file, done })
    }

    pub fn has(&self, id: &str) -> bool {
        self.done.contains(id)
    }

    /// A result can be hours of work, so it is on the disk before this returns.
    pub fn append(&mut self, result: &ResultLine) -> Result<()> {
        let line = serde_json::to_string(result)? + "\n";
        let written = self.file.write_all(line.as_bytes()).and_then(|()| self.file.sync_data());
        Ok(written.map_err(|error| format!("cannot write {}: {error}", self.name))?)
    }
}
