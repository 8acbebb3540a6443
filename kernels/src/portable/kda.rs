//! Kimi Delta Attention. All that doesn't depend on the memory is done for every row at once.

use std::ops::Range;

use super::kernels::Kernel;
use super::queue::MOST_OPERATIONS;
use super::{Portable, Result, bits, len, span};
use crate::card::{Card, lock};
use crate::{Buffer, Device, Kda, KdaInputs, KdaState};

/// A thread's steps in one dispatch. lavapipe silently ends a kernel's loops after 65,535.
const MOST_STEPS: usize = 16_384;

impl Portable {
    pub(super) fn scan(&self, kda: &Kda, inputs: &KdaInputs, state: &KdaState) -> Result<(Buffer, Buffer)> {
        let (rows, dim, heads) = (inputs.decay.rows(), state.memory.width(), inputs.strength.width());
        let (channels, count) = (heads * dim, rows * heads * dim);
        assert!(state.memory.rows() == channels && inputs.strength.rows() == rows && len(inputs.decay) == count);
        let (queries, updates) = (self.blank(rows, channels)?, self.blank(rows, 3 * channels)?);

        let taps = kda.convolutions.iter().map(|taps| self.small(taps)).collect::<Result<Vec<_>>>()?;
        let tap_count = taps[0].width();
        assert!(taps.iter().all(|taps| (taps.rows(), taps.width()) == (channels, tap_count)));
        assert!(state.history.iter().all(|history| len(history) + channels == len(&taps[0])));
        assert!(inputs.qkv.iter().all(|own| len(own) == count));
        let buffers = state.history.iter().chain(inputs.qkv).chain(&taps).chain([&queries, &updates]);
        self.for_each_of(Kernel::Convolve, 3 * count, buffers, &[channels, tap_count, dim])?;
        for (x, at, stride, length) in [(&queries, 0, dim, 1.0 / (dim as f32).sqrt()), (&updates, dim, 3 * dim, 1.0)] {
            self.for_each(Kernel::Normalise, rows * heads, &[&span(x)], &[dim, at, stride, bits(length)])?;
        }
        let (bias, log_rates) = (self.small(kda.decay_bias)?, self.small(kda.log_rate)?);
        assert!(len(&bias) >= channels && len(&log_rates) >= heads);
        let bindings = [&span(&updates), &span(inputs.decay), &span(&bias), &span(&log_rates)];
        self.for_each(Kernel::Decay, count, &bindings, &[channels, dim, bits(kda.decay_floor)])?;

        let (outputs, memory) = (self.blank(rows, channels)?, self.cut(&state.memory, 0..channels, 0..dim)?);
        let bindings = [&span(&outputs), &span(&updates), &span(&memory), &span(&queries), &span(inputs.strength)];
        let (kernel, pieces) = if dim == 128 { (Kernel::Scan128, heads) } else { (Kernel::Scan, channels) };
        let at_once = (MOST_STEPS / dim).max(1);
        for first in (0..rows).step_by(at_once) {
            let end = rows.min(first + at_once);
            let work = MOST_OPERATIONS / at_once * (end - first);
            lock(&self.queue).for_each(kernel, pieces, &bindings, &[channels, dim, first, end], work)?;
        }
        Ok((outputs, updates))
    }

    pub(super) fn replay(
        &self,
        state: &mut KdaState,
        qkv: &[Buffer; 3],
        updates: &Buffer,
        rows: Range<usize>,
    ) -> Result<()> {
        assert!(rows.end <= updates.rows() && updates.width() == 3 * state.memory.rows());
        let (count, dim) = (len(&state.memory), state.memory.width());
        let bindings = [&self.writable(&mut state.memory)?, &span(updates)];
        let row_work = 32 * count;
        let at_once = (MOST_OPERATIONS / row_work).clamp(1, MOST_STEPS);
        for first in rows.clone().step_by(at_once) {
            let end = rows.end.min(first + at_once);
            lock(&self.queue).for_each(
                Kernel::Replay,
                count,
                &bindings,
                &[count, dim, first, end],
                (end - first) * row_work,
            )?;
        }
        let (kept, width) = (state.history[0].rows(), state.history[0].width());
        assert!(state.history.iter().all(|history| (history.rows(), history.width()) == (kept, width)));
        assert!(qkv.iter().all(|inputs| inputs.width() == width && rows.end <= inputs.rows()));
        let next = [self.blank(kept, width)?, self.blank(kept, width)?, self.blank(kept, width)?];
        let buffers = state.history.iter().chain(qkv).chain(&next);
        self.for_each_of(Kernel::Shift, 3 * kept * width, buffers, &[rows.start * width, rows.len() * width])?;
        state.history = next;
        Ok(())
    }

    fn for_each_of<'a>(
        &self,
        kernel: Kernel,
        count: usize,
        buffers: impl Iterator<Item = &'a Buffer>,
        arguments: &[usize],
    ) -> Result<()> {
        let spans = Vec::from_iter(buffers.map(span));
        self.for_each(kernel, count, &Vec::from_iter(&spans), arguments)
    }
}
