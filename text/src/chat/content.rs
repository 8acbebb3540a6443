//! What the three APIs spell alike.

use super::body::Body;
use super::field::Field;
use super::{Chat, Message, PastCall, ResponseFormat, ToolChoice, images};
use crate::ChatError;
use crate::image::ImageFile;
use crate::json::{Json, Style};

#[derive(Default)]
pub struct Parts {
    pub texts: Vec<String>,
    /// Each with the index of the empty text that stands for it.
    pub images: Vec<(usize, ImageFile)>,
}

impl Parts {
    /// A string, or a list of parts.
    pub fn read(body: &Body, field: &Field) -> Result<Self, ChatError> {
        let mut parts = Self::default();
        match field.value {
            Json::String(text) => parts.texts.push(text.clone()),
            Json::Array(_) | Json::Null => body.parts(field)?.iter().try_for_each(|part| parts.push(part))?,
            _ => return Err(field.refuse("must be a string or an array of parts")),
        }
        Ok(parts)
    }

    pub fn push(&mut self, part: &Field) -> Result<(), ChatError> {
        if let Some(file) = images::read(part)? {
            self.images.push((self.texts.len(), file));
            self.texts.push(String::new());
            return Ok(());
        }
        let key = if part.member("type")?.optional_text()? == Some("refusal") { "refusal" } else { "text" };
        let text = part.member(key)?.optional_text()?;
        self.texts
            .push(text.ok_or_else(|| part.refuse("has no `text`, and only text and images are supported"))?.into());
        Ok(())
    }

    pub fn only_texts(self) -> Result<Vec<String>, ChatError> {
        match self.images.first() {
            Some((_, file)) => Err(ChatError::new(&file.path, "is an image, which only a user or a tool can send")),
            None => Ok(self.texts),
        }
    }
}

/// A string, or a list of text parts.
pub fn texts(body: &Body, field: &Field) -> Result<Vec<String>, ChatError> {
    Parts::read(body, field)?.only_texts()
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
