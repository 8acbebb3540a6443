//! Handing out the experts of one layer of one pass.

use std::collections::VecDeque;

use deltafin_kernels::{Mlp, Routes};

use super::in_flight::InFlightReads;
use super::layer::LayerCache;
use super::{Experts, weightiest_first};
use crate::Result;

type Batch = Vec<(usize, Mlp)>;

/// The experts of one layer of one pass, on their way. Dropping it cancels the reads that haven't begun.
pub struct Fetch<'a> {
    experts: &'a mut Experts,
    /// Hits that have lost their place in the cache. They go first, so that their memory is free for their successors.
    leaving: Batch,
    hits: Batch,
    /// Those that were read before their turn.
    early: Batch,
    unread: VecDeque<usize>,
    in_flight: InFlightReads,
    /// For the next layer, the surest first.
    guesses: Vec<usize>,
}

impl<'a> Fetch<'a> {
    pub(super) fn start(experts: &'a mut Experts, layer: usize, routes: &Routes) -> Self {
        let LayerCache { cached, free_on_cards, residents, predictor } = &mut experts.layers[layer];
        let mut needed = vec![false; cached.len()];
        routes.experts.iter().for_each(|&expert| needed[expert as usize] = true);
        experts.needed += needed.iter().filter(|&&needed| needed).count() as u64;
        residents.admit(&weightiest_first(routes), routes.per_row);
        predictor.score(&needed, &mut experts.pooled_scores);
        let guessed = experts.guessed.take().filter(|guessed| guessed.layer == layer);
        let mut in_flight = guessed.unwrap_or_else(|| InFlightReads::new(layer));
        in_flight.confirm(&experts.sources, &needed);

        let mut leaving = Vec::new();
        let mut hits = Vec::new();
        let mut unread = VecDeque::new();
        for (expert, entry) in cached.iter_mut().enumerate() {
            let stays = residents.keeps(expert);
            if let Some(card) = entry.as_ref().and_then(|mlp| mlp.gate.card()).filter(|_| !stays) {
                free_on_cards[card] += 1;
            }
            match if stays { entry.clone() } else { entry.take() } {
                _ if !needed[expert] || in_flight.has(expert) => {}
                Some(mlp) if stays => hits.push((expert, mlp)),
                Some(mlp) => leaving.push((expert, mlp)),
                None => unread.push_back(expert),
            }
        }
        experts.hits += (leaving.len() + hits.len()) as u64;
        let (guessed_layer, mut guesses) = std::mem::take(&mut experts.next_guesses);
        guesses.retain(|_| guessed_layer == layer + 1);
        let mut fetch = Self { experts, leaving, hits, early: Vec::new(), unread, in_flight, guesses };
        fetch.issue_reads();
        fetch
    }

    /// About how long the drives still need.
    pub fn seconds_left(&self) -> f64 {
        match self.unread.len() + self.in_flight.len() {
            0 => 0.0,
            count => (count as u64 * self.experts.slot) as f64 / self.experts.sources.readers.speed().max(1e9),
        }
    }

    /// Of the experts that aren't on a card.
    pub fn bytes_in_memory(&self) -> u64 {
        let cached = self.leaving.iter().chain(&self.hits).filter(|(_, mlp)| !mlp.gate.is_on_card()).count();
        (cached + self.unread.len() + self.in_flight.len()) as u64 * self.experts.slot
    }

    fn issue_reads(&mut self) {
        let window = self.experts.window + self.experts.read_ahead;
        let count = self.unread.len().min(window.saturating_sub(self.in_flight.len() + self.early.len()));
        self.in_flight.read(&mut self.experts.sources, &Vec::from_iter(self.unread.drain(..count)), false);

        let guessed = self.experts.guessed.as_ref().map_or(0, InFlightReads::len);
        let room = window.saturating_sub(self.in_flight.len() + self.early.len() + guessed);
        let guesses = Vec::from_iter(self.guesses.drain(..room.min(self.guesses.len())));
        if !guesses.is_empty() {
            let next = self.experts.guessed.get_or_insert_with(|| InFlightReads::new(self.in_flight.layer + 1));
            next.read(&mut self.experts.sources, &guesses, true);
        }
    }

