//! Routed experts: read when a pass needs them, and kept as far as each layer's quota allows.
//!
//! Layers are visited in a cycle, so one cache shared by all of them would evict every expert just before its turn.

mod fetch;
mod in_flight;
mod layer;
mod predictor;
mod residents;

use std::sync::Arc;

use deltafin_kernels::{Device, Routes};

use crate::read::{DriveGauge, Readers, Slabs, release_heap};
use crate::{Result, Trace, Traffic, Usage};
pub use fetch::Fetch;
use in_flight::{InFlightReads, Sources};
use layer::LayerCache;
pub use residents::Residents;

/// Room for experts between the drives and the kernels: two rows' worth of K3's.
const WINDOW_BYTES: u64 = 600 << 20;

/// How many experts may be read ahead of the kernels.
pub(crate) fn window(slot: u64) -> usize {
    (WINDOW_BYTES / slot.max(1)).clamp(4, 64) as usize
}

/// Each row's experts, in falling order of their weights.
fn weightiest_first(routes: &Routes) -> Vec<u32> {
    let mut choices: Vec<_> = routes.experts.iter().zip(&routes.weights).collect();
    choices.chunks_mut(routes.per_row).for_each(|row| row.sort_by(|a, b| b.1.total_cmp(a.1)));
    choices.into_iter().map(|(&expert, _)| expert).collect()
}

/// The bytes of the expert cache. No expert is kept in both places.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CacheRoom {
    pub memory: u64,
    pub card: u64,
}

impl CacheRoom {
    pub fn total(self) -> u64 {
        self.memory + self.card
    }
}

pub struct Experts {
    device: Arc<dyn Device>,
    layers: Vec<LayerCache>,
    sources: Sources,
    slot: u64,
    room: CacheRoom,
    /// Once the card has run out of memory, the cache keeps off it.
    has_left_card: bool,
    window: usize,
    guessed: Option<InFlightReads>,
    needed: u64,
    hits: u64,
    pub usage: Usage,
    pub trace: Option<Trace>,
}

impl Experts {
    pub(crate) fn new(device: &Arc<dyn Device>, readers: Arc<Readers>, slot: u64, room: CacheRoom) -> Self {
        let catalog = readers.catalog().clone();
        let mut experts = Self {
            device: device.clone(),
            layers: catalog.layers.iter().map(|layer| LayerCache::new(layer.pieces.len())).collect(),
            sources: Sources::new(readers, Slabs::uniform().pinned_for(device)),
            slot,
            room,
            has_left_card: false,
            window: window(slot),
            guessed: None,
            needed: 0,
            hits: 0,
            usage: Usage::none(catalog),
            trace: None,
        };
        experts.share_out();
        experts
    }

    /// Gives each layer its quota.
    fn share_out(&mut self) {
        let count = self.layers.len();
        let in_memory = self.room.memory / self.slot.max(1);
        let on_card = if self.has_left_card { 0 } else { self.room.card / self.slot.max(1) };
        for (index, layer) in self.layers.iter_mut().enumerate() {
            let share = |slots: u64| (slots as usize + count - 1 - index) / count;
            layer.resize(share(in_memory + on_card), share(on_card));
        }
    }

    /// Lends the cache's memory, which costs the coldest experts, or takes it back.
    pub fn resize(&mut self, room: CacheRoom) {
        let before = std::mem::replace(&mut self.room, room);
        self.share_out();
        if room.memory < before.memory {
            self.sources.slabs.release(self.window as u64 * self.slot);
        } else if room.memory > before.memory {
            release_heap();
        }
    }

    /// Of all the experts needed so far, those that the cache had; and all.
    pub fn hits(&self) -> [u64; 2] {
        [self.hits, self.needed]
    }

    /// Gives up the cache's part of a card that has run out of memory.
    pub fn vacate_card(&mut self) {
        self.has_left_card = true;
        self.share_out();
    }

    pub fn gauge(&self) -> DriveGauge {
        DriveGauge(Arc::downgrade(&self.sources.readers))
    }

    pub fn traffic(&self) -> Traffic {
        Traffic { experts_needed: self.needed, expert_reads: self.sources.reads, ..self.sources.readers.traffic() }
    }

    /// Reads every expert of the layers whose cache has room for all.
    pub fn fill(&mut self) -> Result<()> {
        for layer in 0..self.layers.len() {
            let count = if self.layers[layer].holds_all() { self.layers[layer].cached.len() } else { continue };
            let all = Routes { per_row: count, experts: (0..count as u32).collect(), weights: vec![0.0; count] };
            let mut fetch = Fetch::start(self, layer, &all);
            while !fetch.next_batch()?.is_empty() {}
        }
        Ok(())
    }

    /// Whether to run a layer's router early, for a [`guess`](Self::guess).
    pub fn wants_a_guess(&mut self, layer: usize) -> bool {
        let layer = &mut self.layers[layer];
        !layer.holds_all() && layer.predictor.wants_a_guess()
    }

    /// Lets idle drives read the experts that a layer will probably need. The hub is never asked for a guess.
    pub fn guess(&mut self, layer: usize, routes: &Routes) {
        let LayerCache { cached, predictor, .. } = &mut self.layers[layer];
        let catalog = self.sources.readers.catalog();
        let mut experts = Vec::new();
        for expert in predictor.guess(routes).into_iter().map(|expert| expert as usize) {
            let is_unread = cached[expert].is_none() && !experts.contains(&expert);
            if is_unread && experts.len() < self.window && catalog.is_local(catalog.layers[layer].pieces.start + expert)
            {
                experts.push(expert);
            }
        }
        self.guessed.insert(InFlightReads::new(layer)).read(&mut self.sources, &experts, true);
    }

    /// Starts reading those of a pass's experts that aren't cached or on their way, each of them once.
    pub fn fetch(&mut self, layer: usize, routes: &Routes) -> Result<Fetch<'_>> {
        self.usage.count(layer, &routes.experts);
        let number = self.sources.readers.catalog().layers[layer].number;
        self.trace.as_mut().map(|trace| trace.record(number, &routes.experts)).transpose()?;
        Ok(Fetch::start(self, layer, routes))
    }
}
