//! Reading a common prefix once. A prompt *branches* off another's pass that is under way, and takes its first state
//! from there layer by layer, so the two can even share that pass.

use deltafin_kv::Mark;

use super::Runner;
use crate::Result;
use crate::generation::{Generation, OpenPass};
use crate::landmarks::common_len;

/// A branch needs a copy of the recurrent state, which is not worth it for fewer rows.
const LEAST_SHARED_ROWS: usize = 8;
/// Nor for less than one in this many of a prompt's rows: a branch's layers can't be saved without its parent's.
const LEAST_SHARE: usize = 8;
/// A branch takes its layers with its parent, so it may have at most this many times the parent's rows.
const LARGEST_BRANCH: usize = 4;
/// A branch can't end before its parent, so that may have at most this many times the work that the prompt has alone.
const LONGEST_WAIT: usize = 2;

#[derive(Clone, Copy)]
pub struct Branch {
    parent: usize,
    pub point: usize,
}

/// What ties a branch's pass to its parent's.
pub struct Origin {
    mark: Mark,
    is_new_mark: bool,
    parent: u64,
    group: u64,
}

impl Origin {
    pub fn attach(self, pass: &mut OpenPass) {
        pass.segment.follow(self.mark);
        pass.parent = Some(self.parent);
        pass.group = self.group;
        pass.states -= usize::from(!self.is_new_mark);
    }
}

/// How many of its tokens a generation could leave to another.
fn shareable(own: &Generation, other: &Generation) -> usize {
    let common = common_len(own.output.history(), &other.output.request.prompt.ids);
    let scores_alike =
        other.output.request.scores_prompt() && other.output.request.top_logprobs == own.output.request.top_logprobs;
    match own.output.awaits_scores() && scores_alike {
        // The first token that differs is scored by the last row that doesn't.
        true => common.saturating_sub(1),
        false => common.min(own.output.first_row_needed()),
    }
}

impl Runner<'_> {
    /// A deserted generation that is mostly reading this one's prompt, which is then its retry.
    pub(super) fn first_attempt_of(&self, index: usize) -> Option<u64> {
        let own = &self.generations[index];
        let is_first_attempt = |other: &&Generation| {
            let middle =
                other.prompt_pass().map(|pass| pass.segment.positions()).map(|rows| rows.start.midpoint(rows.end));
            other.is_deserted && middle.is_some_and(|middle| shareable(own, other) > middle)
        };
        self.generations.iter().find(is_first_attempt).map(|other| other.id)
    }

    /// A generation that will read more of this one's prompt in a later chunk.
    pub(super) fn reads_ahead_of(&self, index: usize) -> Option<u64> {
        let own = &self.generations[index];
        let reads_on = |other: &&Generation| {
            let Some(pass) = other.prompt_pass() else { return false };
            let end = pass.segment.positions().end;
            end + LEAST_SHARED_ROWS <= other.output.history().len() && shareable(own, other) >= end + LEAST_SHARED_ROWS
        };
        self.generations.iter().find(reads_on).map(|other| other.id)
    }

    /// For a generation that could start at `start` by itself.
    pub(super) fn best_branch(&self, index: usize, start: usize) -> Option<Branch> {
        let own = Some(&self.generations[index]).filter(|own| own.may_branch)?;
        let layers = self.engine.layers();
        let end = own.output.history().len();
        let branch = |(parent, other): (usize, &Generation)| {
            let OpenPass { segment, group, .. } = other.prompt_pass()?;
            let point = segment.branch_point(other.sequence.as_ref()?, shareable(own, other))?;
            let rows = segment.tokens().len();
            let holds_neither_up = rows * (layers - segment.layer) <= LONGEST_WAIT * (end - start) * layers
                && end - point <= LARGEST_BRANCH * rows;
            let is_worth_it = point >= start + LEAST_SHARED_ROWS.max((end - start) / LEAST_SHARE);
            (is_worth_it && (*group == own.group || holds_neither_up)).then_some(Branch { parent, point })
        };
        // Of equals the oldest, whose mark the others use too.
        self.generations.iter().enumerate().filter_map(branch).rev().max_by_key(|branch| branch.point)
    }

    pub(super) fn branch_off(&mut self, index: usize, Branch { parent, point }: Branch) -> Result<Origin> {
        let mut sequence = self.engine.model.new_sequence()?;
        let Generation { id, pass: Some(pass), sequence: Some(parents), .. } = &mut self.generations[parent] else {
            unreachable!("a parent has a pass");
        };
        let marks = pass.segment.marks();
        let mark = pass.segment.branch(parents, point, &mut sequence);
        let origin = Origin { mark, is_new_mark: pass.segment.marks() > marks, parent: *id, group: pass.group };
        self.generations[index].start_from(sequence);
        Ok(origin)
    }

    /// Gives a committed pass's branches the rest of their first state, and the scores before it.
    pub(super) fn hand_down(&mut self, parent: usize) {
        let id = self.generations[parent].id;
        for index in 0..self.generations.len() {
            let Ok([parent, branch]) = self.generations.get_disjoint_mut([parent, index]) else { continue };
            let Some(pass) = branch.pass.as_mut().filter(|pass| pass.parent == Some(id)) else { continue };
            let (Some(parents), Some(sequence)) = (&parent.sequence, &mut branch.sequence) else { continue };
            pass.segment.inherit(sequence, parents);
            pass.parent = None;
            if branch.output.awaits_scores() && branch.output.first_row_needed() < sequence.tokens().len() {
                branch.output.adopt_scores(&parent.output.transcript().prompt[..=sequence.tokens().len()]);
            }
        }
    }

    /// The branches of a pass that is given up start again by themselves.
    pub(super) fn cut_branches(&mut self, parent: u64) {
        for index in 0..self.generations.len() {
            if self.generations[index].parent() == Some(parent) {
                self.generations[index].put_away(self.engine, false);
                self.generations[index].may_branch = false;
                self.cut_branches(self.generations[index].id);
                self.may_admit = true;
            }
        }
    }
}
