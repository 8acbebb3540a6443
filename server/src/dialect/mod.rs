//! The APIs. Each reads its body into prompts, encodes a job's steps, and shapes errors; all else is written once.

mod chat;
mod completions;
mod encoder;
mod infill;
mod messages;
mod raw;
mod responses;
mod scores;

use deltafin_engine::Refusal;
use deltafin_openapi::RequestSchema;
use deltafin_text::{Dialect, Guide, Outline, Prompt};
use serde_json::Value;

pub use chat::read as read_chat;
pub use encoder::{Encoder, Events, Head};
pub use messages::reshape_errors;
pub use responses::ResponseStore;

use crate::app::App;
use crate::error::ApiError;
use crate::request::Body;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Endpoint {
    Chat,
    Completions,
    Responses,
    Messages,
    Infill,
}

/// What a body asks the model to continue.
#[derive(Default)]
pub struct Prompts {
    /// Each with the `param` that a refusal of it names.
    pub named: Vec<(String, Prompt)>,
    pub guide: Option<Guide>,
    pub outline: Outline,
    pub single_call: bool,
    pub drops_calls: bool,
    /// Stop strings besides the request's own.
    pub stop: Vec<String>,
    pub no_effect: Vec<String>,
}

impl Endpoint {
    pub const ALL: [Self; 5] = [Self::Chat, Self::Completions, Self::Responses, Self::Messages, Self::Infill];

    /// With or without `/v1` before it.
    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "/chat/completions",
            Self::Completions => "/completions",
            Self::Responses => "/responses",
            Self::Messages => "/messages",
            Self::Infill => "/infill",
        }
    }

    pub fn at(path: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|endpoint| endpoint.path() == path.strip_prefix("/v1").unwrap_or(path))
    }

    pub fn schema(self) -> RequestSchema {
        match self {
            Self::Chat => RequestSchema::chat(),
            Self::Completions => RequestSchema::completion(),
            Self::Responses => RequestSchema::responses(),
            Self::Messages => RequestSchema::messages(),
            Self::Infill => RequestSchema::infill(),
        }
    }

    /// For a body that has passed its schema. Tokenising gives up at `limit` ids.
    pub fn read(self, app: &App, body: &Body, limit: usize) -> Result<(Prompts, Box<dyn Encoder>), ApiError> {
        match self {
            Self::Chat => {
                let prompts = chat::prompts(app, Dialect::ChatCompletions, body, &body.text()?, limit)?;
                Ok((prompts, completions::encoder(self, app, body)))
            }
            Self::Completions => Ok((raw::completion(app, body)?, completions::encoder(self, app, body))),
            Self::Responses => responses::read(app, body, limit),
            Self::Messages => messages::read(app, body, limit),
            Self::Infill => Ok((raw::infill(app, body)?, infill::encoder(body))),
        }
    }

    pub fn refuse_prompt(self, param: &str, tokens: usize, refusal: &Refusal) -> ApiError {
        let mut error = ApiError::refused_prompt(param, refusal);
        if let (Self::Messages, Refusal::TooLong { tokens: counted, context }) = (self, refusal) {
            // Agents match on these words, and then compact their history.
            let rest = if counted.is_some() { "" } else { ", and the rest of it was not counted" };
            error.message = format!("prompt is too long: {tokens} tokens > {} maximum{rest}", context - 1);
        }
        error
    }

    pub fn error_body(self, error: &ApiError) -> Value {
        if self == Self::Messages { messages::error_body(error) } else { error.body() }
    }
}
