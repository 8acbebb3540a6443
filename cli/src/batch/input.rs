//! Reading a batch's lines, one at a time, however large the file is.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::Result;

const MAX_LINE_BYTES: u64 = 128 << 20;
const MAX_LINES: usize = 10_000_000;
const MAX_ID_BYTES: usize = 4096;
pub const BOM: &[u8] = "\u{feff}".as_bytes();

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields {
    custom_id: String,
    method: Option<String>,
    url: String,
    body: Box<RawValue>,
}

#[derive(Deserialize)]
struct Named {
    custom_id: String,
}

pub struct Request {
    pub url: String,
    pub body: Box<RawValue>,
}

/// Why a line is no request.
pub struct BadLine {
    pub code: &'static str,
    pub message: String,
}

pub struct Line {
    pub number: usize,
    /// Of its result. It follows from the line's `custom_id`, or its text if it has none, so a later run knows it again.
    pub id: String,
    pub custom_id: Option<String>,
    pub request: std::result::Result<Request, BadLine>,
}

pub struct Input {
    name: String,
    file: BufReader<File>,
    number: usize,
    /// How often each `custom_id`, or text without one, has come.
    seen: HashMap<[u8; 16], u32>,
}

impl Input {
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let unreadable = |error: io::Error| format!("cannot read {name}: {error}");
        if !path.metadata().map_err(unreadable)?.is_file() {
            return Err(format!("{name} must be a plain file, since it is read more than once").into());
        }
        let mut file = BufReader::new(File::open(path).map_err(unreadable)?);
        if matches!(file.fill_buf().map_err(unreadable)?, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
            return Err(format!("{name} is UTF-16; it must be saved as UTF-8").into());
        }
        Ok(Self { name, file, number: 0, seen: HashMap::new() })
    }

    /// The next that isn't blank.
    pub fn next_line(&mut self) -> Result<Option<Line>> {
        loop {
            let (bytes, is_whole) = self.read_line().map_err(|error| format!("cannot read {}: {error}", self.name))?;
            if bytes.is_empty() {
                return Ok(None);
            }
            self.number += 1;
            if self.number > MAX_LINES {
                return Err(format!("{} has more than the limit of {MAX_LINES} lines; split it", self.name).into());
            }
            // Files that were joined have a mark at each one's start.
            let text = bytes.strip_prefix(BOM).unwrap_or(&bytes).trim_ascii();
            if !text.is_empty() {
                return Ok(Some(self.parse(text, is_whole)));
            }
        }
    }

    /// Its start, and whether that is all of it.
    fn read_line(&mut self) -> io::Result<(Vec<u8>, bool)> {
        let mut bytes = Vec::new();
        let is_whole =
            (&mut self.file).take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut bytes)? as u64 <= MAX_LINE_BYTES;
        if !is_whole && !bytes.ends_with(b"\n") {
            self.file.skip_until(b'\n')?;
        }
        Ok((bytes, is_whole))
    }

    fn parse(&mut self, text: &[u8], is_whole: bool) -> Line {
        let named = serde_json::from_slice::<Named>(text).ok();
        let custom_id = named.map(|named| named.custom_id).filter(|id| id.len() <= MAX_ID_BYTES);
        let mut hasher = blake3::Hasher::new();
        match &custom_id {
            Some(id) => hasher.update(b"id ").update(id.as_bytes()),
            None => hasher.update(b"text ").update(text),
        };
        let count = self.seen.entry(*hasher.finalize().as_bytes().first_chunk().expect("32 bytes")).or_default();
        *count += 1;
        let id = format!("batch_req_{}", &hasher.update(&count.to_le_bytes()).finalize().to_hex()[..32]);

        let bad = |code, problem: String| BadLine { code, message: format!("line {}: {problem}", self.number) };
        let request = match serde_json::from_slice::<Fields>(text) {
            _ if !is_whole => Err(bad("line_too_large", format!("it is larger than {} MiB", MAX_LINE_BYTES >> 20))),
            Err(error) if error.is_data() => Err(bad("invalid_request", describe(&error))),
            Err(error) => Err(bad("invalid_json_line", format!("it is not valid JSON in UTF-8: {}", describe(&error)))),
            Ok(fields) if fields.custom_id.len() > MAX_ID_BYTES => {
                Err(bad("invalid_request", format!("`custom_id` is longer than {MAX_ID_BYTES} bytes")))
            }
            Ok(_) if *count > 1 => Err(bad("duplicate_custom_id", "an earlier line has this `custom_id`".into())),
            Ok(Fields { method: Some(method), .. }) if !method.eq_ignore_ascii_case("POST") => {
                Err(bad("invalid_request", "`method` must be POST".into()))
            }
            Ok(Fields { url, body, .. }) => Ok(Request { url, body }),
        };
        Line { number: self.number, id, custom_id, request }
    }
}

/// The parser takes each line for the first.
fn describe(error: &serde_json::Error) -> String {
    error.to_string().replace(" at line 1 column ", " at column ")
}
