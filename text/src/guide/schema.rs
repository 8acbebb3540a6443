//! Rewrites a client's JSON Schema in the keywords that the grammar knows.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

/// Those that the grammar has in full.
const SUPPORTED: [&str; 20] = [
    "$ref",
    "additionalItems",
    "additionalProperties",
    "allOf",
    "anyOf",
    "const",
    "enum",
    "format",
    "items",
    "maxItems",
    "maxLength",
    "minItems",
    "minLength",
    "nullable",
    "oneOf",
    "pattern",
    "prefixItems",
    "properties",
    "required",
    "type",
];
const UNSUPPORTED: [&str; 16] = [
    "$dynamicRef",
    "$recursiveRef",
    "contains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "else",
    "if",
    "maxContains",
    "minContains",
    "not",
    "propertyNames",
    "then",
    "unevaluatedItems",
    "unevaluatedProperties",
    "uniqueItems",
];
/// The grammar has these only in simple cases.
const FRAGILE: [&str; 4] = ["maxProperties", "minProperties", "multipleOf", "patternProperties"];
const OF_CONTAINERS: [&str; 7] =
    ["additionalProperties", "items", "maxItems", "minItems", "properties", "required", "type"];
const TYPES: [&str; 7] = ["array", "boolean", "integer", "null", "number", "object", "string"];
const FORMATS: [&str; 10] =
    ["date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid"];
const BOUNDS: [&str; 4] = ["exclusiveMaximum", "exclusiveMinimum", "maximum", "minimum"];
/// The grammar reads bounds as doubles, and counts in 64 bits. This is the least double that it can negate there.
const LEAST_INTEGER: f64 = -9_223_372_036_854_774_784.0;

/// How much is given up, in the order in which it is tried.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Concession {
    Least,
    Patterns,
    OneOf,
    Fragile,
}

impl Concession {
    pub const ALL: [Self; 4] = [Self::Least, Self::Patterns, Self::OneOf, Self::Fragile];
}

/// Visits a schema, and then all the schemas that it then holds.
fn walk(schema: &mut Value, visit: &mut dyn FnMut(&mut Value)) {
    if schema.is_object() {
        visit(schema);
    }
    for (keyword, value) in schema.as_object_mut().into_iter().flatten() {
        match (keyword.as_str(), value) {
            ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(members)) => {
                members.values_mut().for_each(|member| walk(member, visit));
            }
            ("allOf" | "anyOf" | "oneOf" | "prefixItems" | "items", Value::Array(items)) => {
                items.iter_mut().for_each(|item| walk(item, visit));
            }
            ("items" | "additionalItems" | "additionalProperties" | "propertyNames", inner) => walk(inner, visit),
            _ => {}
        }
    }
}

/// Whether all its keywords but these are annotations.
pub fn asks_only(schema: &Value, keywords: &[&str]) -> bool {
    let asks = |key: &&str| [&SUPPORTED[..], &UNSUPPORTED, &FRAGILE, &BOUNDS].iter().any(|known| known.contains(key));
    schema.as_object().is_some_and(|all| all.keys().map(String::as_str).filter(asks).all(|key| keywords.contains(&key)))
}

/// What a bare `$ref` into `root` stands for, or else the schema itself.
pub fn resolve<'a>(schema: &'a Value, root: &'a Value) -> &'a Value {
    let target = || root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?);
    target().filter(|_| asks_only(schema, &["$ref"])).unwrap_or(schema)
}

/// A schema for a place under `$defs` of another, by this name. Also says whether it refers to anything.
pub fn moved(schema: &Value, name: &str) -> (Value, bool) {
    let mut moved = schema.clone();
    let mut refers = false;
    walk(&mut moved, &mut |schema| {
        schema.as_object_mut().and_then(|members| members.shift_remove("$id"));
        if let Some(pointer) = schema["$ref"].as_str().and_then(|target| target.strip_prefix('#'))
            && (pointer.is_empty() || pointer.starts_with('/'))
        {
            schema["$ref"] = format!("#/$defs/{name}{pointer}").into();
        }
        refers |= schema.get("$ref").is_some();
    });
    (moved, refers)
}

