//! From a body's bytes to admitted prompts. All refusals happen here, before any model work.

mod body;
mod cost;
mod prompts;
mod shaping;
pub mod tokens;

use deltafin_engine::{Admitted, Request};

use crate::app::App;
use crate::error::ApiError;
pub use body::Body;

/// A compiled schema, and further for each byte of it.
const GUIDE_BYTES: (usize, usize) = (16 << 10, 50);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Endpoint {
    Chat,
    Completions,
}

/// An accepted request.
pub struct ValidatedRequest {
    pub endpoint: Endpoint,
    /// One for each choice.
    pub requests: Vec<Admitted>,
    pub delivery: Delivery,
    /// The fields that were accepted and change nothing.
    pub no_effect: Vec<String>,
}

pub enum Delivery {
    Whole,
    Stream(Extras),
}

/// What a stream is to include.
pub struct Extras {
    pub usage: bool,
    pub drafted: bool,
}

/// The memory that [`prepare`] may take for a body, if the server has that much.
pub fn parsing_cost(app: &App, bytes: &[u8]) -> Result<usize, ApiError> {
    let cost = cost::of_parsing(bytes)?;
    app.allowance.parsing.check(cost, "parsing").map(|()| cost)
}

impl ValidatedRequest {
    /// The memory that it keeps until it ends.
    pub fn bytes(&self) -> usize {
        let of = |admitted: &Admitted| {
            let Request { prompt, prediction, bias, stop, guide, .. } = admitted.request();
            let texts: usize = stop.iter().map(String::len).sum();
            let guide = guide.as_ref().map_or(0, |guide| GUIDE_BYTES.0 + GUIDE_BYTES.1 * guide.description().len());
            size_of_val(&prompt.ids[..]) + size_of_val(&prediction[..]) + size_of_val(&bias.tokens[..]) + texts + guide
        };
        self.requests.iter().map(of).sum()
    }
}

/// Tokenises, so it must not run on an async thread.
pub fn prepare(app: &App, endpoint: Endpoint, bytes: &[u8]) -> Result<ValidatedRequest, ApiError> {
    let schema = match endpoint {
        Endpoint::Chat => &app.chat_schema,
        Endpoint::Completions => &app.completion_schema,
    };
    let body = Body::parse(bytes, &app.settings.ignored_fields)?;
    body.check(schema, app)?;

    let (prompts, guide) = match endpoint {
        Endpoint::Chat => {
            let (chat, codec) = (prompts::chat(app, &body.text()?)?, &app.served.codec);
            (vec![("messages".into(), codec.render_up_to(&chat, app.served.token_limit())?)], codec.guide(&chat)?)
        }
        Endpoint::Completions => (prompts::raw(app, body.get("prompt"))?, None),
    };
    let requests = prompts.into_iter().map(|(param, prompt)| {
        let request = Request { guide: guide.clone(), ..shaping::request(app, &body, prompt)? };
        app.served.admit(request).map_err(|refusal| ApiError::refused_prompt(&param, &refusal))
    });
    let mut no_effect = body.fields_without_effect(schema);
    no_effect.extend((!app.served.drafts && !body.get("prediction").is_null()).then(|| "prediction".into()));
    let delivery = if body.get("stream") == true {
        let includes = |name: &str| body.get("stream_options")[name] == true;
        Delivery::Stream(Extras { usage: includes("include_usage"), drafted: includes("include_drafted") })
    } else {
        Delivery::Whole
    };
    let requests = requests.collect::<Result<Vec<_>, _>>()?;
    check_echo(&requests)?;
    Ok(ValidatedRequest { endpoint, requests, delivery, no_effect })
}

/// Prompts are scored far faster than tokens are written, and each score takes some hundred bytes until it is sent.
fn check_echo(requests: &[Admitted]) -> Result<(), ApiError> {
    const MAX_SCORES: usize = 1 << 19;
    let echoed = requests.iter().map(Admitted::request).filter(|request| request.echo);
    let scores: usize = echoed.filter_map(|request| Some(request.prompt.ids.len() * (request.top_logprobs? + 1))).sum();
    if scores > MAX_SCORES {
        let message = format!(
            "`echo` with these `logprobs` asks for {scores} scores, and the limit is {MAX_SCORES}; split the request"
        );
        return Err(ApiError::invalid(message).with_param("logprobs"));
    }
    Ok(())
}
