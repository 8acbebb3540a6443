use std::borrow::Cow;
use std::collections::HashMap;

use deltafin_openapi::{RequestSchema, Violation, drop_nulls};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use crate::app::App;
use crate::error::ApiError;

/// A request's fields in the order sent, less the null and the ignored ones.
pub struct Body<'a> {
    source: &'a str,
    fields: Map<String, Value>,
    ignored: Vec<String>,
}

impl<'a> Body<'a> {
    pub fn parse(bytes: &'a [u8], ignored_fields: &[String]) -> Result<Self, ApiError> {
        let source =
            str::from_utf8(bytes).map_err(|error| ApiError::invalid(format!("the body is not UTF-8: {error}")))?;
        let source = source.trim_start_matches('\u{feff}');
        let mut value = serde_json::from_str(source).map_err(not_json)?;
        drop_nulls(&mut value);
        let Value::Object(mut fields) = value else {
            return Err(ApiError::invalid("the body must be a JSON object"));
        };
        let ignored = ignored_fields.iter().filter(|&name| fields.shift_remove(name).is_some()).cloned().collect();
        Ok(Self { source, fields, ignored })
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
    pub fn text(&self) -> Result<Cow<'a, str>, ApiError> {
        if self.ignored.is_empty() {
            return Ok(self.source.into());
        }
        let mut fields: HashMap<String, &RawValue> = serde_json::from_str(self.source).map_err(not_json)?;
        fields.retain(|name, _| !self.ignored.contains(name));
        Ok(serde_json::to_string(&fields).map_err(not_json)?.into())
    }

    /// Read as floats because `8.0` and `1e30` are integers in JSON Schema; the cast saturates.
    pub fn token_limits(&self) -> impl Iterator<Item = usize> {
        let names = ["max_tokens", "max_completion_tokens", "n_predict"];
        names.into_iter().filter_map(|name| self.get(name).as_f64()).map(|limit| limit as usize)
    }

    pub fn fields_without_effect(&self, schema: &RequestSchema) -> Vec<String> {
        let mut names: Vec<_> = self.fields.keys().filter(|name| schema.has_no_effect(name)).cloned().collect();
        if self.get("stream_options")["include_obfuscation"] == true {
            names.push("include_obfuscation".into());
        }
        if self.tools().any(|tool| tool["function"]["strict"] == true) {
            names.push("strict".into());
        }
        names.extend_from_slice(&self.ignored);
        names
    }

    fn tools(&self) -> impl Iterator<Item = &Value> {
        let declared_later = items(self.get("messages")).flat_map(|message| items(&message["tools"]));
        items(self.get("tools")).chain(declared_later)
    }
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
