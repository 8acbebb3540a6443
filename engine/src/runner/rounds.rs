//! Starting a pass for all the decoding requests, and telling the drafting policy what it cost.

use std::time::Instant;

use super::Runner;
use crate::drafting::Room;
use crate::generation::Stage;
use crate::plan::{Usage, largest};
use crate::stats::Stopwatch;
use crate::{Event, Pass};

impl Runner<'_> {
    fn decoders(&self) -> Vec<usize> {
        let decodes =
            |&index: &usize| self.generations[index].stage == Stage::Decoding && self.generations[index].end.is_none();
        (0..self.generations.len()).filter(decodes).collect()
    }

    fn verify_rows(&self, rows: usize) -> Usage {
        Usage::bytes(rows as u64 * (self.engine.pools.sizes.verify_row + self.engine.pools.sizes.per_token))
    }

    /// A request whose prompt ends in mid-pass waits for the next, so that they all stay together.
    pub(super) fn begin_rounds(&mut self) {
        let mut decoders = self.decoders();
        if decoders.is_empty() || decoders.iter().any(|&index| self.generations[index].pass.is_some()) {
            return;
        }
        // A deserted prompt stands still while replies are written, so it must not keep them reading the trunk.
        while self.engine.pools.borrows_trunk(self.usage()) && self.pause_deserted() {}
        // Contexts have grown. The newest request makes room, and the oldest always goes on.
        while !self.engine.pools.fits(self.usage() + self.verify_rows(decoders.len())) {
            if self.free_unwanted() {
                continue;
            }
            let Some(newest) =
                decoders.pop_if(|&mut newest| self.generations[..newest].iter().any(|older| older.sequence.is_some()))
            else {
                break;
            };
            self.preempt(newest);
        }

        let stopwatch = Stopwatch::start(&self.engine.model);
        let mut usage = self.usage() + self.verify_rows(decoders.len());
        let mut rows = decoders.len();
        for &index in &decoders {
            let drafts = self.guard(index, |runner, index| Ok(runner.draft(index, &mut usage, rows - 1)));
            rows += drafts.unwrap_or(0);
        }
        let start = Instant::now();
        for &index in &decoders {
            self.tell(index, Event::Verifying { rows: self.generations[index].cost.own.rows });
        }
        self.verifying_seconds = start.elapsed().as_secs_f64();
        let cost = stopwatch.read(&self.engine.model);
        self.scheduler.record_drafting(cost.seconds);
        self.charge(&decoders, &cost);
    }

    /// Adds the memory of the drafts and drafters to `usage`, and gives the number of drafts.
    fn draft(&mut self, index: usize, usage: &mut Usage, other_rows: usize) -> usize {
        let pools = self.engine.pools;
        let generation = &mut self.generations[index];
        let before = self.engine.drafting.bytes();
        let fit = |bytes| pools.fits_easily(*usage, Usage::bytes(bytes));
        self.engine.drafting.equip(&mut generation.drafters, &generation.output.request, fit);
        *usage = *usage + Usage::bytes(self.engine.drafting.bytes() - before);

        // The plan has room for a lone request's widest block.
        let widest = self.engine.drafting.widest;
        let is_alone = self.generations.len() == 1;
        let drafts = largest(widest, |drafts| is_alone || pools.fits_easily(*usage, self.verify_rows(drafts)));
        let generation = &mut self.generations[index];
        generation.begin_round(self.engine, Room { drafts, other_rows });
        let drafts = generation.cost.own.rows - 1;
        *usage = *usage + self.verify_rows(drafts);
        drafts
    }

    /// `members` have just ended their passes.
    pub(super) fn teach_policy(&mut self, members: &[usize]) {
        let (prompts, decoders): (Vec<usize>, Vec<usize>) =
            members.iter().partition(|&&index| self.generations[index].cost.own.is_prompt);
        for cost in prompts.into_iter().map(|index| &self.generations[index].cost) {
            // A prompt reads what a block of drafts would, but computes faster, so only one that read its experts is like it.
            if !cost.was_shared && 2 * cost.own.cache_hits < cost.own.experts_needed {
                self.engine.drafting.policy.prompt_passed(cost.own.rows, cost.own.model_seconds());
            }
        }
        let Some(first) = decoders.first().map(|&index| &self.generations[index].cost) else { return };
        let seconds = (!first.met_a_prompt).then(|| first.own.model_seconds() + self.verifying_seconds);
        let total =
            |count: fn(&Pass) -> usize| decoders.iter().map(|&index| count(&self.generations[index].cost.own)).sum();
        self.engine.drafting.policy.passed(total(|pass| pass.rows), seconds, total(|pass| pass.kept));
        let share = seconds.unwrap_or(0.0) / decoders.len() as f64;
        for index in decoders {
            let generation = &mut self.generations[index];
            let Pass { rows, kept, .. } = generation.cost.own;
            self.engine.drafting.round_ended(&mut generation.drafters, rows, kept, share, generation.output.history());
        }
    }
}
