use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::Result;

const MAX_INPUT_MIB: u64 = 128;

/// `name` is what a failure calls the source.
pub fn read_bytes(source: impl Read, name: &str) -> Result<Vec<u8>> {
    let limit = MAX_INPUT_MIB << 20;
    let mut bytes = Vec::new();
    let length =
        source.take(limit + 1).read_to_end(&mut bytes).map_err(|error| format!("cannot read {name}: {error}"))?;
    if length as u64 > limit {
        return Err(format!("{name} is larger than the limit of {MAX_INPUT_MIB} MiB").into());
    }
    Ok(bytes)
}

pub fn open(path: &Path) -> Result<File> {
    Ok(File::open(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?)
}

/// Reads UTF-8 text and drops its byte-order mark.
pub fn read_text(source: impl Read, name: &str) -> Result<String> {
    let bytes = read_bytes(source, name)?;
    let mut text = String::from_utf8(bytes).map_err(|error| format!("{name} must be saved as UTF-8: {error}"))?;
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(text)
}
