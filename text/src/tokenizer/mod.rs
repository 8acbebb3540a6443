//! One tokenizer over two file formats. Specials are found here, so the libraries only ever see plain text.

mod byte_level;
mod cuts;
mod ranks;

use std::collections::HashSet;
use std::fmt;
use std::path::Path;

use aho_corasick::{AhoCorasick, MatchKind};

use crate::TextError;
use cuts::Limits;

/// What the name of a special token means where it occurs in a text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Specials {
    Allowed,
    AsText,
}

pub struct Tokenizer {
    encoder: Encoder,
    /// By id.
    tokens: Vec<Token>,
    /// Its patterns are the names of `special_ids`, in order.
    special_finder: AhoCorasick,
    special_ids: Vec<u32>,
}

enum Encoder {
    Ranks(Box<tiktoken_rs::CoreBPE>),
    ByteLevel(Box<tokenizers::Tokenizer>),
}

#[derive(Clone, Default)]
struct Token {
    bytes: Box<[u8]>,
    special: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Normalizer {
    Kept,
    Removed,
}

/// Plain text, and the special that follows it unless the text ends there.
pub(crate) struct Stretch<'a> {
    pub text: &'a str,
    pub special: Option<u32>,
}

impl Tokenizer {
    /// Opens K3's `tiktoken.model` with its `tokenizer_config.json`, or else a byte-level `tokenizer.json`.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self, TextError> {
        Self::load(folder.as_ref(), Normalizer::Kept)
    }

    /// Like [`open`](Self::open) without any normaliser, so that the tokens spell the very bytes that were encoded.
    pub fn open_verbatim(folder: impl AsRef<Path>) -> Result<Self, TextError> {
        Self::load(folder.as_ref(), Normalizer::Removed)
    }

    fn load(folder: &Path, normalizer: Normalizer) -> Result<Self, TextError> {
        let [rank_file, json_file, sentencepiece] =
            ["tiktoken.model", "tokenizer.json", "tokenizer.model"].map(|name| folder.join(name));
        let (encoder, tokens) = if rank_file.exists() {
            ranks::load(&rank_file, &folder.join("tokenizer_config.json"))?
        } else if json_file.exists() {
            byte_level::load(&json_file, normalizer)?
        } else if sentencepiece.exists() {
            return Err(TextError::file(&sentencepiece, "SentencePiece tokenizers are not supported"));
        } else {
            return Err(TextError::file(folder, "no tokenizer here: expected tiktoken.model or tokenizer.json"));
        };
        let (special_ids, names): (Vec<u32>, Vec<&[u8]>) =
            (0..).zip(&tokens).filter(|(_, token)| token.special).map(|(id, token)| (id, &*token.bytes)).unzip();
        let special_finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(names)
            .map_err(|error| TextError::file(folder, error))?;
        Ok(Self { encoder, tokens, special_finder, special_ids })
    }

    /// Adds nothing: no BOS, no EOS.
    pub fn encode(&self, text: &str, specials: Specials) -> Result<Vec<u32>, TextError> {
        self.encode_up_to(text, specials, usize::MAX)
    }

    /// Gives up at about `limit` ids. A result of that many or more says only that the text is too long.
    pub fn encode_up_to(&self, text: &str, specials: Specials, limit: usize) -> Result<Vec<u32>, TextError> {
        let mut ids = Vec::new();
        self.encode_onto(text, specials, limit, &mut ids)?;
        Ok(ids)
    }

    /// A token may hold part of a character. A special gives its name, and an id past the table nothing.
    pub fn token_bytes(&self, id: u32) -> &[u8] {
        self.tokens.get(id as usize).map_or(&[], |token| &token.bytes)
    }

    /// Malformed UTF-8 becomes U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> String {
        let bytes: Vec<u8> = ids.iter().flat_map(|&id| self.token_bytes(id)).copied().collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.tokens.get(id as usize).is_some_and(|token| token.special)
    }

    /// Specials included. A model may have more rows than this, as padding.
    pub fn vocab_size(&self) -> usize {
        self.tokens.len()
    }

    /// A text that is far too long is found out piece by piece. Its ids then differ a little at the cuts.
    pub(crate) fn encode_onto(
        &self,
        text: &str,
        specials: Specials,
        limit: usize,
        ids: &mut Vec<u32>,
    ) -> Result<(), TextError> {
        const PIECE_BYTES: usize = 16 << 10;
        let (before, mut rest) = (ids.len(), text);
        if text.len() / 2 >= limit.saturating_sub(before) {
            while ids.len() < limit && !rest.is_empty() {
                let piece;
                (piece, rest) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES));
                self.encode_whole(piece, specials, ids)?;
            }
            if ids.len() >= limit {
                return Ok(());
            }
            ids.truncate(before);
        }
        self.encode_whole(text, specials, ids)
    }

    fn encode_whole(&self, text: &str, specials: Specials, ids: &mut Vec<u32>) -> Result<(), TextError> {
        for part in self.encoder.limits().cut(text) {
            match specials {
                Specials::AsText => self.encoder.encode_onto(part, ids)?,
                Specials::Allowed => {
                    for stretch in self.stretches(part) {
                        self.encoder.encode_onto(stretch.text, ids)?;
                        ids.extend(stretch.special);
                    }
                }
            }
        }
        Ok(())
    }

    /// Splits `text` at the names of specials.
    pub(crate) fn stretches<'a>(&self, text: &'a str) -> Vec<Stretch<'a>> {
        let mut stretches = Vec::new();
        let mut start = 0;
        for name in self.special_finder.find_iter(text) {
            let special = Some(self.special_ids[name.pattern().as_usize()]);
            stretches.push(Stretch { text: &text[start..name.start()], special });
            start = name.end();
        }
        stretches.push(Stretch { text: &text[start..], special: None });
        stretches
    }

    pub(crate) fn special_names(&self) -> impl Iterator<Item = &[u8]> {
        self.special_ids.iter().map(|&id| self.token_bytes(id))
    }

    pub(crate) fn special_id(&self, name: &str) -> Option<u32> {
        self.special_ids.iter().copied().find(|&id| self.token_bytes(id) == name.as_bytes())
    }

    pub(crate) fn is_k3(&self) -> bool {
        matches!(self.encoder, Encoder::Ranks(_))
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("vocab_size", &self.vocab_size()).finish_non_exhaustive()
    }
}

impl Encoder {
    fn limits(&self) -> Limits {
        match self {
            // K3's own tokenizer cuts here, so the ids depend on these very numbers.
            Self::Ranks(_) => Limits { slice: 400_000, run: 25_000 },
            // transformers doesn't cut, so cut only as much as the regex engine needs.
            Self::ByteLevel(_) => Limits { slice: usize::MAX, run: 250_000 },
        }
    }

    fn encode_onto(&self, text: &str, ids: &mut Vec<u32>) -> Result<(), TextError> {
        match self {
            // With no special allowed this is `encode_ordinary`, which would panic where this returns an error.
            Self::Ranks(bpe) => {
                ids.extend(bpe.encode(text, &HashSet::new()).map_err(|error| TextError::Encode(error.message))?.0);
            }
            Self::ByteLevel(bpe) => byte_level::encode_onto(bpe, text, ids)?,
        }
        Ok(())
    }
}
