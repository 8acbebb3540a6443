//! Latent attention: its absorbed form's two halves, and attention as matrix products, where all heads share the cache.

use bytemuck::{Pod, Zeroable};

use super::attention::PAGE_SUMS_BYTES;
use super::driver::Stream;
use super::products::{PanelArgs, PanelStage, ProductArgs, panel_depth};
use super::weights::MatrixArgs;
use super::{Cuda, Result, address};
use crate::card::Card;
use crate::{Attention, Buffer, LatentHeads, Matrix, PAGE_ROWS};

/// Of a panel of queries.
const QUERY_STEP: usize = 128;
/// What `merge_pages` has room for.
const MOST_PAGES: usize = 256;
/// A chunk takes this much if the card has it to spare, and else what the plan sets aside.
const ROOMY_BYTES: usize = 256 << 20;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ChunkArgs {
    pages: u64,
    totals: u64,
    masses: u64,
    scores: u64,
    by_page: u64,
    sums: u64,
    first_query: u32,
    queries: u32,
    pitch: u32,
    first_position: u32,
    page_count: u32,
    /// The context's length, the rows, the heads, a page's width, the values' start and width, and whether it is causal.
    sizes: [u32; 7],
    scale: [f32; 2],
}

/// Whether there is enough work for the products' large tiles and several launches.
pub fn fills_card(queries: usize, pages: usize) -> bool {
    queries >= QUERY_STEP / 2 && queries * pages >= 1536
}

impl Cuda {
    /// The pages and the queries of a chunk.
    fn chunk_size(&self, queries: usize, Attention { len, key, value, .. }: &Attention) -> (usize, usize) {
        let budget = (self.card.room() as usize / 2).clamp(PAGE_SUMS_BYTES, ROOMY_BYTES);
        let panel_row = 64 * panel_depth(key.len());
        let pair = 4 * (PAGE_ROWS + value.len() + 2);
        let least_page = PAGE_ROWS * panel_row + queries.next_multiple_of(QUERY_STEP).min(4 * QUERY_STEP) * pair;
        let all_pages = len.div_ceil(PAGE_ROWS);
        let pages = all_pages.div_ceil(all_pages.div_ceil((budget / least_page).clamp(1, MOST_PAGES)));
        let fitting = budget.saturating_sub(pages * PAGE_ROWS * panel_row) / (pages * pair + panel_row);
        (pages, (fitting / QUERY_STEP).clamp(1, queries.div_ceil(QUERY_STEP)) * QUERY_STEP)
    }

    /// The caller has checked the shapes, and that there is one group.
    pub(super) fn attention_by_products(&self, queries: &Buffer, attention: &Attention) -> Result<Buffer> {
        let Attention { pages, len, ref key, ref value, scale, causal } = *attention;
        let rows = queries.rows();
        let heads = queries.width() / key.len();
        let page_width = pages[0].width();
        let depth = panel_depth(key.len());
        let (chunk_pages, pitch) = self.chunk_size(rows * heads, attention);
        let positions = chunk_pages * PAGE_ROWS;

        let table = self.list(&Vec::from_iter(pages.iter().map(|page| address(page))))?;
        let scratch = |values: usize| self.allocate(4 * values, Stream::Compute);
        let key_panel = scratch(16 * depth * positions)?;
        let query_panel = scratch(16 * depth * pitch)?;
        let scores = scratch(positions * pitch)?;
        let by_page = scratch(2 * chunk_pages * pitch)?;
        let sums = scratch(chunk_pages * pitch * value.len())?;
        let masses = scratch(2 * rows * heads)?;
        let means = self.blank(rows, heads * value.len())?;
        let sizes = [len, rows, heads, page_width, value.start, value.len(), causal.into()].map(|size| size as u32);

        for first_position in (0..len).step_by(positions) {
            let pages = table.address + (8 * first_position / PAGE_ROWS) as u64;
            let keys = (len - first_position).min(positions);
            let grid = [depth / 2, keys.div_ceil(64), 1];
            // SAFETY: the keys lie in the pages, and the panel has room for a chunk's.
            unsafe {
                self.card.launch(
                    "panel_of_keys",
                    grid,
                    256,
                    &[&pages, &keys, &page_width, &key.start, &key.len(), &key_panel.address, &positions, &depth],
                )
            }?;
            for first_query in (0..rows * heads).step_by(pitch) {
                let count = (rows * heads - first_query).min(pitch);
                let unseen = if causal { rows - 1 - (first_query + count - 1) / heads } else { 0 };
                let seen = (len - unseen).saturating_sub(first_position).min(keys);
                if seen == 0 {
                    continue;
                }
                let own =
                    MatrixArgs::of_values(address(queries) + (4 * first_query * key.len()) as u64, count, key.len());
                let panels = PanelArgs {
                    job: ProductArgs { out_width: pitch as u32, ..ProductArgs::new(own, 0, scores.address, seen) },
                    weights: query_panel.address,
                    tokens: key_panel.address,
                    row_width: count.next_multiple_of(QUERY_STEP) as u32,
                    token_width: positions as u32,
                    depth: depth as u32,
                    ..PanelArgs::zeroed()
                };
                let chunk = ChunkArgs {
                    pages,
                    totals: address(&means) + (4 * first_query * value.len()) as u64,
                    masses: masses.address + 8 * first_query as u64,
                    scores: scores.address,
                    by_page: by_page.address,
                    sums: sums.address,
                    first_query: first_query as u32,
                    queries: count as u32,
                    pitch: pitch as u32,
                    first_position: first_position as u32,
                    page_count: seen.div_ceil(PAGE_ROWS) as u32,
                    sizes,
                    scale: [scale, 0.0],
                };
                // SAFETY: all the scratch has room for `pitch` queries and a chunk's pages.
                unsafe { self.attend_to_chunk(panels, &chunk, value.len()) }?;
            }
        }
        Ok(means)
    }

