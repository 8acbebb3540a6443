//! Turns generated ids into deltas, one token at a time.

mod call;
mod channels;
mod header;
mod reply;
mod stop;
mod tags;
mod utf8;

pub use reply::{Delta, Reply, ToolCall};
pub use stop::StopStrings;
pub(crate) use tags::Tags;

use crate::Codec;
use crate::template::Markup;
use utf8::Utf8Stream;

/// Why the output ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// Whatever is open counts as closed.
    StopToken,
    /// Nothing is repaired: an unfinished call keeps invalid JSON, so that nobody runs half a command.
    CutShort,
}

/// What gives a reply its structure.
#[derive(Clone, Debug)]
pub(crate) enum Syntax {
    /// Nothing, and specials appear by name.
    Raw,
    /// Nothing, and specials are dropped.
    Plain,
    Tags(Tags),
    Markup(Markup),
}

#[derive(Clone, Debug)]
pub struct OutputParser {
    codec: Codec,
    syntax: Syntax,
    text: Utf8Stream,
}

impl OutputParser {
    pub(crate) fn new(codec: Codec, syntax: Syntax) -> Self {
        Self { codec, syntax, text: Utf8Stream::default() }
    }

    /// Appends what `id` completes to `out`. A stop token is dropped: to end the output, call [`finish`](Self::finish).
    pub fn push(&mut self, id: u32, out: &mut Vec<Delta>) {
        if self.codec.stop_tokens().contains(&id) {
            return;
        }
        let bytes = self.codec.tokenizer().token_bytes(id);
        let is_special = self.codec.tokenizer().is_special(id);
        let text = match &mut self.syntax {
            Syntax::Tags(tags) if is_special => return tags.push_special(id, &mut self.text, out),
            Syntax::Tags(tags) if tags.in_header() => return tags.extend_header(bytes),
            Syntax::Markup(markup) if is_special && !markup.knows(bytes) => return,
            Syntax::Plain if is_special => return,
            _ => self.text.push(bytes),
        };
        self.write(text, out);
    }

    pub fn finish(&mut self, ending: Ending, out: &mut Vec<Delta>) {
        let text = self.text.flush();
        self.write(text, out);
        match &mut self.syntax {
            Syntax::Tags(tags) => tags.finish(ending, out),
            Syntax::Markup(markup) => markup.finish(ending, out),
            Syntax::Raw | Syntax::Plain => {}
        }
    }

    /// Whether the reasoning is open. It still is while its closing tag is being written.
    pub fn in_reasoning(&self) -> bool {
        match &self.syntax {
            Syntax::Tags(tags) => tags.channels.in_reasoning(),
            Syntax::Markup(markup) => markup.in_reasoning(),
            Syntax::Raw | Syntax::Plain => false,
        }
    }

    pub fn in_content(&self) -> bool {
        match &self.syntax {
            Syntax::Tags(tags) => tags.channels.in_content(),
            Syntax::Markup(markup) => markup.in_content(),
            Syntax::Raw | Syntax::Plain => true,
        }
    }

    /// Whether `id`, if it came next, would be text and not part of a tag.
    pub fn is_text(&self, id: u32) -> bool {
        let in_header = matches!(&self.syntax, Syntax::Tags(tags) if tags.in_header());
        !in_header && !self.codec.tokenizer().is_special(id) && !self.codec.stop_tokens().contains(&id)
    }

    pub fn calls_ended(&self) -> usize {
        match &self.syntax {
            Syntax::Tags(tags) => tags.channels.calls_ended(),
            Syntax::Markup(markup) => markup.calls,
            Syntax::Raw | Syntax::Plain => 0,
        }
    }

    fn write(&mut self, text: String, out: &mut Vec<Delta>) {
        match &mut self.syntax {
            _ if text.is_empty() => {}
            Syntax::Tags(tags) => tags.channels.write(text, out),
            Syntax::Markup(markup) => markup.write(&text, out),
            Syntax::Raw | Syntax::Plain => out.push(Delta::Content(text)),
        }
    }
}
