//! From tokens to what a client sees of them: deltas, cut at stop strings, each after its tokens' scores.

use std::collections::VecDeque;
use std::rc::Rc;

use deltafin_text::{Codec, Delta, Ending, Grammar, OutputParser, StopStrings};

use super::lines::LineLimits;
use crate::request::Task;
use crate::{Event, Listener, Notice, Scored};

pub struct Delivery<'a> {
    request: Rc<Task>,
    codec: &'a Codec,
    parser: OutputParser,
    stops: StopStrings,
    pub lines: LineLimits,
    /// Bytes of content that the parser has given, and that the client has.
    written: usize,
    released: usize,
    /// Scores wait with their text, or they would give a stop string away. Each has its offset in the content.
    held: VecDeque<(usize, Scored)>,
    echo_is_due: bool,
    pub reasoning_tokens: usize,
    pub called_a_tool: bool,
}

impl<'a> Delivery<'a> {
    pub fn new(request: Rc<Task>, codec: &'a Codec) -> Self {
        let grammar = request.prompt.grammar;
        Self {
            codec,
            parser: request.guide.as_ref().map_or_else(|| codec.parser(grammar), |guide| guide.parser(grammar)),
            lines: LineLimits::new(request.least_indent, request.line_patience),
            stops: StopStrings::new(&request.stop),
            written: 0,
            released: 0,
            held: VecDeque::new(),
            echo_is_due: request.echo,
            reasoning_tokens: 0,
            called_a_tool: false,
            request,
        }
    }

    pub fn in_answer(&self) -> bool {
        self.parser.in_content()
    }

    pub fn has_reasoned(&self) -> bool {
        self.reasoning_tokens > 0 && !self.parser.in_reasoning()
    }

    pub fn is_over(&self) -> bool {
        self.stops.found() || self.request.single_call && self.parser.calls_ended() > 0
    }

    pub fn echo_once(&mut self, scores: &[Scored], listener: &mut dyn Listener) {
        if std::mem::take(&mut self.echo_is_due) {
            scores.iter().for_each(|token| listener.event(Event::ContentScore(token.clone())));
            listener.event(Event::Delta(Delta::Content(self.codec.tokenizer().decode(&self.request.prompt.ids))));
        }
    }

    pub fn push(&mut self, token: &Scored, listener: &mut dyn Listener) {
        self.reasoning_tokens += usize::from(self.parser.in_reasoning());
        // A raw reply has a score for every token, its last included. A chat's tags have none.
        let is_text = self.request.prompt.grammar == Grammar::Raw || self.parser.is_text(token.id);
        if is_text && self.request.top_logprobs.is_some() {
            if self.parser.in_reasoning() {
                listener.event(Event::ReasoningScore(token.clone()));
            } else if self.parser.in_content() {
                self.held.push_back((self.written, token.clone()));
            }
        }
        let mut deltas = Vec::new();
        self.parser.push(token.id, &mut deltas);
        self.deliver(deltas, listener);
    }

    pub fn finish(&mut self, ending: Ending, listener: &mut dyn Listener) {
        let mut deltas = Vec::new();
        self.parser.finish(ending, &mut deltas);
        self.deliver(deltas, listener);
        if let Some(stop) = self.stops.which() {
            return listener.notice(Notice::StopString(stop.into()));
        }
        self.written = usize::MAX;
        self.release_all(listener);
    }

    fn deliver(&mut self, deltas: Vec<Delta>, listener: &mut dyn Listener) {
        for delta in deltas {
            match delta {
                _ if self.stops.found() => {}
                Delta::Content(text) => {
                    self.written += text.len();
                    let text = self.stops.push(&text);
                    self.release(self.released + text.len(), text, listener);
                }
                Delta::CallStart { .. } | Delta::CallArguments { .. } if self.request.drops_calls => {}
                // A model that doesn't close its call ends it by opening the next.
                Delta::CallStart { index: 1.., .. } | Delta::CallArguments { index: 1.., .. }
                    if self.request.single_call => {}
                other => {
                    self.release_all(listener);
                    self.called_a_tool |= matches!(other, Delta::CallStart { .. });
                    listener.event(Event::Delta(other));
                }
            }
        }
    }

    fn release_all(&mut self, listener: &mut dyn Listener) {
        let text = self.stops.flush();
        self.release(self.written, text, listener);
    }

    fn release(&mut self, end: usize, text: String, listener: &mut dyn Listener) {
        self.released = end;
        while let Some((_, token)) = self.held.pop_front_if(|(start, _)| *start < end) {
            listener.event(Event::ContentScore(token));
        }
        let text = self.lines.push(text);
        if !text.is_empty() {
            listener.event(Event::Delta(Delta::Content(text)));
        }
    }
}
