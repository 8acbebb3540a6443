//! Requests that end, fail, lose their client or must make room, and what is kept of their work.

use deltafin_kv::Sequence;

use super::Runner;
use crate::EngineError;
use crate::error::catch_panic;
use crate::generation::{Generation, OpenPass, Stage};

/// The most requests whose prompts are read on without their clients. An editor abandons one with every keystroke.
const MOST_DESERTED: usize = 4;
const MOST_PAUSED: usize = 16;

/// A prompt's unfinished pass that the disk couldn't take.
pub struct Paused {
    sequence: Sequence,
    pub pass: OpenPass,
}

impl Runner<'_> {
    pub(super) fn fail(&mut self, index: usize, error: EngineError) {
        if self.engine.model.device().is_lost() {
            self.engine.lasting_fault.get_or_init(|| error.to_string());
        }
        let generation = &mut self.generations[index];
        // Only a fault in reading or computing is known to leave a request as it was.
        if !matches!(error, EngineError::Model(_)) {
            generation.pass = None;
            generation.sequence = None;
        }
        if !matches!(generation.end, Some(Err(_))) {
            generation.end = Some(Err(error));
        }
        let id = generation.id;
        self.cut_branches(id);
    }

    /// The newest first, since a prompt goes on while a branch needs it.
    pub(super) fn notice_cancellations(&mut self) {
        for index in (0..self.generations.len()).rev() {
            if self.generations[index].end.is_none() {
                self.guard(index, |runner, index| {
                    runner.notice_cancellation(index);
                    Ok(())
                });
            }
        }
        let mut groups = Vec::from_iter(self.unwanted().map(|index| self.generations[index].group));
        groups.dedup();
        let surplus = &groups[..groups.len().saturating_sub(MOST_DESERTED)];
        for index in Vec::from_iter(self.unwanted().filter(|&index| surplus.contains(&self.generations[index].group))) {
            self.generations[index].put_away(self.engine, false);
            self.generations[index].end = Some(Ok(()));
        }
    }

    fn notice_cancellation(&mut self, index: usize) {
        let generation = &self.generations[index];
        let caller = &generation.output.caller;
        if !caller.cancelled() {
            return;
        }
        let is_reading = matches!(generation.stage, Stage::Reading(_));
        let is_worth_saving = is_reading && caller.worth_saving(&generation.output.request.prompt.ids);
        let goes_on = is_worth_saving && self.engine.prefixes.is_on() || self.has_branches(generation.id);
        let generation = &mut self.generations[index];
        generation.is_deserted = true;
        generation.end = (!goes_on).then_some(Ok(()));
    }

    fn has_branches(&self, id: u64) -> bool {
        self.generations.iter().any(|other| other.end.is_none() && other.parent() == Some(id))
    }

    /// The deserted prompts that no other needs, the oldest first.
    fn unwanted(&self) -> impl Iterator<Item = usize> {
        (0..self.generations.len()).filter(|&index| {
            let Generation { id, is_deserted, end, .. } = &self.generations[index];
            let is_awaited = || self.generations.iter().any(|other| other.awaits == Some(*id));
            *is_deserted && end.is_none() && !self.has_branches(*id) && !is_awaited()
        })
    }

    /// Frees the memory of some work that nobody waits for, if there is any.
    pub(super) fn free_unwanted(&mut self) -> bool {
        if self.engine.paused.pop_front().is_some() {
            return true;
        }
        self.pause_deserted()
    }

    /// Leaves the rest of a deserted prompt to its retry, if there is one.
    pub(super) fn pause_deserted(&mut self) -> bool {
        let Some(index) = self.unwanted().next() else { return false };
        self.preempt(index);
        self.generations[index].end = Some(Ok(()));
        true
    }

    /// Saves a request's work and takes its memory. It goes on from there when it is let in again.
    pub(super) fn preempt(&mut self, index: usize) {
        if let Some((sequence, pass)) = self.generations[index].put_away(self.engine, true) {
            self.pause_on_disk(&sequence, &pass);
        }
    }

    fn pause_on_disk(&self, sequence: &Sequence, pass: &OpenPass) -> bool {
        let engine = &self.engine;
        engine.prefixes.pause(&**engine.model.device(), sequence, &pass.segment, engine.drafting.rows_owner())
    }

    fn paused_in_memory(&self, index: usize) -> Option<usize> {
        let generation = &self.generations[index];
        self.engine.paused.iter().position(|Paused { sequence, pass }| {
            let rest = generation.output.history().strip_prefix(sequence.tokens());
            rest.is_some_and(|rest| rest.starts_with(pass.segment.tokens()))
                && can_take_up(generation, pass, self.engine.layers())
        })
    }

    pub(super) fn has_paused_in_memory(&self, index: usize) -> bool {
        self.paused_in_memory(index).is_some()
    }

    pub(super) fn take_paused_in_memory(&mut self, index: usize) -> bool {
        let found = self.paused_in_memory(index).and_then(|place| self.engine.paused.remove(place));
        found.map(|Paused { sequence, pass }| self.take_up(index, sequence, pass)).is_some()
    }

    pub(super) fn has_paused_on_disk(&self, index: usize, known: usize) -> bool {
        let tokens = self.generations[index].output.history();
        self.engine.prefixes.has_paused(tokens, known, self.engine.drafting.rows_owner())
    }

    /// There is memory for the rows up to `end`.
    pub(super) fn take_paused_on_disk(&mut self, index: usize, end: usize, offloads: bool) -> bool {
        let generation = &self.generations[index];
        let engine = &self.engine;
        let tokens = &generation.output.history()[..end];
        let drafter = engine.drafting.rows_owner();
        let paused = engine.prefixes.paused(&**engine.model.device(), tokens, generation.position(), drafter, offloads);
        let Some((sequence, segment)) = paused else { return false };
        let pass = OpenPass { states: 2 + segment.marks(), segment, group: 0, parent: None, was_paused: true };
        can_take_up(generation, &pass, engine.layers()).then(|| self.take_up(index, sequence, pass)).is_some()
    }

    fn take_up(&mut self, index: usize, sequence: Sequence, pass: OpenPass) {
        let generation = &mut self.generations[index];
        generation.start_from(sequence);
        generation.begin_chunk(OpenPass { group: generation.group, ..pass }, self.engine.layers());
        // It has not paid for all its layers, so its time says nothing of a pass's.
        generation.cost.was_shared = true;
    }

    pub(super) fn retire_ended(&mut self) {
        while let Some(index) = self.generations.iter().position(|generation| generation.end.is_some()) {
            let mut generation = self.generations.remove(index);
            self.cut_branches(generation.id);
            let result = catch_panic(|| {
                self.keep_work(&mut generation);
                let stats = std::mem::take(&mut generation.stats);
                generation.end.take().unwrap_or(Ok(())).map(|()| generation.output.finish(stats))
            });
            self.engine.drafting.release(&mut generation.drafters);
            let result = result.flatten();
            catch_panic(|| generation.output.caller.finished(result)).ok();
            self.may_admit = true;
        }
    }

    fn keep_work(&mut self, generation: &mut Generation) {
        let is_sound = matches!(generation.end, Some(Ok(()) | Err(EngineError::Model(_))));
        let is_cut_short = !generation.output.is_complete() || generation.stage != Stage::Decoding;
        let may_retry = is_sound && is_cut_short && generation.output.caller.may_retry();
        if let Some((sequence, pass)) = generation.put_away(self.engine, may_retry)
            && !self.pause_on_disk(&sequence, &pass)
        {
            self.engine.paused.push_back(Paused { sequence, pass });
            self.engine.paused.drain(..self.engine.paused.len().saturating_sub(MOST_PAUSED));
        }
        if is_sound {
            generation.close(self.engine, may_retry);
        }
        self.engine.model.experts.usage.save(false);
        self.engine.drafting.save(false);
    }
}

/// Whether a paused pass over its tokens gets a generation further, and has every row that it needs.
fn can_take_up(generation: &Generation, pass: &OpenPass, layers: usize) -> bool {
    let positions = pass.segment.positions();
    let work_left = positions.len() * (layers - pass.segment.layer);
    let is_less_work = work_left < positions.end.saturating_sub(generation.position()) * layers;
    is_less_work && positions.start <= generation.output.first_row_needed()
}
