//! The requests that one body makes of the model: for each prompt, as many as it asks for, each with a seed of its own.

use deltafin_engine::{Admitted, Request, SeedClaim};
use deltafin_text::{Image, Outline};
use serde_json::Value;

use super::{Body, images, shaping};
use crate::app::App;
use crate::dialect::{Endpoint, Prompts};
use crate::error::ApiError;

const MAX_CHOICES: usize = 1024;
/// Prompts are scored far faster than tokens are written, and each score takes some hundred bytes until it is sent.
const MAX_SCORES: usize = 1 << 19;
/// A compiled schema, and further for each byte of it.
const GUIDE_BYTES: (usize, usize) = (16 << 10, 100);
/// What llama.cpp's clients send for no seed.
const NO_SEED: i64 = -1;

pub struct Choices {
    /// A prompt's follow one another.
    pub requests: Vec<Admitted>,
    pub per_prompt: usize,
    pub outline: Outline,
    /// Of each prompt's first choice, if tokens are drawn. The next choice has the next seed.
    pub seed: Option<i64>,
    /// If that seed is our choice.
    pub seed_claim: Option<SeedClaim>,
    /// The memory that they keep until they end.
    pub bytes: usize,
}

impl Choices {
    pub fn admit(app: &App, endpoint: Endpoint, body: &Body, mut prompts: Prompts) -> Result<Self, ApiError> {
        let asked = ["n", "n_cmpl"].into_iter().find_map(|name| body.get(name).as_f64());
        let per_prompt = asked.filter(|_| app.decoding.samples).map_or(1, |count| count as usize);
        if prompts.named.len() * per_prompt > MAX_CHOICES {
            let message =
                format!("`n` for each of these prompts makes more than {MAX_CHOICES} choices; split the request");
            return Err(ApiError::invalid(message).with_param("n"));
        }
        let mut firsts = Vec::new();
        for (param, prompt) in std::mem::take(&mut prompts.named) {
            let tokens = prompt.ids.len();
            let admitted = app.served.admit(shaping::request(app, body, prompt, &prompts)?);
            let admitted = admitted.map_err(|refusal| endpoint.refuse_prompt(&param, tokens, &refusal))?;
            images::check_memory(app, prompts.outline.images())?;
            let admitted = admitted.with_images(prompts.outline.images())?;
            firsts.push(shaping::with_endings(admitted, body, &prompts));
        }
        check_echo(&firsts, per_prompt)?;
        let files: usize = prompts.outline.images().iter().map(Image::file_bytes).sum();
        let bytes = files + per_prompt * firsts.iter().map(|admitted| bytes_of(admitted.request())).sum::<usize>();
        if per_prompt > 1 || files > 0 {
            app.allowance.waiting.check(bytes, "holding the choices of")?;
        }

        let sampling = shaping::sampling(app, body);
        let given = given_seed(body.get("seed"));
        let seed_claim = sampling.filter(|_| given.is_none()).map(|sampling| {
            app.queue.claim_seed(&Vec::from_iter(firsts.iter().map(|first| first.clone().sampled(sampling))))
        });
        let seed = sampling.and(given.or(seed_claim.as_ref().map(|claim| claim.seed() as i64)));
        let seeded = |(index, admitted): (i64, Admitted)| match sampling.zip(seed) {
            Some((sampling, seed)) => admitted.sampled(sampling.with_seed(seed.wrapping_add(index) as u64)),
            None => admitted,
        };
        let requests =
            firsts.into_iter().flat_map(|first| (0..).zip(std::iter::repeat_n(first, per_prompt))).map(seeded);
        Ok(Self { requests: requests.collect(), per_prompt, outline: prompts.outline, seed, seed_claim, bytes })
    }
}

/// An unsigned one past the signed range keeps its bits.
fn given_seed(seed: &Value) -> Option<i64> {
    let signed = seed.as_i64().or(seed.as_f64().map(|seed| seed as i64)).filter(|&seed| seed != NO_SEED);
    seed.as_u64().map(u64::cast_signed).or(signed)
}

fn bytes_of(Request { prompt, prediction, bias, stop, guide, .. }: &Request) -> usize {
    let texts: usize = stop.iter().map(String::len).sum();
    let guide = guide.as_ref().map_or(0, |guide| GUIDE_BYTES.0 + GUIDE_BYTES.1 * guide.description().len());
    size_of_val(&prompt.ids[..]) + size_of_val(&prediction[..]) + size_of_val(&bias.tokens[..]) + texts + guide
}

fn check_echo(requests: &[Admitted], per_prompt: usize) -> Result<(), ApiError> {
    let echoed = requests.iter().map(Admitted::request).filter(|request| request.echo);
    let scores = echoed.filter_map(|request| Some(request.prompt.ids.len() * (request.top_logprobs? + 1)));
    let scores = per_prompt * scores.sum::<usize>();
    if scores > MAX_SCORES {
        let message = format!(
            "`echo` with these `logprobs` asks for {scores} scores, and the limit is {MAX_SCORES}; split the request"
        );
        return Err(ApiError::invalid(message).with_param("logprobs"));
    }
    Ok(())
}
