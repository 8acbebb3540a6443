//! Where a prompt's state is worth saving.

use std::ops::Range;

use deltafin_text::Tokenizer;

/// An editor's next prompt differs from its last in about this many tokens at the end, if not in the last line.
const TAIL: usize = 40;
/// The choices that follow one question are mostly shorter than this.
const SCORED_TAIL: usize = 8;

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

/// The landmarks inside a chunk. If there is no `room` for all, the last matters most and then the first.
pub fn marks(landmarks: &[usize], chunk: &Range<usize>, room: usize) -> Vec<usize> {
    let mut marks = Vec::from_iter(landmarks.iter().copied().filter(|&mark| chunk.start < mark && mark < chunk.end));
    if marks.len() > room {
        marks.drain(room.saturating_sub(1)..marks.len() - room.min(1));
    }
    marks
}

pub fn common_len(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
