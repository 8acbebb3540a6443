//! Reads a template model's reply, in which reasoning and calls are marked by text.

use std::sync::Arc;

use super::calls::{self, CLOSE_CALL, Family};
use super::{CLOSE_THINK, OPEN_THINK};
use crate::json::Json;
use crate::{Delta, Ending};

/// How calls begin after their opening.
const CALL_STARTS: [&str; 4] = ["\n{", "{\"", "[{", "\n<function="];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Part {
    /// Before any text, where reasoning may open.
    Start,
    Reasoning,
    Content,
    /// After this opening. A call is held back whole, since its name may come last.
    Call(&'static str),
}

#[derive(Clone, Debug)]
pub struct Markup {
    part: Part,
    thinks: bool,
    /// If calls are to be read.
    family: Option<Family>,
    functions: Arc<[Json]>,
    /// What may yet turn out to be a marker, or the line feeds before one.
    held: String,
    /// Whether a marker has come, and no text since. Line feeds there belong to it.
    follows_marker: bool,
    /// The reasoning so far, which is the answer if it is never closed.
    reasoning: String,
    pub calls: usize,
}

impl Markup {
    pub fn new(in_reasoning: bool, thinks: bool, family: Option<Family>, functions: Arc<[Json]>) -> Self {
        let part = match (in_reasoning, thinks) {
            (true, _) => Part::Reasoning,
            (false, true) => Part::Start,
            (false, false) => Part::Content,
        };
        let (held, reasoning) = Default::default();
        Self { part, thinks, family, functions, held, follows_marker: false, reasoning, calls: 0 }
    }

    /// Whether a special token is one of its markers.
    pub fn knows(&self, name: &[u8]) -> bool {
        let of_thinking = [OPEN_THINK, CLOSE_THINK].into_iter().filter(|_| self.thinks);
        let of_calls = self.openings().iter().copied().chain(self.family.map(|_| CLOSE_CALL));
        of_thinking.chain(of_calls).any(|marker| marker.as_bytes() == name)
    }

    pub fn in_reasoning(&self) -> bool {
        self.part == Part::Reasoning
    }

    pub fn in_content(&self) -> bool {
        matches!(self.part, Part::Start | Part::Content)
    }

    fn openings(&self) -> &'static [&'static str] {
        self.family.map_or(&[], Family::openings)
    }

    pub fn write(&mut self, text: &str, out: &mut Vec<Delta>) {
        self.held.push_str(text);
        // A long call is searched for its end only when that may have come.
        if !matches!(self.part, Part::Call(_)) || text.contains('>') {
            while self.advance(out) {}
        }
    }

    pub fn finish(&mut self, ending: Ending, out: &mut Vec<Delta>) {
        let rest = std::mem::take(&mut self.held);
        match self.part {
            Part::Call(opening) => self.end_call(opening, &rest, "", out),
            _ => self.send(&rest, out),
        }
        if self.in_reasoning() && ending == Ending::StopToken && !self.reasoning.is_empty() {
            out.push(Delta::Content(std::mem::take(&mut self.reasoning)));
        }
    }

    /// Takes what it can of the held text, and says whether that led into another part.
    fn advance(&mut self, out: &mut Vec<Delta>) -> bool {
        match self.part {
            Part::Start => match self.held.trim_start() {
                start if start.starts_with(OPEN_THINK) => {
                    self.held = start[OPEN_THINK.len()..].into();
                    self.follows_marker = true;
                    self.part = Part::Reasoning;
                }
                start if OPEN_THINK.starts_with(start) => return false,
                _ => self.part = Part::Content,
            },
            Part::Reasoning => match self.send_up_to(&[&[CLOSE_THINK], self.openings()].concat(), out) {
                None => return false,
                Some(CLOSE_THINK) => self.part = Part::Content,
                Some(opening) => self.part = Part::Call(opening),
            },
            Part::Content => match self.send_up_to(self.openings(), out) {
                None => return false,
                Some(opening) => self.part = Part::Call(opening),
            },
            Part::Call(opening) => {
                let Some(end) = self.end_of_call() else { return false };
                let call: String = self.held.drain(..end + CLOSE_CALL.len()).collect();
                self.end_call(opening, &call[..end], CLOSE_CALL, out);
            }
        }
        true
    }

    /// The first closing tag that is not inside an unfinished JSON value, such as an argument's string.
    fn end_of_call(&self) -> Option<usize> {
        let is_unfinished = |text: &str| {
            let first = serde_json::Deserializer::from_str(text).into_iter::<serde::de::IgnoredAny>().next();
            first.is_some_and(|value| value.is_err_and(|error| error.is_eof()))
        };
        let mut ends = self.held.match_indices(CLOSE_CALL).map(|(end, _)| end);
        ends.find(|&end| !is_unfinished(&self.held[..end + CLOSE_CALL.len()]))
    }

    /// Sends the text before the first of the markers, and takes that. Without one, sends what can't lead into one.
    fn send_up_to(&mut self, markers: &[&'static str], out: &mut Vec<Delta>) -> Option<&'static str> {
        let held = std::mem::take(&mut self.held);
        // Reasoning may speak of a call's tag. There one counts only if it starts a line, or a call follows.
        let in_doubt = |start: usize, marker: &str| {
            let starts_line = held[..start].ends_with('\n') || start == 0 && self.reasoning.is_empty();
            (self.in_reasoning() && marker != CLOSE_THINK && !starts_line).then(|| &held[start + marker.len()..])
        };
        let counts = |&(start, marker): &(usize, &str)| {
            in_doubt(start, marker).is_none_or(|rest| CALL_STARTS.iter().any(|call| rest.starts_with(call)))
        };
        let first = |&marker: &&'static str| held.match_indices(marker).map(|(start, _)| (start, marker)).find(counts);
        let found = markers.iter().filter_map(first).min();
        if let Some((start, marker)) = found {
            self.send(held[..start].trim_end_matches('\n'), out);
            self.held = held[start + marker.len()..].into();
            self.follows_marker = true;
            return Some(marker);
        }
        let may_begin = |&start: &usize| markers.iter().any(|marker| marker.starts_with(&held[start..]));
        let undecided = |&marker: &&str| {
            let may_follow = |rest: &str| CALL_STARTS.iter().any(|call| call.starts_with(rest));
            held.rfind(marker).filter(|&start| in_doubt(start, marker).is_some_and(may_follow))
        };
        let unsafe_from = markers.iter().filter_map(undecided).chain(held.rfind('<').filter(may_begin)).min();
        let safe = &held[..unsafe_from.unwrap_or(held.len())];
        let safe = if markers.is_empty() { safe } else { safe.trim_end_matches('\n') };
        self.send(safe, out);
        self.held = held[safe.len()..].into();
        None
    }

    fn send(&mut self, text: &str, out: &mut Vec<Delta>) {
        let text = if self.follows_marker { text.trim_start_matches('\n') } else { text };
        if text.is_empty() {
            return;
        }
        self.follows_marker = false;
        if self.in_reasoning() {
            self.reasoning.push_str(text);
            out.push(Delta::Reasoning(text.into()));
        } else {
            out.push(Delta::Content(text.into()));
        }
    }

    /// What is no call is content after all, so that nothing is lost.
    fn end_call(&mut self, opening: &str, text: &str, closing: &str, out: &mut Vec<Delta>) {
        self.part = Part::Content;
        let Some((calls, rest)) = calls::read(text, &self.functions) else {
            return self.send(&format!("{opening}{text}{closing}"), out);
        };
        for call in calls {
            out.push(Delta::CallStart { index: self.calls, name: call.name });
            out.push(Delta::CallArguments { index: self.calls, text: call.arguments });
            self.calls += 1;
        }
        self.send(rest.trim(), out);
    }
}
