//! Finds the nested members of a request that the contract marks `x-no-effect`.

use serde_json::Value;

use crate::schema::CONTRACT;

/// A member is named by its mark if that is a text, else by its `path`, and inside a list by its key alone.
pub fn collect(schema: &Value, value: &Value, path: Option<&str>, names: &mut Vec<String>) {
    if !value.is_object() && !value.is_array() {
        return;
    }
    let target = schema["$ref"].as_str().and_then(|target| CONTRACT.pointer(target.strip_prefix('#')?));
    let branch = schema.get("if").and_then(|test| schema.get(if holds(test, value) { "then" } else { "else" }));
    for part in target.into_iter().chain(branch).chain(schema["allOf"].as_array().into_iter().flatten()) {
        collect(part, value, path, names);
    }
    if let Some((items, own)) = value.as_array().zip(schema.get("items")) {
        items.iter().for_each(|item| collect(own, item, None, names));
    }
    for (key, own) in schema["properties"].as_object().into_iter().flatten() {
        let Some(member) = value.get(key) else { continue };
        let path = path.map(|path| format!("{path}.{key}"));
        let name = match &own["x-no-effect"] {
            Value::String(name) => name,
            Value::Bool(true) => path.as_ref().unwrap_or(key),
            _ => {
                collect(own, member, path.as_deref(), names);
                continue;
            }
        };
        if !names.contains(name) {
            names.push(name.clone());
        }
    }
}

/// The contract tells kinds of objects apart only by the members that they have, and by the values of one.
fn holds(test: &Value, value: &Value) -> bool {
    let mut required = test["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let fits = |(key, own): (&String, &Value)| {
        value.get(key).zip(own["enum"].as_array()).is_none_or(|(member, options)| options.contains(member))
    };
    test.get("type").is_none()
        && required.all(|key| value.get(key).is_some())
        && test["properties"].as_object().into_iter().flatten().all(fits)
}
