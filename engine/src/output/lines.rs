//! Ends an editor's completion at a line: one that is indented less, or one that comes too late.

use std::time::{Duration, Instant};

pub struct LineLimits {
    least_indent: usize,
    patience: Option<Duration>,
    first_text: Option<Instant>,
    /// The blanks since a line feed, until their line shows whether it belongs.
    held: Option<String>,
    pub is_reached: bool,
}

impl LineLimits {
    pub fn new(least_indent: usize, patience: Option<Duration>) -> Self {
        Self { least_indent, patience, first_text: None, held: None, is_reached: false }
    }

    /// The part of the text that is now known to come before the end.
    pub fn push(&mut self, text: String) -> String {
        if self.least_indent == 0 && self.patience.is_none() || text.is_empty() {
            return text;
        }
        let waited = self.first_text.get_or_insert_with(Instant::now).elapsed();
        let is_late = self.patience.is_some_and(|patience| waited > patience);
        let mut passed = String::new();
        for character in text.chars() {
            match &mut self.held {
                _ if self.is_reached => {}
                Some(blanks) if character.is_ascii_whitespace() => blanks.push(character),
                Some(blanks) if blanks.rsplit('\n').next().map_or(0, str::len) < self.least_indent => {
                    self.is_reached = true;
                }
                held => {
                    passed.extend(held.take());
                    passed.push(character);
                    *held = (character == '\n').then(String::new);
                }
            }
            self.is_reached |= is_late && character == '\n';
        }
        passed
    }
}
