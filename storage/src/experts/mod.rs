//! Routed experts: read when a pass needs them, and kept as far as each layer's quota allows.
//!
//! Layers are visited in a cycle, so one cache shared by all of them would evict every expert just before its turn.

mod fetch;
mod in_flight;
mod layer;
mod mixture;
mod predictor;
mod residents;

use std::sync::Arc;

use deltafin_kernels::{Device, Routes};

use crate::read::{DriveGauge, Readers, Slabs, release_heap, slab_len};
use crate::{Result, Trace, Traffic, Usage, files};
pub use fetch::Fetch;
use in_flight::{InFlightReads, Sources};
use layer::LayerCache;
use predictor::Scores;
pub use residents::Residents;

/// Room for experts between the drives and the kernels: two rows' worth of K3's.
const WINDOW_BYTES: u64 = 600 << 20;

/// A larger cache takes the rest as it fills, or a start would take minutes.
const MOST_RESERVED_BYTES: u64 = 64 << 30;
const RESERVING_THREADS: usize = 16;

/// An early router is often wrong about one row, but seldom about this many.
const SURE_VOTES: usize = 4;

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
    /// The cache's bytes on each card after the first.
    further_cards: Vec<u64>,
    /// Once a card has run out of memory, the cache keeps off them all.
    has_left_card: bool,
    window: usize,
    /// The slots that the cache has lent to the window.
    read_ahead: usize,
    guessed: Option<InFlightReads>,
    /// Of all the layers' guesses.
    pooled_scores: Scores,
    /// A layer, and the guesses for it that wait until the layer before has begun all its reads.
    next_guesses: (usize, Vec<usize>),
    count: usize,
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
            further_cards: Vec::new(),
            read_ahead: 0,
            has_left_card: false,
            window: window(slot),
            guessed: None,
            pooled_scores: Scores::default(),
            next_guesses: Default::default(),
            count: catalog.layers.iter().map(|layer| layer.pieces.len()).sum(),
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
        let in_memory = in_memory.saturating_sub(self.read_ahead as u64);
        let slots = |bytes: &u64| if self.has_left_card { 0 } else { bytes / self.slot.max(1) };
        let on_cards = Vec::from_iter([&self.room.card].into_iter().chain(&self.further_cards).map(slots));
        for (index, layer) in self.layers.iter_mut().enumerate() {
            let share = |slots: u64| (slots as usize + count - 1 - index) / count;
            let shared = share(in_memory + on_cards[0]);
            let on_cards = Vec::from_iter(on_cards.iter().copied().map(share));
            layer.resize(shared + on_cards[1..].iter().sum::<usize>(), on_cards);
        }
    }

    /// Gives the cache these bytes on each of the device's cards after the first.
    pub fn use_further_cards(&mut self, rooms: Vec<u64>) {
        self.further_cards = rooms;
        self.share_out();
    }

    /// Lets up to `bytes` of the cache hold experts that are read while a prompt's attention runs. That costs the
    /// coldest experts, so it takes no more than half, or than a layer has.
    pub fn set_read_ahead(&mut self, bytes: u64) {
        let uncovered = |layer: &LayerCache| layer.cached.len().saturating_sub(self.window);
        let slots = (bytes.min(self.room.memory / 2) / self.slot.max(1)) as usize;
        let holds_all = self.room.total() >= self.count as u64 * self.slot;
        let slots = if holds_all { 0 } else { slots.min(self.layers.first().map_or(0, uncovered)) };
        if slots != self.read_ahead {
            self.read_ahead = slots;
            self.guessed = None;
            self.share_out();
        }
    }

    /// Lends the cache's memory, which costs the coldest experts, or takes it back.
    pub fn resize(&mut self, room: CacheRoom) {
        let before = std::mem::replace(&mut self.room, room);
        self.share_out();
        if room.memory < before.memory {
            let cached = self.layers.iter().flat_map(|layer| layer.cached.iter().flatten());
            let filled = cached.filter(|mlp| !mlp.gate.is_on_card()).count() as u64 * self.slot;
            self.sources.slabs.release(self.window as u64 * self.slot + room.memory.saturating_sub(filled));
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

    /// Maps and pins the cache's memory now. A card's driver does nothing else while it pins, so in a pass that would
    /// stall the kernels.
    pub fn reserve(&self) -> Result<()> {
        let catalog = self.sources.readers.catalog();
        let Some(layer) = catalog.layers.first() else { return Ok(()) };
        let slots = (self.room.memory.min(MOST_RESERVED_BYTES) / self.slot.max(1)) as usize + self.window;
        let lens = Vec::from_iter(catalog.pieces[layer.pieces.start].spans.iter().map(|span| slab_len(span.len)));
        let slabs = &self.sources.slabs;
        files::in_parallel(&lens.repeat(slots.min(self.count)), RESERVING_THREADS, |&len| slabs.take(len)).map(drop)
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
        let likely = self.likely(layer, routes);
        self.read_guesses(layer, &likely);
    }

    /// The same before the [`fetch`](Self::fetch) of the layer before, whose reads these follow without a pause.
    pub fn guess_ahead(&mut self, layer: usize, routes: &Routes) {
        self.next_guesses = (layer, self.likely(layer, routes));
    }

    fn likely(&mut self, layer: usize, routes: &Routes) -> Vec<usize> {
        let mut predictor = std::mem::take(&mut self.layers[layer].predictor);
        let mut likely = predictor.guess(routes, &self.pooled_scores, |expert| self.is_only_on_a_drive(layer, expert));
        self.layers[layer].predictor = predictor;
        likely.truncate(self.window);
        likely
    }

    /// Whether there is room to keep any expert.
    pub fn has_cache(&self) -> bool {
        self.room.total() >= self.slot.max(1)
    }

    /// Whether there is room for a [`guess_union`](Self::guess_union).
    pub fn reads_ahead(&self) -> bool {
        self.read_ahead > 0
    }

    /// The same for many rows: the experts that several are thought to need, in the order in which they are used.
    pub fn guess_union(&mut self, layer: usize, routes: &Routes) {
        let mut votes = vec![0; self.layers[layer].cached.len()];
        routes.experts.iter().for_each(|&expert| votes[expert as usize] += 1);
        let sure = (0..votes.len()).filter(|&expert| votes[expert] >= SURE_VOTES);
        let unread = sure.filter(|&expert| self.is_only_on_a_drive(layer, expert));
        self.read_guesses(layer, &Vec::from_iter(unread.take(self.read_ahead)));
    }

    fn is_only_on_a_drive(&self, layer: usize, expert: usize) -> bool {
        let catalog = self.sources.readers.catalog();
        self.layers[layer].cached[expert].is_none() && catalog.is_local(catalog.layers[layer].pieces.start + expert)
    }

    fn read_guesses(&mut self, layer: usize, experts: &[usize]) {
        self.guessed.insert(InFlightReads::new(layer)).read(&mut self.sources, experts, true);
    }

    /// Starts reading those of a pass's experts that aren't cached or on their way, each of them once.
    pub fn fetch(&mut self, layer: usize, routes: &Routes) -> Result<Fetch<'_>> {
        self.usage.count(layer, &routes.experts);
        let number = self.sources.readers.catalog().layers[layer].number;
        self.trace.as_mut().map(|trace| trace.record(number, &routes.experts)).transpose()?;
        Ok(Fetch::start(self, layer, routes))
    }
}
