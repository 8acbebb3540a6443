//! Sends text where the last tag says, and supplies the tags that the model left out.

use super::call::Call;
use super::header::Tag;
use super::{Delta, Ending};

#[derive(Clone, Debug)]
pub enum Channel {
    /// With its text, which turns out to be the answer if the model ends its turn from here.
    Reasoning(String),
    /// With the blanks since. Any other text is an answer whose opening tag was skipped.
    AfterReasoning(String),
    Content,
    Call(Call),
    Discard,
}

#[derive(Clone, Debug)]
pub struct Channels {
    current: Channel,
    calls_started: usize,
}

impl Channels {
    pub fn new(current: Channel) -> Self {
        Self { current, calls_started: 0 }
    }

    pub fn in_reasoning(&self) -> bool {
        matches!(self.current, Channel::Reasoning(_))
    }

    pub fn in_content(&self) -> bool {
        matches!(self.current, Channel::Content)
    }

    pub fn calls_ended(&self) -> usize {
        self.calls_started - usize::from(matches!(self.current, Channel::Call(_)))
    }

    pub fn write(&mut self, text: String, out: &mut Vec<Delta>) {
        match &mut self.current {
            _ if text.is_empty() => {}
            Channel::Reasoning(whole) => {
                whole.push_str(&text);
                out.push(Delta::Reasoning(text));
            }
            Channel::AfterReasoning(blanks) if text.trim().is_empty() => blanks.push_str(&text),
            Channel::AfterReasoning(blanks) => {
                out.push(Delta::Content(format!("{blanks}{text}")));
                self.current = Channel::Content;
            }
            Channel::Content => out.push(Delta::Content(text)),
            Channel::Call(call) => call.write(&text, out),
            Channel::Discard => {}
        }
    }

    pub fn apply(&mut self, tag: Tag, out: &mut Vec<Delta>) {
        match (tag, &mut self.current) {
            (Tag::OpenThink, _) => self.switch(Channel::Reasoning(String::new()), out),
            (Tag::CloseThink, Channel::Content) => {}
            (Tag::CloseThink, Channel::Reasoning(_)) => self.switch(Channel::AfterReasoning(String::new()), out),
            (Tag::CloseAnswer, _) => self.end_answer(out),
            (Tag::OpenResponse, _) => self.switch(Channel::Content, out),
            (Tag::OpenCall { tool: Some(name) }, _) => {
                let index = self.calls_started;
                self.calls_started += 1;
                self.switch(Channel::Call(Call::new(index)), out);
                out.push(Delta::CallStart { index, name });
            }
            (Tag::Gap | Tag::CloseThink | Tag::OpenCall { tool: None }, _) | (Tag::CloseCall, Channel::Call(_)) => {
                self.switch(Channel::Discard, out);
            }
            (Tag::OpenArgument { key, is_string }, Channel::Call(call)) => call.open_argument(key, is_string, out),
            (Tag::OpenJson, Channel::Call(call)) => call.open_json(out),
            (Tag::CloseValue, Channel::Call(call)) => call.end_value(out),
            (Tag::OpenArgument { .. } | Tag::OpenJson | Tag::CloseValue | Tag::CloseCall, _) => {}
        }
    }

    pub fn finish(&mut self, ending: Ending, out: &mut Vec<Delta>) {
        match ending {
            Ending::StopToken => self.end_answer(out),
            Ending::CutShort => self.current = Channel::Discard,
        }
    }

    fn end_answer(&mut self, out: &mut Vec<Delta>) {
        if let Channel::Reasoning(whole) = &mut self.current
            && !whole.is_empty()
        {
            out.push(Delta::Content(std::mem::take(whole)));
        }
        self.switch(Channel::Discard, out);
    }

    fn switch(&mut self, next: Channel, out: &mut Vec<Delta>) {
        if let Channel::Call(call) = std::mem::replace(&mut self.current, next) {
            call.end(out);
        }
    }
}
