//! Running a layer's routed experts on all the rows of a step. Both ways add a row's results in rising expert id.

use deltafin_kernels::{Activation, Buffer, ExpertRows, Mlp, Routes};
use deltafin_storage::Fetch;

use crate::clock::{Clock, Stage};
use crate::{Ops, Result};

pub struct Routed<'a> {
    ops: Ops<'a>,
    routes: &'a Routes,
    activation: Activation,
    /// The choices, by expert and then by row.
    by_expert: Vec<usize>,
}

impl<'a> Routed<'a> {
    pub fn new(ops: Ops<'a>, routes: &'a Routes, activation: Activation) -> Self {
        let mut by_expert = Vec::from_iter(0..routes.experts.len());
        by_expert.sort_by_key(|&choice| routes.experts[choice]);
        Self { ops, routes, activation, by_expert }
    }

    fn choices(&self, expert: usize) -> &[usize] {
        let first_of =
            |expert| self.by_expert.partition_point(|&choice| (self.routes.experts[choice] as usize) < expert);
        &self.by_expert[first_of(expert)..first_of(expert + 1)]
    }

    /// Computes each expert as it arrives, and keeps every (row, expert) result apart until the last. `x` and the result
    /// are `[rows, width]`.
    pub fn as_they_arrive(&self, mut fetch: Fetch, clock: &mut Clock, x: &Buffer) -> Result<Buffer> {
        let Ops { device, trunk } = self.ops;
        let mut results = device.unfilled(self.routes.experts.len(), x.width())?;
        loop {
            let rows = |(expert, mlp)| ExpertRows { mlp, choices: self.choices(expert) };
            let batch = Vec::from_iter(fetch.next_batch()?.into_iter().map(rows));
            clock.lap(Stage::WaitingForExperts, trunk);
            if batch.is_empty() {
                return Ok(device.combine(&results, self.routes)?);
            }
            device.experts(&batch, self.activation, x, &mut results)?;
            clock.lap(Stage::Experts, trunk);
        }
    }

    /// For more rows than could keep their results apart: takes the experts in rising id, and adds each one's results in
    /// place. At most `most_choices` results are held at once.
    pub fn in_order(&self, mut fetch: Fetch, clock: &mut Clock, x: &Buffer, most_choices: usize) -> Result<Buffer> {
        let Ops { device, trunk } = self.ops;
        let mut totals = device.zeros(x.rows(), x.width())?;
        loop {
            let batch = fetch.next_in_order()?;
            clock.lap(Stage::WaitingForExperts, trunk);
            if batch.is_empty() {
                return Ok(totals);
            }
            let mut pieces = Vec::new();
            let mut held = 0;
            for (expert, mlp) in &batch {
                for choices in self.choices(*expert).chunks(most_choices) {
                    if held + choices.len() > most_choices {
                        self.add(&std::mem::take(&mut pieces), x, &mut totals)?;
                        held = 0;
                    }
                    pieces.push((mlp, choices));
                    held += choices.len();
                }
            }
            self.add(&pieces, x, &mut totals)?;
            clock.lap(Stage::Experts, trunk);
        }
    }

    fn add(&self, pieces: &[(&Mlp, &[usize])], x: &Buffer, totals: &mut Buffer) -> Result<()> {
        let device = self.ops.device;
        let choices = || pieces.iter().flat_map(|(_, choices)| *choices);
        let rows = Vec::from_iter(choices().map(|choice| (choice / self.routes.per_row) as u32));
        let weights = Vec::from_iter(choices().map(|&choice| self.routes.weights[choice]));
        let places = Vec::from_iter(0..rows.len());
        let mut experts = Vec::new();
        let mut first = 0;
        for &(mlp, choices) in pieces {
            experts.push(ExpertRows { mlp: mlp.clone(), choices: &places[first..first + choices.len()] });
            first += choices.len();
        }
        let mut results = device.unfilled(rows.len(), x.width())?;
        device.experts(&experts, self.activation, &device.gather(x, &rows)?, &mut results)?;
        Ok(device.scatter_add(totals, &results, &rows, &weights)?)
    }
}
