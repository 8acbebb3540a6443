//! From the bytes that the draft model wrote to the model's tokens. Committed tokens are never encoded again.

use std::collections::HashMap;

use deltafin_text::{Codec, Specials, Tokenizer};

use super::transcript::is_continuation;
use crate::{Draft, Result};

/// Bytes beyond the history, and for each token that wrote some, where they start and its probability.
#[derive(Default)]
pub struct Written {
    bytes: Vec<u8>,
    chances: Vec<(usize, f32)>,
}

impl Written {
    pub fn push(&mut self, bytes: &[u8], chance: f32) {
        self.chances.extend((!bytes.is_empty()).then_some((self.bytes.len(), chance)));
        self.bytes.extend(bytes);
    }
}

pub struct Speller {
    target: Codec,
    /// The model's tokens that hold nothing but the end of a character.
    fragments: HashMap<Vec<u8>, u32>,
}

impl Speller {
    pub fn new(target: Codec) -> Self {
        let tokens = (0..target.tokenizer().vocab_size() as u32).map(|id| (target.tokenizer().token_bytes(id), id));
        let fragments = tokens.filter(|(bytes, _)| bytes.iter().copied().all(is_continuation));
        Self { fragments: fragments.map(|(bytes, id)| (bytes.to_vec(), id)).collect(), target }
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        self.target.tokenizer()
    }

    /// For each of the `vocab` ids of another tokenizer, the model's token of the same bytes, or an id that it lacks.
    pub fn equivalents(&self, other: &Tokenizer, vocab: usize) -> Vec<u32> {
        let own = self.tokenizer();
        let by_bytes: HashMap<_, _> = (0..own.vocab_size() as u32).map(|id| (own.token_bytes(id), id)).collect();
        (0..vocab as u32).map(|id| by_bytes.get(other.token_bytes(id)).copied().unwrap_or(u32::MAX - id)).collect()
    }

    /// Ends before the first byte that is not part of a whole character.
    pub fn spell(&self, written: &Written) -> Result<Draft> {
        let (mut tokens, mut rest) = (Vec::new(), written.bytes.as_slice());
        let fragment =
            |rest: &[u8]| (1..=rest.len().min(3)).rev().find_map(|len| Some((*self.fragments.get(&rest[..len])?, len)));
        while let Some((id, len)) = fragment(rest) {
            tokens.push(id);
            rest = &rest[len..];
        }
        let text = rest.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        tokens.extend(self.tokenizer().encode(text, Specials::AsText)?);

        // Each probability is charged to the token that holds the first byte that it wrote.
        let (mut end, mut chances) = (0, written.chances.iter().peekable());
        let confidence = tokens.iter().map(|&id| {
            end += self.tokenizer().token_bytes(id).len();
            std::iter::from_fn(|| chances.next_if(|(start, _)| *start < end)).map(|(_, chance)| chance).product::<f32>()
        });
        Ok(Draft { confidence: confidence.collect(), tokens })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spell(pieces: &[(&[u8], f32)]) -> Vec<(Vec<u8>, f32)> {
        let speller = Speller::new(Codec::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../mini/k3-mini")).unwrap());
        let mut written = Written::default();
        pieces.iter().for_each(|(bytes, chance)| written.push(bytes, *chance));
        let Draft { tokens, confidence } = speller.spell(&written).unwrap();
        assert!(tokens.iter().all(|&id| !speller.tokenizer().is_special(id)));
        tokens.iter().map(|&id| speller.tokenizer().token_bytes(id).to_vec()).zip(confidence).collect()
    }

    #[test]
    fn a_probability_goes_to_the_token_that_holds_its_first_byte() {
        let spelled = spell(&[(b"", 0.1), (b" re", 0.5), (b"turn self", 0.25), (b" if", 0.75)]);
        assert_eq!(spelled, [(b" return".to_vec(), 0.125), (b" self".to_vec(), 1.0), (b" if".to_vec(), 0.75)]);
    }

    #[test]
    fn a_draft_may_start_inside_a_character_but_not_end_there_or_hold_a_special() {
        let spelled = spell(&[(b"\xbd\xa0 is <|end_of_msg|>\xe5\xa5", 0.5)]);
        assert_eq!(spelled.into_iter().flat_map(|(bytes, _)| bytes).collect::<Vec<_>>(), b"\xbd\xa0 is <|end_of_msg|>");
    }
}
