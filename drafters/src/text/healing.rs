//! Token healing: choosing a token that agrees with the *debt*, bytes that are already known to come next.

use deltafin_kernels::{best_token, log_sum_exp};
use deltafin_text::Tokenizer;

use crate::{DraftError, Result};

pub struct Healer {
    /// The ordinary tokens, in the order of their bytes.
    sorted: Vec<u32>,
}

pub fn is_ordinary(tokenizer: &Tokenizer, id: u32) -> bool {
    !tokenizer.is_special(id) && !tokenizer.token_bytes(id).is_empty()
}

impl Healer {
    pub fn new(tokenizer: &Tokenizer) -> Self {
        let mut sorted: Vec<_> = (0..tokenizer.vocab_size() as u32).filter(|&id| is_ordinary(tokenizer, id)).collect();
        sorted.sort_by_key(|&id| tokenizer.token_bytes(id));
        Self { sorted }
    }

    /// The tokens that are a prefix of the debt or begin with it.
    fn allowed(&self, tokenizer: &Tokenizer, debt: &[u8]) -> Vec<u32> {
        let from = |bytes: &[u8]| &self.sorted[self.sorted.partition_point(|&id| tokenizer.token_bytes(id) < bytes)..];
        let prefix = |len: usize| from(&debt[..len]).first().filter(|&&id| tokenizer.token_bytes(id) == &debt[..len]);
        let longer = from(debt).iter().take_while(|&&id| tokenizer.token_bytes(id).starts_with(debt));
        (1..debt.len()).filter_map(prefix).chain(longer).copied().collect()
    }

    /// The best token, and its probability among those allowed. `None` where the text ends.
    pub fn choose(&self, tokenizer: &Tokenizer, logits: &[f32], debt: &[u8]) -> Result<Option<(u32, f32)>> {
        let best = |logits: &[f32]| {
            let index = best_token(logits).ok_or(DraftError::NotANumber)?;
            Ok((index, (f64::from(logits[index as usize]) - log_sum_exp(logits)).exp() as f32))
        };
        if debt.is_empty() {
            return best(logits).map(|choice| is_ordinary(tokenizer, choice.0).then_some(choice));
        }
        let allowed = self.allowed(tokenizer, debt);
        if allowed.is_empty() {
            return Ok(None);
        }
        let (index, chance) = best(&allowed.iter().map(|&id| logits[id as usize]).collect::<Vec<_>>())?;
        Ok(Some((allowed[index as usize], chance)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_choice_is_the_best_of_exactly_the_tokens_that_agree_with_the_debt() {
        let tokenizer = Tokenizer::open_verbatim(concat!(env!("CARGO_MANIFEST_DIR"), "/../mini/qwen-mini")).unwrap();
        let (healer, mut random) = (Healer::new(&tokenizer), fastrand::Rng::with_seed(8));
        for _ in 0..200 {
            let logits: Vec<f32> = (0..2560).map(|_| 6.0 * random.f32()).collect();
            let mut debt = [0, 0].map(|_| tokenizer.token_bytes(random.u32(0..2496))).concat();
            debt.truncate(random.usize(1..8));
            let agrees = |id: &u32| {
                let bytes = tokenizer.token_bytes(*id);
                bytes.starts_with(&debt) || debt.starts_with(bytes)
            };
            let weights: Vec<_> = (0..2496).filter(agrees).map(|id| (id, logits[id as usize].exp())).collect();
            let best = weights.iter().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
            let (id, chance) = healer.choose(&tokenizer, &logits, &debt).unwrap().unwrap();
            assert_eq!(id, best.0);
            assert!((chance - best.1 / weights.iter().map(|weight| weight.1).sum::<f32>()).abs() < 1e-4);
        }
        for ending in [2496, 2559] {
            let logits: Vec<f32> = (0..2560).map(|id| f32::from(id == ending)).collect();
            assert_eq!(healer.choose(&tokenizer, &logits, &[]).unwrap(), None);
        }
    }
}
