//! The card as a [`Device`]. Each operation checks the shapes that its kernel relies on.

use std::ops::Range;
use std::sync::Arc;

use memmap2::MmapRaw;

use super::kernels::Kernel;
use super::{Portable, Result, Rows, bits, len, span};
use crate::card::{Card, Sharing, lock};
use crate::{
    Activation, Attention, Buffer, Device, ExpertRows, Gelu, Index, Kda, KdaInputs, KdaState, LatentHeads, Matrix, Mlp,
    PAGE_ROWS, Pairing, Pin, Router, Routes, SideJob,
};

/// As in `sources.wgsl`.
const BOUND_SOURCES: usize = 8;

fn is_alike(a: &Buffer, b: &Buffer) -> bool {
    (a.rows(), a.width()) == (b.rows(), b.width())
}

impl Device for Portable {
    fn has_card(&self) -> bool {
        true
    }

    fn is_lost(&self) -> bool {
        self.finish().is_err()
    }

    fn pack(&self, matrix: &Matrix) -> Option<Matrix> {
        self.cpu.pack(matrix)
    }

    fn settle(&self, matrix: Matrix, on_card: bool) -> Result<Matrix> {
        self.settled(matrix, on_card)
    }

    fn settle_expert(&self, mlp: &Mlp, _card: usize) -> Result<Mlp> {
        self.kept_expert(mlp)
    }

    fn prefetch(&self, weights: &[&Matrix], bytes_before: u64, seconds: f64) -> Result<()> {
        self.stage(weights, bytes_before, seconds)
    }

    fn pin(&self, map: Arc<MmapRaw>) -> Option<Pin> {
        // SAFETY: it is a mapping of its own.
        let import = || unsafe { self.memory.import(map.as_ptr(), map.len(), Box::new(map.clone())) };
        self.memory.imports_freely().then(import)?.map(|import| Box::new(import) as _)
    }

    fn take_side_job(&self, job: SideJob) -> Option<SideJob> {
        self.cpu.take_side_job(job)
    }

    fn zeros(&self, rows: usize, width: usize) -> Result<Buffer> {
        let buffer = self.blank(rows, width)?;
        self.for_each(Kernel::Clear, len(&buffer), &[&span(&buffer)], &[]).map(|()| buffer)
    }

    fn unfilled(&self, rows: usize, width: usize) -> Result<Buffer> {
        self.blank(rows, width)
    }

    fn upload(&self, values: &[f32], width: usize) -> Result<Buffer> {
        assert!(values.len().is_multiple_of(width));
        let buffer = self.blank(values.len() / width, width)?;
        lock(&self.queue).write(&span(&buffer), 0, bytemuck::cast_slice(values)).map(|()| buffer)
    }

    fn download(&self, buffer: &Buffer) -> Result<Vec<f32>> {
        self.audited_read(buffer)
    }

    fn cut(&self, x: &Buffer, rows: Range<usize>, columns: Range<usize>) -> Result<Buffer> {
        assert!(rows.end <= x.rows() && columns.end <= x.width());
        let part = self.blank(rows.len(), columns.len())?;
        let from = Rows { at: rows.start * x.width() + columns.start, stride: x.width() };
        self.copy(&span(&part), Rows { at: 0, stride: part.width() }, &span(x), from, part.rows(), part.width())?;
        Ok(part)
    }

    fn join(&self, parts: &[&Buffer], groups: usize) -> Result<Buffer> {
        assert!(parts.iter().all(|part| part.rows() == parts[0].rows() && part.width().is_multiple_of(groups)));
        let joined = self.blank(parts[0].rows(), parts.iter().map(|part| part.width()).sum())?;
        let mut to = Rows { at: 0, stride: joined.width() / groups };
        for part in parts {
            let width = part.width() / groups;
            self.copy(&span(&joined), to, &span(part), Rows { at: 0, stride: width }, part.rows() * groups, width)?;
            to.at += width;
        }
        Ok(joined)
    }

    fn stack(&self, parts: &[Buffer]) -> Result<Buffer> {
        assert!(parts.iter().all(|part| part.width() == parts[0].width()));
        let (all, mut at) = (self.blank(parts.iter().map(Buffer::rows).sum(), parts[0].width())?, 0);
        for part in parts {
            self.copy_run(&span(&all), at, &span(part), 0, len(part))?;
            at += len(part);
        }
        Ok(all)
    }

    fn write_page(&self, page: &mut Buffer, at: usize, x: &Buffer, rows: Range<usize>) -> Result<()> {
        assert!(at + rows.len() <= PAGE_ROWS && x.width() * PAGE_ROWS == len(page) && rows.end <= x.rows());
        let (groups, width) = (page.rows() / PAGE_ROWS, page.width());
        let arguments = [width, at * width, width, rows.start * x.width(), width, groups, PAGE_ROWS * width];
        self.for_each(Kernel::Copy, rows.len() * x.width(), &[&self.writable(page)?, &span(x)], &arguments)
    }

    fn embed(&self, table: &Matrix, ids: &[u32]) -> Result<Buffer> {
        lock(&self.audit).begin_pass();
        match table.is_on_card() {
            true => self.widen(table, ids, true),
            false => self.upload(self.cpu.embed(table, ids)?.values(), table.cols()),
        }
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
        let bindings = [&span(&out), &span(x), &span(&weight)];
        self.for_each(Kernel::RmsNorm, len(x) / len(&weight), &bindings, &[len(&weight), bits(epsilon)]).map(|()| out)
    }

