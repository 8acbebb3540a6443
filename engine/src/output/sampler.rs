//! Which token a row of logits yields: the best or a drawn one, after the request's biases, of those that its guide allows.

use std::collections::HashMap;

use deltafin_kernels::{Sampling, best_token, log_sum_exp};
use deltafin_text::Guide;

use crate::request::Task;
use crate::{Bias, Result, Scored};

pub struct Sampler {
    bias: Bias,
    /// How often each token has been generated, if that is penalised.
    counts: HashMap<u32, u32>,
    guide: Option<Guide>,
    sampling: Option<Sampling>,
}

impl Sampler {
    pub fn new(request: &Task) -> Self {
        Self {
            bias: request.bias.clone(),
            counts: HashMap::new(),
            guide: request.guide.clone(),
            sampling: request.sampling,
        }
    }

    /// `None` if the logits are not numbers.
    pub fn choose(&mut self, logits: &[f32], position: usize) -> Result<Option<u32>> {
        let plain = best_token(logits);
        let is_plain = self.sampling.is_none() && self.bias.tokens.is_empty() && self.counts.is_empty();
        if plain.is_none_or(|id| is_plain && self.guide.as_mut().is_none_or(|guide| guide.allows(id))) {
            return Ok(plain);
        }
        let mut logits = logits.to_vec();
        for &(id, bias) in &self.bias.tokens {
            logits[id as usize] += bias;
        }
        for (&id, &count) in &self.counts {
            logits[id as usize] -= count as f32 * self.bias.frequency_penalty + self.bias.presence_penalty;
        }
        self.guide.as_mut().map(|guide| guide.mask(&mut logits)).transpose()?;
        Ok(self.sampling.map_or_else(|| best_token(&logits), |sampling| sampling.choose(&logits, position)))
    }

    pub fn push(&mut self, id: u32) -> Result<()> {
        if self.bias.frequency_penalty != 0.0 || self.bias.presence_penalty != 0.0 {
            *self.counts.entry(id).or_default() += 1;
        }
        self.guide.as_mut().map(|guide| guide.push(id)).transpose()?;
        Ok(())
    }

    pub fn is_over(&self) -> bool {
        self.guide.as_ref().is_some_and(Guide::is_over)
    }

    pub fn forced(&self) -> &[u32] {
        self.guide.as_ref().map_or(&[], Guide::forced)
    }

    /// How many of these tokens the guide would allow in turn, without ending the reply.
    pub fn possible(&self, tokens: &[u32]) -> usize {
        let Some(mut guide) = self.guide.as_ref().filter(|_| !tokens.is_empty()).cloned() else { return tokens.len() };
        tokens.iter().take_while(|&&id| guide.allows(id) && guide.push(id).is_ok() && !guide.is_over()).count()
    }
}

/// The model's own log-probabilities, before any bias or guide: this token's, and the `top` best.
pub fn score(logits: &[f32], id: u32, top: Option<usize>) -> Scored {
    let (count, mut best) = (top.unwrap_or(0), Vec::<(u32, f32)>::new());
    for (id, &logit) in (0..).zip(if count > 0 { logits } else { &[] }) {
        if best.len() < count || logit > best[count - 1].1 {
            best.insert(best.partition_point(|other| other.1 >= logit), (id, logit));
            best.truncate(count);
        }
    }
    let total = log_sum_exp(logits);
    let top = best.into_iter().map(|(id, logit)| (id, f64::from(logit) - total)).collect();
    Scored { id, logprob: Some(f64::from(logits[id as usize]) - total), top }
}
