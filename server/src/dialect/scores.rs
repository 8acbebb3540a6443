//! A choice's `logprobs`, in the two shapes that OpenAI's endpoints give them.

use deltafin_engine::Scored;
use deltafin_text::Codec;
use serde_json::{Map, Value, json};

use super::Endpoint;
use crate::job::Score;

/// JSON has no infinity; OpenAI writes this for a token that can't occur.
const LEAST_LOGPROB: f64 = -9999.0;

/// The scores that have not been sent yet.
pub struct Scores {
    codec: Codec,
    content: Vec<Scored>,
    reasoning: Vec<Scored>,
    /// Characters of the choice's text before them.
    offset: usize,
}

impl Scores {
    pub fn new(codec: Codec) -> Self {
        Self { codec, content: Vec::new(), reasoning: Vec::new(), offset: 0 }
    }

    pub fn add(&mut self, score: Score) {
        match score {
            Score::Content(token) => self.content.push(token),
            Score::Reasoning(token) => self.reasoning.push(token),
        }
    }

    pub fn take(&mut self, endpoint: Endpoint, ends_choice: bool) -> Value {
        let (content, reasoning) = (std::mem::take(&mut self.content), std::mem::take(&mut self.reasoning));
        let scores = match endpoint {
            Endpoint::Chat => {
                json!({"content": self.list(&content), "reasoning_content": self.list(&reasoning), "refusal": null})
            }
            _ => self.columns(&content),
        };
        self.offset = if ends_choice { 0 } else { self.offset };
        scores
    }

    fn bytes(&self, id: u32) -> &[u8] {
        self.codec.tokenizer().token_bytes(id)
    }

    /// Parts of characters are spelt by their bytes, so that no two tokens look alike.
    fn name(&self, id: u32) -> String {
        let spelt =
            |bytes: &[u8]| bytes.iter().fold("bytes:".to_owned(), |name, byte| name + &format!("\\x{byte:02x}"));
        str::from_utf8(self.bytes(id)).map_or_else(|_| spelt(self.bytes(id)), String::from)
    }

    fn list(&self, tokens: &[Scored]) -> Value {
        let entry = |(id, logprob): (u32, f64)| {
            let logprob = logprob.max(LEAST_LOGPROB);
            json!({"token": self.name(id), "logprob": logprob, "bytes": self.bytes(id)})
        };
        let with_top = |token: &Scored| {
            let mut scored = entry((token.id, token.logprob.unwrap_or_default()));
            scored["top_logprobs"] = token.top.iter().copied().map(entry).collect();
            scored
        };
        tokens.iter().map(with_top).collect()
    }

    fn columns(&mut self, tokens: &[Scored]) -> Value {
        let mut offsets = Vec::new();
        for token in tokens {
            offsets.push(self.offset);
            self.offset += self.bytes(token.id).iter().filter(|&&byte| byte & 0xc0 != 0x80).count();
        }
        let top = |token: &Scored| {
            let all = token.top.iter().copied().chain([(token.id, token.logprob?)]);
            Some(all.map(|(id, logprob)| (self.name(id), logprob.max(LEAST_LOGPROB).into())).collect::<Map<_, _>>())
        };
        json!({
            "tokens": Vec::from_iter(tokens.iter().map(|token| self.name(token.id))),
            "token_logprobs": Vec::from_iter(tokens.iter().map(|token| token.logprob.map(|logprob| logprob.max(LEAST_LOGPROB)))),
            "top_logprobs": Vec::from_iter(tokens.iter().map(top)),
            "text_offset": offsets,
        })
    }
}
