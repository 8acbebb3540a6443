//! Runs a chat template in the environment that transformers gives it.

use std::fmt::Display;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};

use super::{TemplateConfig, shield};
use crate::json::{Json, Style};

const NAME: &str = "chat_template";

#[derive(Debug)]
pub struct Jinja(Environment<'static>);

impl Jinja {
    pub fn compile(source: &str, config: &TemplateConfig) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| Err::<Value, _>(failure(message)));
        environment.add_function("strftime_now", strftime_now);
        environment.add_filter("tojson", tojson);
        environment.add_test("iterable", |value: &Value| value.kind() != ValueKind::None && value.try_iter().is_ok());
        for (key, name) in config.named_tokens() {
            environment.add_global(key.to_owned(), name);
        }
        // Jinja reads every line ending as a line feed.
        environment.add_template_owned(NAME, without_generation_blocks(&source.replace("\r\n", "\n")))?;
        Ok(Self(environment))
    }

    /// An error gives the template's reason.
    pub fn apply(&self, variables: Value) -> Result<String, String> {
        let rendered = self.0.get_template(NAME).and_then(|template| template.render(variables));
        rendered.map_err(|error| error.detail().map_or_else(|| error.to_string(), String::from))
    }
}

/// transformers' own tag only marks text for training. Another block in its place trims whitespace alike.
fn without_generation_blocks(source: &str) -> String {
    let replaced = |piece: &str| match piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+', ' '])) {
        Some("generation") => piece.replacen("generation", "if true", 1),
        Some("endgeneration") => piece.replacen("endgeneration", "endif", 1),
        _ => piece.into(),
    };
    Vec::from_iter(source.split("{%").map(replaced)).join("{%")
}

fn strftime_now(format: &str) -> Result<String, Error> {
    jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(failure)
}

/// Python's `json.dumps`. minijinja's own filter escapes HTML and spaces its output otherwise.
fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let separators: Option<Vec<String>> = options.get("separators")?;
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false);
    options.assert_all_used()?;
    let (comma, colon) = match separators.as_deref() {
        Some([comma, colon]) => (comma.as_str(), colon.as_str()),
        Some(_) => return Err(failure("tojson takes two separators")),
        None => (if indent.is_some() { "," } else { ", " }, ": "),
    };
    let json = serde_json::to_string(value).and_then(|text| Json::parse(&text)).map_err(failure)?;
    let text = json.print(Style { comma, colon, indent, sort_keys });
    Ok(if ensure_ascii { in_ascii(&text) } else { text })
}

fn in_ascii(json: &str) -> String {
    let spell = |unit: u16| match char::from_u32(unit.into()) {
        Some(character) if character.is_ascii() || character == shield::ESCAPE => character.to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    json.encode_utf16().map(spell).collect()
}

fn failure(cause: impl Display) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}