/// A part of `root` as a schema of its own.
pub fn detached(part: Value, root: &Value) -> Value {
    let (mut part, refers) = moved(&part, "root");
    if refers {
        part["$defs"] = json!({"root": moved(root, "root").0});
    }
    part
}

/// The schema in each order in which a model may well write an object's keys: its own or sorted, which is how K3 is
/// shown them, and either with the required ones first. The grammar takes keys only in their schema's order.
pub fn orders(schema: &Value) -> Vec<Value> {
    let reordered = |(is_sorted, required_first): (bool, bool)| {
        let mut copy = schema.clone();
        walk(&mut copy, &mut |schema| {
            let required = schema["required"].as_array().filter(|_| required_first).into_iter().flatten();
            let required: HashSet<String> = required.filter_map(Value::as_str).map(String::from).collect();
            let Some(properties) = schema.get_mut("properties").and_then(Value::as_object_mut) else { return };
            let mut members = Vec::from_iter(std::mem::take(properties));
            members.sort_by_cached_key(|(key, _)| (!required.contains(key), is_sorted.then(|| key.clone())));
            properties.extend(members);
        });
        copy
    };
    let mut seen = HashSet::new();
    let all = [(false, false), (true, false), (false, true), (true, true)].into_iter().map(reordered);
    all.filter(|schema| seen.insert(schema.to_string())).collect()
}

/// What a simplified schema doesn't enforce.
#[derive(Default)]
pub struct Losses {
    pub keywords: Vec<&'static str>,
    /// One of them that lets through what a client's validator is likely to refuse.
    pub serious: Option<&'static str>,
}

pub struct Simplifier<'a> {
    root: &'a Value,
    is_root: bool,
    concession: Concession,
    can_match: &'a mut dyn FnMut(&str) -> bool,
    losses: Losses,
}

impl<'a> Simplifier<'a> {
    pub fn run(root: &'a Value, concession: Concession, can_match: &'a mut dyn FnMut(&str) -> bool) -> (Value, Losses) {
        let mut simplifier = Self { root, is_root: true, concession, can_match, losses: Losses::default() };
        let mut simple = root.clone();
        walk(&mut simple, &mut |schema| simplifier.simplify(schema));
        (simple, simplifier.losses)
    }

    fn simplify(&mut self, schema: &mut Value) {
        if schema["not"] == json!({}) || schema["not"] == true {
            *schema = Value::Bool(false);
        }
        // OpenAPI's way to allow null.
        let is_nullable =
            schema.as_object_mut().and_then(|members| members.shift_remove("nullable")) == Some(true.into());
        let is_container = schema["type"] == "object" || schema["type"] == "array";
        if is_nullable && is_container && asks_only(schema, &OF_CONTAINERS) {
            // In place, so that references into it hold.
            schema["type"] = json!([schema["type"], "null"]);
        } else if is_nullable {
            let definitions = schema.as_object_mut().and_then(|members| members.shift_remove_entry("$defs"));
            *schema =
                [("anyOf".into(), json!([schema.take(), {"type": "null"}]))].into_iter().chain(definitions).collect();
        }
        let Some(members) = schema.as_object_mut() else { return };
        let says_nothing = |key: &str, value: &Value| match key {
            "$schema" | "contentSchema" | "deprecated" => true,
            "uniqueItems" => value == false,
            "unevaluatedItems" | "unevaluatedProperties" => value == true,
            _ => false,
        };
        members.retain(|key, value| !says_nothing(key, value));
        self.spell_out_names(members);
        self.simplify_pattern(members);
        self.simplify_one_of(members);
        BOUNDS.into_iter().for_each(|keyword| self.simplify_bound(members, keyword));
        keep_whole_bounds_out(members);
        if members.get("format").and_then(Value::as_str).is_some_and(|format| !FORMATS.contains(&format)) {
            self.tolerate(members, "format");
        }
        if self.concession >= Concession::Fragile {
            // What the patterns allowed would otherwise count as additional.
            if members.contains_key("patternProperties") {
                members.shift_remove("additionalProperties");
            }
            FRAGILE.into_iter().chain(BOUNDS).for_each(|keyword| self.remove(members, keyword));
        }
        // Such as `any`, which some tools have.
        if members.get("type").and_then(Value::as_str).is_some_and(|kind| !TYPES.contains(&kind)) && !self.is_root {
            self.remove(members, "type");
        }
        self.is_root = false;
        UNSUPPORTED.into_iter().for_each(|keyword| self.remove(members, keyword));
    }

