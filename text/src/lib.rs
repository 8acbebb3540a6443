//! Text in, text out: tokenizers, chat formats and the incremental output parser.
//!
//! A [`Codec`] renders a [`Chat`] as a [`Prompt`]; its [`OutputParser`] turns generated ids into [`Delta`]s.

mod chat;
mod codec;
mod error;
mod files;
mod format;
mod guide;
mod image;
mod json;
mod k3;
mod outline;
mod output;
mod prompt;
mod template;
mod tokenizer;

pub use chat::{Chat, Dialect, Effort};
pub use codec::Codec;
pub use error::{ChatError, TextError};
pub use guide::Guide;
pub use image::{Image, Pixels};
pub use outline::Outline;
pub use output::{Delta, Ending, OutputParser, Reply, StopStrings, ToolCall};
pub use prompt::{Grammar, Prompt};
pub use tokenizer::{Specials, Tokenizer};
