use std::sync::LazyLock;

use jsonschema::Validator;
use serde_json::{Value, json};

use crate::{DOCUMENT, Violation};

pub(crate) static CONTRACT: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(DOCUMENT).expect("the embedded contract is JSON"));

/// One compiled schema of the contract.
pub struct Schema(Validator);

impl Schema {
    /// The schema of this name in the contract's `components`, if there is one.
    pub fn named(name: &str) -> Option<Self> {
        let pointer = format!("/components/schemas/{name}");
        CONTRACT.pointer(&pointer).map(|_| Self::at(&pointer))
    }

    pub(crate) fn at(pointer: &str) -> Self {
        // A validator keeps its whole document, so this holds only the parts that the schema reaches.
        let mut root = json!({"$ref": format!("#{pointer}")});
        copy_reached(pointer, &mut root);
        Self(jsonschema::draft202012::new(&root).expect("the embedded contract's schemas compile"))
    }

    /// `param` is what a violation calls `value`.
    pub fn check(&self, param: &str, value: &Value) -> Result<(), Violation> {
        self.0.validate(value).map_err(|error| Violation::explain(param, &error))
    }
}

fn copy_reached(pointer: &str, root: &mut Value) {
    if let (Some(schema), None) = (CONTRACT.pointer(pointer), root.pointer(pointer)) {
        *pointer.split('/').skip(1).fold(&mut *root, |place, key| &mut place[key]) = schema.clone();
        copy_references(schema, root);
    }
}

fn copy_references(value: &Value, root: &mut Value) {
    match value {
        Value::Object(members) => members.values().for_each(|member| copy_references(member, root)),
        Value::Array(items) => items.iter().for_each(|item| copy_references(item, root)),
        _ => {}
    }
    if let Some(target) = value["$ref"].as_str().and_then(|target| target.strip_prefix('#')) {
        copy_reached(target, root);
    }
}
