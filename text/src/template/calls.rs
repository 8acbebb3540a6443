//! How the families of template models write their calls.

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::ToolCall;
use crate::chat::PastCall;
use crate::json::{Json, Style, quote};

const OPEN_CALL: &str = "<tool_call>";
pub const CLOSE_CALL: &str = "</tool_call>";
const GRANITE_CALL: &str = "<|tool_call|>";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// One JSON list of all calls, which nothing closes.
    Granite,
    /// A JSON object in each pair of tags.
    Qwen,
    /// `<function=…>` and `<parameter=…>` in each pair of tags.
    QwenCoder,
}

impl Family {
    pub fn of(template: &str) -> Option<Self> {
        let has = |text| template.contains(text);
        match has(OPEN_CALL) {
            false => (has(GRANITE_CALL) && has("<|start_of_role|>")).then_some(Self::Granite),
            true if has("<function=") => Some(Self::QwenCoder),
            true => (has("\"arguments\\\": ") || has("\"arguments\": ")).then_some(Self::Qwen),
        }
    }

    /// Granite's template asks for its special token, but the small models spell the other.
    pub fn openings(self) -> &'static [&'static str] {
        if self == Self::Granite { &[OPEN_CALL, GRANITE_CALL] } else { &[OPEN_CALL] }
    }

    /// In reasoning only these are sure to begin a call. Within a line, the model may be speaking of the tag.
    pub fn openings_of_lines(self) -> &'static [&'static str] {
        if self == Self::Granite { &["\n<tool_call>", "\n<|tool_call|>"] } else { &["\n<tool_call>"] }
    }
}

/// A past call's arguments: an object if they are one, and else their text.
pub fn arguments(call: &PastCall) -> Json {
    match Json::parse(&call.arguments) {
        Ok(object @ Json::Object(_)) => object,
        _ if call.arguments.is_empty() => Json::object([]),
        _ => Json::String(call.arguments.clone()),
    }
}

pub fn as_granite_writes(calls: &[PastCall]) -> String {
    let call =
        |call: &PastCall| Json::object([("arguments", arguments(call)), ("name", Json::String(call.name.clone()))]);
    format!("{OPEN_CALL}{}", Json::Array(calls.iter().map(call).collect()).print(Style::SPACED))
}

/// The calls in what follows an opening, and the text after them. `None` if it holds none.
pub fn read<'a>(text: &'a str, functions: &[Json]) -> Option<(Vec<ToolCall>, &'a str)> {
    let text = text.trim_start();
    match text.strip_prefix("<function=") {
        Some(rest) => read_elements(rest, functions).map(|(call, rest)| (vec![call], rest)),
        None => read_json(text),
    }
}

fn read_json(text: &str) -> Option<(Vec<ToolCall>, &str)> {
    #[derive(Deserialize)]
    struct Written<'a> {
        name: String,
        #[serde(borrow, alias = "parameters")]
        arguments: Option<&'a RawValue>,
    }

    let whole: &RawValue = serde_json::Deserializer::from_str(text).into_iter().next()?.ok()?;
    let written: Vec<Written> = match text.starts_with('[') {
        true => serde_json::from_str(whole.get()).ok()?,
        false => vec![serde_json::from_str(whole.get()).ok()?],
    };
    let call = |Written { name, arguments }| {
        let source = arguments.map_or("{}", RawValue::get);
        // Some models write the object as a string.
        let unquoted = serde_json::from_str(source).ok().filter(|inner: &String| !inner.is_empty());
        (!name.is_empty()).then(|| ToolCall { name, arguments: unquoted.unwrap_or_else(|| source.into()) })
    };
    let calls = written.into_iter().map(call).collect::<Option<Vec<_>>>()?;
    (!calls.is_empty()).then(|| (calls, &text[whole.get().len()..]))
}

fn read_elements<'a>(text: &'a str, functions: &[Json]) -> Option<(ToolCall, &'a str)> {
    let (name, rest) = text.split_once('>').filter(|(name, _)| !name.is_empty())?;
    let (mut body, after) = rest.rsplit_once("</function>")?;
    let function = functions.iter().find(|function| function.get("name").as_str() == Some(name));
    let properties = function.map_or(&Json::Null, |function| function.get("parameters").get("properties"));
    let mut members = Vec::new();
    while let Some((_, rest)) = body.split_once("<parameter=") {
        let (key, rest) = rest.split_once('>')?;
        let value;
        (value, body) = rest.split_once("</parameter>")?;
        let value = value.strip_prefix('\n').unwrap_or(value);
        members.push(format!(
            "{}: {}",
            quote(key),
            typed(value.strip_suffix('\n').unwrap_or(value), properties.get(key))
        ));
    }
    Some((ToolCall { name: name.into(), arguments: format!("{{{}}}", members.join(", ")) }, after))
}

/// A bare value as JSON. Only its schema tells the text `7` from the number.
fn typed(value: &str, schema: &Json) -> String {
    let options = [schema].into_iter().chain(schema.get("anyOf").items()).map(|option| option.get("type"));
    let mut types = options.flat_map(|kind| [kind].into_iter().chain(kind.items())).filter_map(Json::as_str);
    let spelt = match value.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    let is_json = serde_json::from_str::<&RawValue>(spelt).is_ok();
    let is_text = match spelt {
        "null" => types.clone().any(|kind| kind == "string") && !types.any(|kind| kind == "null"),
        _ => types.any(|kind| kind == "string"),
    };
    if is_json && !is_text { spelt.into() } else { quote(value) }
}
