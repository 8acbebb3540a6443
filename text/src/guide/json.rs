//! Which tokens keep a text valid JSON of a schema.

use std::collections::HashMap;
use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use crate::{TextError, Tokenizer};

/// Enough for any indentation, and an end to a model that would rather write blanks than what the schema allows.
const WHITESPACE: &str = r"[\x20\x09]{0,2}(\x0D?\x0A[\x20\x09]{0,48})?";

/// The grammar's vocabulary, which is the model's and then some.
struct Spellings {
    /// By a token's id, the one that spells it inside a JSON string.
    escaped: Vec<u32>,
    bytes: HashMap<u8, u32>,
}

pub struct Compiler {
    factory: ParserFactory,
    spellings: Arc<Spellings>,
}

impl std::fmt::Debug for Compiler {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("Compiler")
    }
}

fn escape(word: &[u8]) -> Vec<u8> {
    let mut escaped = Vec::with_capacity(word.len());
    for &byte in word {
        match byte {
            b'"' | b'\\' | b'\n' | b'\r' | b'\t' => escaped.extend(byte.escape_ascii()),
            ..b' ' | 0x7f => escaped.extend(format!("\\u{byte:04x}").bytes()),
            _ => escaped.push(byte),
        }
    }
    escaped
}

fn first_line(error: impl std::fmt::Display) -> String {
    format!("{:.300}", error.to_string().lines().next().unwrap_or(""))
}

impl Compiler {
    pub fn new(tokenizer: &Tokenizer) -> Result<Self, String> {
        // The grammar sees no specials, and has an end token of its own.
        let text = |id| if tokenizer.is_special(id) { Vec::new() } else { tokenizer.token_bytes(id).to_vec() };
        let mut words: Vec<_> = (0..tokenizer.vocab_size() as u32).map(text).collect();
        let mut escaped = Vec::from_iter(0..words.len() as u32);
        for (id, spelt) in escaped.iter_mut().enumerate() {
            let word = escape(&words[id]);
            if word != words[id] {
                *spelt = words.len() as u32;
                words.push(word);
            }
        }
        let single = (0..).zip(&words).filter(|(_, word)| word.len() == 1);
        let bytes = single.map(|(id, word)| (word[0], id)).collect();
        words.push(b"\xff<end>".to_vec());
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, words.len() as u32 - 1), &words);
        let mut factory =
            ParserFactory::new_simple(&(Arc::new(ApproximateTokEnv::new(trie)) as TokEnv)).map_err(first_line)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { factory, spellings: Arc::new(Spellings { escaped, bytes }) })
    }

    /// Takes what any one of the schemas allows. If `is_padded`, a line feed may stand before and after it.
    pub fn compile(&self, schemas: Vec<Value>, is_padded: bool) -> Result<JsonMatcher, String> {
        let compile = |mut schema: Value| {
            // This also replaces any options of the client's, which could have parts of the schema ignored.
            let members = schema.as_object_mut().ok_or("it is not an object")?;
            members.insert("x-guidance".into(), json!({"whitespace_pattern": WHITESPACE}));
            let grammar = match is_padded {
                true => TopLevelGrammar::from_lark(format!("start: /[ \\n]/? value /\\n/?\nvalue: %json {schema}")),
                false => TopLevelGrammar::from_json_schema(schema),
            };
            let mut matcher = Matcher::new(self.factory.create_parser(grammar));
            matcher.compute_mask().map_err(first_line)?;
            matcher.grammar_warnings().first().map_or(Ok(matcher), |warning| Err(first_line(warning)))
        };
        let matchers = schemas.into_iter().map(compile).collect::<Result<_, _>>()?;
        Ok(JsonMatcher { matchers, spellings: self.spellings.clone() })
    }
}

#[derive(Clone)]
pub struct JsonMatcher {
    /// Of the schemas that the text so far fits; at least one.
    matchers: Vec<Matcher>,
    spellings: Arc<Spellings>,
}

fn failed(error: impl std::fmt::Display) -> TextError {
    TextError::Guide(first_line(error))
}

fn allows(matcher: &mut Matcher, id: u32) -> bool {
    !matcher.is_stopped() && matcher.validate_tokens(&[id]).is_ok_and(|valid| valid == 1)
}

impl JsonMatcher {
    /// The id that spells a token of the model's inside a string.
    pub fn escaped(&self, id: u32) -> u32 {
        self.spellings.escaped[id as usize]
    }

    pub fn mask(&mut self) -> Result<SimpleVob, TextError> {
        let mut mask = self.matchers[0].compute_mask_or_eos().map_err(failed)?;
        for matcher in &mut self.matchers[1..] {
            mask.or(&matcher.compute_mask_or_eos().map_err(failed)?);
        }
        Ok(mask)
    }

    pub fn allows(&mut self, id: u32) -> bool {
        self.matchers.iter_mut().any(|matcher| allows(matcher, id))
    }

    pub fn allows_byte(&mut self, byte: u8) -> bool {
        self.spellings.bytes.get(&byte).copied().is_some_and(|id| self.allows(id))
    }

    pub fn is_whole(&mut self) -> bool {
        self.matchers.iter_mut().any(|matcher| matcher.is_accepting().unwrap_or(false))
    }

    pub fn push(&mut self, id: u32) -> Result<(), TextError> {
        if self.matchers.len() > 1 && self.allows(id) {
            self.matchers.retain_mut(|matcher| allows(matcher, id));
        }
        self.matchers.iter_mut().try_for_each(|matcher| matcher.consume_token(id)).map_err(failed)
    }

    pub fn push_byte(&mut self, byte: u8) -> Result<(), TextError> {
        self.push(*self.spellings.bytes.get(&byte).ok_or_else(|| failed("the vocabulary lacks a byte"))?)
    }
}
