use std::borrow::Cow;
use std::collections::HashMap;

use deltafin_openapi::{RequestSchema, Violation, drop_nulls};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::surrogates;
use crate::app::App;
use crate::error::ApiError;

/// The lists that hold messages, their parts and their calls.
const LISTS: [&str; 6] = ["messages", "input", "system", "content", "output", "tool_calls"];
/// Keys and types in them that reach the prompt. Some are also top-level fields, which is what ignoring them is meant for.
const READ_INSIDE: [&str; 17] = [
    "arguments",
    "content",
    "function",
    "function_call",
    "id",
    "input",
    "message",
    "name",
    "output",
    "reasoning",
    "reasoning_content",
    "role",
    "summary",
    "text",
    "tool",
    "tools",
    "type",
];

/// A request's fields in the order sent, less the null and the ignored ones.
pub struct Body<'a> {
    source: Cow<'a, str>,
    fields: Map<String, Value>,
    ignored: Vec<String>,
    /// The ignored keys and types of parts that its messages had.
    dropped_inside: Vec<String>,
    /// All the types of parts that are ignored. A stored response may have had some too.
    pub dropped_types: Vec<String>,
}

impl<'a> Body<'a> {
    pub fn parse(bytes: &'a [u8], ignored_fields: &[String]) -> Result<Self, ApiError> {
        let source =
            str::from_utf8(bytes).map_err(|error| ApiError::invalid(format!("the body is not UTF-8: {error}")))?;
        let source = surrogates::mend(source.trim_start_matches('\u{feff}'));
        let mut value = serde_json::from_str(&source).map_err(not_json)?;
        drop_nulls(&mut value);
        let Value::Object(mut fields) = value else {
            return Err(ApiError::invalid("the body must be a JSON object"));
        };
        let ignored = ignored_fields.iter().filter(|&name| fields.shift_remove(name).is_some()).cloned().collect();
        let dropped_types =
            Vec::from_iter(ignored_fields.iter().filter(|name| !READ_INSIDE.contains(&name.as_str())).cloned());
        let dropped_inside = dropped_types.iter().filter(|name| drop_inside(&mut fields, name)).cloned().collect();
        Ok(Self { source, fields, ignored, dropped_inside, dropped_types })
    }

    /// Refuses the first bad field.
    pub fn check(&self, schema: &RequestSchema, app: &App) -> Result<(), ApiError> {
        for (name, value) in &self.fields {
            schema.check_field(name, value)?;
            match (name.as_str(), value) {
                ("model", Value::String(asked)) if !asked.is_empty() && asked != app.model_name() => {
                    return Err(ApiError::unknown_model(asked, app.model_name()));
                }
                ("logit_bias", Value::Object(biases)) => check_ids(name, biases, app.served.vocab)?,
                _ => {}
            }
        }
        Ok(schema.check_required(&self.fields)?)
    }

    /// Null if absent.
    pub fn get(&self, name: &str) -> &Value {
        self.fields.get(name).unwrap_or(&Value::Null)
    }

    /// The body as it was spelt, less the ignored fields: a tool's nulls and long numbers must reach the prompt.
    pub fn text(&self) -> Result<Cow<'_, str>, ApiError> {
        if self.ignored.is_empty() {
            return Ok(Cow::Borrowed(&self.source));
        }
        Ok(serde_json::to_string(&self.spelt_fields()?).map_err(not_json)?.into())
    }

    /// The same with another value for one field.
    pub fn text_with(&self, name: &str, json: &str) -> Result<String, ApiError> {
        let mut fields = self.spelt_fields()?;
        fields.insert(name.into(), serde_json::from_str(json).map_err(not_json)?);
        serde_json::to_string(&fields).map_err(not_json)
    }

    fn spelt_fields(&self) -> Result<HashMap<String, &RawValue>, ApiError> {
        let mut fields: HashMap<String, &RawValue> = serde_json::from_str(&self.source).map_err(not_json)?;
        fields.retain(|name, _| !self.ignored.contains(name));
        Ok(fields)
    }

    pub fn fields_without_effect(&self, schema: &RequestSchema) -> Vec<String> {
        let mut names = Vec::new();
        self.fields.iter().for_each(|(name, value)| schema.name_without_effect(name, value, &mut names));
        if self.get("stream_options")["include_obfuscation"] == true {
            names.push("include_obfuscation".into());
        }
        names.extend_from_slice(&self.ignored);
        names.extend(self.dropped_inside.iter().filter(|name| !self.ignored.contains(name)).cloned());
        names
    }
}

/// Removes the key, and the items of that type, from an object's lists at any depth. Says whether there were any.
fn drop_inside(object: &mut Map<String, Value>, name: &str) -> bool {
    let mut was_there = false;
    let lists = object.iter_mut().filter(|(key, _)| LISTS.contains(&key.as_str()));
    for list in lists.filter_map(|(_, value)| value.as_array_mut()) {
        let len = list.len();
        list.retain(|item| item["type"] != name);
        was_there |= list.len() < len;
        for item in list.iter_mut().filter_map(Value::as_object_mut) {
            was_there |= item.shift_remove(name).is_some();
            was_there |= drop_inside(item, name);
        }
    }
    was_there
}

fn check_ids(param: &str, by_id: &Map<String, Value>, vocab: usize) -> Result<(), Violation> {
    match by_id.keys().find(|id| !id.parse().is_ok_and(|id: usize| id < vocab)) {
        Some(id) => Err(Violation::new(param, &format!("names token {id}, but this model's ids are below {vocab}"))),
        None => Ok(()),
    }
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn not_json(error: serde_json::Error) -> ApiError {
    ApiError::invalid(format!("the body is not valid JSON: {error}"))
}
