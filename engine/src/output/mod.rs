//! From rows of logits to tokens and text, and when to stop.

mod cycles;
mod delivery;
mod digest;
mod lines;
mod sampler;
mod unfinished;

use std::ops::ControlFlow;
use std::rc::Rc;

use deltafin_text::{Codec, Ending};

use crate::events::Caller;
use crate::images::FIRST_IMAGE_ID;
use crate::memo::Transcript;
use crate::request::Task;
use crate::{EngineError, Event, Finish, Notice, Outcome, Result, Scored, Stats, Token};
use cycles::Cycles;
use delivery::Delivery;
use digest::Digest;
use sampler::{Sampler, score};
pub use unfinished::Unfinished;

pub struct Output<'a> {
    pub caller: Box<dyn Caller + 'a>,
    pub request: Rc<Task>,
    /// The prompt, then all that has been generated.
    history: Vec<u32>,
    transcript: Transcript,
    stop_tokens: &'a [u32],
    sampler: Sampler,
    delivery: Delivery<'a>,
    digest: Digest,
    is_digest_whole: bool,
    /// Where in the history the answer starts, once any reasoning is over.
    answer_start: Option<usize>,
    /// The history's length when the first text or call came after some reasoning.
    reasoned_until: Option<usize>,
    cycles: Cycles,
    /// The length of the cycle that has cut the reply short.
    cycle: Option<usize>,
}

impl<'a> Output<'a> {
    pub fn new(request: Rc<Task>, codec: &'a Codec, caller: Box<dyn Caller + 'a>) -> Self {
        let first = Scored { id: request.prompt.ids[0], logprob: None, top: Vec::new() };
        let prompt = Vec::from_iter(request.scores_prompt().then_some(first));
        let delivery = Delivery::new(request.clone(), codec);
        Self {
            caller,
            history: request.prompt.ids.clone(),
            transcript: Transcript { prompt, ..Transcript::default() },
            stop_tokens: if request.ignore_eos { &[] } else { codec.stop_tokens() },
            sampler: Sampler::new(&request),
            answer_start: delivery.in_answer().then_some(request.prompt.ids.len()),
            reasoned_until: None,
            cycles: Cycles::default(),
            cycle: None,
            delivery,
            digest: Digest::default(),
            is_digest_whole: true,
            request,
        }
    }

    /// Begins by giving again what `before` holds of the same request's reply. `digest` is of all of that.
    pub fn replay(&mut self, before: &Transcript, digest: Option<Digest>) -> Result<()> {
        self.adopt_scores(&before.prompt);
        self.is_digest_whole = digest.is_some() || before.reply.is_empty();
        self.digest = digest.unwrap_or_default();
        for token in &before.reply {
            if self.room() == 0 {
                break;
            }
            self.emit(token.clone(), false)?;
        }
        Ok(())
    }

    /// Takes the scores of the prompt's first tokens from another request that began with them.
    pub fn adopt_scores(&mut self, scores: &[Scored]) {
        if self.request.scores_prompt() {
            self.transcript.prompt.extend(scores.iter().skip(self.transcript.prompt.len()).cloned());
        }
    }

    pub fn transcript(&self) -> &Transcript {
        &self.transcript
    }

    pub fn is_complete(&self) -> bool {
        self.room() == 0 && !self.awaits_scores()
    }

    /// What a retry could go on from, if anything.
    pub fn unfinished(&self) -> Option<Unfinished> {
        let has_work = !self.transcript.reply.is_empty() || self.transcript.prompt.len() > 1;
        (has_work && !self.is_complete()).then(|| Unfinished {
            transcript: self.transcript.clone(),
            digest: self.is_digest_whole.then(|| self.digest.clone()),
        })
    }

    pub fn history(&self) -> &[u32] {
        &self.history
    }

    pub fn answer(&self) -> Option<&[u32]> {
        self.answer_start.map(|start| &self.history[start..])
    }

    /// How many more tokens may come.
    pub fn room(&self) -> usize {
        let is_over = self.transcript.ended || self.cycle.is_some() || self.delivery.lines.is_reached;
        if is_over { 0 } else { self.request.max_new - self.transcript.reply.len() }
    }

