use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use deltafin_kernels::{Buffer, Device, DeviceError, KdaState, PAGE_ROWS};

use crate::{Mark, RowCache};

/// What a layer remembers.
#[derive(Clone, Copy, Debug)]
pub enum LayerShape {
    Kda { heads: usize, dim: usize, taps: usize },
    Attention { groups: usize, width: usize },
}

impl LayerShape {
    /// Bytes of state whatever the length.
    pub fn fixed_bytes(self) -> u64 {
        match self {
            Self::Kda { heads, dim, taps } => 4 * (heads * dim * (dim + 3 * (taps - 1))) as u64,
            Self::Attention { .. } => 0,
        }
    }

    pub fn bytes_per_token(self) -> u64 {
        match self {
            Self::Kda { .. } => 0,
            Self::Attention { groups, width } => 4 * (groups * width) as u64,
        }
    }

    /// Bytes that a row holds until it is known whether it is kept.
    pub fn bytes_per_undecided_row(self) -> u64 {
        match self {
            Self::Kda { heads, dim, .. } => 4 * (6 * heads * dim) as u64,
            Self::Attention { .. } => 0,
        }
    }
}

#[derive(Clone)]
pub(crate) enum LayerState {
    Kda(Arc<KdaState>),
    Attention(RowCache),
}

/// What a drafter has derived from the model's passes over a sequence's first `len` positions. It can't be had again
/// without those passes, so it travels with the sequence.
#[derive(Clone, Default)]
pub struct DrafterRows {
    /// The drafter's identity, which is never zero.
    pub owner: u64,
    pub len: usize,
    pub layers: Vec<RowCache>,
}

/// The tokens that a model has read, and its state after them. A clone shares all memory that neither goes on to change.
#[derive(Clone)]
pub struct Sequence {
    pub(crate) tokens: Vec<u32>,
    pub(crate) layers: Vec<LayerState>,
    pub drafter_rows: DrafterRows,
}

impl Sequence {
    pub fn new(device: &dyn Device, shapes: &[LayerShape]) -> Result<Self, DeviceError> {
        // Layers of one shape share their zeros, so a new sequence takes next to no memory.
        let mut zeros = HashMap::new();
        let mut layers = Vec::new();
        for shape in shapes {
            layers.push(match *shape {
                LayerShape::Kda { heads, dim, taps } => match zeros.entry([heads, dim, taps]) {
                    Entry::Occupied(state) => LayerState::Kda(Arc::clone(state.get())),
                    Entry::Vacant(place) => {
                        let history = device.zeros(taps - 1, heads * dim)?;
                        let history = [history.clone(), history.clone(), history];
                        let state = KdaState { history, memory: device.zeros(heads * dim, dim)? };
                        LayerState::Kda(place.insert(Arc::new(state)).clone())
                    }
                },
                LayerShape::Attention { groups, width } => LayerState::Attention(RowCache::new(groups, width)),
            });
        }
        Ok(Self { tokens: Vec::new(), layers, drafter_rows: DrafterRows::default() })
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Goes back to the first `len` tokens.
    ///
    /// # Panics
    /// If a layer is recurrent: its state can't be run backwards.
    pub fn truncate(&mut self, len: usize) {
        assert!(self.can_truncate());
        self.cut_caches(len);
    }

    pub(crate) fn can_truncate(&self) -> bool {
        self.caches().count() == self.layers.len()
    }

    /// The sequence as it was at a row of its last pass.
    pub fn at(&self, mark: Mark) -> Self {
        let mut earlier = self.clone();
        earlier.cut_caches(mark.len);
        for (layer, marked) in earlier.layers.iter_mut().zip(mark.layers.iter()) {
            if let Some(state @ LayerState::Kda(_)) = marked.get() {
                *layer = state.clone();
            }
        }
        earlier
    }

    pub(crate) fn cut_caches(&mut self, len: usize) {
        self.tokens.truncate(len);
        self.drafter_rows.len = self.drafter_rows.len.min(len);
        self.keep_pages(len.div_ceil(PAGE_ROWS));
    }

    pub(crate) fn keep_pages(&mut self, pages: usize) {
        for layer in &mut self.layers {
            if let LayerState::Attention(cache) = layer {
                cache.pages.truncate(pages);
            }
        }
        self.drafter_rows.layers.iter_mut().for_each(|cache| cache.pages.truncate(pages));
    }

    pub(crate) fn caches(&self) -> impl Iterator<Item = &RowCache> {
        self.layers.iter().filter_map(|layer| if let LayerState::Attention(cache) = layer { Some(cache) } else { None })
    }

    /// The drafter whose rows it has for every position.
    pub(crate) fn drafter(&self) -> Option<u64> {
        Some(self.drafter_rows.owner).filter(|&owner| owner != 0 && self.drafter_rows.len == self.tokens.len())
    }

    /// The address and size of each piece of memory that it holds, alone or with others.
    pub(crate) fn allocations(&self) -> impl Iterator<Item = (usize, u64)> {
        let bytes = |buffer: &Buffer| 4 * (buffer.rows() * buffer.width()) as u64;
        let pages = self.caches().chain(&self.drafter_rows.layers).flat_map(|cache| &cache.pages);
        let states = self.layers.iter().filter_map(move |layer| match layer {
            LayerState::Kda(state) => {
                Some((Arc::as_ptr(state).addr(), state.history.iter().chain([&state.memory]).map(bytes).sum()))
            }
            LayerState::Attention(_) => None,
        });
        let tokens = (self.tokens.as_ptr().addr(), 4 * self.tokens.len() as u64);
        pages.map(move |page| (Arc::as_ptr(page).addr(), bytes(page))).chain(states).chain([tokens])
    }

    /// # Panics
    /// If the layer is of the other kind.
    pub fn kda_state(&self, layer: usize) -> &KdaState {
        match &self.layers[layer] {
            LayerState::Kda(state) => state,
            LayerState::Attention(_) => panic!("layer {layer} has no KDA state"),
        }
    }

    /// # Panics
    /// If the layer is of the other kind.
    pub fn cache(&mut self, layer: usize) -> &mut RowCache {
        match &mut self.layers[layer] {
            LayerState::Attention(cache) => cache,
            LayerState::Kda(_) => panic!("layer {layer} has no attention cache"),
        }
    }
}
