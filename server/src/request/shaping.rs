//! The fields that shape a reply, once they have passed the schema.

use std::time::Duration;

use deltafin_engine::{Admitted, Bias, Request, Sampling};
use deltafin_text::{Prompt, Specials};
use serde_json::Value;

use super::body::{Body, items};
use super::tokens;
use crate::app::App;
use crate::dialect::Prompts;
use crate::error::ApiError;

pub fn request(app: &App, body: &Body, prompt: Prompt, prompts: &Prompts) -> Result<Request, ApiError> {
    let stop = body.get("stop");
    let stop = items(stop).chain([stop]).chain(items(body.get("stop_sequences"))).filter_map(Value::as_str);
    Ok(Request {
        stop: stop.map(String::from).chain(prompts.stop.iter().cloned()).collect(),
        bias: bias(body),
        guide: prompts.guide.clone(),
        single_call: prompts.single_call,
        top_logprobs: top_logprobs(body)?,
        echo: body.get("echo") == true,
        prediction: prediction(app, &body.get("prediction")["content"])?,
        ..Request::new(prompt, token_limits(body).fold(app.settings.max_tokens, usize::min))
    })
}

/// Read as floats because `8.0` and `1e30` are integers in JSON Schema; the cast saturates. A negative one is none.
fn token_limits<'a>(body: &'a Body) -> impl Iterator<Item = usize> + 'a {
    let names = ["max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"];
    names
        .into_iter()
        .filter_map(|name| body.get(name).as_f64())
        .filter(|&limit| limit >= 0.0)
        .map(|limit| limit as usize)
}

/// Adds what ends or trims a reply without changing its tokens.
pub fn with_endings(mut admitted: Admitted, body: &Body, prompts: &Prompts) -> Admitted {
    if token_limits(body).next().is_none() {
        admitted = admitted.ending_loops();
    }
    if prompts.drops_calls {
        admitted = admitted.without_calls();
    }
    if let Some(milliseconds) = body.get("t_max_predict_ms").as_f64().filter(|&milliseconds| milliseconds > 0.0) {
        admitted = admitted.ending_its_line_after(Duration::from_millis(milliseconds as u64));
    }
    admitted.indented_by(body.get("n_indent").as_f64().unwrap_or(0.0) as usize)
}

/// Still without its seed. `None` if the best token is to be chosen.
pub fn sampling(app: &App, body: &Body) -> Option<Sampling> {
    let number = |name, default: f32| body.get(name).as_f64().map_or(default, |number| number as f32);
    let sampling =
        Sampling::new(number("temperature", app.decoding.temperature), 0).filter(|_| app.decoding.samples)?;
    let sampling = sampling.with_top_k(number("top_k", 0.0) as usize);
    Some(sampling.with_top_p(number("top_p", app.decoding.top_p)).with_min_p(number("min_p", 0.0)))
}

fn bias(body: &Body) -> Bias {
    let number = |value: &Value| value.as_f64().unwrap_or(0.0) as f32;
    let tokens = body.get("logit_bias").as_object().into_iter().flatten();
    Bias {
        tokens: tokens.filter_map(|(id, bias)| Some((id.parse().ok()?, number(bias)))).collect(),
        presence_penalty: number(body.get("presence_penalty")),
        frequency_penalty: number(body.get("frequency_penalty")),
    }
}

/// A chat has a switch and a count, a completion only the count.
fn top_logprobs(body: &Body) -> Result<Option<usize>, ApiError> {
    let count = |name| body.get(name).as_f64().map(|count| count as usize);
    match (body.get("logprobs") == true, count("top_logprobs")) {
        (true, top) => Ok(top.or(Some(0))),
        (false, Some(1..)) => {
            Err(ApiError::invalid("`top_logprobs` needs `logprobs` to be true").with_param("top_logprobs"))
        }
        (false, _) => Ok(count("logprobs")),
    }
}

/// No answer is longer than the context, so the rest of a prediction is of no use.
fn prediction(app: &App, content: &Value) -> Result<Vec<u32>, ApiError> {
    let text: String = items(content).map(|part| &part["text"]).chain([content]).filter_map(Value::as_str).collect();
    tokens::encode(app, "prediction", &text, Specials::AsText, app.served.context)
}
