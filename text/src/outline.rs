//! Which part of a request each stretch of its prompt came from.

use crate::{Image, Tokenizer};

/// Enough of a part's text to find it by.
const SOUGHT_BYTES: usize = 48;
/// A search that fails has read all the rest of the prompt.
const MOST_MISSES: usize = 8;

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Outline {
    /// Each part's first token, and its path.
    parts: Vec<(usize, String)>,
    pub(crate) images: Vec<Image>,
}

impl Outline {
    /// In the prompt's order.
    pub fn images(&self) -> &[Image] {
        &self.images
    }

    /// The part that holds this token, such as `messages[2]` or `tools[0]`.
    pub fn part_at(&self, position: usize) -> Option<&str> {
        let earlier = self.parts.iter().filter(|(start, _)| *start <= position);
        earlier.max_by_key(|(start, _)| start).map(|(_, path)| path.as_str())
    }

    pub(crate) fn begin(&mut self, position: usize, path: &str) {
        self.parts.push((position, path.into()));
    }

    /// Adds parts that come in this order in `ids`, by their texts.
    pub(crate) fn find<'a>(
        &mut self,
        ids: &[u32],
        tokenizer: &Tokenizer,
        parts: impl Iterator<Item = (String, &'a str)>,
    ) {
        let prompt = tokenizer.decode(ids);
        let mut cursor = 0;
        let mut misses = 0;
        let mut position = 0;
        let mut offset = 0;
        for (text, path) in parts.filter(|(text, _)| !text.trim().is_empty()) {
            let text = text.trim();
            let sought = &text[..text.floor_char_boundary(SOUGHT_BYTES)];
            let Some(found) = prompt[cursor..].find(sought).map(|found| cursor + found) else {
                misses += 1;
                if misses == MOST_MISSES {
                    return;
                }
                continue;
            };
            while let Some(len) = ids.get(position).map(|&id| tokenizer.token_bytes(id).len())
                && offset + len <= found
            {
                offset += len;
                position += 1;
            }
            self.begin(position, path);
            cursor = found + if prompt[found..].starts_with(text) { text.len() } else { sought.len() };
        }
    }
}
