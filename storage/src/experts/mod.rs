//! Routed experts: read when a pass needs them, and kept as far as each layer's quota allows.
//!
//! Layers are visited in a cycle, so one cache shared by all of them would evict every expert just before its turn.

mod in_flight;
mod predictor;
mod residents;

use std::collections::VecDeque;
use std::sync::Arc;

use deltafin_kernels::{Device, Mlp, Routes};

use crate::read::{DriveGauge, Readers, Slabs};
use crate::{Result, Trace, Traffic, Usage};
use in_flight::{InFlightReads, Sources};
use predictor::PrefetchPredictor;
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

struct Layer {
    cached: Vec<Option<Mlp>>,
    free_on_card: usize,
    residents: Residents,
    predictor: PrefetchPredictor,
    /// Whether the cache has room for all its experts.
    is_roomy: bool,
}

impl Layer {
    /// Caches those of a batch that have earned it. They are about to be uploaded, so a free slot on the card costs nothing.
    fn keep(&mut self, mut batch: Vec<(usize, Mlp)>, device: &dyn Device) -> Vec<(usize, Mlp)> {
        for (expert, mlp) in &mut batch {
            if self.residents.keeps(*expert) && self.free_on_card > 0 && !mlp.gate.is_on_card() {
                match [&mlp.gate, &mlp.up, &mlp.down].map(|matrix| device.settle(matrix.clone(), true)) {
                    [Ok(gate), Ok(up), Ok(down)] => {
                        (*mlp, self.free_on_card) = (Mlp { gate, up, down }, self.free_on_card - 1)
                    }
                    _ => self.vacate_card(),
                }
            }
            if self.residents.keeps(*expert) {
                self.cached[*expert] = Some(mlp.clone());
            }
        }
        batch
    }

    fn vacate_card(&mut self) {
        let held = self.cached.iter_mut().filter_map(|entry| entry.take_if(|mlp| mlp.gate.is_on_card())).count();
        if let slots @ 1.. = held + std::mem::take(&mut self.free_on_card) {
            self.residents.shrink(slots);
            self.is_roomy = false;
        }
    }
}

pub struct Experts {
    device: Arc<dyn Device>,
    layers: Vec<Layer>,
    sources: Sources,
    window: usize,
    guessed: Option<InFlightReads>,
    needed: u64,
    hits: u64,
    pub usage: Usage,
    pub trace: Option<Trace>,
}

impl Experts {
    pub(crate) fn new(device: &Arc<dyn Device>, readers: Arc<Readers>, slot: u64, room: CacheRoom) -> Self {
        let stored = &readers.catalog().layers;
        let layer = |index: usize| {
            let share = |slots: u64| (slots as usize + stored.len() - 1 - index) / stored.len();
            let [in_memory, on_card] = [room.memory, room.card].map(|bytes| bytes / slot.max(1));
            let (experts, quota) = (stored[index].pieces.len(), share(in_memory + on_card));
            Layer {
                cached: vec![None; experts],
                free_on_card: share(on_card),
                residents: Residents::new(experts, quota),
                predictor: PrefetchPredictor::default(),
                is_roomy: quota >= experts,
            }
        };
        let (layers, usage) = ((0..stored.len()).map(layer).collect(), Usage::none(readers.catalog().clone()));
        Self {
            device: device.clone(),
            layers,
            sources: Sources::new(readers, Slabs::uniform().pinned_for(device)),
            window: window(slot),
            guessed: None,
            needed: 0,
            hits: 0,
            usage,
            trace: None,
        }
    }

    /// Of all the experts needed so far, those that the cache had; and all.
    pub fn hits(&self) -> [u64; 2] {
        [self.hits, self.needed]
    }

