//! One layer's part of the expert cache.

use deltafin_kernels::{Device, Mlp};

use super::Residents;
use super::predictor::PrefetchPredictor;

pub struct LayerCache {
    pub cached: Vec<Option<Mlp>>,
    pub free_on_card: usize,
    pub residents: Residents,
    pub predictor: PrefetchPredictor,
}

impl LayerCache {
    pub fn new(experts: usize) -> Self {
        Self {
            cached: vec![None; experts],
            free_on_card: 0,
            residents: Residents::new(experts, 0),
            predictor: PrefetchPredictor::default(),
        }
    }

    pub fn holds_all(&self) -> bool {
        self.residents.quota() >= self.cached.len()
    }

    /// Sets its slots, in all and on the card. The coldest experts go.
    pub fn resize(&mut self, slots: usize, on_card: usize) {
        let is_on_card = |expert: usize| self.cached[expert].as_ref().map(|mlp| mlp.gate.is_on_card());
        self.residents.keep_hottest(|expert| is_on_card(expert) == Some(true), on_card);
        self.residents.keep_hottest(|expert| is_on_card(expert) == Some(false), slots.saturating_sub(on_card));
        self.residents.set_quota(slots);
        for (expert, entry) in self.cached.iter_mut().enumerate() {
            entry.take_if(|_| !self.residents.keeps(expert));
        }
        self.free_on_card = on_card - self.cached.iter().flatten().filter(|mlp| mlp.gate.is_on_card()).count();
    }

    /// Caches an expert if it has earned it. It is about to be uploaded, so a free slot on the card costs nothing.
    /// False if the card turns out to be full.
    pub fn keep(&mut self, expert: usize, mlp: &mut Mlp, device: &dyn Device) -> bool {
        if !self.residents.keeps(expert) {
            return true;
        }
        if self.free_on_card > 0 && !mlp.gate.is_on_card() {
            let settled = [&mlp.gate, &mlp.up, &mlp.down].map(|matrix| device.settle(matrix.clone(), true));
            let [Ok(gate), Ok(up), Ok(down)] = settled else { return false };
            *mlp = Mlp { gate, up, down };
            self.free_on_card -= 1;
        }
        self.cached[expert] = Some(mlp.clone());
        true
    }
}
