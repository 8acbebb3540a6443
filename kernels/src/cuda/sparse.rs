//! Scoring a cache's positions, and gathering those that are selected. Nothing comes back to the host.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::{Cuda, Result, address};
use crate::card::Card;
use crate::sparse::Block;
use crate::{Buffer, PAGE_ROWS};

/// As in `sparse.cu`.
const SCORED_POSITIONS: usize = 128;
const SELECTING_THREADS: usize = 1024;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct IndexArguments {
    pages: u64,
    queries: u64,
    weights: u64,
    ranks: u64,
    /// The last row's positions, the heads, a page's width, the keys' start and width, and how many positions a row
    /// selects.
    sizes: [u32; 6],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SelectionArguments {
    /// Of the candidates' ranks and positions, and then of the best's.
    addresses: [u64; 4],
    /// A row's pitch, the first one's candidates, how many more each next one has, and how many are selected.
    sizes: [u32; 4],
}

/// `[rows, candidates]` each. Without `positions`, a candidate's is its place.
struct Candidates {
    ranks: Buffer,
    positions: Option<Buffer>,
}

impl Cuda {
    /// The best `count` of each of a row's `parts`. The first row has `visible` candidates, and the last all.
    fn select(&self, from: &Candidates, visible: usize, parts: usize, count: usize) -> Result<[Buffer; 2]> {
        let (rows, pitch) = (from.ranks.rows(), from.ranks.width());
        let growth = usize::from(visible < pitch);
        assert!(parts * count <= visible && visible + growth * (rows - 1) == pitch);
        let [ranks, positions] = [self.blank(rows, parts * count)?, self.blank(rows, parts * count)?];
        let arguments = SelectionArguments {
            addresses: [
                address(&from.ranks),
                from.positions.as_ref().map_or(0, address),
                address(&ranks),
                address(&positions),
            ],
            sizes: [pitch, visible, growth, count].map(|size| size as u32),
        };
        // SAFETY: the shapes were checked.
        unsafe { self.card.launch("select_positions", [parts, rows, 1], SELECTING_THREADS, &[&arguments]) }?;
        Ok([ranks, positions])
    }

    /// `[rows, count]`. One block is slow to go through a long context, so several first narrow it down.
    fn selected_positions(&self, ranks: Buffer, mut visible: usize, count: usize) -> Result<Buffer> {
        let mut candidates = Candidates { ranks, positions: None };
        let parts = (visible / count).isqrt();
        if parts > 2 {
            let [ranks, positions] = self.select(&candidates, visible, parts, count)?;
            candidates = Candidates { ranks, positions: Some(positions) };
            visible = parts * count;
        }
        let [_, positions] = self.select(&candidates, visible, 1, count)?;
        Ok(positions)
    }

    pub(super) fn gather_selected(&self, block: &Block) -> Result<Vec<Arc<Buffer>>> {
        let (index, rows, len) = (block.index, block.rows.len(), block.len());
        let pages = (0..block.pages()).map(|_| self.blank(rows * PAGE_ROWS, block.width).map(Arc::new));
        let pages = pages.collect::<Result<Vec<_>>>()?;
        let table = self.list(&Vec::from_iter(block.cache.iter().chain(&pages).map(|page| address(page))))?;
        let ranks = self.blank(rows, len)?;
        let first_row = |buffer: &Buffer| address(buffer) + (4 * block.rows.start * buffer.width()) as u64;
        let (heads, page_width) = (index.weights.width(), block.cache[0].width());
        let arguments = IndexArguments {
            pages: table.address,
            queries: first_row(index.queries),
            weights: first_row(index.weights),
            ranks: address(&ranks),
            sizes: [len, heads, page_width, index.key.start, index.key.len(), index.count].map(|size| size as u32),
        };
        let grid = [len.div_ceil(SCORED_POSITIONS), rows, 1];
        // SAFETY: a block's shapes have been checked.
        unsafe { self.card.launch("index_ranks", grid, 2 * SCORED_POSITIONS, &[&arguments]) }?;

        let selected = self.selected_positions(ranks, block.visible, index.count)?;
        let (targets, grid) = (table.address + 8 * block.cache.len() as u64, [index.count, rows, 1]);
        // SAFETY: the positions are among those that the rows see, and the pages have room for each row's.
        unsafe {
            self.card.launch("gather_selected", grid, 192, &[&targets, &address(&selected), &arguments, &block.width])
        }?;
        Ok(pages)
    }
}
