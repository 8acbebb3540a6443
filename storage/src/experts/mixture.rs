//! How much each sign that an expert will be used again counts, learned from the passes as they come.
//!
//! It is a least-squares fit of a row's uses to the signs before them, with no weight below zero.

pub const SIGNS: usize = 3;

/// Best on the real K3's routes, where the last token says most.
const USUAL: [f32; SIGNS] = [0.3, 0.36, 0.0];
/// How firmly the fit holds to those: about as two tokens would.
const FIRMNESS: f32 = 15.0;
/// What is left of a pass's say after the next.
const MEMORY: f32 = 0.98;
/// Each fit starts from the last, so it takes few.
const SWEEPS: usize = 8;

pub struct Mixture {
    weights: [f32; SIGNS],
    /// The sums of the signs' products with each other, and with the uses.
    products: [[f32; SIGNS]; SIGNS],
    with_uses: [f32; SIGNS],
}

fn dot(a: [f32; SIGNS], b: [f32; SIGNS]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

impl Mixture {
    pub fn new() -> Self {
        Self { weights: USUAL, products: Default::default(), with_uses: Default::default() }
    }

    pub fn heat(&self, signs: [f32; SIGNS]) -> f32 {
        dot(self.weights, signs)
    }

    /// `signs` has each expert's from before the pass.
    pub fn learn(&mut self, signs: &[[f32; SIGNS]], choices: &[u32], rows: f32) {
        for (own, (products, with_uses)) in self.products.iter_mut().zip(&mut self.with_uses).enumerate() {
            for (other, product) in products.iter_mut().enumerate() {
                *product = MEMORY * *product + signs.iter().map(|signs| signs[own] * signs[other]).sum::<f32>();
            }
            let used: f32 = choices.iter().map(|&expert| signs[expert as usize][own]).sum();
            *with_uses = MEMORY * *with_uses + used / rows;
        }
        for own in (0..SIGNS).cycle().take(SWEEPS * SIGNS) {
            let unexplained = self.with_uses[own] - dot(self.products[own], self.weights);
            let pull = FIRMNESS * (USUAL[own] - self.weights[own]);
            let step = (unexplained + pull) / (self.products[own][own] + FIRMNESS);
            self.weights[own] = (self.weights[own] + step).max(0.0);
        }
    }
}
