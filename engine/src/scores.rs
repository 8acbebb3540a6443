//! The scores of recent prompts. A saved state holds no logits, so without these a scored prompt could not resume.

use std::collections::VecDeque;

use crate::landmarks::common_len;
use crate::{Request, Scored};

const MOST_PROMPTS: usize = 256;
const MOST_BYTES: usize = 16 << 20;

struct ScoredPrompt {
    top_logprobs: Option<usize>,
    ids: Vec<u32>,
    scores: Vec<Scored>,
    bytes: usize,
}

/// The newest first.
#[derive(Default)]
pub struct PromptScores(VecDeque<ScoredPrompt>);

impl PromptScores {
    /// The scores of as many of the request's first tokens as are known.
    pub fn longest(&self, request: &Request) -> &[Scored] {
        let alike = self.0.iter().filter(|known| known.top_logprobs == request.top_logprobs);
        let shared = alike.map(|known| &known.scores[..common_len(&known.ids, &request.prompt.ids)]);
        shared.max_by_key(|scores| scores.len()).unwrap_or_default()
    }

    pub fn keep(&mut self, request: &Request, scores: &[Scored]) {
        let bytes = scores.iter().map(Scored::bytes).sum();
        if bytes > MOST_BYTES || self.longest(request).len() >= scores.len() {
            return;
        }
        let ids = request.prompt.ids[..scores.len()].to_vec();
        self.0.push_front(ScoredPrompt { top_logprobs: request.top_logprobs, ids, scores: scores.to_vec(), bytes });
        while self.0.len() > MOST_PROMPTS || self.0.iter().map(|known| known.bytes).sum::<usize>() > MOST_BYTES {
            self.0.pop_back();
        }
    }
}
