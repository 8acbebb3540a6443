//! Running a step: a layer, or the head. A fault costs that step, and only the requests that it concerns.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use deltafin_storage::StorageError;
use deltafin_verifier::ModelError;

use super::Runner;
use crate::error::catch_panic;
use crate::generation::Generation;
use crate::{EngineError, Result};

/// Before each further attempt at a layer. All other requests wait too, so they are short.
const BACKOFF: [Duration; 3] = [Duration::from_millis(50), Duration::from_millis(200), Duration::from_millis(750)];
/// A fault that takes this long to show, as a stalled drive's does, gets only one further attempt, and
/// is not waited for once for each request.
const SLOW_FAULT: Duration = Duration::from_secs(10);
/// Rows whose logits are held at once, unless one verify block has more.
const HEAD_ROWS: usize = 64;

/// Rows of one generation's segment.
struct Piece {
    index: usize,
    rows: Range<usize>,
}

fn is_worth_waiting_out(error: &EngineError) -> bool {
    matches!(error, EngineError::Model(ModelError::Storage(cause)) if cause.is_worth_waiting_out())
}

impl Runner<'_> {
    pub(super) fn run_or_isolate(&mut self, layer: usize, members: &[usize]) {
        let Err(error) = self.run_with_retries(layer, members) else { return };
        // The step is chosen again, once cancellations and other requests have had their turn.
        if is_worth_waiting_out(&error) {
            return;
        }
        if let [only] = *members {
            return self.fail(only, error);
        }
        // The expert that can't be read, or the row that causes a panic, may be only one request's.
        let mut slow_fault: Option<String> = None;
        for &index in members {
            let start = Instant::now();
            let result = match &slow_fault {
                Some(message) if self.is_at(index, layer) => {
                    Err(ModelError::Storage(StorageError::Refused(message.clone())).into())
                }
                _ => self.attempt(layer, &[index]),
            };
            if let Some(error) = result.err().filter(|error| !is_worth_waiting_out(error)) {
                slow_fault = slow_fault.or_else(|| (start.elapsed() > SLOW_FAULT).then(|| error.to_string()));
                self.fail(index, error);
            }
        }
    }

    fn run_with_retries(&mut self, layer: usize, members: &[usize]) -> Result<()> {
        let mut result = self.attempt(layer, members);
        if result.is_ok() {
            return result;
        }
        let first_failure = Instant::now();
        for pause in BACKOFF {
            match &result {
                Err(error) if is_worth_waiting_out(error) => break,
                // The hub has been tried for as long as it deserves.
                Err(EngineError::Model(ModelError::Storage(StorageError::Hub { .. }))) => break,
                Err(EngineError::Model(cause)) if first_failure.elapsed() < SLOW_FAULT => {
                    // Another program may have taken memory on the card, and the cache there is what can be spared.
                    if matches!(cause, ModelError::Device(_)) {
                        self.engine.model.experts.vacate_card();
                    }
                }
                _ => break,
            }
            std::thread::sleep(pause);
            result = self.attempt(layer, members);
        }
        result
    }

    /// Whether it still has a segment at this layer.
    fn is_at(&self, index: usize, layer: usize) -> bool {
        let generation = &self.generations[index];
        generation.end.is_none() && generation.pass.as_ref().is_some_and(|pass| pass.segment.layer == layer)
    }

    fn attempt(&mut self, layer: usize, members: &[usize]) -> Result<()> {
        let members = Vec::from_iter(members.iter().copied().filter(|&index| self.is_at(index, layer)));
        let work = || match members.is_empty() {
            true => Ok(()),
            false if layer == 0 => self.run_first_layer(&members),
            false if layer < self.engine.layers() => self.run_layer(&members),
            false => self.run_head(&members),
        };
        catch_panic(work).flatten()
    }

    /// A pass begins with its images, which take a step for each block of the tower. Its group waits for it, as a branch
    /// must never get ahead.
    fn run_first_layer(&mut self, members: &[usize]) -> Result<()> {
        let viewing_group = |generation: &Generation| {
            generation.prompt_pass().filter(|_| !generation.viewing.is_over()).map(|pass| pass.group)
        };
        if let Some(&index) = members.iter().find(|&&index| viewing_group(&self.generations[index]).is_some()) {
            let Generation { viewing, output, pass: Some(pass), .. } = &mut self.generations[index] else {
                unreachable!("a member has a pass");
            };
            viewing.step(&mut self.engine.model, &output.request.images, &mut pass.segment)?;
        }
        let waiting = Vec::from_iter(self.generations.iter().filter_map(viewing_group));
        let is_ready =
            |&index: &usize| self.generations[index].prompt_pass().is_none_or(|pass| !waiting.contains(&pass.group));
        let ready = Vec::from_iter(members.iter().copied().filter(is_ready));
        if ready.is_empty() { Ok(()) } else { self.run_layer(&ready) }
    }

    fn run_layer(&mut self, members: &[usize]) -> Result<()> {
        let mut all = Vec::from_iter(self.generations.iter_mut().map(Some));
        let mut segments = Vec::from_iter(members.iter().filter_map(|&index| {
            let generation = all[index].take()?;
            Some((&mut generation.pass.as_mut()?.segment, generation.sequence.as_mut()?))
        }));
        self.engine.model.layer(&mut segments)?;
        for &index in members {
            self.guard(index, |runner, index| {
                runner.generations[index].report_progress(runner.engine.layers());
                Ok(())
            });
        }
        Ok(())
    }

    /// The head takes several requests' rows at once too. Each is committed as soon as it has had its logits.
    fn run_head(&mut self, members: &[usize]) -> Result<()> {
        let head = self.engine.layers();
        let vocab = self.served.vocab;
        let mut pieces = VecDeque::from_iter(members.iter().flat_map(|&index| self.pieces(index)));
        while !pieces.is_empty() {
            let mut batch = Vec::new();
            let mut rows = 0;
            while let Some(piece) = pieces.pop_front_if(|piece| rows == 0 || rows + piece.rows.len() <= HEAD_ROWS) {
                rows += piece.rows.len();
                batch.push(piece);
            }
            batch.retain(|piece| self.is_at(piece.index, head));
            let of = |piece: &Piece| Some((&self.generations[piece.index].pass.as_ref()?.segment, piece.rows.clone()));
            let logits = self.engine.model.finish(&Vec::from_iter(batch.iter().filter_map(of)))?;
            let mut rest = &logits[..];
            for piece in batch {
                let own;
                (own, rest) = rest.split_at(piece.rows.len() * vocab);
                if self.is_at(piece.index, head) {
                    self.guard(piece.index, |runner, index| runner.take_logits(index, piece.rows.end, own));
                }
            }
        }
        Ok(())
    }

    /// At least one, so that a chunk which needs no logits is committed too.
    fn pieces(&self, index: usize) -> Vec<Piece> {
        let generation = &self.generations[index];
        let Some(pass) = &generation.pass else { return Vec::new() };
        let rows = generation.rows_needed(&pass.segment);
        if pass.segment.is_verify_block() || rows.is_empty() {
            return vec![Piece { index, rows }];
        }
        rows.clone()
            .step_by(HEAD_ROWS)
            .map(|first| Piece { index, rows: first..rows.end.min(first + HEAD_ROWS) })
            .collect()
    }

    /// `logits` are of the rows up to `end`.
    fn take_logits(&mut self, index: usize, end: usize, logits: &[f32]) -> Result<()> {
        let vocab = self.served.vocab;
        let generation = &mut self.generations[index];
        if !generation.cost.own.is_prompt {
            let kept = generation.verify(self.engine, logits, vocab)?;
            return generation.commit(self.engine, kept);
        }
        logits.chunks(vocab).try_for_each(|row| generation.output.read_row(row))?;
        if end == generation.cost.own.rows {
            generation.commit(self.engine, end)?;
            self.hand_down(index);
        }
        Ok(())
    }
}
