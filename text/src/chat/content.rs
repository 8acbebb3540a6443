//! What the three APIs spell alike.

use super::body::Body;
use super::field::Field;
use super::{Chat, Message, PastCall, ResponseFormat, ToolChoice};
use crate::ChatError;
use crate::json::{Json, Style};

/// A string, or a list of text parts.
pub fn texts(body: &Body, field: &Field) -> Result<Vec<String>, ChatError> {
    match field.value {
        Json::String(text) => Ok(vec![text.clone()]),
        Json::Array(_) | Json::Null => body.parts(field)?.iter().map(part).collect(),
        _ => Err(field.refuse("must be a string or an array of text parts")),
    }
}

pub fn part(field: &Field) -> Result<String, ChatError> {
    let kind = field.member("type")?.optional_text()?;
    let key = if kind == Some("refusal") { "refusal" } else { "text" };
    match (kind, field.member(key)?.optional_text()?) {
        (Some("image" | "image_url" | "input_image"), _) => {
            Err(field.refuse("is an image, and only text is supported; remove it"))
        }
        (_, Some(text)) => Ok(text.into()),
        (_, None) => Err(field.refuse("has no `text`, and only text parts are supported")),
    }
}

/// Takes over the `cache_control` of the message as it was sent, and of its `parts`.
pub fn mark(message: &mut Message, sent: &Json, parts: &Json) {
    let is_marked = |value: &Json| !matches!(value.get("cache_control"), Json::Null);
    message.has_cache_mark = is_marked(sent) || parts.items().last().is_some_and(is_marked);
    message.parts_after_mark = parts.items().iter().rev().skip(1).position(is_marked).map(|skipped| skipped + 1);
}

pub fn call(id: &Field, name: &Field, arguments: &Field) -> Result<PastCall, ChatError> {
    Ok(PastCall {
        id: id.optional_text()?.map(String::from),
        name: name.non_empty_text()?.ok_or_else(|| name.refuse("is required"))?,
        arguments: match arguments.value {
            Json::Null => String::new(),
            Json::String(text) => text.clone(),
            Json::Object(_) => arguments.value.print(Style::SPACED),
            _ => return Err(arguments.refuse("must be a string of JSON, or an object")),
        },
    })
}

/// A flat declaration in the form of chat completions. Its schema stands under `schema_key`.
pub fn function(tool: &Field, name: String, schema_key: &str) -> Json {
    let given = [("description", "description"), ("parameters", schema_key), ("strict", "strict")];
    let given =
        given.into_iter().filter(|(_, key)| tool.has(key)).map(|(ours, key)| (ours, tool.value.get(key).clone()));
    let function = Json::object([("name", Json::String(name))].into_iter().chain(given));
    Json::object([("type", Json::String("function".into())), ("function", function)])
}

pub fn tool_mode(field: &Field) -> Result<ToolChoice, ChatError> {
    match field.value.as_str() {
        _ if field.is_absent() => Ok(ToolChoice::Auto),
        Some("auto") => Ok(ToolChoice::Auto),
        Some("none") => Ok(ToolChoice::None),
        Some("required") => Ok(ToolChoice::Required),
        _ => Err(field.refuse("must be auto, none, required, or an object that names a function")),
    }
}

/// A format whose `schema` and `strict` stand beside its `type`.
pub fn flat_format(chat: &mut Chat, field: &Field) -> Result<(), ChatError> {
    let kind = field.optional_member("type")?;
    chat.response_format = match kind.optional_text()? {
        None | Some("text") => ResponseFormat::Text,
        Some("json_object") => ResponseFormat::JsonObject,
        Some("json_schema") if field.has("schema") => ResponseFormat::JsonSchema(field.value.get("schema").clone()),
        Some("json_schema") => return Err(field.member("schema")?.refuse("is required")),
        Some(_) => return Err(kind.refuse("must be text, json_object or json_schema")),
    };
    chat.is_format_strict = field.optional_member("strict")?.switch()? == Some(true);
    Ok(())
}
