//! A chat's prompt, in whichever dialect it was asked for.

use deltafin_text::{Chat, Dialect};

use super::Prompts;
use crate::app::App;
use crate::error::ApiError;
use crate::request::Body;

/// `text` is the body as the chat is to be read from it.
pub fn read(app: &App, dialect: Dialect, body: &Body, text: &str) -> Result<Chat, ApiError> {
    let mut chat = Chat::read(dialect, text, &body.dropped_types)?;
    chat.set_default_effort(app.settings.reasoning_effort);
    if let Some(tokens) = app.decoding.reasoning_budget {
        chat.limit_reasoning(tokens);
    }
    Ok(chat)
}

pub fn prompts(app: &App, dialect: Dialect, body: &Body, text: &str, limit: usize) -> Result<Prompts, ApiError> {
    let chat = read(app, dialect, body, text)?;
    let codec = &app.served.codec;
    let (prompt, outline) = codec.render_with_outline(&chat, limit)?;
    let guide = codec.guide(&chat)?;
    let mut no_effect = codec.without_effect(&chat);
    no_effect.extend(guide.iter().flat_map(|guide| guide.unenforced()).cloned());
    let is_serial =
        body.get("parallel_tool_calls") == false || body.get("tool_choice")["disable_parallel_tool_use"] == true;
    Ok(Prompts {
        named: vec![(dialect.conversation_field().into(), prompt)],
        guide,
        outline,
        single_call: is_serial || chat.names_a_tool(),
        drops_calls: !chat.declares_tools(),
        stop: Vec::new(),
        no_effect,
    })
}
