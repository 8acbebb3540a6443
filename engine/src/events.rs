//! What a front hears of a request.

use deltafin_text::Delta;

use crate::Stats;

/// How far the prompt has been read.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// In tokens times layers.
    pub done: u64,
    pub total: u64,
    /// Layers done of the chunk under way.
    pub layer: usize,
    pub layers: usize,
}

/// A finished pass: over a chunk of the prompt, or over the last token and drafts. A request hears of its own rows, and
/// of all the time and experts of the layers that it shared.
#[derive(Clone, Debug)]
pub struct Pass {
    pub is_prompt: bool,
    pub rows: usize,
    pub kept: usize,
    pub seconds: f64,
    /// Those seconds, by what they went on.
    pub stages: Vec<(&'static str, f64)>,
    pub experts_needed: u64,
    pub cache_hits: u64,
}

#[derive(Clone, Debug)]
pub struct Token {
    pub id: u32,
    pub logprob: f64,
    /// Whether a drafter had guessed it.
    pub drafted: bool,
}

/// A token with the model's log-probabilities at its position. A prompt's first token has none.
#[derive(Clone, Debug)]
pub struct Scored {
    pub id: u32,
    pub logprob: Option<f64>,
    /// The best tokens, the best first.
    pub top: Vec<(u32, f64)>,
}

impl Scored {
    pub(crate) fn bytes(&self) -> usize {
        size_of_val(self) + size_of_val(&self.top[..])
    }
}

#[derive(Clone, Debug)]
pub enum Event {
    Progress(Progress),
    /// A pass over the anchor and some drafts begins. The listener's time counts as the pass's.
    Verifying {
        rows: usize,
    },
    Passed(Pass),
    /// Comes before the deltas that it causes.
    Token(Token),
    /// If the request asks for scores, these come before the delta that holds the token's text.
    ContentScore(Scored),
    ReasoningScore(Scored),
    Delta(Delta),
}

/// What is worth saying of a request, besides its reply.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Notice {
    /// About so many of the prompt's tokens are read although a recent request had them. `parted_at` is the first
    /// position at which the two differ; without one, the state that they shared is no longer saved.
    #[non_exhaustive]
    Reread { tokens: usize, parted_at: Option<usize> },
    /// This stop string has ended the reply.
    StopString(String),
    /// The reply was cut short, as it had become a cycle of so many tokens.
    Repetition(usize),
}

/// Called on the model's thread, so it must not block.
pub trait Listener {
    fn event(&mut self, event: Event);

    fn notice(&mut self, _notice: Notice) {}

    /// Asked between layers.
    fn cancelled(&self) -> bool;

    /// Asked between a prompt's layers once the request is cancelled: whether to go on at the lowest priority, to save
    /// this prefix.
    fn worth_saving(&self, _prefix: &[u32]) -> bool {
        false
    }
}

/// Whoever a generation is for.
pub(crate) trait Caller: Listener {
    /// Whether an unfinished reply is worth keeping on the disk.
    fn may_retry(&self) -> bool;

    fn finished(&mut self, result: crate::Result<Outcome>);
}

/// A caller that waits for its result on the model's own thread.
pub(crate) struct Blocking<'a> {
    pub listener: &'a mut dyn Listener,
    pub result: &'a mut Option<crate::Result<Outcome>>,
}

impl Listener for Blocking<'_> {
    fn event(&mut self, event: Event) {
        self.listener.event(event);
    }

    fn notice(&mut self, notice: Notice) {
        self.listener.notice(notice);
    }

    fn cancelled(&self) -> bool {
        self.listener.cancelled()
    }

    fn worth_saving(&self, prefix: &[u32]) -> bool {
        self.listener.worth_saving(prefix)
    }
}

impl Caller for Blocking<'_> {
    fn may_retry(&self) -> bool {
        true
    }

    fn finished(&mut self, result: crate::Result<Outcome>) {
        *self.result = Some(result);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    Stop,
    ToolCalls,
    Length,
    Cancelled,
}

impl Finish {
    pub fn name(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::ToolCalls => "tool_calls",
            Self::Length => "length",
            Self::Cancelled => "cancelled",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Outcome {
    /// With the stop token, if one ended the run.
    pub ids: Vec<u32>,
    pub logprobs: Vec<f64>,
    pub finish: Finish,
    pub reasoning_tokens: usize,
    /// BLAKE3 of the F32 logits at every position of this reply that the memo did not give.
    pub logits_digest: String,
    pub stats: Stats,
}
