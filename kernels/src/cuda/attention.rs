//! Softmax attention and KDA.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::driver::Stream;
use super::{Cuda, Result, address};
use crate::card::Card;
use crate::{Attention, Buffer, Kda, KdaInputs, KdaState, PAGE_ROWS};

const TILE_QUERIES: usize = 4;
/// With fewer tiles than this a card is not full, so each page gets a block of its own, as far as their sums fit.
const ENOUGH_TILES: usize = 1024;
pub const PAGE_SUMS_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct AttentionArguments {
    /// Of the pages, the queries and the sums.
    addresses: [u64; 3],
    sizes: [u32; 11],
    scale: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct KdaArguments {
    /// The taps, the history and the inputs of q, k and v.
    convolutions: [[u64; 3]; 3],
    addresses: [u64; 8],
    sizes: [u32; 4],
    decay_floor: [f32; 2],
}

impl Cuda {
    pub(super) fn attention(&self, queries: &Buffer, attention: &Attention) -> Result<Buffer> {
        let Attention { pages, len, ref key, ref value, scale, causal } = *attention;
        let (rows, heads, groups, width) =
            (queries.rows(), queries.width() / key.len(), pages[0].rows() / PAGE_ROWS, pages[0].width());
        let pages = &pages[..len.div_ceil(PAGE_ROWS)];
        assert!(
            queries.width() == heads * key.len()
                && heads.is_multiple_of(groups)
                && rows <= len
                && key.end.max(value.end) <= width
        );
        assert!(pages.iter().all(|page| (page.rows(), page.width()) == (groups * PAGE_ROWS, width)));
        if groups == 1 && super::latent::fills_card(rows * heads, pages.len()) {
            return self.attention_by_products(queries, attention);
        }
        let (tiles, share_bytes) =
            ((rows * heads / groups).div_ceil(TILE_QUERIES), 4 * rows * heads * (value.len() + 2));
        let shares =
            if tiles * groups < ENOUGH_TILES && pages.len() * share_bytes <= PAGE_SUMS_BYTES { pages.len() } else { 1 };

        let (table, sums) = (
            self.list(&Vec::from_iter(pages.iter().map(|page| address(page))))?,
            self.allocate(shares * share_bytes, Stream::Compute)?,
        );
        let sizes = [
            len,
            rows,
            heads,
            groups,
            width,
            key.start,
            key.len(),
            value.start,
            value.len(),
            causal.into(),
            pages.len() / shares,
        ];
        let arguments = AttentionArguments {
            addresses: [table.address, address(queries), sums.address],
            sizes: sizes.map(|size| size as u32),
            scale,
        };
        let means = self.blank(rows, heads * value.len())?;
        // SAFETY: the shapes were checked, and the sums have room for every share.
        unsafe {
            self.card.launch("attention_sums", [tiles, shares, groups], PAGE_ROWS, &[&arguments])?;
            self.for_each("attention_means", rows * means.width(), &[&address(&means), &arguments]).map(|()| means)
        }
    }

    pub(super) fn scan(&self, kda: &Kda, inputs: &KdaInputs, state: &KdaState) -> Result<(Buffer, Buffer)> {
        let (rows, dim, heads, kept) =
            (inputs.decay.rows(), state.memory.width(), inputs.strength.width(), state.history[0].rows());
        let [q, k, v] = kda.convolutions.map(|taps| self.small(taps));
        let (taps, bias, rates, width) =
            ([q?, k?, v?], self.small(kda.decay_bias)?, self.small(kda.log_rate)?, heads * dim);
        let has = |buffer: &Buffer, shape| (buffer.rows(), buffer.width()) == shape;
        assert!((0..3).all(|part| has(&taps[part], (width, kept + 1))
            && has(&state.history[part], (kept, width))
            && has(&inputs.qkv[part], (rows, width))));
        assert!(
            has(inputs.decay, (rows, width)) && has(inputs.strength, (rows, heads)) && has(&state.memory, (width, dim))
        );
        assert!(bias.rows() * bias.width() == width && rates.rows() * rates.width() >= heads);

        let (outputs, updates) = (self.blank(rows, width)?, self.blank(rows, 3 * width)?);
        let (kernel, scratch) =
            if dim == 128 { ("kda_scan_128", self.blank(0, 1)?) } else { ("kda_scan", self.blank(width, dim + 1)?) };
        let arguments = KdaArguments {
            convolutions: [&taps, &state.history, inputs.qkv].map(|parts| parts.each_ref().map(address)),
            addresses: [inputs.decay, inputs.strength, &bias, &rates, &state.memory, &outputs, &updates, &scratch]
                .map(address),
            sizes: [rows, heads, dim, kept].map(|size| size as u32),
            decay_floor: [kda.decay_floor, 0.0],
        };
        // SAFETY: the shapes were checked.
        unsafe {
            self.card.launch("kda_prepare", [rows * heads, 1, 1], 128, &[&arguments])?;
            self.card.launch(kernel, [heads, 1, 1], 128, &[&arguments]).map(|()| (outputs, updates))
        }
    }

    pub(super) fn replay(
        &self,
        state: &mut KdaState,
        qkv: &[Buffer; 3],
        updates: &Buffer,
        rows: Range<usize>,
    ) -> Result<()> {
        let (width, dim) = (state.memory.rows(), state.memory.width());
        assert!(
            width * dim < 1 << 30
                && updates.width() == 3 * width
                && rows.start <= rows.end
                && rows.end <= updates.rows()
        );
        let (memory, first) = (self.writable(&mut state.memory)?, address(updates) + (12 * rows.start * width) as u64);
        // SAFETY: the shapes were checked.
        unsafe { self.for_each("kda_replay", width * dim, &[&memory, &first, &rows.len(), &dim]) }?;
        for (history, inputs) in state.history.iter_mut().zip(qkv) {
            assert!(history.width() == width && inputs.width() == width && rows.end <= inputs.rows());
            let (kept, fresh) = (history.rows(), rows.len().min(history.rows()));
            let first = address(inputs) + (4 * (rows.end - fresh) * width) as u64;
            // SAFETY: as above.
            unsafe { self.for_each("kda_remember", width, &[&self.writable(history)?, &first, &kept, &fresh]) }?;
        }
        Ok(())
    }
}
