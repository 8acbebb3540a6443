//! Attention, a page at a time, and the two halves of its absorbed form.

use super::kernels::Kernel;
use super::products::{Layout, MOST_TOKENS};
use super::queue::MOST_OPERATIONS;
use super::weights::{Part, parts};
use super::{Portable, Result, bits, span};
use crate::card::{Card, lock};
use crate::{Attention, Buffer, DeviceError, LatentHeads, Matrix, PAGE_ROWS};

/// Simple kernels reach about this much less of the peak than the products.
const SLOWNESS: usize = 8;

fn whole(expansion: &Matrix, heads: LatentHeads) -> Result<&Part> {
    assert_eq!(expansion.rows(), heads.count * (heads.plain + heads.value));
    match parts(expansion) {
        [part] => Ok(part),
        _ => Err(DeviceError("attention's weights are more than the GPU can address at once; use --device cpu".into())),
    }
}

impl Portable {
    pub(super) fn attention(&self, queries: &Buffer, attention: &Attention) -> Result<Buffer> {
        let (key_width, value_width) = (attention.key.len(), attention.value.len());
        let (heads, groups) = (queries.width() / key_width, attention.pages[0].rows() / PAGE_ROWS);
        assert!(
            queries.width() == heads * key_width && heads.is_multiple_of(groups) && queries.rows() <= attention.len
        );
        let group_heads = heads / groups;
        let query_operations = 2 * PAGE_ROWS * value_width * SLOWNESS;
        let at_once = (MOST_TOKENS.min(MOST_OPERATIONS / query_operations) / heads).clamp(1, queries.rows().max(1));
        let out = self.blank(queries.rows(), heads * value_width)?;
        let (scores, masses) = (self.blank(at_once * heads, PAGE_ROWS)?, self.blank(at_once * heads, 4)?);

        for first_row in (0..queries.rows()).step_by(at_once) {
            let rows = at_once.min(queries.rows() - first_row);
            let hidden = |row: usize| if attention.causal { queries.rows() - 1 - row } else { 0 };
            let seen = attention.len - hidden(first_row + rows - 1);
            let layout = Layout {
                batches: groups,
                batch_rows: PAGE_ROWS,
                tokens: rows * group_heads,
                inner: group_heads,
                x_at: first_row * queries.width(),
                out_at: 0,
                out_stride: PAGE_ROWS,
            };
            for (first, page) in (0..seen).step_by(PAGE_ROWS).zip(&attention.pages[..seen.div_ceil(PAGE_ROWS)]) {
                assert!(
                    page.rows() == groups * PAGE_ROWS && attention.key.end.max(attention.value.end) <= page.width()
                );
                let keys = Part::of_columns(page, attention.key.clone());
                self.multiply(&keys, 0..PAGE_ROWS.min(seen - first), &span(queries), &span(&scores), layout)?;
                let depths = [heads, first, attention.len - hidden(first_row), attention.causal.into()];
                let arguments = [&depths[..], &[bits(attention.scale)]].concat();
                self.for_each(Kernel::Merge, rows * heads, &[&span(&scores), &span(&masses)], &arguments)?;

                let count = groups * layout.tokens.div_ceil(4) * value_width.div_ceil(64) * 16;
                let values = [group_heads, layout.tokens, page.width(), attention.value.start, value_width];
                let place = [first_row * out.width(), (first + PAGE_ROWS >= seen).into()];
                let arguments = [&[count][..], &depths, &values, &place].concat();
                let bindings = [&span(&out), &span(&scores), &span(&masses), &span(page)];
                lock(&self.queue).for_each(
                    Kernel::Weigh,
                    count,
                    &bindings,
                    &arguments,
                    rows * heads * query_operations,
                )?;
            }
        }
        Ok(out)
    }

    pub(super) fn absorb(&self, expansion: &Matrix, heads: LatentHeads, queries: &Buffer) -> Result<Buffer> {
        assert_eq!(queries.width(), heads.count * (heads.plain + heads.shared));
        let expansion = self.on_card(expansion)?;
        let part = whole(&expansion, heads)?;
        let out = self.blank(queries.rows(), heads.count * (part.cols + heads.shared))?;
        let (all, operations) = (out.rows() * out.width(), 2 * heads.plain.max(1) * 4 * SLOWNESS);
        for first in (0..all).step_by(MOST_OPERATIONS / operations) {
            let count = (all - first).min(MOST_OPERATIONS / operations);
            let shape = [count, first, heads.count, heads.plain, heads.shared, heads.value];
            let arguments = [&part.arguments(part.rows.clone())[..], &shape].concat();
            let bindings = [&part.values, &part.scales, &span(&out), &span(queries)];
            lock(&self.queue).for_each(Kernel::Absorb, count, &bindings, &arguments, count * operations)?;
        }
        Ok(out)
    }

    pub(super) fn expand(&self, expansion: &Matrix, heads: LatentHeads, latents: &Buffer) -> Result<Buffer> {
        assert_eq!(latents.width(), heads.count * expansion.cols());
        let expansion = self.on_card(expansion)?;
        let out = self.blank(latents.rows(), heads.count * heads.value)?;
        for first in (0..latents.rows()).step_by(MOST_TOKENS) {
            let layout = Layout {
                batches: heads.count,
                batch_rows: heads.plain + heads.value,
                tokens: MOST_TOKENS.min(latents.rows() - first),
                inner: 1,
                x_at: first * latents.width(),
                out_at: first * out.width(),
                out_stride: heads.value,
            };
            self.multiply(
                whole(&expansion, heads)?,
                heads.plain..layout.batch_rows,
                &span(latents),
                &span(&out),
                layout,
            )?;
        }
        Ok(out)
    }
}