    fn scale(&self, x: &mut Buffer, factor: f32) -> Result<()> {
        self.for_each(Kernel::Scale, len(x), &[&self.writable(x)?], &[bits(factor)])
    }

    fn add(&self, total: &mut Buffer, x: &Buffer, factor: f32) -> Result<()> {
        assert!(is_alike(total, x));
        self.for_each(Kernel::Add, len(x), &[&self.writable(total)?, &span(x)], &[bits(factor)])
    }

    fn gate(&self, x: &mut Buffer, gate: &Buffer) -> Result<()> {
        assert!(is_alike(x, gate));
        self.for_each(Kernel::Gate, len(gate), &[&self.writable(x)?, &span(gate)], &[])
    }

    fn gelu(&self, x: &mut Buffer, kind: Gelu) -> Result<()> {
        self.for_each(Kernel::Gelu, len(x), &[&self.writable(x)?], &[usize::from(kind == Gelu::Exact)])
    }

    fn mix(&self, sources: &[&Buffer], norm: &Matrix, projection: &Matrix, epsilon: f32) -> Result<Buffer> {
        let (norm, projection) = (self.small(norm)?, self.small(projection)?);
        let (out, shares) = (self.blank(sources[0].rows(), len(&norm))?, self.blank(sources[0].rows(), sources.len())?);
        assert!(sources.iter().all(|source| is_alike(source, &out)) && len(&projection) == out.width());
        let for_sources = |kernel, count: &dyn Fn(usize) -> usize, own: &[&Buffer], last: &[usize]| {
            sources.chunks(BOUND_SOURCES).enumerate().try_for_each(|(index, some)| {
                let spans =
                    Vec::from_iter(some.iter().cycle().take(BOUND_SOURCES).chain(own).map(|buffer| span(buffer)));
                let arguments = [&[out.width(), index * BOUND_SOURCES, some.len(), sources.len()], last].concat();
                self.for_each(kernel, count(some.len()), &Vec::from_iter(&spans), &arguments)
            })
        };
        for_sources(Kernel::MixScores, &|bound| out.rows() * bound, &[&shares, &norm, &projection], &[bits(epsilon)])?;
        self.for_each(Kernel::Softmax, out.rows(), &[&span(&shares)], &[sources.len()])?;
        for_sources(Kernel::Mix, &|_| len(&out), &[&out, &shares], &[])?;
        Ok(out)
    }

    fn rotate(&self, x: &mut Buffer, head_width: usize, table: &Buffer, pairing: Pairing) -> Result<()> {
        assert!(x.rows() == table.rows() && x.width().is_multiple_of(head_width) && table.width() <= head_width);
        let (heads, pairs) = (x.width() / head_width, table.width() / 2);
        let (step, partner) = if pairing == Pairing::Halves { (1, pairs) } else { (2, 1) };
        let arguments = [heads, head_width, pairs, step, partner];
        self.for_each(Kernel::Rotate, x.rows() * heads * pairs, &[&self.writable(x)?, &span(table)], &arguments)
    }

    /// The host has to wait for the routes anyway.
    fn route(&self, logits: &Buffer, router: Router, per_row: usize) -> Result<Routes> {
        let router = match router {
            Router::Sigmoid { bias, scale } => Router::Sigmoid { bias: self.vector_on_host(bias), scale },
            Router::Softmax => router,
        };
        self.cpu.route(&Buffer::from_values(self.download(logits)?, logits.width()), router, per_row)
    }

    fn experts(&self, experts: &[ExpertRows], activation: Activation, x: &Buffer, results: &mut Buffer) -> Result<()> {
        self.routed(experts, activation, x, results)
    }

    fn combine(&self, results: &Buffer, routes: &Routes) -> Result<Buffer> {
        assert_eq!(routes.weights.len(), results.rows());
        let (totals, weights) =
            (self.blank(results.rows() / routes.per_row, results.width())?, self.list(&routes.weights)?);
        let bindings = [&span(&totals), &span(results), &weights.span()];
        self.for_each(Kernel::Combine, len(&totals), &bindings, &[results.width(), routes.per_row]).map(|()| totals)
    }

    fn gather(&self, x: &Buffer, rows: &[u32]) -> Result<Buffer> {
        assert!(rows.iter().all(|&row| (row as usize) < x.rows()));
        let (out, list) = (self.blank(rows.len(), x.width())?, self.list(rows)?);
        self.for_each(Kernel::Gather, len(&out), &[&span(&out), &span(x), &list.span()], &[x.width(), 0]).map(|()| out)
    }

    fn scatter_add(&self, total: &mut Buffer, x: &Buffer, rows: &[u32], factors: &[f32]) -> Result<()> {
        let width = total.width();
        assert!(x.width() == width && rows.len() <= x.rows() && rows.iter().all(|&row| (row as usize) < total.rows()));
        let mut terms = Vec::from_iter((0..rows.len()).map(|at| [rows[at], at as u32, factors[at].to_bits()]));
        terms.sort_unstable();
        let list = self.list(&terms)?;
        self.for_each(
            Kernel::ScatterAdd,
            rows.len() * width,
            &[&self.writable(total)?, &span(x), &list.span()],
            &[width],
        )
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
