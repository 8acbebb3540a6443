//! Softmax attention over a paged cache, and the two halves of latent attention's absorbed form.

use std::ops::Range;

use super::Cpu;
use super::disjoint::Disjoint;
use super::product::columns::{Factors, weighted_sums};
use super::product::{Packed, Product, TOKEN_BLOCK, even_runs};
use super::simd::with_simd;
use crate::matrix::View;
use crate::softmax::Mass;
use crate::{Attention, Buffer, Format, LatentHeads, Matrix, PAGE_ROWS};

/// Queries that go through the cache together, so that a page is laid out once for them all.
const TILE_QUERIES: usize = 192;
/// A line more than a page keeps the queries' scores out of each other's cache sets.
pub const SCORE_STRIDE: usize = PAGE_ROWS + 16;
/// Fewer queries than this don't pay for reading a page, so threads then share out the pages instead.
const FEWEST_QUERIES: usize = 48;
/// Pages whose sums are held at once, for each thread.
const WAVE_PAGES: usize = 4;

pub fn attend(cpu: &Cpu, queries: &Buffer, attention: &Attention) -> Buffer {
    let (key_width, value_width) = (attention.key.len(), attention.value.len());
    let (heads, groups) = (queries.width() / key_width, attention.pages[0].rows() / PAGE_ROWS);
    assert!(queries.width() == heads * key_width && heads.is_multiple_of(groups) && queries.rows() <= attention.len);
    let (group_heads, threads) = (heads / groups, cpu.pool.threads());
    let per_group = queries.rows() * group_heads;
    let per_thread = (per_group * groups).div_ceil(threads);
    let by_pages = groups < threads && per_thread <= FEWEST_QUERIES && attention.len.div_ceil(PAGE_ROWS) >= threads;
    let tiles: Vec<_> =
        even_runs(per_group, if by_pages { TILE_QUERIES } else { per_thread.min(TILE_QUERIES) }).collect();

    let mut output = Buffer::zeros(queries.rows(), heads * value_width);
    let out = Disjoint::new(output.values_mut());
    let attend_tiles = |units: Range<usize>| {
        for (some, group) in units.map(|unit| (tiles[unit / groups].clone(), unit % groups)) {
            let place = |query: usize| query / group_heads * heads + group * group_heads + query % group_heads;
            let values: Vec<_> = some.clone().map(|q| &queries.values()[place(q) * key_width..][..key_width]).collect();
            let hidden = |query: usize| if attention.causal { queries.rows() - 1 - query / group_heads } else { 0 };
            let visible = some.clone().map(|query| attention.len - hidden(query)).collect();
            let tile =
                Tile { cpu, attention, group, queries: Packed::new(cpu.proof, None, Format::F32, &values), visible };
            for (query, mean) in some.zip(tile.means(by_pages).chunks(value_width)) {
                // SAFETY: each (row, head) belongs to one tile of one group.
                unsafe { out.part(place(query) * value_width, value_width) }.copy_from_slice(mean);
            }
        }
    };
    match (tiles.len() * groups, per_group / tiles.len() * attention.len * (key_width + value_width)) {
        (units, _) if by_pages => attend_tiles(0..units),
        (units, cost) => cpu.pool.run(units, cost, attend_tiles),
    }
    output
}

/// Queries of one group of heads.
struct Tile<'a> {
    cpu: &'a Cpu,
    attention: &'a Attention<'a>,
    group: usize,
    queries: Packed,
    /// How many positions each query sees. It never falls.
    visible: Vec<usize>,
}

/// What a page adds for each query.
#[derive(Clone, Default)]
struct PageSums {
    depths: Vec<usize>,
    scores: Vec<f32>,
    masses: Vec<Mass>,
    sums: Vec<f32>,
}

