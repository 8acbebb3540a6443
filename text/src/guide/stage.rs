//! One stretch of a guided reply: the text that it may hold, and the ways out of it.

use std::sync::Arc;

use super::{JsonMatcher, Place};
use crate::{Codec, TextError};

/// More than any marker that is watched for.
const TAIL_BYTES: usize = 16;

#[derive(Clone)]
pub enum Text {
    Nothing,
    /// Any token at all.
    Anything,
    Plain,
    Json(JsonMatcher),
    /// A JSON string's text, without its quotes and escapes.
    Unquoted(JsonMatcher),
}

impl Text {
    pub fn unquoted(mut matcher: JsonMatcher) -> Result<Self, TextError> {
        matcher.push_byte(b'"')?;
        Ok(Self::Unquoted(matcher))
    }
}

/// What the stage's text must be for an exit to be open.
#[derive(Clone, Copy)]
pub enum When {
    Always,
    Empty,
    Whole,
}

#[derive(Clone)]
struct Exit {
    ids: Arc<[u32]>,
    when: When,
    to: Place,
}

#[derive(Clone)]
pub struct Stage {
    pub text: Text,
    /// The tokens of text that are left before [`Place::OutOfBudget`].
    pub budget: Option<usize>,
    /// Markers that plain text may spell in any tokens, and where each leads. One that leads nowhere is forbidden.
    pub watched: Vec<(&'static str, Option<Place>)>,
    /// The stage that takes over at a token which this one has no place for.
    pub otherwise: Option<Box<Stage>>,
    exits: Vec<Exit>,
    /// The tokens of the remaining exits that have come.
    taken: usize,
    tail: Vec<u8>,
    is_empty: bool,
}

impl Stage {
    pub fn new(text: Text) -> Self {
        Self {
            text,
            budget: None,
            watched: Vec::new(),
            otherwise: None,
            exits: Vec::new(),
            taken: 0,
            // A stage starts a line.
            tail: vec![b'\n'],
            is_empty: true,
        }
    }

    pub fn exit(&mut self, ids: Vec<u32>, when: When, to: Place) {
        self.exits.push(Exit { ids: ids.into(), when, to });
    }

    pub fn may_stop(&mut self, codec: &Codec) {
        codec.stop_tokens().iter().for_each(|&id| self.exit(vec![id], When::Whole, Place::Over));
    }

    /// The exits that `is_next` accepts the next token of, and that are open.
    fn open_exits(&mut self, is_next: impl Fn(u32) -> bool) -> Vec<Exit> {
        let mut exits = Vec::from_iter(self.exits.iter().filter(|exit| is_next(exit.ids[self.taken])).cloned());
        if self.taken == 0 && !exits.is_empty() {
            let is_whole = match &mut self.text {
                Text::Json(matcher) => matcher.is_whole(),
                Text::Unquoted(matcher) => matcher.allows_byte(b'"'),
                _ => true,
            };
            exits.retain(|exit| match exit.when {
                When::Always => true,
                When::Empty => self.is_empty,
                When::Whole => is_whole,
            });
        }
        exits
    }

    /// If the token completes a watched marker, where that leads. It may hold nothing but blanks after the marker.
    fn completed_marker(&self, bytes: &[u8]) -> Option<Option<Place>> {
        if self.watched.is_empty() || !bytes.contains(&b'>') {
            return None;
        }
        let text = [&self.tail, bytes].concat();
        self.watched.iter().find_map(|&(marker, to)| {
            let end = (self.tail.len() + 1..=text.len()).find(|&end| text[..end].ends_with(marker.as_bytes()))?;
            Some(to.filter(|_| text[end..].trim_ascii().is_empty()))
        })
    }

    fn is_plain(&self, id: u32, codec: &Codec) -> bool {
        self.completed_marker(codec.tokenizer().token_bytes(id)).map_or_else(|| codec.is_text(id), |to| to.is_some())
    }

    fn allows_as_text(&mut self, id: u32, codec: &Codec) -> bool {
        match &mut self.text {
            Text::Nothing => false,
            Text::Anything => true,
            Text::Plain => self.is_plain(id, codec),
            Text::Json(matcher) => codec.is_text(id) && matcher.allows(id),
            Text::Unquoted(matcher) => codec.is_text(id) && matcher.allows(matcher.escaped(id)),
        }
    }

    pub fn allows(&mut self, id: u32, codec: &Codec) -> bool {
        self.allows_as_text(id, codec)
            || !self.open_exits(|next| next == id).is_empty()
            || self.otherwise.as_mut().is_some_and(|other| other.allows(id, codec))
    }

    pub fn mark_allowed(&mut self, allowed: &mut [bool], codec: &Codec) -> Result<(), TextError> {
        let mut mark = |is_allowed: &dyn Fn(u32) -> bool| {
            (0..).zip(allowed.iter_mut()).for_each(|(id, allowed)| *allowed |= is_allowed(id));
        };
        match &mut self.text {
            Text::Nothing => {}
            Text::Anything => mark(&|_| true),
            Text::Plain => mark(&|id| self.is_plain(id, codec)),
            Text::Json(matcher) => {
                let mask = matcher.mask()?;
                mark(&|id| codec.is_text(id) && mask.is_allowed(id));
            }
            Text::Unquoted(matcher) => {
                let mask = matcher.mask()?;
                mark(&|id| codec.is_text(id) && mask.is_allowed(matcher.escaped(id)));
            }
        }
        for exit in self.open_exits(|next| (next as usize) < allowed.len()) {
            allowed[exit.ids[self.taken] as usize] = true;
        }
        self.otherwise.as_mut().map_or(Ok(()), |other| other.mark_allowed(allowed, codec))
    }

    pub fn forced(&self) -> &[u32] {
        let (Text::Nothing, None, [first, ..]) = (&self.text, &self.otherwise, &self.exits[..]) else { return &[] };
        let first = &first.ids[self.taken..];
        let shared = |exit: &Exit| exit.ids[self.taken..].iter().zip(first).take_while(|(a, b)| a == b).count();
        &first[..self.exits.iter().map(shared).min().unwrap_or(0)]
    }

    /// Gives the place that the reply moves on to, if it does.
    pub fn push(&mut self, id: u32, codec: &Codec) -> Result<Option<Place>, TextError> {
        if self.allows_as_text(id, codec) {
            return self.push_text(id, codec.tokenizer().token_bytes(id));
        }
        let mut exits = self.open_exits(|next| next == id);
        if exits.is_empty() {
            *self = *self.otherwise.take().ok_or_else(|| TextError::Guide(format!("token {id} is not allowed")))?;
            return self.push(id, codec);
        }
        // An exit of the other stage may begin as these do.
        exits.extend(self.otherwise.iter_mut().flat_map(|other| other.open_exits(|next| next == id)));
        let taken = self.taken + 1;
        let done = exits.iter().find(|exit| exit.ids.len() == taken).map(|exit| exit.to);
        *self = Self { exits, taken, ..Self::new(Text::Nothing) };
        Ok(done)
    }

    fn push_text(&mut self, id: u32, bytes: &[u8]) -> Result<Option<Place>, TextError> {
        self.is_empty = false;
        match &mut self.text {
            Text::Json(matcher) => matcher.push(id)?,
            Text::Unquoted(matcher) => matcher.push(matcher.escaped(id))?,
            _ => {}
        }
        if let Some(to) = self.completed_marker(bytes) {
            return Ok(to);
        }
        self.tail.extend_from_slice(bytes);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
        self.budget = self.budget.map(|left| left.saturating_sub(1));
        Ok((self.budget == Some(0)).then_some(Place::OutOfBudget))
    }
}
