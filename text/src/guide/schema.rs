//! Rewrites a client's JSON Schema in the keywords that the grammar knows.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

const ANNOTATIONS: [&str; 13] = [
    "$comment",
    "$defs",
    "$id",
    "$schema",
    "contentSchema",
    "default",
    "definitions",
    "deprecated",
    "description",
    "examples",
    "readOnly",
    "title",
    "writeOnly",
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
const FORMATS: [&str; 10] =
    ["date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid"];
const BOUNDS: [&str; 4] = ["exclusiveMaximum", "exclusiveMinimum", "maximum", "minimum"];
/// The largest double below 2⁶³. The grammar reads bounds as doubles, and counts in 64 bits.
const LARGEST_BOUND: f64 = 9_223_372_036_854_774_784.0;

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
    let is_allowed = |key: &String| keywords.contains(&key.as_str()) || ANNOTATIONS.contains(&key.as_str());
    schema.as_object().is_some_and(|members| members.keys().all(is_allowed))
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

/// `None` if they all are sorted already.
pub fn with_sorted_properties(schema: &Value) -> Option<Value> {
    let mut sorted = schema.clone();
    let mut differs = false;
    walk(&mut sorted, &mut |schema| {
        if let Some(properties) = schema.get_mut("properties").and_then(Value::as_object_mut) {
            differs |= !properties.keys().is_sorted();
            properties.sort_keys();
        }
    });
    differs.then_some(sorted)
}

pub struct Simplifier<'a> {
    root: &'a Value,
    concession: Concession,
    can_match: &'a mut dyn FnMut(&str) -> bool,
    unenforced: Vec<&'static str>,
}

impl<'a> Simplifier<'a> {
    /// Also gives the keywords that the result doesn't enforce.
    pub fn run(
        root: &'a Value,
        concession: Concession,
        can_match: &'a mut dyn FnMut(&str) -> bool,
    ) -> (Value, Vec<&'static str>) {
        let mut simplifier = Self { root, concession, can_match, unenforced: Vec::new() };
        let mut simple = root.clone();
        walk(&mut simple, &mut |schema| simplifier.simplify(schema));
        (simple, simplifier.unenforced)
    }

    fn simplify(&mut self, schema: &mut Value) {
        if schema["not"] == json!({}) || schema["not"] == true {
            *schema = Value::Bool(false);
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
        for (_, bound) in members.iter_mut().filter(|(key, _)| BOUNDS.contains(&key.as_str())) {
            if let Some(number) = bound.as_f64().filter(|number| number.abs() > LARGEST_BOUND) {
                *bound = LARGEST_BOUND.copysign(number).into();
            }
        }
        if members.get("format").and_then(Value::as_str).is_some_and(|format| !FORMATS.contains(&format)) {
            self.remove(members, "format");
        }
        if self.concession >= Concession::Fragile {
            // What the patterns allowed would otherwise count as additional.
            if members.contains_key("patternProperties") {
                members.shift_remove("additionalProperties");
            }
            FRAGILE.into_iter().for_each(|keyword| self.remove(members, keyword));
        }
        UNSUPPORTED.into_iter().for_each(|keyword| self.remove(members, keyword));
    }

    fn remove(&mut self, members: &mut Map<String, Value>, keyword: &'static str) {
        if members.shift_remove(keyword).is_some() && !self.unenforced.contains(&keyword) {
            self.unenforced.push(keyword);
        }
    }

    /// A map's `propertyNames`, as the properties that it allows.
    fn spell_out_names(&self, members: &mut Map<String, Value>) {
        // Each name gets a copy of the values' schema.
        const MOST_COPIED_BYTES: usize = 64 << 10;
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
        if keys.len() * values.to_string().len() <= MOST_COPIED_BYTES && !values.to_string().contains("propertyNames") {
            let listed = keys.into_iter().map(|key| (key, values.clone())).collect();
            members.insert(keyword.into(), listed);
            members.insert("additionalProperties".into(), false.into());
            members.shift_remove("propertyNames");
        }
    }

    fn simplify_pattern(&mut self, members: &mut Map<String, Value>) {
        let Some(pattern) = members.get("pattern").and_then(Value::as_str) else { return };
        if self.concession >= Concession::Patterns && !(self.can_match)(pattern) {
            let wider = without_lookarounds(pattern);
            self.remove(members, "pattern");
            members.extend((self.can_match)(&wider).then(|| ("pattern".into(), wider.into())));
        }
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
