//! Between text and ids: for prompts, `/tokenize`, `/detokenize` and the APIs' token counts.

use axum::Json;
use axum::response::{IntoResponse, Response};
use deltafin_engine::Refusal;
use deltafin_text::{Dialect, Specials};
use serde::Serialize;
use serde_json::{Value, json};

use super::body::{Body, items};
use crate::app::App;
use crate::dialect::{Endpoint, read_chat};
use crate::error::ApiError;
use crate::response::naming;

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
        (Some(text), true) => encode(app, "prompt", text, Specials::Allowed, MAX_TOKENS)?,
        (None, false) => {
            let chat = read_chat(app, Dialect::ChatCompletions, &body, &body.text()?)?;
            app.served.codec.render_with_outline(&chat, MAX_TOKENS)?.0.ids
        }
        _ => return Err(ApiError::invalid("send either `prompt` or `messages`").with_param("prompt")),
    };
    Ok(Json(Tokenized { count: counted(tokens.len())?, tokens, max_model_len: app.served.context }))
}

/// The tokens of a request's prompt, however many the context takes.
pub fn count(app: &App, endpoint: Endpoint, bytes: &[u8]) -> Result<Response, ApiError> {
    let body = Body::parse(bytes, &app.settings.ignored_fields)?;
    body.check(app.schema(endpoint), app)?;
    let (prompts, _) = endpoint.read(app, &body, MAX_TOKENS)?;
    let mut reply = json!({"input_tokens": counted(prompts.named.iter().map(|(_, prompt)| prompt.ids.len()).sum())?});
    if endpoint == Endpoint::Responses {
        reply["object"] = "response.input_tokens".into();
    }
    let no_effect = [body.fields_without_effect(app.schema(endpoint)), prompts.no_effect].concat();
    Ok(naming(&no_effect, Json(reply).into_response()))
}

/// The ids of a request's prompts, by which a router finds the server that has seen them.
pub fn render(app: &App, endpoint: Endpoint, bytes: &[u8]) -> Result<Response, ApiError> {
    #[derive(Serialize)]
    struct Rendered {
        token_ids: Vec<u32>,
    }

    let body = Body::parse(bytes, &app.settings.ignored_fields)?;
    body.check(app.schema(endpoint), app)?;
    let (prompts, _) = endpoint.read(app, &body, MAX_TOKENS)?;
    counted(prompts.named.iter().map(|(_, prompt)| prompt.ids.len()).sum())?;
    let all = Vec::from_iter(prompts.named.into_iter().map(|(_, prompt)| Rendered { token_ids: prompt.ids }));
    Ok(if endpoint == Endpoint::Completions { Json(all).into_response() } else { Json(all.first()).into_response() })
}

fn counted(tokens: usize) -> Result<usize, ApiError> {
    match tokens {
        ..MAX_TOKENS => Ok(tokens),
        _ => Err(ApiError::too_large(format!("the text has {MAX_TOKENS} tokens or more; split it"))),
    }
}

pub fn detokenize(app: &App, bytes: &[u8]) -> Result<Json<Value>, ApiError> {
    let body = Body::parse(bytes, &app.settings.ignored_fields)?;
    body.check(&app.detokenize_schema, app)?;
    let (ids, vocab) = (ids(body.get("tokens")), app.served.vocab);
    if ids.iter().map(|&id| app.served.codec.tokenizer().token_bytes(id).len()).sum::<usize>() > MAX_TEXT_BYTES {
        return Err(ApiError::too_large(format!("the text would have more than {MAX_TEXT_BYTES} bytes; split it")));
    }
    match ids.iter().find(|&&id| id as usize >= vocab) {
        Some(&id) => Err(ApiError::refused_prompt("tokens", &Refusal::UnknownToken { id, vocab })),
        None => Ok(Json(json!({"prompt": app.served.codec.tokenizer().decode(&ids)}))),
    }
}

pub fn encode(app: &App, param: &str, text: &str, specials: Specials, limit: usize) -> Result<Vec<u32>, ApiError> {
    let encoded = app.served.codec.tokenizer().encode_up_to(text, specials, limit);
    encoded.map_err(|error| ApiError::invalid(format!("`{param}` cannot be used: {error}")).with_param(param))
}

/// The schema has bounded each id, but lets it be spelt `7.0`.
pub fn ids(list: &Value) -> Vec<u32> {
    items(list).filter_map(Value::as_f64).map(|id| id as u32).collect()
}
