//! Which tokens keep an answer valid JSON of a schema.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use crate::{ChatError, TextError, Tokenizer};

const MAX_SCHEMA_BYTES: usize = 1 << 20;
/// The compiler recurses once for each linked type and each property. OpenAI allows 5,000 properties.
const MAX_SCHEMA_OBJECTS: usize = 6_000;
/// Several times what that many need. What isn't touched takes no memory.
const STACK_BYTES: usize = 512 << 20;
/// Enough for any indentation, and an end to a model that would rather write blanks than what the schema allows.
const WHITESPACE: &str = r"[\x20\x09]{0,2}(\x0D?\x0A[\x20\x09]{0,48})?";

pub struct Compiler(ParserFactory);

impl std::fmt::Debug for Compiler {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("Compiler")
    }
}

impl Compiler {
    pub fn new(tokenizer: &Tokenizer) -> Result<Self, String> {
        // The grammar sees no specials, and has an end token of its own past the vocabulary.
        let text = |id| if tokenizer.is_special(id) { Vec::new() } else { tokenizer.token_bytes(id).to_vec() };
        let mut words: Vec<_> = (0..tokenizer.vocab_size() as u32).map(text).collect();
        words.push(b"\xff<end>".to_vec());
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, words.len() as u32 - 1), &words);
        let mut factory = ParserFactory::new_simple(&(Arc::new(ApproximateTokEnv::new(trie)) as TokEnv))
            .map_err(|error| error.to_string())?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }

    pub fn compile(&self, schema: &str) -> Result<JsonMatcher, ChatError> {
        let refuse = |cause: &dyn std::fmt::Display| {
            let cause = cause.to_string();
            ChatError::new(
                "response_format",
                format!("has a schema that can't be enforced: {:.300}", cause.lines().next().unwrap_or("")),
            )
        };
        if schema.len() > MAX_SCHEMA_BYTES {
            return Err(refuse(&format_args!("it is larger than {MAX_SCHEMA_BYTES} bytes")));
        }
        let mut schema: Value = serde_json::from_str(schema).map_err(|error| refuse(&error))?;
        // This also replaces any options of the client's, which could have parts of the schema ignored.
        schema
            .as_object_mut()
            .ok_or_else(|| refuse(&"it is not an object"))?
            .insert("x-guidance".into(), json!({"whitespace_pattern": WHITESPACE}));
        if objects_in(&schema) > MAX_SCHEMA_OBJECTS {
            return Err(refuse(&format_args!("it holds more than {MAX_SCHEMA_OBJECTS} JSON objects")));
        }
        let compile = || {
            let mut matcher = Matcher::new(self.0.create_parser(TopLevelGrammar::from_json_schema(schema)));
            matcher.compute_mask().map_err(|error| refuse(&error))?;
            match matcher.grammar_warnings().first() {
                Some(warning) => Err(refuse(warning)),
                None => Ok(JsonMatcher(matcher)),
            }
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, compile);
            thread.map_err(|error| refuse(&error))?.join().unwrap_or_else(|_| Err(refuse(&"its compiler failed")))
        })
    }
}

fn objects_in(value: &Value) -> usize {
    match value {
        Value::Object(members) => 1 + members.values().map(objects_in).sum::<usize>(),
        Value::Array(items) => items.iter().map(objects_in).sum(),
        _ => 0,
    }
}

#[derive(Clone)]
pub struct JsonMatcher(Matcher);

fn failed(error: impl std::fmt::Display) -> TextError {
    TextError::Guide(format!("{:.300}", error.to_string().lines().next().unwrap_or("")))
}

impl JsonMatcher {
    pub fn mask(&mut self) -> Result<SimpleVob, TextError> {
        self.0.compute_mask_or_eos().map_err(failed)
    }

    pub fn allows(&mut self, id: u32) -> bool {
        !self.0.is_stopped() && self.0.validate_tokens(&[id]).is_ok_and(|valid| valid == 1)
    }

    pub fn is_whole(&mut self) -> bool {
        self.0.is_accepting().unwrap_or(false)
    }

    pub fn push(&mut self, id: u32) -> Result<(), TextError> {
        self.0.consume_token(id).map_err(failed)
    }
}
