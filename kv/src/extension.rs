//! The rows of a pass, until they are committed.
//!
//! KDA's recurrence can't be run backwards, and a copy of its state per row is too large (434 MB in K3). So each row's
//! update is recorded instead (20 MB), and those of the kept rows are replayed. A replay reads no weights.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use deltafin_kernels::{Buffer, Device, DeviceError, KdaState};

use crate::sequence::LayerState;
use crate::{RowCache, Sequence};

/// Which rows of a pass will be committed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep<'a> {
    /// A prompt's. It has too many rows to keep records of, so each layer is replayed at once, into a copy.
    All,
    /// The same, and the state is handed out at these lengths of the sequence, which rise and lie inside the pass.
    Marking(&'a [usize]),
    /// A verify block's: any number of leading rows.
    Undecided,
}

/// What [`Sequence::at`] needs to go back to the first `len` tokens.
#[derive(Clone)]
pub struct Mark {
    pub(crate) len: usize,
    /// Filled as the pass goes by, so that a prompt which branches off here can follow it layer by layer.
    pub(crate) layers: Arc<[OnceLock<LayerState>]>,
}

impl Mark {
    pub(crate) fn new(len: usize, layers: usize) -> Self {
        Self { len, layers: (0..layers).map(|_| OnceLock::new()).collect() }
    }

    /// A layer that is run again gives the same values, so the first are kept.
    pub(crate) fn fill(&self, layer: usize, state: LayerState) {
        self.layers[layer].get_or_init(|| state);
    }
}

#[expect(clippy::large_enum_variant, reason = "there is one for each layer of a pass")]
pub(crate) enum KdaChange {
    Recorded { qkv: [Buffer; 3], updates: Buffer },
    Replayed(Arc<KdaState>),
}

pub struct Extension {
    pub(crate) start: usize,
    pub(crate) tokens: Vec<u32>,
    pub(crate) undecided: bool,
    pub(crate) marks: Vec<Mark>,
    /// The mark of another pass, while the sequence's own state is still being computed there.
    pub(crate) origin: Option<Mark>,
    /// By layer.
    pub(crate) changes: Vec<Option<KdaChange>>,
}

impl Extension {
    pub fn new(sequence: &Sequence, tokens: &[u32], keep: Keep) -> Self {
        let lengths = if let Keep::Marking(lengths) = keep { lengths } else { &[] };
        let layers = sequence.layers.len();
        Self {
            start: sequence.tokens.len(),
            tokens: tokens.to_vec(),
            undecided: keep == Keep::Undecided,
            marks: lengths.iter().map(|&len| Mark::new(len, layers)).collect(),
            origin: None,
            changes: (0..layers).map(|_| None).collect(),
        }
    }

    /// Takes what a KDA layer's scan of all the rows read and recorded.
    pub fn record(
        &mut self,
        device: &dyn Device,
        sequence: &Sequence,
        layer: usize,
        qkv: [Buffer; 3],
        updates: Buffer,
    ) -> Result<(), DeviceError> {
        self.record_tile(device, sequence, layer, 0, qkv, updates)
    }

    /// A KDA layer's state before row `first`. A layer takes its rows in order, and may start again from the first.
    pub fn kda_state<'a>(&'a self, sequence: &'a mut Sequence, layer: usize, first: usize) -> &'a KdaState {
        match &self.changes[layer] {
            Some(KdaChange::Replayed(state)) if first > 0 => state,
            _ => {
                self.take_origin(sequence, layer);
                sequence.kda_state(layer)
            }
        }
    }

    /// Takes what a scan of the rows from `first` on read and recorded.
    pub fn record_tile(
        &mut self,
        device: &dyn Device,
        sequence: &Sequence,
        layer: usize,
        first: usize,
        qkv: [Buffer; 3],
        updates: Buffer,
    ) -> Result<(), DeviceError> {
        if self.undecided {
            assert_eq!(updates.rows(), self.tokens.len());
            self.changes[layer] = Some(KdaChange::Recorded { qkv, updates });
            return Ok(());
        }
        let mut state = match self.changes[layer].take() {
            Some(KdaChange::Replayed(state)) if first > 0 => state,
            _ => Arc::new(sequence.kda_state(layer).clone()),
        };
        let position = self.start + first;
        let mut done = 0;
        for mark in self.marks_after(position..position + updates.rows()) {
            device.kda_replay(Arc::make_mut(&mut state), &qkv, &updates, done..mark.len - position)?;
            done = mark.len - position;
            mark.fill(layer, LayerState::Kda(state.clone()));
        }
        if done < updates.rows() {
            device.kda_replay(Arc::make_mut(&mut state), &qkv, &updates, done..updates.rows())?;
        }
        self.changes[layer] = Some(KdaChange::Replayed(state));
        Ok(())
    }

    /// Writes the rows from `first` on past the end of an attention layer's cache, and gives that.
    pub fn write_tile<'a>(
        &self,
        device: &dyn Device,
        sequence: &'a mut Sequence,
        layer: usize,
        first: usize,
        rows: &Buffer,
    ) -> Result<&'a RowCache, DeviceError> {
        if first == 0 {
            self.take_origin(sequence, layer);
        }
        let position = self.start + first;
        let cache = sequence.cache(layer);
        cache.write(device, position, rows)?;
        for mark in self.marks_after(position..position + rows.rows()) {
            mark.fill(layer, LayerState::Attention(cache.clone()));
        }
        Ok(cache)
    }

    /// The marks that come right after one of these positions.
    fn marks_after(&self, positions: Range<usize>) -> impl Iterator<Item = &Mark> {
        self.marks.iter().filter(move |mark| positions.contains(&(mark.len - 1)))
    }

    pub(crate) fn take_origin(&self, sequence: &mut Sequence, layer: usize) {
        if let Some(origin) = &self.origin {
            sequence.layers[layer] = origin.layers[layer].get().expect("a branch never overtakes its parent").clone();
        }
    }

    /// Makes the first `rows` rows part of the sequence that they were read after. After an error the sequence is of no
    /// further use.
    pub fn commit(self, device: &dyn Device, sequence: &mut Sequence, rows: usize) -> Result<Vec<Mark>, DeviceError> {
        assert_eq!(self.start, sequence.tokens.len());
        assert!(rows == self.tokens.len() || self.undecided);
        for (layer, change) in sequence.layers.iter_mut().zip(self.changes) {
            match (layer, change) {
                (LayerState::Kda(state), Some(KdaChange::Replayed(after))) => *state = after,
                (LayerState::Kda(state), Some(KdaChange::Recorded { qkv, updates })) => {
                    device.kda_replay(Arc::make_mut(state), &qkv, &updates, 0..rows)?
                }
                _ => {}
            }
        }
        sequence.tokens.extend(&self.tokens[..rows]);
        Ok(self.marks)
    }
}
