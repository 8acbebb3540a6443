//! One sequence's rows on their way through the layers.

use std::borrow::Cow;
use std::ops::Range;

use deltafin_kernels::{Buffer, Device, DeviceError};

use crate::extension::KdaChange;
use crate::sequence::LayerState;
use crate::{Extension, Keep, Mark, Sequence};

type Result<T> = std::result::Result<T, DeviceError>;

/// Rows that wait for their next use, where they were computed or in the host's memory.
pub struct Activations(Place);

enum Place {
    Device(Buffer),
    Host { values: Vec<f32>, width: usize },
}

impl Activations {
    pub fn new(device: &dyn Device, buffer: Buffer, offloads: bool) -> Result<Self> {
        Ok(Self(match offloads {
            true => Place::Host { values: device.download(&buffer)?, width: buffer.width() },
            false => Place::Device(buffer),
        }))
    }

    pub fn load(&self, device: &dyn Device) -> Result<Cow<'_, Buffer>> {
        match &self.0 {
            Place::Device(buffer) => Ok(Cow::Borrowed(buffer)),
            Place::Host { values, width } => device.upload(values, *width).map(Cow::Owned),
        }
    }

    pub fn into_buffer(self, device: &dyn Device) -> Result<Buffer> {
        match self.0 {
            Place::Device(buffer) => Ok(buffer),
            Place::Host { values, width } => device.upload(&values, width),
        }
    }
}

/// As many of a segment's rows as an operation takes at once.
#[non_exhaustive]
pub struct Tile {
    /// Counted from the segment's first.
    pub rows: Range<usize>,
    /// Each `[rows, hidden]`: the sums of K3's finished blocks of layers, and last the running sum.
    pub streams: Vec<Activations>,
    /// The running sums after the tapped layers so far.
    pub taps: Vec<Activations>,
}

#[non_exhaustive]
pub struct Segment {
    /// The one that it takes next.
    pub layer: usize,
    pub tiles: Vec<Tile>,
    /// Whether its activations wait in the host's memory, for want of room on the card.
    pub offloads: bool,
    pub extension: Extension,
}

impl Segment {
    /// A verify block is one tile, however wide.
    pub fn new(sequence: &Sequence, tokens: &[u32], keep: Keep, tile_rows: usize) -> Self {
        let count = if keep == Keep::Undecided { 1 } else { tokens.len().div_ceil(tile_rows) };
        let edge = |tile: usize| tile * tokens.len() / count;
        let tile = |tile: usize| Tile { rows: edge(tile)..edge(tile + 1), streams: Vec::new(), taps: Vec::new() };
        let extension = Extension::new(sequence, tokens, keep);
        Self { layer: 0, tiles: (0..count).map(tile).collect(), offloads: false, extension }
    }

    pub fn tokens(&self) -> &[u32] {
        &self.extension.tokens
    }

    pub fn positions(&self) -> Range<usize> {
        self.extension.start..self.extension.start + self.tokens().len()
    }

    pub fn is_verify_block(&self) -> bool {
        self.extension.undecided
    }

    /// How many states it will hand out.
    pub fn marks(&self) -> usize {
        self.extension.marks.len()
    }

    /// The longest prefix, up to `limit` tokens, whose state it can give a branch. Recurrent state that a layer has
    /// gone past is lost, unless it was marked.
    pub fn branch_point(&self, sequence: &Sequence, limit: usize) -> Option<usize> {
        let Range { start, end } = self.positions();
        let point = match self.layer == 0 || sequence.can_truncate() || limit >= end {
            true => Some(limit.min(end)),
            false => self.extension.marks.iter().map(|mark| mark.len).rfind(|&len| len <= limit),
        };
        point.filter(|&point| point > start && !self.is_verify_block())
    }

    /// Starts another prompt at a [branch point](Self::branch_point) of this one. `branch` is a new sequence, whose
    /// segment [follows](Self::follow) the result. It takes its state from here layer by layer, so it must never get
    /// ahead, and is of no other use until it has [inherited](Self::inherit) the rest.
    pub fn branch(&mut self, sequence: &Sequence, point: usize, branch: &mut Sequence) -> Mark {
        let Extension { start, tokens, marks, changes, .. } = &mut self.extension;
        branch.tokens = [&sequence.tokens, &tokens[..point - *start]].concat();
        let place = marks.partition_point(|mark| mark.len < point);
        if marks.get(place).is_none_or(|mark| mark.len != point) {
            let mark = Mark::new(point, changes.len());
            for (layer, change) in changes.iter().enumerate().take(self.layer) {
                match change {
                    Some(KdaChange::Replayed(state)) => mark.fill(layer, LayerState::Kda(state.clone())),
                    _ => mark.fill(layer, sequence.layers[layer].clone()),
                }
            }
            marks.insert(place, mark);
        }
        marks[place].clone()
    }

    /// For the segment of a [branch](Self::branch).
    pub fn follow(&mut self, origin: Mark) {
        self.extension.origin = Some(origin);
    }

    /// Completes a branch's sequence, once its parent's pass has been committed.
    pub fn inherit(&mut self, sequence: &mut Sequence, parent: &Sequence) {
        (self.layer..sequence.layers.len()).for_each(|layer| self.extension.take_origin(sequence, layer));
        self.extension.origin = None;
        sequence.drafter_rows = parent.drafter_rows.clone();
        sequence.drafter_rows.len = parent.drafter_rows.len.min(sequence.tokens.len());
    }
}
