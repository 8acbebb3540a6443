//! What may be asked of a model. Only a request that has been admitted reaches it.

use deltafin_storage::DriveGauge;
use deltafin_text::{Codec, Grammar, Guide, Prompt};

use crate::landmarks::raw_landmarks;
use crate::{Plan, Spine};

/// What is added to the logits before the best is chosen.
#[derive(Clone, Debug, Default)]
pub struct Bias {
    pub tokens: Vec<(u32, f32)>,
    /// Taken from a token that the reply already holds: once, and for each time.
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub prompt: Prompt,
    /// A ceiling; the context may end the reply sooner.
    pub max_new: usize,
    pub ignore_eos: bool,
    /// The content ends before the first of these.
    pub stop: Vec<String>,
    pub bias: Bias,
    pub guide: Option<Guide>,
    /// The reply ends with its first tool call.
    pub single_call: bool,
    /// Asks for each token's score, with this many of the best.
    pub top_logprobs: Option<usize>,
    /// The content starts with the prompt.
    pub echo: bool,
    /// The answer that the client expects. It changes only the speed.
    pub prediction: Vec<u32>,
}

impl Request {
    pub fn new(prompt: Prompt, max_new: usize) -> Self {
        Self {
            prompt,
            max_new,
            ignore_eos: false,
            stop: Vec::new(),
            bias: Bias::default(),
            guide: None,
            single_call: false,
            top_logprobs: None,
            echo: false,
            prediction: Vec::new(),
        }
    }

    pub(crate) fn scores_prompt(&self) -> bool {
        self.echo && self.top_logprobs.is_some()
    }
}

#[derive(Clone, Debug)]
pub struct Admitted(pub(crate) Request);

impl Admitted {
    pub fn request(&self) -> &Request {
        &self.0
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("the prompt is empty")]
    EmptyPrompt,
    #[error("token id {id} is outside this model's vocabulary of {vocab}")]
    UnknownToken { id: u32, vocab: usize },
    // Clients recognise an oversized prompt by the first sentence.
    #[error(
        "This model's maximum context length is {context} tokens. The prompt has {}, which leaves no room for a \
         reply; shorten it or raise --context",
        tokens.map_or("far more".into(), |tokens| tokens.to_string())
    )]
    TooLong { tokens: Option<usize>, context: usize },
}

/// What a front needs of the model, without the model's thread.
pub struct Served {
    pub name: String,
    pub stand_in: bool,
    pub context: usize,
    pub vocab: usize,
    pub codec: Codec,
    /// Whether a request's prediction is put to use.
    pub drafts: bool,
    pub spine: Spine,
    /// What computes, in words.
    pub processors: String,
    pub plan: Plan,
    pub drives: DriveGauge,
}

impl Served {
    /// Where tokenising a prompt may stop. A prompt that only just fails to fit is still counted exactly.
    pub fn token_limit(&self) -> usize {
        2 * self.context
    }

    pub fn check_length(&self, ids: &[u32]) -> Result<(), Refusal> {
        let tokens = Some(ids.len()).filter(|&tokens| tokens < self.token_limit());
        if ids.len() < self.context { Ok(()) } else { Err(Refusal::TooLong { tokens, context: self.context }) }
    }

    pub fn admit(&self, mut request: Request) -> Result<Admitted, Refusal> {
        let ids = &request.prompt.ids;
        if ids.is_empty() {
            return Err(Refusal::EmptyPrompt);
        }
        self.check_length(ids)?;
        let biased = request.bias.tokens.iter().map(|(id, _)| id);
        if let Some(&id) = ids.iter().chain(biased).chain(&request.prediction).find(|&&id| id as usize >= self.vocab) {
            return Err(Refusal::UnknownToken { id, vocab: self.vocab });
        }
        request.max_new = request.max_new.min(self.context - ids.len());
        if request.prompt.grammar == Grammar::Raw {
            request.prompt.landmarks = raw_landmarks(ids, request.scores_prompt(), self.codec.tokenizer());
        }
        Ok(Admitted(request))
    }
}
