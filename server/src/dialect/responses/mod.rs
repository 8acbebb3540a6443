//! OpenAI's Responses API.

mod encoder;
mod items;
mod store;

use deltafin_text::Dialect;

pub use store::ResponseStore;

use super::{Encoder, Prompts, chat};
use crate::app::App;
use crate::error::ApiError;
use crate::request::Body;
use encoder::ResponseEncoder;

pub fn read(app: &App, body: &Body, limit: usize) -> Result<(Prompts, Box<dyn Encoder>), ApiError> {
    let input = app.responses.input_of(&body.text()?)?;
    let text = body.text_with("input", &format!("[{}]", input.join(",")))?;
    let prompts = chat::prompts(app, Dialect::Responses, body, &text, limit)?;
    let keeping = (body.get("store") != false).then(|| (app.responses.clone(), input));
    Ok((prompts, Box::new(ResponseEncoder::new(body, keeping))))
}
