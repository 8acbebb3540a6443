//! The card as a [`Device`]. Each operation checks the shapes that its kernel relies on.

use std::ops::Range;
use std::sync::Arc;

use memmap2::MmapRaw;

use super::weights::MatrixArgs;
use super::{Cuda, Result, address, memory};
use crate::card::{Card, Sharing};
use crate::{
    Activation, Attention, Buffer, Device, ExpertRows, Gelu, Index, Kda, KdaInputs, KdaState, LatentHeads, Matrix, Mlp,
    PAGE_ROWS, Pairing, Pin, Router, Routes, SideJob,
};

/// The processor is done with so many of an expert's rows before a late upload of it would be.
const FEW_CHOICES: usize = 8;

fn len(buffer: &Buffer) -> usize {
    buffer.rows() * buffer.width()
}

fn is_alike(a: &Buffer, b: &Buffer) -> bool {
    (a.rows(), a.width()) == (b.rows(), b.width())
}

impl Device for Cuda {
    fn has_card(&self) -> bool {
        true
    }

    /// Only an error that has ruined a card's context is given again by a mere wait.
    fn is_lost(&self) -> bool {
        self.cards().any(|card| card.finish().is_err())
    }

    fn pack(&self, matrix: &Matrix) -> Option<Matrix> {
        self.cpu.pack(matrix)
    }

    fn settle(&self, matrix: Matrix, on_card: bool) -> Result<Matrix> {
        self.settled(matrix, on_card)
    }

    fn pack_onto_card(&self, matrix: &Matrix, staging: &mut [u8]) -> Result<Option<(Matrix, u64)>> {
        self.packed_on_card(matrix, staging)
    }

    fn settle_expert(&self, mlp: &Mlp, card: usize) -> Result<Mlp> {
        card.checked_sub(1).map_or(self, |helper| &self.helpers[helper]).cached(mlp)
    }

    fn prefetch(&self, weights: &[&Matrix], bytes_before: u64, seconds: f64) -> Result<()> {
        self.stage(weights, bytes_before, seconds)
    }

    fn pin(&self, map: Arc<MmapRaw>) -> Option<Pin> {
        // SAFETY: a mapping is whole pages of its own.
        unsafe { self.card.pin(map.as_ptr(), map.len(), map) }.ok().map(|pinned| Box::new(pinned) as _)
    }

    fn take_side_job(&self, job: SideJob) -> Option<SideJob> {
        self.cpu.take_side_job(job)
    }

    fn zeros(&self, rows: usize, width: usize) -> Result<Buffer> {
        let buffer = self.blank(rows, width)?;
        self.card.clear(memory(&buffer)).map(|()| buffer)
    }

    fn unfilled(&self, rows: usize, width: usize) -> Result<Buffer> {
        self.blank(rows, width)
    }

    fn upload(&self, values: &[f32], width: usize) -> Result<Buffer> {
        Ok(Buffer::sharing(Arc::new(self.list(values)?), values.len() / width, width))
    }

    fn download(&self, buffer: &Buffer) -> Result<Vec<f32>> {
        self.card.read(memory(buffer))
    }

    fn cut(&self, x: &Buffer, rows: Range<usize>, columns: Range<usize>) -> Result<Buffer> {
        assert!(rows.end <= x.rows() && columns.end <= x.width());
        let (part, from) =
            (self.blank(rows.len(), columns.len())?, address(x) + 4 * (rows.start * x.width() + columns.start) as u64);
        // SAFETY: the ranges were checked.
        unsafe {
            self.for_each("copy_block", len(&part), &[&address(&part), &part.width(), &from, &x.width(), &part.width()])
        }
        .map(|()| part)
    }

    fn join(&self, parts: &[&Buffer], groups: usize) -> Result<Buffer> {
        assert!(parts.iter().all(|part| part.rows() == parts[0].rows() && part.width().is_multiple_of(groups)));
        let joined = self.blank(parts[0].rows(), parts.iter().map(|part| part.width()).sum())?;
        let (mut to, stride) = (address(&joined), joined.width() / groups);
        for (part, width) in parts.iter().map(|part| (part, part.width() / groups)) {
            // SAFETY: the pieces of all the parts make up a group's.
            unsafe { self.for_each("copy_block", len(part), &[&to, &stride, &address(part), &width, &width]) }?;
            to += 4 * width as u64;
        }
        Ok(joined)
    }

    fn stack(&self, parts: &[Buffer]) -> Result<Buffer> {
        assert!(parts.iter().all(|part| part.width() == parts[0].width()));
        let all = self.blank(parts.iter().map(Buffer::rows).sum(), parts[0].width())?;
        parts
            .iter()
            .try_fold(0, |at, part| self.card.copy(memory(&all), at, memory(part)).map(|()| at + 4 * len(part)))
            .map(|_| all)
    }

