//! One layer's part of the expert cache.

use deltafin_kernels::{Device, Mlp};

use super::Residents;
use super::predictor::PrefetchPredictor;

pub struct LayerCache {
    pub cached: Vec<Option<Mlp>>,
    /// Slots, by card.
    pub free_on_cards: Vec<usize>,
    pub residents: Residents,
    pub predictor: PrefetchPredictor,
}

impl LayerCache {
    pub fn new(experts: usize) -> Self {
        Self {
            cached: vec![None; experts],
            free_on_cards: Vec::new(),
            residents: Residents::new(experts, 0),
            predictor: PrefetchPredictor::default(),
        }
    }

    pub fn holds_all(&self) -> bool {
        self.residents.quota() >= self.cached.len()
    }

    /// Sets its slots, in all and on each card. The coldest experts go.
    pub fn resize(&mut self, slots: usize, on_cards: Vec<usize>) {
        let place = |expert: usize| self.cached[expert].as_ref().map(|mlp| mlp.gate.card());
        for (card, &slots) in on_cards.iter().enumerate() {
            self.residents.keep_hottest(|expert| place(expert) == Some(Some(card)), slots);
        }
        let in_memory = slots.saturating_sub(on_cards.iter().sum());
        self.residents.keep_hottest(|expert| place(expert) == Some(None), in_memory);
        self.residents.set_quota(slots);
        for (expert, entry) in self.cached.iter_mut().enumerate() {
            entry.take_if(|_| !self.residents.keeps(expert));
        }
        self.free_on_cards = on_cards;
        for card in self.cached.iter().flatten().filter_map(|mlp| mlp.gate.card()) {
            self.free_on_cards[card] -= 1;
        }
    }

    /// Caches an expert if it has earned it, on the card with the most free slots if any has one. False if that card
    /// turns out to be full.
    pub fn keep(&mut self, expert: usize, mlp: &mut Mlp, device: &dyn Device) -> bool {
        if !self.residents.keeps(expert) {
            return true;
        }
        let emptiest = self.free_on_cards.iter_mut().enumerate().max_by_key(|(_, free)| **free);
        if let Some((card, free)) = emptiest.filter(|(_, free)| **free > 0 && !mlp.gate.is_on_card()) {
            let Ok(settled) = device.settle_expert(mlp, card) else { return false };
            *mlp = settled;
            *free -= 1;
        }
        self.cached[expert] = Some(mlp.clone());
        true
    }
}
