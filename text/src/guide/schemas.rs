//! Compiles one request's schemas, each as exactly as it can be, and keeps count of what was left out.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::JsonMatcher;
use super::schema::{self, Concession, Simplifier};
use crate::Codec;

const MAX_BYTES: usize = 1 << 20;
/// OpenAI allows 5,000 properties.
const MAX_OBJECTS: usize = 6_000;
const MAX_VALUES: usize = 50_000;
/// Of all that one request has compiled, further tries included. A small schema counts as the least.
const REQUEST_BYTES: usize = 16 << 20;
const LEAST_BYTES: usize = 4 << 10;

pub struct Schemas<'a> {
    codec: &'a Codec,
    unenforced: Vec<String>,
    bytes_left: usize,
    /// Whether each can be compiled.
    patterns: HashMap<String, bool>,
}

/// The sum of a measure over a value and all that it holds.
fn total(value: &Value, measure: fn(&Value) -> usize) -> usize {
    let members = value.as_object().into_iter().flat_map(|members| members.values());
    let inner = members.chain(value.as_array().into_iter().flatten());
    measure(value) + inner.map(|inner| total(inner, measure)).sum::<usize>()
}

fn check_size(schema: &Value) -> Result<(), String> {
    let sizes = [
        (schema.to_string().len(), MAX_BYTES, "bytes"),
        (total(schema, |value| usize::from(value.is_object())), MAX_OBJECTS, "JSON objects"),
        (total(schema, |value| value["required"].as_array().map_or(0, Vec::len)), MAX_OBJECTS, "required names"),
        (total(schema, |_| 1), MAX_VALUES, "JSON values"),
    ];
    match sizes.into_iter().find(|(size, most, _)| size > most) {
        Some((_, most, unit)) => Err(format!("it holds more than {most} {unit}")),
        None => Ok(()),
    }
}

impl<'a> Schemas<'a> {
    pub fn new(codec: &'a Codec) -> Self {
        Self { codec, unenforced: Vec::new(), bytes_left: REQUEST_BYTES, patterns: HashMap::new() }
    }

    pub fn compile(&mut self, schema: &Value) -> Result<JsonMatcher, String> {
        self.compile_conceding(schema, false, false)
    }

    /// With room for a line feed on either side.
    pub fn compile_padded(&mut self, schema: &Value) -> Result<JsonMatcher, String> {
        self.compile_conceding(schema, false, true)
    }

    pub fn compile_strictly(&mut self, schema: &Value) -> Result<JsonMatcher, String> {
        self.compile_conceding(schema, true, false)
    }

    pub fn give_up(&mut self, keyword: &str) {
        if !self.unenforced.iter().any(|known| known == keyword) {
            self.unenforced.push(keyword.into());
        }
    }

    pub fn into_unenforced(self) -> Vec<String> {
        self.unenforced
    }

    fn compile_conceding(&mut self, schema: &Value, is_strict: bool, is_padded: bool) -> Result<JsonMatcher, String> {
        check_size(schema)?;
        let mut tried = Value::Null;
        let mut failure = String::new();
        for concession in Concession::ALL {
            let (simple, losses) = Simplifier::run(schema, concession, &mut |pattern| self.can_match(pattern));
            if simple == tried {
                continue;
            }
            check_size(&simple)?;
            if let Some(keyword) = losses.serious.filter(|_| is_strict) {
                return Err(format!("its `{keyword}` is beyond the grammar; without `strict` the rest is enforced"));
            }
            match self.compile_simple(&simple, is_padded) {
                Ok(matcher) => {
                    losses.keywords.into_iter().for_each(|keyword| self.give_up(keyword));
                    return Ok(matcher);
                }
                Err(cause) => failure = cause,
            }
            tried = simple;
        }
        Err(failure)
    }

    fn compile_simple(&mut self, schema: &Value, is_padded: bool) -> Result<JsonMatcher, String> {
        let left = self.bytes_left.checked_sub(schema.to_string().len().max(LEAST_BYTES));
        self.bytes_left = left.ok_or("the request holds too many schemas")?;
        self.codec.schema_compiler()?.compile(schema::orders(schema), is_padded)
    }

    fn can_match(&mut self, pattern: &str) -> bool {
        if !self.patterns.contains_key(pattern) {
            let compiles = self.compile_simple(&json!({"type": "string", "pattern": pattern}), false).is_ok();
            self.patterns.insert(pattern.into(), compiles);
        }
        self.patterns[pattern]
    }
}
