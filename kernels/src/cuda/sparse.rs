//! Scoring a cache's positions, and gathering those that are selected. Nothing comes back to the host.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::{Cuda, Result, address};
use crate::card::Card;
use crate::sparse::Block;
use crate::{Buffer, PAGE_ROWS};

/// As in `sparse.cu`.
const SCORED_POSITIONS: usize = 64;
const SELECTING_THREADS: usize = 1024;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct IndexArguments {
    pages: u64,
    queries: u64,
    weights: u64,
    ranks: u64,
    selected: u64,
    /// The rows, the first one's positions, the last one's, the heads, a page's width, the keys' start and width, and
    /// how many positions a row selects.
    sizes: [u32; 8],
}

impl Cuda {
    pub(super) fn gather_selected(&self, block: &Block) -> Result<Vec<Arc<Buffer>>> {
        let (index, rows, len) = (block.index, block.rows.len(), block.len());
        let table = self.list(&Vec::from_iter(block.cache.iter().map(|page| address(page))))?;
        let ranks = self.blank(rows, len)?;
        let selected = self.blank(rows, index.count)?;
        let first_row = |buffer: &Buffer| address(buffer) + (4 * block.rows.start * buffer.width()) as u64;
        let (heads, page_width) = (index.weights.width(), block.cache[0].width());
        let sizes = [rows, block.visible, len, heads, page_width, index.key.start, index.key.len(), index.count];
        let arguments = IndexArguments {
            pages: table.address,
            queries: first_row(index.queries),
            weights: first_row(index.weights),
            ranks: address(&ranks),
            selected: address(&selected),
            sizes: sizes.map(|size| size as u32),
        };
        // SAFETY: a block's shapes have been checked, and each of its rows sees more positions than it selects.
        unsafe {
            let grid = [len.div_ceil(SCORED_POSITIONS), rows, 1];
            self.card.launch("index_ranks", grid, 4 * SCORED_POSITIONS, &[&arguments])?;
            self.card.launch("select_positions", [rows, 1, 1], SELECTING_THREADS, &[&arguments])?;
        }
        let page = |number: usize| {
            let page = self.blank(rows * PAGE_ROWS, block.width)?;
            let (count, first) = (page.rows() * page.width(), number * PAGE_ROWS);
            // SAFETY: the positions are among those that the rows see, and the count is the page's own.
            unsafe { self.for_each("gather_selected", count, &[&address(&page), &arguments, &first, &block.width]) }?;
            Ok(Arc::new(page))
        };
        (0..block.pages()).map(page).collect()
    }
}
