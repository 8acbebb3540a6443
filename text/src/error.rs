use std::fmt::Display;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum TextError {
    /// A model's file is missing, broken, or of a kind that isn't implemented.
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
    #[error("the text could not be tokenized: {0}")]
    Encode(String),
    #[error("the reply could not be held to its format or its tools: {0}")]
    Guide(String),
}

impl TextError {
    pub(crate) fn file(path: &Path, cause: impl Display) -> Self {
        Self::File { path: path.to_owned(), cause: cause.to_string() }
    }
}

/// Why a chat request is refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct ChatError {
    /// The field at fault, such as `messages[2].content[1]`; empty if it is the body as a whole.
    pub param: String,
    /// A sentence that stands alone: it names the field too.
    pub message: String,
}

impl ChatError {
    /// `complaint` continues a sentence whose subject is the field.
    pub(crate) fn new(param: impl Display, complaint: impl Display) -> Self {
        Self { param: param.to_string(), message: format!("`{param}` {complaint}") }
    }
}

impl From<TextError> for ChatError {
    fn from(error: TextError) -> Self {
        Self { param: "messages".into(), message: error.to_string() }
    }
}
