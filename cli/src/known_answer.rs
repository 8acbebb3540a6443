//! The one continuation that the real Kimi K3 is known to give, by which an owner can confirm this engine.

use deltafin_engine::{Engine, Event, Listener, Request};
use deltafin_text::{Grammar, Prompt, Specials};

use crate::Result;

/// "The capital of France is", and what the earlier Deltafin engine reports.
pub const K3: KnownAnswer =
    KnownAnswer { prompt: &[1008, 10484, 318, 15383, 387], answer: " Paris. The Eiffel Tower is located in Paris." };

pub struct KnownAnswer<'a> {
    prompt: &'a [u32],
    answer: &'a str,
}

pub struct Verdict {
    /// The first token that differs, counted from 1.
    pub differs_at: Option<usize>,
    pub text: String,
}

struct Unheard;

impl Listener for Unheard {
    fn event(&mut self, _: Event) {}

    fn cancelled(&self) -> bool {
        false
    }
}

impl KnownAnswer<'_> {
    pub fn check(&self, engine: &mut Engine) -> Result<Verdict> {
        let served = engine.served();
        let tokenizer = served.codec.tokenizer();
        let prompt = Prompt { ids: self.prompt.into(), grammar: Grammar::Raw, landmarks: Vec::new() };
        let mut request = Request::new(prompt, tokenizer.encode(self.answer, Specials::AsText)?.len());
        request.ignore_eos = true;
        let ids = engine.generate(&served.admit(request)?, &mut Unheard)?.ids;

        let mut rest = self.answer.as_bytes();
        for (index, &id) in ids.iter().enumerate() {
            let token = tokenizer.token_bytes(id);
            let Some(after) = rest.strip_prefix(token).filter(|_| !token.is_empty()) else {
                let [before, found] = [&ids[..index], &[id]].map(|ids| tokenizer.decode(ids));
                let (number, expected) = (index + 1, String::from_utf8_lossy(rest));
                let text =
                    format!("token {number} differs: after {before:?} comes {found:?} (id {id}), not {expected:?}");
                return Ok(Verdict { differs_at: Some(number), text });
            };
            rest = after;
        }
        let [prompt, answer] = [self.prompt, &ids].map(|ids| tokenizer.decode(ids));
        Ok(Verdict { differs_at: None, text: format!("{prompt:?} is continued with {answer:?}, as expected") })
    }
}

#[cfg(test)]
mod tests {
    use deltafin_engine::Options;
    use serde_json::Value;

    use super::*;

    #[test]
    fn it_reports_the_match_or_the_first_token_that_differs() {
        let root = tempfile::tempdir().unwrap();
        let mut engine = Engine::open(&Options { model_root: Some(root.path().into()), ..Options::default() }).unwrap();
        let golden: Value = serde_json::from_str(include_str!("../../mini/golden.json")).unwrap();
        let [prompt, mut greedy]: [Vec<u32>; 2] =
            ["prompt_ids", "greedy_ids"].map(|name| serde_json::from_value(golden["raw"][0][name].clone()).unwrap());
        greedy.truncate(6);
        let tokenizer = engine.served().codec.clone();
        let mut check = |answer: &str| KnownAnswer { prompt: &prompt, answer }.check(&mut engine).unwrap();

        assert_eq!(check(&tokenizer.tokenizer().decode(&greedy)).differs_at, None);
        let wrong = check(&(tokenizer.tokenizer().decode(&greedy[..3]) + "~~~"));
        assert_eq!(wrong.differs_at, Some(4));
        assert!(wrong.text.ends_with(&format!("(id {}), not \"~~~\"", greedy[3])), "{}", wrong.text);
    }
}
