//! Starting prompts as memory allows, each in as few passes as will fit.

use std::ops::Range;

use deltafin_kv::Keep;

use super::Runner;
use super::branching::Branch;
use crate::Result;
use crate::generation::{OpenPass, Stage};
use crate::plan::{CHUNK_ROWS, Usage, largest};

/// Room that is kept for each running reply to grow by, so that a newcomer doesn't push it out at once.
const HEADROOM_TOKENS: u64 = 256;
/// A prompt's landmarks beyond these are saved only if memory is to spare.
const FIRM_MARKS: usize = 2;

/// A prompt's next pass, as far as memory allows.
struct Chunk {
    rows: Range<usize>,
    offloads: bool,
    branch: Option<Branch>,
    /// Copies of recurrent state: its own, and at most this many for landmarks.
    states: usize,
    marks: usize,
    usage: Usage,
}

impl Runner<'_> {
    /// In the order of arrival. Smaller prompts may pass one that waits for memory, but not for ever.
    pub(super) fn admit(&mut self) {
        if !std::mem::take(&mut self.may_admit) {
            return;
        }
        let mut blocked: Vec<usize> = Vec::new();
        for index in 0..self.generations.len() {
            let generation = &self.generations[index];
            let is_overtaken = |&earlier: &usize| self.generations[earlier].overtaken >= self.engine.parallel();
            let must_wait = generation.stage == Stage::Waiting && blocked.iter().any(is_overtaken);
            if generation.pass.is_some() || generation.stage == Stage::Decoding || generation.end.is_some() || must_wait
            {
                continue;
            }
            match self.guard(index, Self::start_chunk) {
                Some(true) => blocked.iter().for_each(|&earlier| self.generations[earlier].overtaken += 1),
                Some(false) if self.generations[index].awaits.is_none() => blocked.push(index),
                _ => {}
            }
        }
    }

    /// What the other requests hold and will soon need.
    fn usage_beside(&self, index: usize) -> Usage {
        let pools = &self.engine.pools;
        let own = self.generations[index].usage(pools).bytes;
        let decoders = self.generations.iter().filter(|other| other.stage == Stage::Decoding).count() as u64;
        let usage = self.usage();
        Usage { bytes: usage.bytes - own + decoders * HEADROOM_TOKENS * pools.sizes.per_token, ..usage }
    }

    fn others_decode(&self) -> bool {
        self.generations.iter().any(|other| other.end.is_none() && other.stage == Stage::Decoding)
    }

    /// False if it has to wait.
    fn start_chunk(&mut self, index: usize) -> Result<bool> {
        let was_waiting = self.generations[index].stage == Stage::Waiting;
        if was_waiting && !self.resume(index)? {
            return Ok(false);
        }
        if !self.take_paused_in_memory(index) {
            let start = self.generations[index].position();
            let Some(chunk) = self.plan_chunk(index, start) else {
                // It holds nothing while it waits.
                if was_waiting {
                    self.generations[index].put_away(self.engine, false);
                    self.generations[index].blocked_at = Some(start);
                }
                return Ok(false);
            };
            self.begin_chunk(index, chunk)?;
        }
        self.generations[index].awaits = None;
        Ok(true)
    }

    /// Loads its first state, if there is hope of room for a chunk.
    fn resume(&mut self, index: usize) -> Result<bool> {
        self.generations[index].awaits = self.reads_ahead_of(index);
        if self.generations[index].awaits.is_some() {
            return Ok(false);
        }
        let generation = &self.generations[index];
        let latest = generation.output.first_row_needed();
        if !self.has_paused_in_memory(index)
            && self.plan_chunk(index, generation.blocked_at.unwrap_or(latest)).is_none()
        {
            return Ok(false);
        }
        let sizes = self.engine.pools.sizes;
        let state = sizes.recurrent + latest as u64 * sizes.per_token;
        if self.engine.prefixes.is_on() {
            self.engine.cover_at_least(self.usage() + Usage::bytes(state));
        }
        self.generations[index].resume(self.engine).map(|()| true)
    }

    /// For a prompt whose own state has `start` tokens. It takes the place of work that nobody waits for, if need be.
    /// `None` if waiting would give it far more rows.
    fn plan_chunk(&mut self, index: usize, start: usize) -> Option<Chunk> {
        // Its own first attempt is never in its way: at worst it waits for that to end.
        self.generations[index].awaits = self.first_attempt_of(index);
        let branch = self.best_branch(index, start).filter(|_| !self.has_paused_on_disk(index, start));
        let start = branch.map_or(start, |branch| branch.point);
        let pools = self.engine.pools;
        let generation = &self.generations[index];
        let tokens = generation.output.history().len();
        let wanted = (tokens - start).min(self.served.plan.chunk_rows);
        let copies = |count: usize| Usage::bytes(count as u64 * pools.sizes.recurrent);
        let states = 1 + usize::from(start > 0);
        let own = Usage::bytes(tokens as u64 * pools.sizes.per_token) + copies(states);

        let needed = self.usage_beside(index) + own + Usage::prompt(wanted, false);
        let landmarks = generation.landmarks.marks(&(start..start + wanted), self.engine.prefixes.per_pass()).len();
        let marks = largest(landmarks, |marks| marks <= FIRM_MARKS || pools.fits_easily(needed, copies(marks)));
        let own = own + copies(marks);
        let (rows, offloads) = self.fit_rows(index, start..start + wanted, own, branch.is_none())?;
        let images = self.generations[index].output.request.images.usage(&(start..start + rows), &pools);
        let usage = own + images + Usage::prompt(rows, offloads);
        Some(Chunk { rows: start..start + rows, offloads, branch, states, marks, usage })
    }

    /// How many of the wanted rows it gets beside `own`, and whether they are offloaded.
    fn fit_rows(
        &mut self,
        index: usize,
        positions: Range<usize>,
        own: Usage,
        may_evict: bool,
    ) -> Option<(usize, bool)> {
        let (pools, start, wanted) = (self.engine.pools, positions.start, positions.len());
        let fitting = |runner: &Self, more: Usage| {
            let others = runner.usage_beside(index) + own + more;
            let images = &runner.generations[index].output.request.images;
            pools.fitting_rows(wanted, |rows| others + images.usage(&(start..start + rows), &pools))
        };
        let mut fit = fitting(self, Usage::default());
        while fit.0 < wanted && may_evict && !self.generations[index].is_deserted && self.free_unwanted() {
            fit = fitting(self, Usage::default());
        }
        if fit.0 == wanted {
            return Some(fit);
        }
        // Another prompt's memory comes free in less time than a further pass takes. A reply's may not for hours.
        let least = wanted.min(CHUNK_ROWS.0);
        let is_reading = self.generations.iter().any(|other| other.prompt_pass().is_some());
        if is_reading || self.others_decode() && fit.0 < least.max(wanted / 2) {
            return None;
        }
        // It takes several passes anyway, so it leaves room for a short request.
        let leaving_room = fitting(self, pools.usual_request());
        if self.engine.parallel() > 1 && leaving_room.0 > fit.0 / 4 * 3 {
            fit = leaving_room;
        }
        Some(if fit.0 >= least { fit } else { (least, false) })
    }

    fn begin_chunk(&mut self, index: usize, chunk: Chunk) -> Result<()> {
        if chunk.branch.is_none() && self.has_paused_on_disk(index, chunk.rows.start) {
            self.engine.cover_at_least(self.usage_beside(index) + chunk.usage);
            if self.take_paused_on_disk(index, chunk.rows.end, chunk.offloads) {
                return Ok(());
            }
        }
        self.engine.prefixes.catch_up();
        let origin = chunk.branch.map(|branch| self.branch_off(index, branch)).transpose()?;
        let generation = &mut self.generations[index];
        if !std::mem::replace(&mut generation.is_known, true) {
            let prompt = &generation.output.request.prompt.ids;
            if let Some(notice) = self.engine.recent.reread(prompt, chunk.rows.start) {
                generation.output.caller.notice(notice);
            }
            self.engine.recent.keep(prompt);
        }
        let marks = generation.landmarks.marks(&chunk.rows, chunk.marks);
        let sequence = generation.sequence.as_ref().expect("it has resumed");
        let tokens = &generation.output.history()[chunk.rows];
        let mut segment = self.engine.model.new_segment(sequence, tokens, Keep::Marking(&marks));
        segment.offloads = chunk.offloads;
        let states = chunk.states + marks.len();
        let mut pass = OpenPass { segment, group: generation.group, parent: None, states, was_paused: false };
        if let Some(origin) = origin {
            origin.attach(&mut pass);
        }
        generation.begin_chunk(pass, self.engine.layers());
        Ok(())
    }
}
