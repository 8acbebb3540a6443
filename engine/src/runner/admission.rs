//! Starting prompts as memory allows, each in as few passes as will fit.

use deltafin_kv::Keep;

use super::Runner;
use crate::Result;
use crate::generation::{OpenPass, Stage};
use crate::landmarks::marks;
use crate::plan::{CHUNK_ROWS, Usage, largest};

/// Room that is kept for each running reply to grow by, so that a newcomer doesn't push it out at once.
const HEADROOM_TOKENS: u64 = 256;
/// A prompt's landmarks beyond these take no memory from the trunk.
const FIRM_MARKS: usize = 2;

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

    /// Whether waiting could bring it more memory.
    fn others_run(&self) -> bool {
        self.generations
            .iter()
            .any(|other| other.end.is_none() && (other.pass.is_some() || other.stage == Stage::Decoding))
    }

    /// Whether `more` fits beside the others, if need be in place of work that nobody waits for.
    fn make_room(&mut self, index: usize, more: Usage) -> bool {
        while !self.engine.pools.fits(self.usage_beside(index) + more) {
            if self.generations[index].is_deserted || !self.free_unwanted() {
                return false;
            }
        }
        true
    }

    /// False if it has to wait.
    fn start_chunk(&mut self, index: usize) -> Result<bool> {
        let sizes = self.engine.pools.sizes;
        let context = self.generations[index].output.history().len() as u64 * sizes.per_token;
        if self.generations[index].stage == Stage::Waiting {
            self.generations[index].awaits = self.reads_ahead_of(index);
            let least = Usage::bytes(context + 2 * sizes.recurrent) + Usage::prompt(1, false);
            if self.generations[index].awaits.is_some() || !self.make_room(index, least) && self.others_run() {
                return Ok(false);
            }
            self.generations[index].resume(self.engine)?;
        }
        if self.take_paused_in_memory(index) {
            return Ok(true);
        }

        let branch = self.best_branch(index);
        let generation = &self.generations[index];
        let start = branch.map_or(generation.position(), |branch| branch.point);
        let wanted = (generation.output.history().len() - start).min(self.served.plan.chunk_rows);
        let own_states = 1 + usize::from(start > 0);
        let state = |marks: usize| Usage::bytes(context + (own_states + marks) as u64 * sizes.recurrent);
        let landmarks = marks(&generation.landmarks, &(start..start + wanted), self.engine.prefixes.per_pass()).len();
        let whole = |marks: usize| self.usage_beside(index) + state(marks) + Usage::prompt(wanted, false);
        let mark_room = largest(landmarks, |marks| marks <= FIRM_MARKS || self.engine.pools.fits_easily(whole(marks)));

        let Some((rows, offloads)) = self.fit_chunk(index, wanted, state(mark_room), branch.is_none()) else {
            return Ok(false);
        };
        let chunk = start..start + rows;
        if branch.is_none() && self.take_paused_on_disk(index, chunk.end, offloads) {
            return Ok(true);
        }
        let origin = branch.map(|branch| self.branch_off(index, branch)).transpose()?;
        let generation = &mut self.generations[index];
        let marks = marks(&generation.landmarks, &chunk, mark_room);
        let sequence = generation.sequence.as_ref().expect("it has resumed");
        let mut segment =
            self.engine.model.new_segment(sequence, &generation.output.history()[chunk], Keep::Marking(&marks));
        segment.offloads = offloads;
        let mut pass = OpenPass {
            segment,
            group: generation.group,
            parent: None,
            states: own_states + marks.len(),
            was_paused: false,
        };
        if let Some(origin) = origin {
            origin.attach(&mut pass);
        }
        generation.begin_chunk(pass, self.engine.layers());
        Ok(true)
    }

    /// The rows of its next chunk, and whether they are offloaded. `None` if waiting would give it far more.
    fn fit_chunk(&mut self, index: usize, wanted: usize, state: Usage, may_evict: bool) -> Option<(usize, bool)> {
        let pools = self.engine.pools;
        let fitting = |runner: &Self, more: Usage| {
            let others = runner.usage_beside(index) + state + more;
            pools.fitting_rows(wanted, |_| others)
        };
        let mut fit = fitting(self, Usage::default());
        while fit.0 < wanted && may_evict && !self.generations[index].is_deserted && self.free_unwanted() {
            fit = fitting(self, Usage::default());
        }
        if fit.0 == wanted {
            return Some(fit);
        }
        // It takes several passes anyway, so it leaves room for a short request.
        let leaving_room = fitting(self, pools.usual_request());
        if self.engine.parallel() > 1 && leaving_room.0 > fit.0 / 4 * 3 {
            fit = leaving_room;
        }
        let least = wanted.min(CHUNK_ROWS.0);
        match self.others_run() {
            true => Some(fit).filter(|_| fit.0 >= least.max(wanted / 2)),
            false => Some(if fit.0 >= least { fit } else { (least, false) }),
        }
    }
}
