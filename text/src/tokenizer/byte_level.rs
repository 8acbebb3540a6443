//! Loads a byte-level BPE `tokenizer.json`, the kind that Granite, SmolLM2 and Qwen have.

use std::collections::HashMap;
use std::path::Path;

use serde_json::Value;

use super::{Encoder, Normalizer, Token};
use crate::{TextError, files};

/// Far above any real vocabulary; keeps a damaged id from sizing the table.
const ID_LIMIT: u32 = 1 << 22;
const PIECE_BYTES: usize = 16 << 10;
/// On each side of a cut.
const WINDOW_BYTES: usize = 256;
const MOST_TRIES: usize = 1000;

pub fn load(path: &Path, normalizer: Normalizer) -> Result<(Encoder, Vec<Token>), TextError> {
    let refuse = |cause: String| TextError::file(path, cause);
    let mut description: Value = files::read_json(path)?;
    check_kind(&description).map_err(refuse)?;
    // Settings left over from training, which would cut, pad or randomise a prompt.
    description["truncation"] = Value::Null;
    description["padding"] = Value::Null;
    description["model"]["dropout"] = Value::Null;
    if normalizer == Normalizer::Removed {
        description["normalizer"] = Value::Null;
    }
    let mut bpe: tokenizers::Tokenizer =
        serde_json::from_value(description).map_err(|error| refuse(error.to_string()))?;
    bpe.set_encode_special_tokens(true);
    let tokens = token_table(&bpe).map_err(refuse)?;
    Ok((Encoder::ByteLevel(Box::new(bpe)), tokens))
}

/// The library takes some 200 bytes of memory for each of its input's, so a long text goes in pieces.
pub fn encode_onto(bpe: &tokenizers::Tokenizer, mut text: &str, ids: &mut Vec<u32>) -> Result<(), TextError> {
    while !text.is_empty() {
        let piece;
        (piece, text) = text.split_at(piece_len(bpe, text));
        ids.extend(encode(bpe, piece)?);
    }
    Ok(())
}

fn encode(bpe: &tokenizers::Tokenizer, text: &str) -> Result<Vec<u32>, TextError> {
    let encoding = bpe.encode_fast(text, false).map_err(|error| TextError::Encode(error.to_string()))?;
    Ok(encoding.get_ids().into())
}

/// A piece ends where the usual pre-tokenizers cut anyway, and only if the text around it shows that this one does.
fn piece_len(bpe: &tokenizers::Tokenizer, text: &str) -> usize {
    let start = text.ceil_char_boundary(PIECE_BYTES);
    let rest = &text[start..];
    let ends_a_word = |(before, next): (char, char)| {
        let is_a_mark = next.is_ascii_punctuation() && next != '\'' || "，。".contains(next);
        !before.is_whitespace() && next.is_whitespace() && !matches!(next, '\r' | '\n')
            || before == '\n' && !next.is_whitespace()
            || before.is_alphanumeric() && is_a_mark
            || before.is_alphabetic() && next.is_ascii_digit()
    };
    let pairs = rest.chars().zip(rest.char_indices().skip(1));
    let mut cuts = pairs
        .filter(|&(before, (_, next))| ends_a_word((before, next)))
        .map(|(_, (at, _))| start + at)
        .take(MOST_TRIES);
    let changes_nothing = |&cut: &usize| {
        let from = text.floor_char_boundary(cut - WINDOW_BYTES);
        let to = text.ceil_char_boundary(cut + WINDOW_BYTES);
        let [whole, before, after] = [from..to, from..cut, cut..to].map(|part| encode(bpe, &text[part]).ok());
        whole.is_some() && whole == before.zip(after).map(|(before, after)| [before, after].concat())
    };
    cuts.find(changes_nothing).unwrap_or(text.len())
}

fn check_kind(description: &Value) -> Result<(), String> {
    for (part, supported) in [("model", "BPE"), ("decoder", "ByteLevel")] {
        let found = description[part]["type"].as_str().unwrap_or("missing");
        if found != supported {
            return Err(format!("the {part} type is {found}; only byte-level BPE tokenizers are supported"));
        }
    }
    let pre_tokenizer = &description["pre_tokenizer"];
    let steps = pre_tokenizer["pretokenizers"].as_array().map_or(std::slice::from_ref(pre_tokenizer), Vec::as_slice);
    match steps.iter().find(|step| step["type"] == "ByteLevel") {
        None => Err("the pre_tokenizer has no ByteLevel step; only byte-level BPE tokenizers are supported".into()),
        Some(step) if step["add_prefix_space"] == true => Err("add_prefix_space is not supported".into()),
        Some(_) => Ok(()),
    }
}

fn token_table(bpe: &tokenizers::Tokenizer) -> Result<Vec<Token>, String> {
    let mut tokens = Vec::new();
    let mut place = |id: u32, token: Token| {
        if id >= ID_LIMIT {
            return Err(format!("token id {id} is too large"));
        }
        tokens.resize(tokens.len().max(id as usize + 1), Token::default());
        tokens[id as usize] = token;
        Ok(())
    };
    let added = bpe.get_added_tokens_decoder();
    let alphabet = byte_alphabet();
    for (spelling, id) in bpe.get_vocab(false).into_iter().filter(|(_, id)| !added.contains_key(id)) {
        let bytes = spelling.chars().map(|letter| alphabet.get(&letter).copied()).collect::<Option<_>>();
        let bytes = bytes.ok_or_else(|| format!("token {id} ({spelling:?}) is not in the byte-level alphabet"))?;
        place(id, Token { bytes, special: false })?;
    }
    for (id, token) in added {
        if token.special && (token.lstrip || token.rstrip || token.single_word) {
            return Err(format!("lstrip, rstrip and single_word are not supported, and {} sets one", token.content));
        }
        place(id, Token { bytes: token.content.into_bytes().into(), special: token.special })?;
    }
    Ok(tokens)
}

/// The file spells a printable byte as itself, and the other bytes, in order, as the characters from U+0100 on.
fn byte_alphabet() -> HashMap<char, u8> {
    let (printable, others): (Vec<u8>, Vec<u8>) =
        (0..=u8::MAX).partition(|byte| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff));
    printable.into_iter().map(|byte| (char::from(byte), byte)).chain(('\u{100}'..).zip(others)).collect()
}