    /// Whether all but the newest token is the reasoning and its closing tag, which a client sends back as they were.
    pub fn has_just_reasoned(&self) -> bool {
        self.reasoned_until == Some(self.history.len())
    }

    /// The first row of the history whose logits are still needed.
    pub fn first_row_needed(&self) -> usize {
        if self.awaits_scores() { self.transcript.prompt.len() - 1 } else { self.history.len() - 1 }
    }

    pub fn awaits_scores(&self) -> bool {
        self.request.scores_prompt() && self.transcript.prompt.len() < self.request.prompt.ids.len()
    }

    /// What a pass is told between layers.
    pub fn go_on(&self) -> ControlFlow<()> {
        if self.caller.cancelled() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    /// Tokens that are certain to come next.
    pub fn forced(&self) -> &[u32] {
        self.sampler.forced()
    }

    /// How many of these drafts could be right and need a row. A stop token needs none: the row before yields it.
    pub fn possible(&self, drafts: &[u32]) -> usize {
        let needs_a_row = |id: &&u32| **id < FIRST_IMAGE_ID && !self.stop_tokens.contains(id);
        self.sampler.possible(&drafts[..drafts.iter().take_while(needs_a_row).count()])
    }

    /// Takes the logits of the [first row needed](Self::first_row_needed) of the prompt.
    pub fn read_row(&mut self, logits: &[f32]) -> Result<()> {
        if self.awaits_scores() {
            let position = self.transcript.prompt.len();
            deltafin_kernels::best_token(logits).ok_or(EngineError::NotANumber { position })?;
            self.transcript.prompt.push(score(logits, self.history[position], self.request.top_logprobs));
        } else if self.room() > 0 {
            self.choose(logits, None)?;
        }
        Ok(())
    }

    /// Emits the model's choice, and says whether it is the one that was drafted for this position.
    pub fn choose(&mut self, logits: &[f32], draft: Option<u32>) -> Result<bool> {
        let position = self.history.len();
        let id = self.sampler.choose(logits, position)?.ok_or(EngineError::NotANumber { position })?;
        self.digest.update(bytemuck::cast_slice(logits));
        self.emit(score(logits, id, self.request.top_logprobs), draft == Some(id))?;
        Ok(draft == Some(id))
    }

    fn emit(&mut self, token: Scored, drafted: bool) -> Result<()> {
        let id = token.id;
        let logprob = token.logprob.unwrap_or_default();
        self.delivery.echo_once(&self.transcript.prompt, &mut *self.caller);
        self.history.push(id);
        self.sampler.push(id)?;
        self.caller.event(Event::Token(Token { id, logprob, drafted }));
        self.delivery.push(&token, &mut *self.caller);
        self.transcript.reply.push(token);
        self.transcript.ended = self.stop_tokens.contains(&id) || self.sampler.is_over() || self.delivery.is_over();
        self.answer_start = self.answer_start.or(self.delivery.in_answer().then_some(self.history.len()));
        if self.delivery.has_reasoned() {
            self.reasoned_until.get_or_insert(self.history.len() + 1);
        }
        if self.request.ends_loops && !self.transcript.ended {
            self.cycle = self.cycles.observe(&self.history[self.request.prompt.ids.len()..]);
        }
        Ok(())
    }

    pub fn finish(&mut self, stats: Stats) -> Outcome {
        let ended = self.transcript.ended;
        self.delivery.echo_once(&self.transcript.prompt, &mut *self.caller);
        self.delivery.finish(if ended { Ending::StopToken } else { Ending::CutShort }, &mut *self.caller);
        if let Some(len) = self.cycle {
            self.caller.notice(Notice::Repetition(len));
        }
        let finish = match ended || self.delivery.lines.is_reached {
            true if self.delivery.called_a_tool => Finish::ToolCalls,
            true => Finish::Stop,
            false if !self.is_complete() => Finish::Cancelled,
            false => Finish::Length,
        };
        Outcome {
            ids: self.history[self.request.prompt.ids.len()..].to_vec(),
            logprobs: self.transcript.reply.iter().filter_map(|token| token.logprob).collect(),
            finish,
            reasoning_tokens: self.delivery.reasoning_tokens,
            logits_digest: self.digest.finalize().to_hex().to_string(),
            stats,
        }
    }
}
