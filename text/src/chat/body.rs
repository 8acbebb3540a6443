//! A request's top-level fields, each parsed when it is asked for.

use std::collections::HashMap;

use serde_json::value::RawValue;

use super::field::Field;
use crate::ChatError;
use crate::json::Json;

pub struct Body<'a> {
    fields: HashMap<String, &'a RawValue>,
    /// The types of content parts that are left out.
    pub dropped_types: &'a [String],
}

impl<'a> Body<'a> {
    pub fn parse(text: &'a str, dropped_types: &'a [String]) -> Result<Self, ChatError> {
        let fields = serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| ChatError {
            param: String::new(),
            message: format!("the request must be a JSON object: {error}"),
        })?;
        Ok(Self { fields, dropped_types })
    }

    pub fn read<T>(&self, name: &str, read: impl FnOnce(&Field) -> Result<T, ChatError>) -> Result<T, ChatError> {
        let value = self.fields.get(name).map_or(Ok(Json::Null), |raw| Json::parse(raw.get())).map_err(|error| {
            let limits = "nest fewer than 128 levels, and hold only valid Unicode and numbers that fit a double";
            ChatError::new(name, format!("must {limits}: {error} of its value"))
        })?;
        read(&Field::new(name, &value))
    }

    /// The items of a list of parts, less the dropped ones.
    pub fn parts<'f>(&self, list: &Field<'f>) -> Result<Vec<Field<'f>>, ChatError> {
        let is_dropped = |kind: &str| self.dropped_types.iter().any(|dropped| dropped == kind);
        Ok(list.items()?.filter(|part| !part.value.get("type").as_str().is_some_and(is_dropped)).collect())
    }
}
