//! What it takes to parse a body. A JSON value takes up to a hundred times its spelling, so its bytes alone don't say.

use crate::error::ApiError;

/// Room for K3's whole context as token ids, twice over.
const MAX_VALUES: usize = 1 << 21;
/// The parser's own limit.
const MAX_DEPTH: usize = 127;

/// The most bytes of memory, as measured: for each byte, for each value, and further for each array or object.
const PER_BYTE: usize = 10;
const PER_VALUE: usize = 400;
const PER_CONTAINER: usize = 900;
/// In place of the first, for base64.
const PER_ENCODED_BYTE: usize = 5;
const LEAST_ENCODED_BYTES: usize = 4 << 10;
/// Further for the bytes that may each become a token, and the most of those.
const PER_TOKEN: (usize, usize) = (24, 1 << 21);

#[derive(Debug, Default, PartialEq, Eq)]
struct Counts {
    values: usize,
    containers: usize,
    depth: usize,
}

/// The memory that parsing and tokenising may take.
pub fn of_parsing(json: &[u8]) -> Result<usize, ApiError> {
    let Counts { values, containers, depth } = count(json);
    if depth > MAX_DEPTH {
        return Err(ApiError::invalid(format!("the body's JSON is nested more than {MAX_DEPTH} levels deep")));
    }
    if values > MAX_VALUES {
        return Err(ApiError::too_large(format!(
            "the body holds more than {MAX_VALUES} JSON values; split the request"
        )));
    }
    Ok(PER_BYTE * json.len()
        + PER_TOKEN.0 * json.len().min(PER_TOKEN.1)
        + PER_VALUE * values
        + PER_CONTAINER * containers)
}

/// How much less than that a body takes whose long runs without a blank are images.
pub fn saved_by_images(json: &str) -> usize {
    let runs = json.split([' ', '"']).map(str::len).filter(|&len| len >= LEAST_ENCODED_BYTES);
    (PER_BYTE - PER_ENCODED_BYTE) * runs.sum::<usize>()
}

/// Every nested value follows a bracket or a comma of its own. An empty container counts as holding one.
fn count(json: &[u8]) -> Counts {
    let mut counts = Counts { values: 1, ..Counts::default() };
    let mut depth = 0usize;
    let mut in_string = false;
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => _ = bytes.next(),
            _ if in_string => {}
            b',' => counts.values += 1,
            b'[' | b'{' => {
                depth += 1;
                counts.values += 1;
                counts.containers += 1;
                counts.depth = counts.depth.max(depth);
            }
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    counts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn punctuation_inside_strings_is_not_counted() {
        let json = br#"{"a,[": ["\",{", "\\", 3], "b": {"c": null}}"#;
        assert_eq!(count(json), Counts { values: 7, containers: 3, depth: 2 });
    }
}
