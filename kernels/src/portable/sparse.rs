//! Scoring a cache's positions, and gathering those that the host then selects.

use std::sync::Arc;

use super::kernels::Kernel;
use super::products::Layout;
use super::weights::Part;
use super::{Portable, Result, span};
use crate::card::Card;
use crate::sparse::{Block, SPOILT};
use crate::{Buffer, Device, PAGE_ROWS};

impl Portable {
    /// `[rows, len]`
    fn index_scores(&self, block: &Block) -> Result<Buffer> {
        let (index, rows, len) = (block.index, block.rows.len(), block.len());
        let heads = index.weights.width();
        let products = self.blank(rows * heads, PAGE_ROWS)?;
        let scores = self.blank(rows, len)?;
        let layout = Layout {
            batches: 1,
            batch_rows: 0,
            tokens: rows * heads,
            inner: 1,
            x_at: block.rows.start * index.queries.width(),
            out_at: 0,
            out_stride: PAGE_ROWS,
        };
        for (first, page) in (0..len).step_by(PAGE_ROWS).zip(block.cache) {
            let depth = PAGE_ROWS.min(len - first);
            let keys = Part::of_columns(page, index.key.clone());
            self.multiply(&keys, 0..depth, &span(index.queries), &span(&products), layout)?;
            let bindings = [&span(&scores), &span(&products), &span(index.weights)];
            self.for_each(Kernel::Index, rows * depth, &bindings, &[depth, heads, block.rows.start, first, len])?;
        }
        Ok(scores)
    }

    pub(super) fn gather_selected(&self, block: &Block) -> Result<Vec<Arc<Buffer>>> {
        let scores = self.download(&self.index_scores(block)?)?;
        let page_rows = block.rows.len() * PAGE_ROWS;
        // Each position, and its row among those of all the gathered pages.
        let mut picks = Vec::new();
        for group in 0..block.rows.len() {
            let target = |place: usize| place / PAGE_ROWS * page_rows + group * PAGE_ROWS + place % PAGE_ROWS;
            let positions = block.select(&scores, group).into_iter().enumerate();
            picks.extend(positions.map(|(place, position)| [position, target(place) as u32]));
        }
        picks.sort_unstable();

        let list = self.list(&picks)?;
        let all = self.blank(block.pages() * page_rows, block.width)?;
        let mut first = 0;
        for some in picks.chunk_by(|a, b| a[0] as usize / PAGE_ROWS == b[0] as usize / PAGE_ROWS) {
            let source = match some[0][0] {
                SPOILT => &self.upload(&vec![f32::NAN; PAGE_ROWS * block.width], block.width)?,
                position => &*block.cache[position as usize / PAGE_ROWS],
            };
            let bindings = [&span(&all), &span(source), &list.span()];
            self.for_each(Kernel::Pick, some.len() * block.width, &bindings, &[block.width, source.width(), first])?;
            first += some.len();
        }
        let page = |number: usize| self.cut(&all, number * page_rows..(number + 1) * page_rows, 0..block.width);
        (0..block.pages()).map(|number| page(number).map(Arc::new)).collect()
    }
}
