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

        let places = [(&queries, 0, dim), (&updates, dim, 3 * dim), (&updates, 2 * dim, 3 * dim)];
        for (index, (out, at, stride)) in places.into_iter().enumerate() {
            let (taps, history, own) =
                (self.small(kda.convolutions[index])?, &state.history[index], &inputs.qkv[index]);
            assert!(taps.rows() == channels && len(history) + channels == len(&taps) && len(own) == count);
            let bindings = [&span(out), &span(&taps), &span(history), &span(own)];
            self.for_each(Kernel::Convolve, count, &bindings, &[channels, taps.width(), dim, at, stride])?;
        }
        for ((x, at, stride), length) in places.into_iter().zip([1.0 / (dim as f32).sqrt(), 1.0]) {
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
        for (history, inputs) in state.history.iter_mut().zip(qkv) {
            let (kept, width) = (history.rows(), history.width());
            assert!(inputs.width() == width && rows.end <= inputs.rows());
            let (fresh, next) = (rows.len().min(kept), self.blank(kept, width)?);
            self.copy_run(&span(&next), 0, &span(history), fresh * width, (kept - fresh) * width)?;
            self.copy_run(
                &span(&next),
                (kept - fresh) * width,
                &span(inputs),
                (rows.end - fresh) * width,
                fresh * width,
            )?;
            *history = next;
        }
        Ok(())
    }
}
