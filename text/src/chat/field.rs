use std::fmt::Display;

use crate::ChatError;
use crate::json::Json;

/// A place in a request: what stands there, and the path that an error names. An absent field reads as null.
pub struct Field<'a> {
    pub value: &'a Json,
    pub path: String,
}

impl<'a> Field<'a> {
    pub fn new(path: &str, value: &'a Json) -> Self {
        Self { value, path: path.into() }
    }

    pub fn refuse(&self, complaint: impl Display) -> ChatError {
        ChatError::new(&self.path, complaint)
    }

    pub fn is_absent(&self) -> bool {
        matches!(self.value, Json::Null)
    }

    pub fn member(&self, key: &str) -> Result<Self, ChatError> {
        match self.value {
            Json::Object(members) => {
                Ok(Self { value: members.get(key).unwrap_or(&Json::Null), path: format!("{}.{key}", self.path) })
            }
            Json::Null => Err(self.refuse("is required")),
            _ => Err(self.refuse("must be an object")),
        }
    }

    /// All members of an absent object are absent.
    pub fn optional_member(&self, key: &str) -> Result<Self, ChatError> {
        if self.is_absent() { Ok(Self::new(&format!("{}.{key}", self.path), &Json::Null)) } else { self.member(key) }
    }

    pub fn has(&self, key: &str) -> bool {
        !matches!(self.value.get(key), Json::Null)
    }

    pub fn switch(&self) -> Result<Option<bool>, ChatError> {
        match self.value {
            Json::Bool(is_on) => Ok(Some(*is_on)),
            Json::Null => Ok(None),
            _ => Err(self.refuse("must be a boolean")),
        }
    }

    /// A negative one means no limit.
    pub fn limit(&self) -> Result<Option<usize>, ChatError> {
        let number = match self.value {
            Json::Integer(digits) => digits.parse().ok(),
            Json::Float(number) => Some(*number),
            Json::Null => None,
            _ => return Err(self.refuse("must be an integer")),
        };
        Ok(number.filter(|&number| number >= 0.0).map(|number| number as usize))
    }

    /// An absent list is empty.
    pub fn items(&self) -> Result<impl Iterator<Item = Self>, ChatError> {
        let items = match self.value {
            Json::Array(items) => items.as_slice(),
            Json::Null => &[],
            _ => return Err(self.refuse("must be an array")),
        };
        Ok(items.iter().enumerate().map(|(index, value)| Self { value, path: format!("{}[{index}]", self.path) }))
    }

    pub fn optional_text(&self) -> Result<Option<&'a str>, ChatError> {
        match self.value {
            Json::String(text) => Ok(Some(text)),
            Json::Null => Ok(None),
            _ => Err(self.refuse("must be a string")),
        }
    }

    pub fn text(&self) -> Result<&'a str, ChatError> {
        self.optional_text()?.ok_or_else(|| self.refuse("is required"))
    }

    pub fn non_empty_text(&self) -> Result<Option<String>, ChatError> {
        Ok(self.optional_text()?.filter(|text| !text.is_empty()).map(String::from))
    }

    /// A list of tool declarations, untouched, unless it is empty.
    pub fn tools(&self) -> Result<Option<Json>, ChatError> {
        match self.items()?.find(|tool| !matches!(tool.value, Json::Object(_))) {
            Some(tool) => Err(tool.refuse("must be an object")),
            None => Ok(self.items()?.next().map(|_| self.value.clone())),
        }
    }
}