    fn remove(&mut self, members: &mut Map<String, Value>, keyword: &'static str) {
        if members.contains_key(keyword) {
            self.losses.serious.get_or_insert(keyword);
        }
        self.tolerate(members, keyword);
    }

    fn tolerate(&mut self, members: &mut Map<String, Value>, keyword: &'static str) {
        if members.shift_remove(keyword).is_some() {
            self.name(keyword);
        }
    }

    fn name(&mut self, keyword: &'static str) {
        if !self.losses.keywords.contains(&keyword) {
            self.losses.keywords.push(keyword);
        }
    }

    fn simplify_bound(&mut self, members: &mut Map<String, Value>, keyword: &'static str) {
        let Some(bound) = members.get(keyword).and_then(Value::as_f64) else { return };
        let is_integer = members.get("type").is_some_and(|kind| kind == "integer");
        if is_integer && (i64::MIN as f64..=u64::MAX as f64).contains(&bound) {
            let exact = members[keyword].as_number().and_then(|number| number.as_i128());
            let is_rounded = |exact| exact != i128::from(bound as i64) && exact != i128::from(u64::MAX);
            if exact.is_some_and(is_rounded) {
                self.name(keyword);
            }
            members[keyword] = bound.max(LEAST_INTEGER).into();
        } else if bound.abs() == f64::MAX {
            members.shift_remove(keyword);
        } else if bound.abs() > -LEAST_INTEGER {
            self.tolerate(members, keyword);
        }
    }

    /// A map's `propertyNames`, as the properties that it allows.
    fn spell_out_names(&self, members: &mut Map<String, Value>) {
        // Each name gets a copy of the values' schema.
        const MOST_COPIED_BYTES: usize = 8 << 10;
        const NAME_BYTES: usize = 64;
        let Some(names) = members.get("propertyNames").map(|names| resolve(names, self.root)) else { return };
        if asks_only(names, &["type"]) {
            members.shift_remove("propertyNames");
            return;
        }
        let values = members.get("additionalProperties").cloned().unwrap_or(Value::Bool(true));
        let (keyword, keys) = match (names["enum"].as_array(), names["pattern"].as_str()) {
            _ if members.contains_key("properties") || members.contains_key("patternProperties") => return,
            (Some(keys), _) if asks_only(names, &["type", "enum"]) => {
                ("properties", keys.iter().filter_map(Value::as_str).collect())
            }
            (_, Some(pattern)) if asks_only(names, &["type", "pattern"]) => ("patternProperties", vec![pattern]),
            _ => return,
        };
        if keys.len() * (NAME_BYTES + values.to_string().len()) <= MOST_COPIED_BYTES
            && !values.to_string().contains("propertyNames")
        {
            let listed = keys.into_iter().map(|key| (key, values.clone())).collect();
            members.insert(keyword.into(), listed);
            members.insert("additionalProperties".into(), false.into());
            members.shift_remove("propertyNames");
        }
    }