    /// # Safety
    /// All that the two point to must lie in live memory, and the keys' panel must have been filled.
    unsafe fn attend_to_chunk(&self, panels: PanelArgs, chunk: &ChunkArgs, value_width: usize) -> Result<()> {
        let (queries, pages) = (chunk.queries as usize, chunk.page_count as usize);
        let tiles = queries.div_ceil(64);
        // SAFETY: the caller's duty.
        unsafe {
            self.launch_panels(PanelStage::Weights, &[panels])?;
            self.launch_panels(PanelStage::Product, &[panels])?;
            self.card.launch("page_softmax", [2 * tiles, pages, 1], 512, &[chunk])?;
            self.card.launch("page_sums", [value_width.div_ceil(128), tiles, pages], 128, &[chunk])?;
            self.card.launch("merge_pages", [queries, 1, 1], value_width.next_multiple_of(32).min(512), &[chunk])
        }
    }

    pub(super) fn absorb(&self, expansion: &Matrix, heads: LatentHeads, queries: &Buffer) -> Result<Buffer> {
        let LatentHeads { count, plain, shared, value } = heads;
        assert_eq!((expansion.rows(), queries.width()), (count * (plain + value), count * (plain + shared)));
        let matrix = self.on_card(&[expansion])?;
        let width = expansion.cols() + shared;
        let out = self.blank(queries.rows(), count * width)?;
        let sizes = [count, plain, shared, value].map(|size| size as u32);
        // SAFETY: the shapes were checked.
        unsafe {
            self.card.launch(
                "absorb_keys",
                [out.rows().div_ceil(8), count, width.div_ceil(128)],
                128,
                &[&address(&out), &MatrixArgs::of(&matrix[0]), &sizes, &address(queries), &out.rows()],
            )
        }?;
        Ok(out)
    }

    /// A product for each head, whose tokens are every `count`th row of `latents: [rows · count, rank]`.
    pub(super) fn expand(&self, expansion: &Matrix, heads: LatentHeads, latents: &Buffer) -> Result<Buffer> {
        let LatentHeads { count, plain, value, .. } = heads;
        let rank = expansion.cols();
        assert_eq!((expansion.rows(), latents.width()), (count * (plain + value), count * rank));
        let matrix = self.on_card(&[expansion])?;
        let out = self.blank(latents.rows(), count * value)?;
        let choices = self.list(&Vec::from_iter((0..out.rows()).map(|row| (row * count) as u32)))?;
        let job = |head: usize| {
            let weights = MatrixArgs::of_rows(&matrix[0], head * (plain + value) + plain, value);
            let x = address(latents) + (4 * head * rank) as u64;
            let results = address(&out) + (4 * head * value) as u64;
            let dense = ProductArgs::new(weights, x, results, out.rows());
            ProductArgs { choices: choices.address, gather: 1, scatter: 1, ..dense }
        };
        // SAFETY: the shapes were checked.
        unsafe { self.multiply((0..count).map(job).collect()) }?;
        Ok(out)
    }
}