    fn write_page(&self, page: &mut Buffer, at: usize, x: &Buffer, rows: Range<usize>) -> Result<()> {
        assert!(at + rows.len() <= PAGE_ROWS && x.width() * PAGE_ROWS == len(page) && rows.end <= x.rows());
        let (groups, width, from) =
            (page.rows() / PAGE_ROWS, page.width(), address(x) + 4 * (rows.start * x.width()) as u64);
        // SAFETY: the shapes were checked.
        unsafe {
            self.for_each("write_page", rows.len() * x.width(), &[&self.writable(page)?, &at, &from, &groups, &width])
        }
    }

    fn embed(&self, table: &Matrix, ids: &[u32]) -> Result<Buffer> {
        if !table.is_on_card() {
            return self.upload(self.cpu.embed(table, ids)?.values(), table.cols());
        }
        assert!(ids.iter().all(|&id| (id as usize) < table.rows()));
        let (rows, list) = (self.blank(ids.len(), table.cols())?, self.list(ids)?);
        // SAFETY: the ids were checked.
        unsafe { self.for_each("embed", len(&rows), &[&address(&rows), &MatrixArgs::of(table), &list.address]) }
            .map(|()| rows)
    }

    fn linears(&self, weights: &[&Matrix], x: &Buffer) -> Result<Vec<Buffer>> {
        self.project(weights, x)
    }

    fn mlp(&self, mlp: &Mlp, activation: Activation, x: &Buffer) -> Result<Buffer> {
        self.dense(mlp, activation, x)
    }

    fn rms_norm(&self, x: &Buffer, weight: &Matrix, epsilon: f32) -> Result<Buffer> {
        let (weight, out) = (self.small(weight)?, self.blank(x.rows(), x.width())?);
        assert!(x.width().is_multiple_of(len(&weight)));
        let (pieces, threads) = (len(x) / len(&weight), len(&weight).next_multiple_of(32).min(1024));
        // SAFETY: the pieces make up the buffer.
        unsafe {
            self.card.launch(
                "rms_norm",
                [pieces, 1, 1],
                threads,
                &[&address(&out), &address(x), &address(&weight), &len(&weight), &epsilon],
            )
        }
        .map(|()| out)
    }

    fn scale(&self, x: &mut Buffer, factor: f32) -> Result<()> {
        // SAFETY: the count is the buffer's own.
        unsafe { self.for_each("scale", len(x), &[&self.writable(x)?, &factor]) }
    }

    fn add(&self, total: &mut Buffer, x: &Buffer, factor: f32) -> Result<()> {
        assert!(is_alike(total, x));
        // SAFETY: the shapes were checked.
        unsafe { self.for_each("add", len(x), &[&self.writable(total)?, &address(x), &factor]) }
    }

    fn gate(&self, x: &mut Buffer, gate: &Buffer) -> Result<()> {
        assert!(is_alike(x, gate));
        // SAFETY: the shapes were checked.
        unsafe { self.for_each("gate", len(gate), &[&self.writable(x)?, &address(gate)]) }
    }

    fn gelu(&self, x: &mut Buffer, kind: Gelu) -> Result<()> {
        let is_exact = usize::from(kind == Gelu::Exact);
        // SAFETY: the count is the buffer's own.
        unsafe { self.for_each("gelu", len(x), &[&self.writable(x)?, &is_exact]) }
    }

    fn mix(&self, sources: &[&Buffer], norm: &Matrix, projection: &Matrix, epsilon: f32) -> Result<Buffer> {
        let (norm, projection, out) =
            (self.small(norm)?, self.small(projection)?, self.blank(sources[0].rows(), sources[0].width())?);
        assert!(
            sources.iter().all(|source| is_alike(source, &out))
                && len(&norm) == out.width()
                && len(&projection) == out.width()
        );
        let list = self.list(&Vec::from_iter(sources.iter().map(|source| address(source))))?;
        let (scores, count, width) = (self.blank(out.rows(), sources.len())?, sources.len(), out.width());
        let [to, norm, projection, room] = [&out, &norm, &projection, &scores].map(address);
        // SAFETY: the shapes were checked.
        unsafe {
            self.card.launch(
                "mix_scores",
                [len(&scores), 1, 1],
                512,
                &[&room, &list.address, &count, &norm, &projection, &width, &epsilon],
            )?;
            self.for_each("mix", len(&out), &[&to, &list.address, &count, &room, &width]).map(|()| out)
        }
    }

    fn rotate(&self, x: &mut Buffer, head_width: usize, table: &Buffer, pairing: Pairing) -> Result<()> {
        assert!(x.rows() == table.rows() && x.width().is_multiple_of(head_width) && table.width() <= head_width);
        let (heads, pairs) = (x.width() / head_width, table.width() / 2);
        let (step, partner) = if pairing == Pairing::Halves { (1usize, pairs) } else { (2, 1) };
        // SAFETY: the shapes were checked.
        unsafe {
            self.for_each(
                "rotate",
                x.rows() * heads * pairs,
                &[&self.writable(x)?, &heads, &head_width, &address(table), &pairs, &step, &partner],
            )
        }
    }

