//! Sparse attention, as every device does it: the rows that a query selects are gathered into pages of their own, and
//! plain attention runs over those. So the softmax's blocks are counted along the selection.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use crate::{Attention, Buffer, Device, DeviceError, Index, PAGE_ROWS};

/// Rows that select together. K3.1's gathered pages then take 38 MB.
const BLOCK_ROWS: usize = 8;
/// Stands for each position that a row with a NaN score would select. It is gathered as NaN, so the logits are too.
pub const SPOILT: u32 = u32::MAX;

/// Some rows of a call, each of which sees more positions than it may select.
pub struct Block<'a> {
    pub cache: &'a [Arc<Buffer>],
    pub index: &'a Index<'a>,
    pub rows: Range<usize>,
    /// The positions that the first row sees. Each row sees one more.
    pub visible: usize,
    /// The columns of the cache that attention needs, from the first.
    pub width: usize,
}

impl Block<'_> {
    /// The positions that the last row sees.
    pub fn len(&self) -> usize {
        self.visible + self.rows.len() - 1
    }

    /// Of the gathered rows. Each has a group for each row of the block.
    pub fn pages(&self) -> usize {
        self.index.count.div_ceil(PAGE_ROWS)
    }

    /// The positions that a row of the block selects, rising, from `scores: [rows, len]`.
    pub fn select(&self, scores: &[f32], row: usize) -> Vec<u32> {
        let scores = &scores[row * self.len()..][..self.visible + row];
        let count = self.index.count;
        if scores.iter().any(|score| score.is_nan()) {
            return vec![SPOILT; count];
        }
        let mut ranked = Vec::from_iter(scores.iter().zip(0..).map(|(&score, at)| (Reverse(rank(score)), at)));
        ranked.select_nth_unstable(count);
        let mut selected = Vec::from_iter(ranked[..count].iter().map(|&(_, at)| at));
        selected.sort_unstable();
        selected
    }
}

/// In the order of the scores, with −0 equal to +0.
fn rank(score: f32) -> i32 {
    let magnitude = score.abs().to_bits() as i32;
    if score.is_sign_negative() { -magnitude } else { magnitude }
}

pub fn attend(
    device: &dyn Device,
    queries: &Buffer,
    attention: &Attention,
    index: &Index,
    gather: impl Fn(&Block) -> Result<Vec<Arc<Buffer>>, DeviceError>,
) -> Result<Buffer, DeviceError> {
    let rows = queries.rows();
    let cache = &attention.pages[..attention.len.div_ceil(PAGE_ROWS)];
    let width = attention.key.end.max(attention.value.end);
    assert!(attention.causal && rows <= attention.len && index.queries.rows() == rows);
    assert!(cache.iter().all(|page| page.rows() == PAGE_ROWS && page.width() == cache[0].width()));
    assert!(width.max(index.key.end) <= cache[0].width());
    if attention.len <= index.count {
        return device.attend(queries, attention);
    }

    let over = |queries: &Buffer, pages: &[Arc<Buffer>], len: usize, causal: bool| {
        let Attention { key, value, scale, .. } = attention;
        device.attend(queries, &Attention { pages, len, key: key.clone(), value: value.clone(), scale: *scale, causal })
    };
    let earlier = attention.len - rows;
    let dense_rows = index.count.saturating_sub(earlier);
    let mut means = Vec::new();
    if dense_rows > 0 {
        means.push(over(&device.rows(queries, 0..dense_rows)?, cache, index.count, true)?);
    }
    for first in (dense_rows..rows).step_by(BLOCK_ROWS) {
        let block =
            Block { cache, index, rows: first..rows.min(first + BLOCK_ROWS), visible: earlier + first + 1, width };
        // As one row, whose groups of heads are the block's rows.
        let side_by_side =
            if rows == 1 { queries.clone() } else { device.rows(queries, block.rows.clone())?.with_rows(1) };
        means.push(over(&side_by_side, &gather(&block)?, index.count, false)?.with_rows(block.rows.len()));
    }
    if means.len() == 1 { Ok(means.remove(0)) } else { device.stack(&means) }
}
