//! Compiles one request's schemas, each as exactly as it can be, and keeps count of what was left out.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value, json};

use super::JsonMatcher;
use super::expansion::expanded_values;
use super::schema::{self, Concession, Simplifier};
use crate::Codec;

const MAX_BYTES: usize = 1 << 20;
/// OpenAI allows 5,000 properties.
const MAX_OBJECTS: usize = 6_000;
/// The slowest take half a millisecond a byte.
const MAX_PATTERN_BYTES: usize = 12 << 10;
const MAX_VALUES: usize = 50_000;
const MAX_EXPANDED_VALUES: usize = 200_000;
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

fn within(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_object().into_iter().flat_map(Map::values).chain(value.as_array().into_iter().flatten())
}

/// The sum of a measure over a value and all that it holds.
fn total(value: &Value, measure: fn(&Value) -> usize) -> usize {
    measure(value) + within(value).map(|inner| total(inner, measure)).sum::<usize>()
}

fn gather_patterns<'a>(value: &'a Value, patterns: &mut HashSet<&'a str>) {
    patterns.extend(value["pattern"].as_str());
    patterns.extend(value["patternProperties"].as_object().into_iter().flatten().map(|(pattern, _)| pattern.as_str()));
    within(value).for_each(|inner| gather_patterns(inner, patterns));
}

fn check_size(schema: &Value) -> Result<(), String> {
    let mut patterns = HashSet::new();
    gather_patterns(schema, &mut patterns);
    let sizes = [
        (schema.to_string().len(), MAX_BYTES, "bytes"),
        (total(schema, |value| usize::from(value.is_object())), MAX_OBJECTS, "JSON objects"),
        (total(schema, |value| value["required"].as_array().map_or(0, Vec::len)), MAX_OBJECTS, "required names"),
        (total(schema, |value| value["properties"].as_object().map_or(0, Map::len)), MAX_OBJECTS, "properties"),
        (total(schema, |_| 1), MAX_VALUES, "JSON values"),
        (patterns.into_iter().map(str::len).sum(), MAX_PATTERN_BYTES, "bytes of different patterns"),
    ];
    match sizes.into_iter().find(|(size, most, _)| size > most) {
        Some((_, most, unit)) => Err(format!("it holds more than {most} {unit}")),
        None if expanded_values(schema) > MAX_EXPANDED_VALUES => {
            Err(format!("its alternatives multiply out to more than {MAX_EXPANDED_VALUES} JSON values"))
        }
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
