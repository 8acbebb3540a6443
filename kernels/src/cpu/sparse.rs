//! Scoring a cache's positions, and gathering those that are selected.

use std::sync::Arc;

use super::Cpu;
use super::attention::SCORE_STRIDE;
use super::disjoint::Disjoint;
use super::product::{Packed, Product};
use super::simd::with_simd;
use crate::matrix::View;
use crate::sparse::{Block, SPOILT};
use crate::{Buffer, Format, PAGE_ROWS};

/// `[rows, len]`
fn scores(cpu: &Cpu, block: &Block) -> Buffer {
    let (index, len) = (block.index, block.len());
    let heads = block.rows.clone().flat_map(|row| index.queries.row(row).chunks(index.key.len()));
    let heads = Vec::from_iter(heads);
    let queries = Packed::new(cpu.proof, None, Format::F32, &heads);
    let starts = Vec::from_iter((0..heads.len()).map(|head| head * SCORE_STRIDE));
    let mut scores = Buffer::zeros(block.rows.len(), len);
    let out = Disjoint::new(scores.values_mut());
    cpu.pool.run(len.div_ceil(PAGE_ROWS), heads.len() * PAGE_ROWS * index.key.len(), |pages| {
        let mut products = vec![0.0; heads.len() * SCORE_STRIDE];
        for (first, page) in pages.map(|page| (page * PAGE_ROWS, &block.cache[page])) {
            let depth = PAGE_ROWS.min(len - first);
            let keys = View::of_columns(&page.values()[..depth * page.width()], page.width(), index.key.clone());
            // SAFETY: `products` is this thread's own.
            unsafe {
                Product { weights: keys, x: &queries, out: &Disjoint::new(&mut products), starts: &starts }
                    .compute(cpu.proof, 0..depth)
            };
            for (row, products) in products.chunks(index.weights.width() * SCORE_STRIDE).enumerate() {
                // SAFETY: each page belongs to one thread.
                let scores = unsafe { out.part(row * len + first, depth) };
                let weights = index.weights.row(block.rows.start + row);
                with_simd!(
                    cpu.proof,
                    for (weight, products) in weights.iter().zip(products.chunks(SCORE_STRIDE)) {
                        for (score, &product) in scores.iter_mut().zip(products) {
                            // Unlike `max`, this lets a NaN through.
                            *score = weight.mul_add(if product < 0.0 { 0.0 } else { product }, *score);
                        }
                    }
                );
            }
        }
    });
    scores
}

pub fn gather(cpu: &Cpu, block: &Block) -> Vec<Arc<Buffer>> {
    let scores = scores(cpu, block);
    let mut selected = vec![Vec::new(); block.rows.len()];
    cpu.pool.for_pieces(&mut selected, 1, 64 * block.len(), |row, own| own[0] = block.select(scores.values(), row));

    let mut pages = Vec::from_iter((0..block.pages()).map(|_| Buffer::zeros(selected.len() * PAGE_ROWS, block.width)));
    cpu.pool.for_pieces(&mut pages, 1, 16 * selected.len() * PAGE_ROWS * block.width, |number, page| {
        for (group, positions) in selected.iter().enumerate() {
            for (place, &position) in positions[number * PAGE_ROWS..].iter().take(PAGE_ROWS).enumerate() {
                let row = page[0].row_mut(group * PAGE_ROWS + place);
                let (source, at) = (position as usize / PAGE_ROWS, position as usize % PAGE_ROWS);
                match position {
                    SPOILT => row.fill(f32::NAN),
                    _ => row.copy_from_slice(&block.cache[source].row(at)[..block.width]),
                }
            }
        }
    });
    pages.into_iter().map(Arc::new).collect()
}