    fn route(&self, logits: &Buffer, router: Router, per_row: usize) -> Result<Routes> {
        let (bias, total) = match router {
            Router::Sigmoid { bias, scale } => (Some(self.small(bias)?), scale),
            Router::Softmax => (None, 0.0),
        };
        assert!(per_row <= logits.width() && bias.as_ref().is_none_or(|bias| len(bias) == logits.width()));
        let (routes, ranks) = (self.blank(logits.rows(), 2 * per_row)?, self.blank(logits.rows(), logits.width())?);
        let (threads, bias) = (logits.width().next_multiple_of(32).min(1024), bias.as_ref().map_or(0, address));
        // SAFETY: the shapes were checked.
        unsafe {
            self.card.launch(
                "route",
                [logits.rows(), 1, 1],
                threads,
                &[&address(&routes), &address(logits), &logits.width(), &bias, &total, &per_row, &address(&ranks)],
            )
        }?;
        let words: Vec<u32> = self.card.read(memory(&routes))?;
        for card in self.cards() {
            drop(card.catch_up()?);
        }
        let half = |half: usize| words.chunks(per_row).skip(half).step_by(2).flatten().copied();
        Ok(Routes { per_row, experts: half(0).collect(), weights: half(1).map(f32::from_bits).collect() })
    }

    fn experts(&self, experts: &[ExpertRows], activation: Activation, x: &Buffer, results: &mut Buffer) -> Result<()> {
        let soonest = |&ExpertRows { ref mlp, choices }| {
            let source = (choices.len() <= FEW_CHOICES).then(|| self.bus.source_of_late(mlp)).flatten();
            ExpertRows { mlp: source.unwrap_or_else(|| mlp.clone()), choices }
        };
        self.routed(&Vec::from_iter(experts.iter().map(soonest)), activation, x, results)
    }

    fn combine(&self, results: &Buffer, routes: &Routes) -> Result<Buffer> {
        assert_eq!(routes.weights.len(), results.rows());
        let (totals, weights) =
            (self.blank(results.rows() / routes.per_row, results.width())?, self.list(&routes.weights)?);
        // SAFETY: the shapes were checked.
        unsafe {
            self.for_each(
                "combine",
                len(&totals),
                &[&address(&totals), &address(results), &weights.address, &routes.per_row, &results.width()],
            )
        }
        .map(|()| totals)
    }

    fn gather(&self, x: &Buffer, rows: &[u32]) -> Result<Buffer> {
        assert!(rows.iter().all(|&row| (row as usize) < x.rows()));
        let gathered = self.blank(rows.len(), x.width())?;
        let list = self.list(rows)?;
        // SAFETY: the rows were checked.
        unsafe {
            self.for_each("gather", len(&gathered), &[&address(&gathered), &address(x), &list.address, &x.width()])
        }?;
        Ok(gathered)
    }

    fn scatter_add(&self, total: &mut Buffer, x: &Buffer, rows: &[u32], factors: &[f32]) -> Result<()> {
        let width = total.width();
        assert!(x.width() == width && rows.len() <= x.rows() && rows.iter().all(|&row| (row as usize) < total.rows()));
        let mut terms = Vec::from_iter((0..rows.len()).map(|at| [rows[at], at as u32, factors[at].to_bits()]));
        terms.sort_unstable();
        let list = self.list(&terms)?;
        let sums = self.writable(total)?;
        // SAFETY: the shapes and the rows were checked.
        unsafe { self.for_each("scatter_add", rows.len() * width, &[&sums, &address(x), &list.address, &width]) }
    }

    fn absorb_keys(&self, expansion: &Matrix, heads: LatentHeads, queries: &Buffer) -> Result<Buffer> {
        self.absorb(expansion, heads, queries)
    }

    fn expand_values(&self, expansion: &Matrix, heads: LatentHeads, latents: &Buffer) -> Result<Buffer> {
        self.expand(expansion, heads, latents)
    }

    fn attend(&self, queries: &Buffer, attention: &Attention) -> Result<Buffer> {
        self.attention(queries, attention)
    }

    fn attend_sparse(&self, queries: &Buffer, attention: &Attention, index: &Index) -> Result<Buffer> {
        crate::sparse::attend(self, queries, attention, index, |block| self.gather_selected(block))
    }

    fn kda_scan(&self, kda: &Kda, inputs: &KdaInputs, state: &KdaState) -> Result<(Buffer, Buffer)> {
        self.scan(kda, inputs, state)
    }

    fn kda_replay(&self, state: &mut KdaState, qkv: &[Buffer; 3], updates: &Buffer, rows: Range<usize>) -> Result<()> {
        self.replay(state, qkv, updates, rows)
    }
}
