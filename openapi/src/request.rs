use std::collections::HashMap;

use serde_json::{Map, Value};

use crate::no_effect;
use crate::schema::CONTRACT;
use crate::{Schema, Violation, excerpt};

/// A request's schema, split by field so that a caller can find the first bad one in body order.
pub struct RequestSchema {
    fields: HashMap<&'static str, Field>,
    required: Vec<&'static str>,
    samples: bool,
}

struct Field {
    schema: Schema,
    /// What it must fit as well while output is greedy.
    if_greedy: Option<Schema>,
    definition: &'static Value,
}

impl RequestSchema {
    pub fn chat() -> Self {
        Self::compile(&["SamplingFields", "SharedFields", "ChatRequest"])
    }

    pub fn completion() -> Self {
        Self::compile(&["SamplingFields", "SharedFields", "CompletionRequest"])
    }

    pub fn responses() -> Self {
        Self::compile(&["SamplingFields", "ResponseRequest"])
    }

    pub fn messages() -> Self {
        Self::compile(&["SamplingFields", "MessageRequest"])
    }

    pub fn infill() -> Self {
        Self::compile(&["SamplingFields", "InfillRequest"])
    }

    pub fn tokenize() -> Self {
        Self::compile(&["SamplingFields", "SharedFields", "ChatRequest", "TokenizeText"]).requiring_nothing()
    }

    pub fn detokenize() -> Self {
        Self::compile(&["DetokenizeRequest"])
    }

    pub fn cancel() -> Self {
        Self::compile(&["CancelRequest"])
    }

    /// For a server that honours the fields of sampling, if `samples`. Without this, output is greedy.
    pub fn sampling(self, samples: bool) -> Self {
        Self { samples, ..self }
    }

    fn requiring_nothing(self) -> Self {
        Self { required: Vec::new(), ..self }
    }

    fn compile(owners: &[&str]) -> Self {
        let schemas = &CONTRACT["components"]["schemas"];
        let mut fields = HashMap::new();
        for &owner in owners {
            for (name, definition) in schemas[owner]["properties"].as_object().into_iter().flatten() {
                let pointer = format!("/components/schemas/{owner}/properties/{name}");
                let if_greedy = definition.get("x-greedy").map(|_| Schema::at(&format!("{pointer}/x-greedy")));
                fields.insert(name.as_str(), Field { schema: Schema::at(&pointer), if_greedy, definition });
            }
        }
        let required = owners.iter().filter_map(|&owner| schemas[owner]["required"].as_array()).flatten();
        Self { fields, required: required.filter_map(Value::as_str).collect(), samples: false }
    }

    pub fn check_field(&self, name: &str, value: &Value) -> Result<(), Violation> {
        match self.fields.get(name) {
            Some(field) => {
                field.schema.check(name, value)?;
                field.if_greedy.iter().filter(|_| !self.samples).try_for_each(|schema| schema.check(name, value))
            }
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
        let is_honoured = |field: &Field| self.samples && field.definition["x-sampling"] == true;
        self.fields.get(name).is_some_and(|field| field.definition["x-no-effect"] == true && !is_honoured(field))
    }

    /// Adds the names of all that changes nothing in a field that has passed its check, at any depth.
    pub fn name_without_effect(&self, name: &str, value: &Value, names: &mut Vec<String>) {
        match self.fields.get(name) {
            _ if self.has_no_effect(name) => names.push(name.into()),
            Some(field) => no_effect::collect(field.definition, value, Some(name), names),
            None => {}
        }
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