impl Tile<'_> {
    /// With `in_parallel`, the caller must not be one of the pool's threads.
    fn means(&self, in_parallel: bool) -> Vec<f32> {
        let (cpu, count, width) = (self.cpu, self.visible.len(), self.attention.value.len());
        let pages = self.visible[count - 1].div_ceil(PAGE_ROWS);
        let mut wave = vec![PageSums::default(); if in_parallel { WAVE_PAGES * cpu.pool.threads() } else { 1 }];
        let mut totals = vec![(Mass::NONE, vec![0.0; width]); count];
        for first in (0..pages).step_by(wave.len()) {
            wave.truncate(pages - first);
            cpu.pool.for_pieces(&mut wave, 1, count * PAGE_ROWS * width, |page, sums| {
                self.sum_page(first + page, &mut sums[0])
            });
            // Work of no cost stays on this thread.
            let cost = if in_parallel { 4 * wave.len() * width } else { 0 };
            cpu.pool.for_pieces(&mut totals, 1, cost, |query, total| {
                let (mass, totals) = &mut total[0];
                with_simd!(
                    cpu.proof,
                    for page in wave.iter().filter(|page| page.depths[query] > 0) {
                        let (before, own) = mass.merge(page.masses[query]);
                        for (total, sum) in totals.iter_mut().zip(&page.sums[query * width..]) {
                            *total = own.mul_add(*sum, before * *total);
                        }
                    }
                );
            });
        }
        totals.iter().flat_map(|(mass, totals)| totals.iter().map(|total| total / mass.sum)).collect()
    }

    fn sum_page(&self, page: usize, PageSums { depths, scores, masses, sums }: &mut PageSums) {
        let (proof, attention, count) = (self.cpu.proof, self.attention, self.visible.len());
        *depths = self.visible.iter().map(|visible| visible.saturating_sub(page * PAGE_ROWS).min(PAGE_ROWS)).collect();
        scores.resize(count * SCORE_STRIDE, 0.0);
        masses.resize(count, Mass::NONE);
        sums.resize(count * attention.value.len(), 0.0);

        let (page, starts) = (&attention.pages[page], Vec::from_iter((0..count).map(|query| query * SCORE_STRIDE)));
        let rows = &page.values()[self.group * PAGE_ROWS * page.width()..][..depths[count - 1] * page.width()];
        let keys = View::of_columns(rows, page.width(), attention.key.clone());
        // SAFETY: `scores` is this thread's own.
        unsafe {
            Product { weights: keys, x: &self.queries, out: &Disjoint::new(scores), starts: &starts }
                .compute(proof, 0..keys.rows())
        };
        with_simd!(
            proof,
            for query in 0..count {
                let scores = &mut scores[starts[query]..][..depths[query]];
                for score in scores.iter_mut() {
                    *score *= attention.scale;
                }
                masses[query] = Mass::exponentiate(scores);
            }
        );
        let values = View::of_columns(rows, page.width(), attention.value.clone());
        weighted_sums(proof, &values, Factors { values: scores, stride: SCORE_STRIDE }, depths, sums);
    }
}

/// Shares out (head, block of rows) pairs.
fn for_heads(
    cpu: &Cpu,
    expansion: &Matrix,
    heads: LatentHeads,
    rows: usize,
    work: impl Fn(usize, Range<usize>) + Sync,
) {
    assert_eq!(expansion.rows(), heads.count * (heads.plain + heads.value));
    let blocks: Vec<_> = even_runs(rows, TOKEN_BLOCK).collect();
    let cost = rows / blocks.len() * heads.value * expansion.cols();
    cpu.pool.run(heads.count * blocks.len(), cost, |units| {
        units.for_each(|unit| work(unit / blocks.len(), blocks[unit % blocks.len()].clone()));
    });
}

pub fn absorb_keys(cpu: &Cpu, expansion: &Matrix, heads: LatentHeads, queries: &Buffer) -> Buffer {
    let (rank, query_width) = (expansion.cols(), heads.plain + heads.shared);
    assert_eq!(queries.width(), heads.count * query_width);
    let width = rank + heads.shared;
    let mut output = Buffer::zeros(queries.rows(), heads.count * width);
    let out = Disjoint::new(output.values_mut());
    for_heads(cpu, expansion, heads, queries.rows(), |head, rows| {
        let first = head * (heads.plain + heads.value);
        let values = &queries.values()[rows.start * queries.width() + head * query_width..];
        let (factors, mut folded) = (Factors { values, stride: queries.width() }, vec![0.0; rows.len() * rank]);
        if heads.plain > 0 {
            let keys = expansion.view().slice(first..first + heads.plain);
            weighted_sums(cpu.proof, &keys, factors, &vec![heads.plain; rows.len()], &mut folded);
        }
        for (row, folded) in rows.zip(folded.chunks(rank)) {
            // SAFETY: each (row, head) belongs to one unit.
            let (latent, shared) = unsafe { out.part((row * heads.count + head) * width, width) }.split_at_mut(rank);
            latent.copy_from_slice(folded);
            shared.copy_from_slice(&queries.row(row)[head * query_width + heads.plain..][..heads.shared]);
        }
    });
    output
}

pub fn expand_values(cpu: &Cpu, expansion: &Matrix, heads: LatentHeads, latents: &Buffer) -> Buffer {
    let rank = expansion.cols();
    assert_eq!(latents.width(), heads.count * rank);
    let mut output = Buffer::zeros(latents.rows(), heads.count * heads.value);
    let out = Disjoint::new(output.values_mut());
    for_heads(cpu, expansion, heads, latents.rows(), |head, rows| {
        let first = head * (heads.plain + heads.value) + heads.plain;
        let weights = expansion.view().slice(first..first + heads.value);
        let tokens: Vec<_> = rows.clone().map(|row| &latents.row(row)[head * rank..][..rank]).collect();
        let starts: Vec<_> = rows.map(|row| (row * heads.count + head) * heads.value).collect();
        let x = &Packed::new(cpu.proof, None, weights.format(), &tokens);
        // SAFETY: each (row, head) belongs to one unit.
        unsafe { Product { weights, x, out: &out, starts: &starts }.compute(cpu.proof, 0..heads.value) };
    });
    output
}
