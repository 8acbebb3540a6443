//! MLPs, dense and routed.

use bytemuck::{Pod, Zeroable};

use super::kernels::Kernel;
use super::memory::Span;
use super::products::FEW_TOKENS;
use super::weights::parts;
use super::{Portable, Result, bits, len, span};
use crate::card::{Card, UPLOAD_AHEAD_BYTES, lock};
use crate::{Activation, Buffer, Device, ExpertRows, Format, Matrix};

/// Of the experts that are multiplied side by side.
const LOT_TOKENS: usize = 512;
/// As in `product_experts.wgsl`.
const BOUND_BUFFERS: usize = 16;
const GROUP_ROWS: usize = 64;
/// An expert with more tokens is not worth widening for each.
const SEPARATE_TOKENS: usize = 3;

/// As in `product_experts.wgsl`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Job {
    /// The values' buffer and their place in it, and then the scales'.
    weights: [u32; 4],
    x_row: u32,
    out_row: u32,
}

/// A matrix, the row that it multiplies, and the row of the result.
type Term<'a> = (&'a Matrix, usize, usize);

/// One dispatch: so many jobs, and the buffers that they name.
#[derive(Default)]
struct Group {
    jobs: usize,
    buffers: Vec<Span>,
}

impl Group {
    fn locate(&mut self, span: &Span) -> [u32; 2] {
        let number = self.buffers.iter().position(|bound| bound.buffer == span.buffer).unwrap_or_else(|| {
            self.buffers.push(Span { arrival: span.arrival.clone(), ..Span::whole(&span.buffer) });
            self.buffers.len() - 1
        });
        [number as u32, span.offset as u32 + span.lead as u32]
    }

    fn has_room_for(&self, [values, scales]: [&Span; 2]) -> bool {
        let is_new = |span: &Span| self.buffers.iter().all(|bound| bound.buffer != span.buffer);
        let new = usize::from(is_new(values)) + usize::from(is_new(scales) && scales.buffer != values.buffer);
        self.buffers.len() + new <= BOUND_BUFFERS
    }
}

fn spans(matrix: &Matrix) -> [&Span; 2] {
    let part = &parts(matrix)[0];
    [&part.values, &part.scales]
}

fn expert_work((matrix, ..): &Term) -> usize {
    (2 * matrix.rows() * matrix.cols() * FEW_TOKENS).max(1)
}

impl Portable {
    pub(super) fn mlps(
        &self,
        experts: &[&ExpertRows],
        activation: Activation,
        x: &Buffer,
        results: &mut Buffer,
    ) -> Result<()> {
        let mut rest = experts;
        while !rest.is_empty() {
            let (mut tokens, mut bytes) = (0, 0);
            let fits = |expert: &&&ExpertRows| {
                tokens += expert.choices.len();
                bytes += 3 * self.bytes_to_upload(&expert.mlp.gate);
                tokens <= LOT_TOKENS && bytes <= UPLOAD_AHEAD_BYTES
            };
            let lot = rest.split_off(..rest.iter().take_while(fits).count().max(1)).expect("some experts");
            self.lot(lot, activation, x, results)?;
        }
        Ok(())
    }

    fn lot(&self, experts: &[&ExpertRows], activation: Activation, x: &Buffer, results: &mut Buffer) -> Result<()> {
        let mut placed = Vec::new();
        for expert in experts.iter().filter(|expert| !expert.choices.is_empty()) {
            expert.assert_fits(x, expert.mlp.gate.rows(), results);
            placed.push(ExpertRows { mlp: self.mlp_on_card(&expert.mlp)?, choices: expert.choices });
        }
        let inner = placed.first().map_or(0, |expert| expert.mlp.gate.rows());
        let is_bound_whole = |matrix: &Matrix| {
            parts(matrix).len() == 1 && spans(matrix).iter().all(|span| span.buffer.size() <= self.memory.largest)
        };
        let (small, large): (Vec<_>, Vec<_>) = placed.iter().partition(|ExpertRows { mlp, choices }| {
            let fits = |matrix: &&Matrix| matrix.format == Format::Mxfp4 && is_bound_whole(matrix);
            choices.len() <= SEPARATE_TOKENS && mlp.gate.rows() == inner && mlp.matrices().iter().all(fits)
        });
        if !small.is_empty() {
            self.together(&small, activation, x, results)?;
        }
        self.side_by_side(&large, activation, x, results)?;
        // The host may now go on to wait for the drives. A card's own weights take it less time than a submission does.
        let is_quick = |expert: &&ExpertRows| expert.mlp.gate.is_on_card() && expert.choices.len() <= SEPARATE_TOKENS;
        if !self.adapter.is_unified && experts.iter().all(is_quick) { Ok(()) } else { lock(&self.queue).submit() }
    }

    fn activate(&self, activation: Activation, gates: &Buffer, ups: &Buffer) -> Result<()> {
        let (is_capped, [gate_cap, up_cap]) = activation.caps();
        let arguments = [is_capped.into(), bits(gate_cap), bits(up_cap)];
        self.for_each(Kernel::Activate, len(gates), &[&span(gates), &span(ups)], &arguments)
    }