    fn simplify_pattern(&mut self, members: &mut Map<String, Value>) {
        let Some(pattern) = members.get("pattern").and_then(Value::as_str) else { return };
        // Zod gives both, and means the pattern: its times have no zone, which the format demands.
        let has_format = members.get("format").and_then(Value::as_str).is_some_and(|format| FORMATS.contains(&format));
        if !has_format && self.concession < Concession::Patterns {
            return;
        }
        if (self.can_match)(pattern) {
            return self.tolerate(members, "format");
        }
        let wider = without_lookarounds(pattern);
        if has_format {
            self.tolerate(members, "pattern")
        } else {
            self.remove(members, "pattern")
        }
        members.extend((self.can_match)(&wider).then(|| ("pattern".into(), wider.into())));
    }

    fn simplify_one_of(&mut self, members: &mut Map<String, Value>) {
        let Some(options) = members.get("oneOf").filter(|_| !members.contains_key("anyOf")).cloned() else { return };
        if self.tags_differ(&options) {
            members.shift_remove("oneOf");
        } else if self.concession >= Concession::OneOf {
            self.remove(members, "oneOf");
        } else {
            return;
        }
        members.insert("anyOf".into(), options);
    }

    /// Whether no value can fit two options, as each requires one property to have values of its own.
    fn tags_differ(&self, options: &Value) -> bool {
        const MOST_TAGS_TRIED: usize = 16;
        let options = Vec::from_iter(options.as_array().into_iter().flatten().map(|option| resolve(option, self.root)));
        let is_tag = |name: &Value| {
            let mut seen = HashSet::new();
            options.iter().all(|option| {
                let tag = resolve(&option["properties"][name.as_str().unwrap_or_default()], self.root);
                let values = tag.get("const").map(std::slice::from_ref).or(tag["enum"].as_array().map(Vec::as_slice));
                option["type"] == "object"
                    && option["required"].as_array().is_some_and(|required| required.contains(name))
                    && values.is_some_and(|values| values.iter().all(|value| seen.insert(value.to_string())))
            })
        };
        let required = options.first().and_then(|first| first["required"].as_array());
        required.into_iter().flatten().take(MOST_TAGS_TRIED).any(is_tag)
    }
}

/// The grammar lets a whole number pass its own exclusive bound if the other bound is less than 1 away.
fn keep_whole_bounds_out(members: &mut Map<String, Value>) {
    const NUDGE: f64 = 1e-9;
    let bounds = Vec::from_iter(BOUNDS.iter().filter_map(|&keyword| members.get(keyword)?.as_f64()));
    for (keyword, inwards) in [("exclusiveMinimum", 1.0), ("exclusiveMaximum", -1.0)] {
        let is_narrow = |own: &f64| bounds.iter().any(|other| (2.0 * NUDGE..1.0).contains(&((other - own) * inwards)));
        if let Some(own) =
            members.get(keyword).and_then(Value::as_f64).filter(|own| own.fract() == 0.0).filter(is_narrow)
        {
            members[keyword] = (own + inwards * NUDGE).into();
        }
    }
}

/// A pattern that matches all that this one does.
fn without_lookarounds(pattern: &str) -> String {
    let mut kept = String::new();
    // Of the groups that are open since a lookaround began.
    let mut depth = 0;
    let mut is_escaped = false;
    let mut in_class = false;
    for (offset, character) in pattern.char_indices() {
        let is_syntax = !is_escaped && !in_class;
        let opens_lookaround = ["(?=", "(?!", "(?<=", "(?<!"].iter().any(|start| pattern[offset..].starts_with(start));
        if is_syntax && character == '(' && (depth > 0 || opens_lookaround) {
            depth += 1;
        }
        kept.extend((depth == 0).then_some(character));
        if is_syntax && character == ')' && depth > 0 {
            depth -= 1;
        }
        in_class = if is_escaped { in_class } else { character == '[' || in_class && character != ']' };
        is_escaped = !is_escaped && character == '\\';
    }
    kept
}
