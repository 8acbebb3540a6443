use std::collections::HashMap;

use serde_json::{Map, Value};

use crate::schema::CONTRACT;
use crate::{Schema, Violation, excerpt};

/// A request's schema, split by field so that a caller can find the first bad one in body order.
pub struct RequestSchema {
    fields: HashMap<&'static str, Field>,
    required: Vec<&'static str>,
}

struct Field {
    schema: Schema,
    no_effect: bool,
}

impl RequestSchema {
    pub fn chat() -> Self {
        Self::compile(&["SharedFields", "ChatRequest"])
    }

    pub fn completion() -> Self {
        Self::compile(&["SharedFields", "CompletionRequest"])
    }

    pub fn tokenize() -> Self {
        Self::compile(&["SharedFields", "ChatRequest", "TokenizeText"]).requiring_nothing()
    }

    pub fn detokenize() -> Self {
        Self::compile(&["DetokenizeRequest"])
    }

    pub fn cancel() -> Self {
        Self::compile(&["CancelRequest"])
    }

    fn requiring_nothing(self) -> Self {
        Self { required: Vec::new(), ..self }
    }

    fn compile(owners: &[&str]) -> Self {
        let schemas = &CONTRACT["components"]["schemas"];
        let mut fields = HashMap::new();
        for &owner in owners {
            for (name, definition) in schemas[owner]["properties"].as_object().into_iter().flatten() {
                let schema = Schema::at(&format!("/components/schemas/{owner}/properties/{name}"));
                fields.insert(name.as_str(), Field { schema, no_effect: definition["x-no-effect"] == true });
            }
        }
        let required = owners.iter().filter_map(|&owner| schemas[owner]["required"].as_array()).flatten();
        Self { fields, required: required.filter_map(Value::as_str).collect() }
    }

    pub fn check_field(&self, name: &str, value: &Value) -> Result<(), Violation> {
        match self.fields.get(name) {
            Some(field) => field.schema.check(name, value),
            None => Err(Violation::new(
                excerpt(name),
                "is not a field of this endpoint; remove it, or have the server drop it with `--ignore-field`",
            )),
        }
    }

    pub fn check_required(&self, body: &Map<String, Value>) -> Result<(), Violation> {
        match self.required.iter().find(|&&name| !body.contains_key(name)) {
            Some(&name) => Err(Violation::new(name, "is required")),
            None => Ok(()),
        }
    }

    /// Whether the field is accepted although it changes nothing.
    pub fn has_no_effect(&self, name: &str) -> bool {
        self.fields.get(name).is_some_and(|field| field.no_effect)
    }
}

/// Removes null members at every depth. In a request they mean absent, so the schemas don't mention them.
pub fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(members) => {
            members.retain(|_, member| !member.is_null());
            members.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}