    /// A dispatch takes the host longer than an expert's product takes the card, so each has those of many.
    fn together(
        &self,
        experts: &[&ExpertRows],
        activation: Activation,
        x: &Buffer,
        results: &mut Buffer,
    ) -> Result<()> {
        let per_row = results.rows() / x.rows();
        let choices = experts.iter().flat_map(|expert| expert.choices.iter().map(|&choice| (&expert.mlp, choice)));
        let mut steps: [Vec<Term>; 3] = Default::default();
        for (place, (mlp, choice)) in choices.enumerate() {
            steps[0].push((&mlp.gate, choice / per_row, place));
            steps[1].push((&mlp.up, choice / per_row, place));
            steps[2].push((&mlp.down, place, choice));
        }
        let mut jobs = Vec::new();
        let groups = steps.each_ref().map(|terms| self.group(terms, &mut jobs));
        let list = self.list(&jobs)?;
        let (count, inner) = (steps[0].len(), experts[0].mlp.gate.rows());
        let (gates, ups) = (self.blank(count, inner)?, self.blank(count, inner)?);
        self.writable(results)?;

        let multiply = |step: usize, x: &Buffer, out: &Buffer| {
            let own = [span(out), span(x), list.span()];
            let mut first = step * count;
            for Group { jobs, buffers } in &groups[step] {
                let bindings = Vec::from_iter(buffers.iter().cycle().take(BOUND_BUFFERS).chain(&own));
                let grid = [out.width().div_ceil(GROUP_ROWS), *jobs, 1];
                let (arguments, operations) = ([out.width(), x.width(), first], jobs * expert_work(&steps[step][0]));
                lock(&self.queue).dispatch(Kernel::Experts, grid, &bindings, &arguments, operations)?;
                first += jobs;
            }
            steps[step].iter().try_for_each(|&(matrix, x_row, out_row)| {
                lock(&self.queue).hold(&spans(matrix));
                self.offer_for_audit(matrix, x, x_row..x_row + 1, out, out_row)
            })
        };
        lock(&self.queue).end_pass();
        multiply(0, x, &gates)?;
        multiply(1, x, &ups)?;
        self.activate(activation, &gates, &ups)?;
        multiply(2, &gates, results)
    }

    /// Adds the terms to `jobs`.
    fn group(&self, terms: &[Term], jobs: &mut Vec<Job>) -> Vec<Group> {
        let most_jobs = lock(&self.queue).most_operations / expert_work(&terms[0]);
        let mut groups = Vec::new();
        let mut open = Group::default();
        for &(matrix, x_row, out_row) in terms {
            if open.jobs > 0 && (open.jobs >= most_jobs || !open.has_room_for(spans(matrix))) {
                groups.push(std::mem::take(&mut open));
            }
            let weights = bytemuck::cast(spans(matrix).map(|span| open.locate(span)));
            jobs.push(Job { weights, x_row: x_row as u32, out_row: out_row as u32 });
            open.jobs += 1;
        }
        groups.push(open);
        groups
    }

    /// Each has buffers of its own and each step a pass, so that no barrier comes between them.
    fn side_by_side(
        &self,
        experts: &[&ExpertRows],
        activation: Activation,
        x: &Buffer,
        results: &mut Buffer,
    ) -> Result<()> {
        let per_row = results.rows() / x.rows();
        let end_pass = || {
            if experts.len() > 1 {
                lock(&self.queue).end_pass();
            }
        };
        let mut jobs = Vec::new();
        for ExpertRows { mlp, choices } in experts {
            let rows = Vec::from_iter(choices.iter().map(|&choice| (choice / per_row) as u32));
            let inputs = match rows.is_sorted_by(|a, b| a + 1 == *b) {
                true => (x.clone(), rows[0] as usize..rows[0] as usize + rows.len()),
                false => (self.gather(x, &rows)?, 0..rows.len()),
            };
            jobs.push((mlp.matrices(), inputs, *choices));
        }
        end_pass();
        let mut hidden = Vec::new();
        for ([gate, up, _], (x, rows), _) in &jobs {
            hidden.push([self.product(gate, x, rows.clone())?, self.product(up, x, rows.clone())?]);
        }
        end_pass();
        for [gates, ups] in &hidden {
            self.activate(activation, gates, ups)?;
        }
        end_pass();
        let down = jobs.iter().zip(&hidden).map(|(([_, _, down], ..), [gates, _])| self.linear(down, gates));
        let outputs = down.collect::<Result<Vec<_>>>()?;
        let out = self.writable(results)?;
        for ((.., choices), output) in jobs.iter().zip(outputs) {
            match choices.is_sorted_by(|a, b| a + 1 == *b) {
                true => self.copy_run(&out, choices[0] * output.width(), &span(&output), 0, len(&output))?,
                false => self.scatter(&out, choices, &output)?,
            }
        }
        Ok(())
    }
}
