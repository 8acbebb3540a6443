//! What may be asked of a model. Only a request that has been admitted reaches it.

use std::ops::Deref;
use std::time::Duration;

use deltafin_kernels::Sampling;
use deltafin_storage::DriveGauge;
use deltafin_text::{ChatError, Codec, Grammar, Guide, Image, Prompt};

use crate::images::Images;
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

/// A request, with all that was added to it once it was admitted.
#[derive(Clone, Debug)]
pub(crate) struct Task {
    request: Request,
    pub sampling: Option<Sampling>,
    pub ends_loops: bool,
    pub drops_calls: bool,
    pub least_indent: usize,
    pub line_patience: Option<Duration>,
    pub images: Images,
}

impl Deref for Task {
    type Target = Request;

    fn deref(&self) -> &Request {
        &self.request
    }
}

#[derive(Clone, Debug)]
pub struct Admitted(pub(crate) Task);

impl Admitted {
    pub fn request(&self) -> &Request {
        &self.0
    }

    /// With the images that its prompt was [rendered](Codec::render_with_outline) with. Each is decoded, so that a damaged
    /// one is refused here. The prompt's ids then have a hash of each image in its place.
    pub fn with_images(mut self, images: &[Image]) -> Result<Self, ChatError> {
        self.0.images = Images::hash_into(&mut self.0.request.prompt.ids, images)?;
        Ok(self)
    }

    /// Its tokens are drawn, and not the best.
    pub fn sampled(self, sampling: Sampling) -> Self {
        Self(Task { sampling: Some(sampling), ..self.0 })
    }

    /// It is cut short once it has plainly become one repeating cycle.
    pub fn ending_loops(self) -> Self {
        Self(Task { ends_loops: true, ..self.0 })
    }

    /// Any tool call that the model makes is left out.
    pub fn without_calls(self) -> Self {
        Self(Task { drops_calls: true, ..self.0 })
    }

    /// Its content ends before a line that starts with fewer blanks.
    pub fn indented_by(self, blanks: usize) -> Self {
        Self(Task { least_indent: blanks, ..self.0 })
    }

    /// Its content ends at the first line feed that comes this long after its first text.
    pub fn ending_its_line_after(self, patience: Duration) -> Self {
        Self(Task { line_patience: Some(patience), ..self.0 })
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
            let own = raw_landmarks(ids, request.scores_prompt(), self.codec.tokenizer());
            let landmarks = &mut request.prompt.landmarks;
            landmarks.retain(|landmark| (1..ids.len()).contains(landmark));
            landmarks.extend(own);
            landmarks.sort_unstable();
            landmarks.dedup();
        }
        let task = Task {
            request,
            sampling: None,
            ends_loops: false,
            drops_calls: false,
            least_indent: 0,
            line_patience: None,
            images: Images::default(),
        };
        Ok(Admitted(task))
    }
}
