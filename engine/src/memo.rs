//! The response memo. A reply is a function of its request and its seed, so its tokens need never be computed twice.

use std::rc::Rc;
use std::sync::Arc;

use deltafin_kv::Memo;
use deltafin_text::Codec;

use crate::events::Blocking;
use crate::output::Output;
use crate::request::Task;
use crate::{Listener, Outcome, Request, Result, Scored, Stats};

/// As much of a reply as has been computed.
#[derive(Clone, Default)]
pub struct Transcript {
    /// Empty unless the request scores its prompt.
    pub prompt: Vec<Scored>,
    pub reply: Vec<Scored>,
    /// Whether no higher token limit would make it longer.
    pub ended: bool,
}

impl Transcript {
    pub fn answers(&self, request: &Request) -> bool {
        let scored = !request.scores_prompt() || self.prompt.len() == request.prompt.ids.len();
        scored && (self.ended || self.reply.len() >= request.max_new)
    }

    /// Gives a reply that it [answers](Self::answers), without the model.
    pub fn replay(&self, request: Task, codec: &Codec, listener: &mut dyn Listener) -> Result<Outcome> {
        let stats = Stats { cached_tokens: request.prompt.ids.len(), ..Stats::default() };
        let mut unused = None;
        let mut output = Output::new(Rc::new(request), codec, Box::new(Blocking { listener, result: &mut unused }));
        output.replay(self, None)?;
        Ok(output.finish(stats))
    }

    pub fn len(&self) -> usize {
        self.prompt.len() + self.reply.len()
    }

    fn tokens(&self) -> impl Iterator<Item = &Scored> {
        self.prompt.iter().chain(&self.reply)
    }
}

#[derive(Clone)]
pub struct Replies(Option<Arc<Memo<Transcript>>>);

impl Replies {
    pub fn new(entries: u64, bytes: u64) -> Self {
        Self(Memo::new(entries, bytes).map(Arc::new))
    }

    pub fn get(&self, request: &Task) -> Option<Arc<Transcript>> {
        self.0.as_ref()?.get(&key(request))
    }

    /// Unless a longer one is known.
    pub fn keep(&self, request: &Task, transcript: &Transcript) {
        let known = self.get(request).map_or(0, |known| known.len());
        if let Some(memo) = self.0.as_ref().filter(|_| transcript.len() > known) {
            let bytes = transcript.tokens().map(Scored::bytes).sum();
            memo.insert(key(request), transcript.clone(), bytes);
        }
    }
}

/// Of all that decides a reply's tokens, but for their limit.
pub fn key(task: &Task) -> [u8; 32] {
    let Request { prompt, max_new: _, ignore_eos, stop, bias, guide, single_call, top_logprobs, echo, prediction: _ } =
        &**task;
    let guide = guide.as_ref().map(|guide| guide.description());
    let settings = (prompt.grammar, ignore_eos, stop, bias, guide, single_call, top_logprobs, echo);
    let mut hasher = blake3::Hasher::new();
    if let Some(sampling) = task.sampling {
        hasher.update(format!("{sampling:?}").as_bytes());
    }
    hasher.update(format!("{settings:?}\n").as_bytes()).update(bytemuck::cast_slice(&prompt.ids));
    hasher.finalize().into()
}
