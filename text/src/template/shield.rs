//! Keeps a client's text from becoming control tokens. A template gives back one string, in which its own specials and
//! a client's look alike; so the client's are disguised on the way in, and restored once the real ones are split off.

use crate::Tokenizer;

/// A Unicode noncharacter. With the six hex digits after it, it stands for one character.
pub const ESCAPE: char = '\u{fdd0}';
const DIGITS: usize = 6;

/// Disguises the first character of each special's name, and of an unfinished name at the end, which the next message
/// could complete. Other text stays as it is, since templates look into it.
pub fn hide(text: &str, tokenizer: &Tokenizer) -> String {
    let mut starts_a_name = [false; 256];
    for first in tokenizer.special_names().filter_map(<[u8]>::first) {
        starts_a_name[usize::from(*first)] = true;
    }
    // Templates often trim a message.
    let trimmed = text.trim_end().as_bytes();
    let mut hidden = String::with_capacity(text.len());
    for (offset, character) in text.char_indices() {
        let rest = &text.as_bytes()[offset..];
        let opens = |name: &[u8]| rest.starts_with(name) || name.starts_with(trimmed.get(offset..).unwrap_or(rest));
        if character == ESCAPE || (starts_a_name[usize::from(rest[0])] && tokenizer.special_names().any(opens)) {
            hidden.push_str(&format!("{ESCAPE}{:0DIGITS$x}", u32::from(character)));
        } else {
            hidden.push(character);
        }
    }
    hidden
}

pub fn reveal(text: &str) -> String {
    let mut pieces = text.split(ESCAPE);
    let mut revealed = String::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        let (character, rest) = disguised_character(piece).unwrap_or((ESCAPE, piece));
        revealed.push(character);
        revealed.push_str(rest);
    }
    revealed
}

fn disguised_character(piece: &str) -> Option<(char, &str)> {
    let (digits, rest) = piece.split_at_checked(DIGITS)?;
    Some((char::from_u32(u32::from_str_radix(digits, 16).ok()?)?, rest))
}
