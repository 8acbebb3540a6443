//! Where a prompt's state is worth saving.

use std::ops::Range;

use deltafin_text::Tokenizer;

/// An editor's next prompt differs from its last in about this many tokens at the end, if not in the last line.
const TAIL: usize = 40;
/// The choices that follow one question are mostly shorter than this.
const SCORED_TAIL: usize = 8;
/// A further state must save at least this many tokens.
const LEAST_GAIN: usize = 8;

/// Where a raw prompt's successors are likely to part from it.
pub fn raw_landmarks(ids: &[u32], is_scored: bool, tokenizer: &Tokenizer) -> Vec<usize> {
    // The line feed's own token may change too, by merging with what follows it.
    let before_last = &ids[..ids.len() - 1];
    let line = before_last.iter().rposition(|&id| tokenizer.token_bytes(id).contains(&b'\n'));
    let tail = if ids.len() > TAIL { ids.len() - TAIL } else { ids.len() - 1 };
    let choice = is_scored.then(|| ids.len().saturating_sub(SCORED_TAIL));
    let mut landmarks = Vec::from_iter(line.into_iter().chain([tail]).chain(choice).filter(|&landmark| landmark > 0));
    landmarks.sort_unstable();
    landmarks.dedup();
    landmarks
}

/// The start of the word in which a prompt parts from another. The next may part at another letter of it, as a date does.
fn word_start(ids: &[u32], parting: usize, tokenizer: &Tokenizer) -> usize {
    let is_blank = |byte: Option<&u8>| byte.is_some_and(u8::is_ascii_whitespace);
    let starts_word = |&at: &usize| {
        let [before, after] = [ids[at - 1], ids[at]];
        is_blank(tokenizer.token_bytes(before).last())
            || is_blank(tokenizer.token_bytes(after).first())
            || tokenizer.is_special(before)
    };
    (1..=parting).rev().take(LEAST_GAIN).find(starts_word).unwrap_or(parting)
}

/// The same for its line, if that is near: questions about one document often begin alike.
fn line_start(ids: &[u32], parting: usize, tokenizer: &Tokenizer) -> Option<usize> {
    (1..=parting).rev().take(2 * LEAST_GAIN - 1).find(|&at| tokenizer.token_bytes(ids[at - 1]).ends_with(b"\n"))
}

/// A prompt's landmarks: its own, and where it was seen to part from another.
pub struct Landmarks {
    /// Rising.
    pub all: Vec<usize>,
    parting: Option<usize>,
}

impl Landmarks {
    pub fn new(own: &[usize]) -> Self {
        Self { all: own.to_vec(), parting: None }
    }

    pub fn add(&mut self, landmark: usize) {
        if let Err(place) = self.all.binary_search(&landmark) {
            self.all.insert(place, landmark);
        }
    }

    /// For a prompt that is read from `start` on, and shares so many of its `ids` with another.
    pub fn part_at(&mut self, ids: &[u32], shared: usize, start: usize, tokenizer: &Tokenizer) {
        let gains = |&point: &usize| {
            let before = self.all.iter().copied().filter(|&landmark| landmark <= point).fold(start, usize::max);
            point >= before + LEAST_GAIN
        };
        self.parting =
            line_start(ids, shared, tokenizer).into_iter().chain([word_start(ids, shared, tokenizer)]).find(gains);
        self.parting.into_iter().for_each(|point| self.add(point));
    }

    /// Those inside a chunk. If there is no `room` for all, the last matters most, then the parting, then the one
    /// before the last, which precedes a chat's question, and then the first.
    pub fn marks(&self, chunk: &Range<usize>, room: usize) -> Vec<usize> {
        let mut marks = Vec::from_iter(self.all.iter().copied().filter(|&mark| chunk.start < mark && mark < chunk.end));
        let last = marks.last().copied();
        let before_last = marks.iter().copied().rev().nth(1);
        marks.sort_by_key(|&mark| [last, self.parting, before_last].map(|wanted| Some(mark) != wanted));
        marks.truncate(room);
        marks.sort_unstable();
        marks
    }
}

pub fn common_len(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
