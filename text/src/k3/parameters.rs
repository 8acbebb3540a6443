//! A function's schema, taken apart for K3's calls, in which each argument is an element of its own.

use serde_json::{Value, json};

use crate::guide::{Function, JsonMatcher, Schemas, schema};

/// More are written as one JSON object.
const MOST_LISTED: usize = 256;
/// Each `type` of an argument, and the characters that its JSON may start with.
const KINDS: [(&str, &str); 6] =
    [("string", "\""), ("number", "-0123456789"), ("boolean", "tf"), ("null", "n"), ("object", "{"), ("array", "[")];

pub enum Parameters {
    /// The model may write what it likes.
    Loose,
    /// In any order, and each once at most.
    Listed(Vec<Property>),
    /// In a `json` element, as the schema ties its properties together.
    Whole(JsonMatcher),
}

pub struct Property {
    pub key: String,
    pub is_required: bool,
    pub kinds: Vec<&'static str>,
    /// `None` for any string.
    pub value: Option<JsonMatcher>,
}

impl Parameters {
    pub fn new(function: &Function, schemas: &mut Schemas) -> Self {
        let Some(root) = function.held_to.as_ref() else { return Self::Loose };
        let object = schema::resolve(root, root);
        let is_plain = schema::asks_only(object, &["type", "properties", "required", "additionalProperties"]);
        let is_empty = |keyword| object[keyword].as_object().is_none_or(|members| members.is_empty());
        let lists_nothing = is_empty("properties") && object["required"].as_array().is_none_or(Vec::is_empty);
        let is_map = !is_empty("additionalProperties");
        if is_plain && lists_nothing && !is_map && object["additionalProperties"] != false {
            return Self::Loose;
        }
        let listed = (is_plain && !is_map).then(|| Self::listed(root, object, schemas)).flatten();
        // A list holds only the declared ones.
        if listed.is_some() && object.get("additionalProperties").is_some_and(|further| *further != false) {
            schemas.give_up("additionalProperties");
        }
        let whole = || {
            let mut schema = root.clone();
            schema.as_object_mut()?.entry("type").or_insert("object".into());
            schemas.compile(&schema).ok().map(Self::Whole)
        };
        listed.or_else(whole).unwrap_or_else(|| {
            schemas.give_up("parameters");
            Self::Loose
        })
    }

    fn listed(root: &Value, object: &Value, schemas: &mut Schemas) -> Option<Self> {
        let required = Vec::from_iter(object["required"].as_array().into_iter().flatten().filter_map(Value::as_str));
        let declared = Vec::from_iter(object["properties"].as_object().into_iter().flatten());
        if declared.len() > MOST_LISTED || required.iter().any(|&key| object["properties"].get(key).is_none()) {
            return None;
        }
        let property = |(key, own): (&String, &Value)| {
            let is_required = required.contains(&key.as_str());
            if own["type"] == "string" && schema::asks_only(own, &["type"]) {
                return Some(Property { key: key.clone(), is_required, kinds: vec!["string"], value: None });
            }
            let alone = json!({"allOf": [own]});
            let mut value = schemas.compile(&schema::detached(alone, root)).ok()?;
            let kinds = KINDS.iter().filter(|(_, starts)| starts.bytes().any(|byte| value.allows_byte(byte)));
            let kinds = kinds.map(|&(kind, _)| kind).collect();
            Some(Property { key: key.clone(), is_required, kinds, value: Some(value) })
        };
        declared.into_iter().map(property).collect::<Option<_>>().map(Self::Listed)
    }
}
