//! Prompts that are no chat: a completion's, and the text around an editor's cursor.

use deltafin_text::{Grammar, Prompt, Specials};
use serde_json::Value;

use super::Prompts;
use crate::app::App;
use crate::error::ApiError;
use crate::request::{Body, items, tokens};

/// What models that fill in write when they are done, besides their stop token.
const FILL_IN_ENDS: [&str; 4] = ["<|endoftext|>", "<|file_sep|>", "<|fim_pad|>", "<|repo_name|>"];

/// The ids that stand before and after a prefix, so that the model writes what comes between it and a suffix.
#[derive(Default)]
struct Frame {
    before: Vec<u32>,
    after: Vec<u32>,
}

/// Without tokens for it, the model only continues the prefix.
fn frame(app: &App, body: &Body, field: &str, prompts: &mut Prompts) -> Result<Frame, ApiError> {
    let Some(text) = body.get(field).as_str().filter(|text| !text.is_empty()) else { return Ok(Frame::default()) };
    let Some([prefix, suffix, middle]) = app.served.codec.fill_in_tokens() else {
        prompts.no_effect.push(field.into());
        return Ok(Frame::default());
    };
    prompts.stop.extend(FILL_IN_ENDS.map(String::from));
    Ok(Frame { before: vec![prefix], after: [vec![suffix], plain(app, field, text)?, vec![middle]].concat() })
}

fn plain(app: &App, param: &str, text: &str) -> Result<Vec<u32>, ApiError> {
    tokens::encode(app, param, text, Specials::AsText, app.served.token_limit())
}

/// `prompt` is a text, an array of ids, or a list of either.
pub fn completion(app: &App, body: &Body) -> Result<Prompts, ApiError> {
    let field = body.get("prompt");
    let list = field.as_array().filter(|_| !field[0].is_number());
    let named = match list {
        Some(list) => (0..).zip(list).map(|(index, item)| (format!("prompt[{index}]"), item)).collect(),
        None => vec![("prompt".to_owned(), field)],
    };
    let mut prompts = Prompts::default();
    let Frame { before, after } = frame(app, body, "suffix", &mut prompts)?;
    app.allowance.waiting.check(named.len() * size_of_val(&after[..]), "holding")?;
    for (param, value) in named {
        let ids = match value {
            Value::String(text) => tokens::encode(app, &param, text, Specials::Allowed, app.served.token_limit())?,
            list => tokens::ids(list),
        };
        let ids = [&before[..], &ids, &after].concat();
        app.served.check_length(&ids).map_err(|refusal| ApiError::refused_prompt(&param, &refusal))?;
        prompts.named.push((param, Prompt { ids, grammar: Grammar::Raw, landmarks: Vec::new() }));
    }
    Ok(prompts)
}

pub fn infill(app: &App, body: &Body) -> Result<Prompts, ApiError> {
    let mut prompts = Prompts::default();
    let Frame { before, after } = frame(app, body, "input_suffix", &mut prompts)?;
    let chunks = items(body.get("input_extra")).filter_map(|chunk| chunk["text"].as_str());
    let extra = String::from_iter(chunks.flat_map(|text| [text, if text.ends_with('\n') { "" } else { "\n" }]));
    let mut prefix = String::from_iter(["input_prefix", "prompt"].iter().filter_map(|name| body.get(name).as_str()));
    if extra.is_empty() && prefix.is_empty() && before.is_empty() {
        // The top of a file: the model needs some token to continue.
        prefix.push('\n');
    }
    // Encoded apart, so that the chunks' state serves wherever the cursor is.
    let extra = plain(app, "input_extra", &extra)?;
    let landmarks = vec![extra.len()];
    let ids = [extra, before, plain(app, "input_prefix", &prefix)?, after].concat();
    prompts.named.push(("input_prefix".into(), Prompt { ids, grammar: Grammar::Raw, landmarks }));
    Ok(prompts)
}
