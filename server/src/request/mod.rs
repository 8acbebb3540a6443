//! From a body's bytes to admitted prompts. All refusals happen here, before any model work.

mod body;
mod choices;
mod cost;
mod images;
mod shaping;
mod surrogates;
pub mod tokens;

use crate::app::App;
use crate::dialect::{Encoder, Endpoint};
use crate::error::ApiError;
pub use body::{Body, items};
pub use choices::Choices;

/// An accepted request.
pub struct ValidatedRequest {
    pub endpoint: Endpoint,
    pub choices: Choices,
    pub encoder: Box<dyn Encoder>,
    pub streams: bool,
    /// The fields that were accepted and change nothing.
    pub no_effect: Vec<String>,
}

/// The memory that [`prepare`] may take for a body, if the server has that much.
pub fn parsing_cost(app: &App, bytes: &[u8]) -> Result<usize, ApiError> {
    let measure = |json: &[u8], text: &str| -> Result<(usize, bool), ApiError> {
        let has_images = images::may_have_images(app, text);
        let saved = if has_images { cost::saved_by_images(text) } else { 0 };
        Ok((cost::of_parsing(json)? - saved, has_images))
    };
    let text = str::from_utf8(bytes).unwrap_or_default();
    let (mut cost, mut has_images) = measure(bytes, text)?;
    if text.contains("\"previous_response_id\"") || text.contains("\"item_reference\"") {
        app.allowance.parsing.check(cost, "parsing")?;
        let input = app.responses.input_of(text).unwrap_or_default().join(",");
        let (input_cost, input_has_images) = measure(input.as_bytes(), &input)?;
        cost = cost.max(input_cost);
        has_images |= input_has_images;
    }
    app.allowance.parsing.check(cost, "parsing")?;
    Ok(if has_images { app.allowance.parsing.bytes } else { cost })
}

/// Tokenises, so it must not run on an async thread.
pub fn prepare(app: &App, endpoint: Endpoint, bytes: &[u8]) -> Result<ValidatedRequest, ApiError> {
    let body = Body::parse(bytes, &app.settings.ignored_fields)?;
    body.check(app.schema(endpoint), app)?;
    let (mut prompts, encoder) = endpoint.read(app, &body, app.served.token_limit())?;
    let mut no_effect = body.fields_without_effect(app.schema(endpoint));
    no_effect.append(&mut prompts.no_effect);
    no_effect.extend((!app.served.drafts && !body.get("prediction").is_null()).then(|| "prediction".into()));
    let choices = Choices::admit(app, endpoint, &body, prompts)?;
    Ok(ValidatedRequest { endpoint, choices, encoder, streams: body.get("stream") == true, no_effect })
}
