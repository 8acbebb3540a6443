//! JSON as Python sees it. Chat formats were defined by Python code, so its numbers and spacing reach the prompt.

mod parse;
mod print;

use indexmap::IndexMap;

pub use parse::bytes_in_strings;
pub use print::{Style, quote};

/// Unlike `serde_json::Value`, keeps every digit of an integer.
#[derive(Clone, Debug)]
pub enum Json {
    Null,
    Bool(bool),
    Integer(String),
    Float(f64),
    String(String),
    Array(Vec<Json>),
    /// A repeated key keeps its first position and its last value.
    Object(IndexMap<String, Json>),
}

impl Json {
    pub fn object<'a>(members: impl IntoIterator<Item = (&'a str, Json)>) -> Self {
        Self::Object(members.into_iter().map(|(key, value)| (key.to_owned(), value)).collect())
    }

    /// Null if there is no such member.
    pub fn get(&self, key: &str) -> &Json {
        match self {
            Self::Object(members) => members.get(key).unwrap_or(&Self::Null),
            _ => &Self::Null,
        }
    }

    pub fn as_str(&self) -> Option<&str> {
        if let Self::String(text) = self { Some(text) } else { None }
    }

    pub fn items(&self) -> &[Json] {
        if let Self::Array(items) = self { items } else { &[] }
    }
}
