//! `/tokenize` and `/detokenize`.

use axum::Json;
use deltafin_engine::Refusal;
use deltafin_text::Specials;
use serde::Serialize;
use serde_json::{Value, json};

use super::body::Body;
use super::prompts;
use crate::app::App;
use crate::error::ApiError;

/// K3's whole context, twice over.
const MAX_TOKENS: usize = 1 << 21;
/// Several times the text of that many.
const MAX_TEXT_BYTES: usize = 16 << 20;

#[derive(Serialize)]
pub struct Tokenized {
    tokens: Vec<u32>,
    count: usize,
    max_model_len: usize,
}

pub fn tokenize(app: &App, bytes: &[u8]) -> Result<Json<Tokenized>, ApiError> {
    let body = Body::parse(bytes, &app.settings.ignored_fields)?;
    body.check(&app.tokenize_schema, app)?;
    let tokens = match (body.get("prompt").as_str(), body.get("messages").is_null()) {
        (Some(text), true) => prompts::encode(app, "prompt", text, Specials::Allowed, MAX_TOKENS)?,
        (None, false) => app.served.codec.render_up_to(&prompts::chat(app, &body.text()?)?, MAX_TOKENS)?.ids,
        _ => return Err(ApiError::invalid("send either `prompt` or `messages`").with_param("prompt")),
    };
    if tokens.len() >= MAX_TOKENS {
        return Err(ApiError::too_large(format!("the text has {MAX_TOKENS} tokens or more; split it")));
    }
    Ok(Json(Tokenized { count: tokens.len(), tokens, max_model_len: app.served.context }))
}

pub fn detokenize(app: &App, bytes: &[u8]) -> Result<Json<Value>, ApiError> {
    let body = Body::parse(bytes, &app.settings.ignored_fields)?;
    body.check(&app.detokenize_schema, app)?;
    let (ids, vocab) = (prompts::ids(body.get("tokens")), app.served.vocab);
    if ids.iter().map(|&id| app.served.codec.tokenizer().token_bytes(id).len()).sum::<usize>() > MAX_TEXT_BYTES {
        return Err(ApiError::too_large(format!("the text would have more than {MAX_TEXT_BYTES} bytes; split it")));
    }
    match ids.iter().find(|&&id| id as usize >= vocab) {
        Some(&id) => Err(ApiError::refused_prompt("tokens", &Refusal::UnknownToken { id, vocab })),
        None => Ok(Json(json!({"prompt": app.served.codec.tokenizer().decode(&ids)}))),
    }
}
