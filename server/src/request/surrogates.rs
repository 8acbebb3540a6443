//! JavaScript cuts strings between the halves of an emoji, and JSON can spell one half. A tool's result with such a
//! half is sent again with every later turn, so refusing it would end the conversation.

use std::borrow::Cow;

const ESCAPE_BYTES: usize = 6;

/// JSON text with U+FFFD in place of each unpaired surrogate.
pub fn mend(json: &str) -> Cow<'_, str> {
    let unit = |at: usize| u16::from_str_radix(json.get(at..at + ESCAPE_BYTES)?.strip_prefix("\\u")?, 16).ok();
    let mut mended = Cow::Borrowed(json);
    let mut next = 0;
    for (at, _) in json.match_indices('\\') {
        if at < next {
            continue;
        }
        next = at + 2;
        match unit(at) {
            Some(0xd800..0xdc00) if matches!(unit(at + ESCAPE_BYTES), Some(0xdc00..0xe000)) => next += ESCAPE_BYTES,
            Some(0xd800..0xe000) => mended.to_mut().replace_range(at..at + ESCAPE_BYTES, "\\ufffd"),
            _ => {}
        }
    }
    mended
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_reads_as_utf_16_does_lossily() {
        let mut random = fastrand::Rng::with_seed(3);
        let pieces: [(&str, &[u16]); 6] = [
            (r"\ud83c", &[0xd83c]),
            (r"\uDF0A", &[0xdf0a]),
            (r"\\", &[0x5c]),
            ("ud83c", &[0x75, 0x64, 0x38, 0x33, 0x63]),
            (r"\u00e9", &[0xe9]),
            ("é", &[0xe9]),
        ];
        for _ in 0..2000 {
            let chosen = Vec::from_iter((0..random.usize(..6)).map(|_| random.choice(pieces).unwrap()));
            let json = format!("\"{}\"", String::from_iter(chosen.iter().map(|piece| piece.0)));
            let units = Vec::from_iter(chosen.iter().flat_map(|piece| piece.1).copied());
            assert_eq!(serde_json::from_str::<String>(&mend(&json)).unwrap(), String::from_utf16_lossy(&units));
        }
    }
}