    /// Gives up the cache's part of a card that has run out of memory.
    pub fn vacate_card(&mut self) {
        self.layers.iter_mut().for_each(Layer::vacate_card);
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
            let count = if self.layers[layer].is_roomy { self.layers[layer].cached.len() } else { continue };
            let mut fetch = self.start(
                layer,
                &Routes { per_row: count, experts: (0..count as u32).collect(), weights: vec![0.0; count] },
            );
            while !fetch.next_batch()?.is_empty() {}
        }
        Ok(())
    }

    /// Whether to run a layer's router early, for a [`guess`](Self::guess).
    pub fn wants_a_guess(&mut self, layer: usize) -> bool {
        let layer = &mut self.layers[layer];
        !layer.is_roomy && layer.predictor.wants_a_guess()
    }

    /// Lets idle drives read the experts that a layer will probably need. The hub is never asked for a guess.
    pub fn guess(&mut self, layer: usize, routes: &Routes) {
        let (Layer { cached, predictor, .. }, catalog) = (&mut self.layers[layer], self.sources.readers.catalog());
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
        Ok(self.start(layer, routes))
    }

    fn start(&mut self, layer: usize, routes: &Routes) -> Fetch<'_> {
        let Layer { cached, free_on_card, residents, predictor, .. } = &mut self.layers[layer];
        let mut needed = vec![false; cached.len()];
        routes.experts.iter().for_each(|&expert| needed[expert as usize] = true);
        self.needed += needed.iter().filter(|&&needed| needed).count() as u64;
        residents.admit(&weightiest_first(routes), routes.per_row);
        predictor.score(&needed);
        let mut in_flight = self
            .guessed
            .take()
            .filter(|in_flight| in_flight.layer == layer)
            .unwrap_or_else(|| InFlightReads::new(layer));
        in_flight.confirm(&self.sources, &needed);

        let (mut leaving, mut hits, mut unread) = (Vec::new(), Vec::new(), VecDeque::new());
        for (expert, entry) in cached.iter_mut().enumerate() {
            *free_on_card +=
                usize::from(!residents.keeps(expert) && entry.as_ref().is_some_and(|mlp| mlp.gate.is_on_card()));
            match if residents.keeps(expert) { entry.clone() } else { entry.take() } {
                _ if !needed[expert] || in_flight.has(expert) => {}
                Some(mlp) if residents.keeps(expert) => hits.push((expert, mlp)),
                Some(mlp) => leaving.push((expert, mlp)),
                None => unread.push_back(expert),
            }
        }
        self.hits += (leaving.len() + hits.len()) as u64;
        let mut fetch = Fetch { experts: self, leaving, hits, unread, in_flight };
        fetch.issue_reads();
        fetch
    }
}

/// The experts of one layer of one pass, on their way. Dropping it cancels the reads that haven't begun.
pub struct Fetch<'a> {
    experts: &'a mut Experts,
    /// Hits that have lost their place in the cache. They go first, so that their memory is free for their successors.
    leaving: Vec<(usize, Mlp)>,
    hits: Vec<(usize, Mlp)>,
    unread: VecDeque<usize>,
    in_flight: InFlightReads,
}

impl Fetch<'_> {
    fn issue_reads(&mut self) {
        let count = self.unread.len().min(self.experts.window - self.in_flight.len());
        self.in_flight.read(&mut self.experts.sources, &Vec::from_iter(self.unread.drain(..count)), false);
    }

    /// The experts that are ready, waiting for one if none is. Empty once all have been handed out. Drop each batch
    /// before asking for the next: its memory is what further reads go into.
    pub fn next_batch(&mut self) -> Result<Vec<(usize, Mlp)>> {
        if !self.leaving.is_empty() {
            return Ok(std::mem::take(&mut self.leaving));
        }
        self.issue_reads();
        // Small batches come back often enough to keep the drives' queues full.
        let (most, is_reading) = (self.experts.window.div_ceil(4), self.in_flight.len() > 0);
        let mut batch = self.in_flight.arrived(&mut self.experts.sources, most, is_reading && self.hits.is_empty())?;
        if batch.is_empty() {
            batch = self.hits.split_off(if is_reading { self.hits.len().saturating_sub(most) } else { 0 });
        }
        Ok(self.experts.layers[self.in_flight.layer].keep(batch, &*self.experts.device))
    }
}
