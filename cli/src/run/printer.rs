use std::io::{self, IsTerminal};
use std::sync::atomic::{AtomicBool, Ordering};

use deltafin_engine::{Event, Listener, Notice};
use deltafin_text::{Delta, Reply};

use super::progress::PromptBar;
use crate::{Result, console};

/// Gathers a reply and, if it streams, shows it as it is written: the answer on stdout, the rest on stderr.
pub struct Printer<'a> {
    streams: bool,
    interrupted: &'a AtomicBool,
    bar: Option<PromptBar>,
    reply: Reply,
    stderr_mid_line: bool,
    /// Whether stdout still has a reader.
    stdout: Result<bool>,
    /// The length of the cycle for which the reply was cut short.
    pub cycle: Option<usize>,
}

impl<'a> Printer<'a> {
    pub fn new(streams: bool, interrupted: &'a AtomicBool) -> Self {
        Self {
            streams,
            interrupted,
            bar: None,
            reply: Reply::default(),
            stderr_mid_line: false,
            stdout: Ok(true),
            cycle: None,
        }
    }

    pub fn finish(mut self) -> Result<Reply> {
        self.end_stderr_line();
        let answer = &self.reply.content;
        // A file or a pipe gets the model's text and nothing else, so the line is ended on stderr.
        if self.stdout? && self.streams && !answer.is_empty() && !answer.ends_with('\n') && io::stderr().is_terminal() {
            console::note("\n");
        }
        Ok(self.reply)
    }

    /// So far.
    pub fn reply(&self) -> &Reply {
        &self.reply
    }

    /// Ends a reply that more follows on stdout.
    pub fn finish_line(mut self) -> Result<()> {
        self.end_stderr_line();
        if self.stdout? && !self.reply.content.is_empty() && !self.reply.content.ends_with('\n') {
            console::print("\n")?;
        }
        Ok(())
    }

    fn show(&mut self, delta: &Delta) {
        match delta {
            Delta::Content(text) => {
                self.end_stderr_line();
                if matches!(self.stdout, Ok(true)) {
                    self.stdout = console::print(text);
                }
            }
            Delta::Reasoning(text) | Delta::CallArguments { text, .. } => self.aside(text),
            Delta::CallStart { name, .. } => {
                self.end_stderr_line();
                self.aside(&format!("tool call: {name} "));
            }
        }
    }

    fn aside(&mut self, text: &str) {
        console::note(text);
        self.stderr_mid_line = !text.ends_with('\n');
    }

    fn end_stderr_line(&mut self) {
        if self.stderr_mid_line {
            self.aside("\n");
        }
    }
}

impl Listener for Printer<'_> {
    fn event(&mut self, event: Event) {
        match event {
            Event::Progress(progress) => self.bar.get_or_insert_with(PromptBar::new).show(&progress),
            Event::Token(_) => self.bar = None,
            Event::Verifying { .. } | Event::Passed(_) | Event::ContentScore(_) | Event::ReasoningScore(_) => {}
            Event::Delta(delta) => {
                self.bar = None;
                if self.streams {
                    self.show(&delta);
                }
                self.reply.absorb(&delta);
            }
        }
    }

    fn notice(&mut self, notice: Notice) {
        if let Notice::Repetition(tokens) = notice {
            self.cycle = Some(tokens);
        }
    }

    fn cancelled(&self) -> bool {
        self.interrupted.load(Ordering::Relaxed) || !matches!(self.stdout, Ok(true))
    }
}