    /// Small batches come back often enough to keep the drives' queues full.
    fn batch_len(&self) -> usize {
        self.experts.window.div_ceil(4)
    }

    /// The experts that are ready, waiting for one if none is. Empty once all have been handed out. Drop each batch
    /// before asking for the next: its memory is what further reads go into.
    pub fn next_batch(&mut self) -> Result<Batch> {
        if !self.leaving.is_empty() {
            return Ok(std::mem::take(&mut self.leaving));
        }
        self.issue_reads();
        let for_cards = self.hits_for_cards();
        if !for_cards.is_empty() {
            return Ok(self.keep(for_cards));
        }
        let most = self.batch_len();
        let waits = self.in_flight.len() > 0 && self.hits.is_empty();
        let mut batch = self.in_flight.arrived(&mut self.experts.sources, most, waits)?;
        let is_reading = self.in_flight.len() + self.unread.len() > 0;
        let later_hits = if is_reading { self.hits.len().saturating_sub(most - batch.len()) } else { 0 };
        batch.extend(self.hits.drain(later_hits..));
        Ok(self.keep(batch))
    }

    /// Those that are on a card, or else those that take its free slots: a hit is likelier to stay than an arrival.
    fn hits_for_cards(&mut self) -> Batch {
        let on_cards = Vec::from_iter(self.hits.extract_if(.., |(_, mlp)| mlp.gate.is_on_card()));
        if !on_cards.is_empty() {
            return on_cards;
        }
        let free: usize = self.experts.layers[self.in_flight.layer].free_on_cards.iter().sum();
        self.hits.drain(..free.min(self.hits.len())).collect()
    }

    /// The same in rising id, for results that are added as they come. Use only one of the two on a fetch.
    pub fn next_in_order(&mut self) -> Result<Batch> {
        let mut waits = false;
        loop {
            self.issue_reads();
            self.early.extend(self.in_flight.arrived(&mut self.experts.sources, usize::MAX, waits)?);
            let missing = self.in_flight.lowest().into_iter().chain(self.unread.front().copied()).min();
            let ready = [&self.leaving, &self.hits, &self.early].into_iter().flatten().map(|(expert, _)| *expert);
            let mut due = Vec::from_iter(ready.filter(|&expert| missing.is_none_or(|missing| expert < missing)));
            due.sort_unstable();
            due.truncate(self.batch_len());
            if let Some(&last) = due.last() {
                let mut batch = Vec::new();
                for ready in [&mut self.leaving, &mut self.hits, &mut self.early] {
                    batch.extend(ready.extract_if(.., |(expert, _)| *expert <= last));
                }
                batch.sort_by_key(|(expert, _)| *expert);
                return Ok(self.keep(batch));
            }
            if missing.is_none() {
                return Ok(Vec::new());
            }
            // Guesses of later experts may fill the window.
            if self.in_flight.len() == 0 {
                self.in_flight.read(&mut self.experts.sources, self.unread.pop_front().as_slice(), false);
            }
            waits = true;
        }
    }

    /// Caches those of a batch that have earned it, in slots that no leaving expert still holds.
    fn keep(&mut self, mut batch: Batch) -> Batch {
        for (expert, mlp) in &mut batch {
            let layer = &mut self.experts.layers[self.in_flight.layer];
            let held = || layer.cached.iter().flatten().count() + self.leaving.len();
            let has_slot = self.leaving.is_empty() || held() < layer.residents.quota();
            if has_slot && !layer.keep(*expert, mlp, &*self.experts.device) {
                self.experts.vacate_card();
            }
        }
        batch
    }
}
