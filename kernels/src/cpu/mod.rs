//! The operations on the processor.

mod attention;
mod disjoint;
mod kda;
mod linear;
pub(crate) mod pack;
mod pool;
mod product;
mod routing;
mod rows;
mod simd;
mod sparse;

use std::ops::Range;

use pool::Pool;
pub use simd::Isa;
use simd::Proof;

use crate::allocator;
use crate::{
    Activation, Attention, Buffer, Device, DeviceError, ExpertRows, Gelu, Index, Kda, KdaInputs, KdaState, LatentHeads,
    Matrix, Mlp, PAGE_ROWS, Pairing, Router, Routes, SideJob, Subnormals,
};

type Result<T> = std::result::Result<T, DeviceError>;

pub const MAX_THREADS: usize = 1024;

pub struct Cpu {
    isa: Isa,
    proof: Proof,
    pool: Pool,
    has_all_cores: bool,
    subnormals: Subnormals,
}

/// Those asked for, or one for each core that this process may use; within the limit.
pub fn threads(asked: Option<usize>) -> usize {
    asked.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from)).clamp(1, MAX_THREADS)
}

impl Cpu {
    /// By default, the fastest instruction set and a thread for each core that this process may use.
    pub fn new(isa: Option<Isa>, threads: Option<usize>) -> Result<Self> {
        Self::with_subnormals(isa, threads, Subnormals::Keep)
    }

    pub fn with_subnormals(isa: Option<Isa>, threads: Option<usize>, subnormals: Subnormals) -> Result<Self> {
        let isa = isa.or(Isa::available().next()).unwrap_or(Isa::Scalar);
        let proof = Proof::of(isa).ok_or_else(|| {
            let available: Vec<_> = Isa::available().map(Isa::name).collect();
            DeviceError(format!("this processor can't run {isa}; it runs {}", available.join(", ")))
        })?;
        let threads = threads.unwrap_or_else(|| self::threads(None));
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(DeviceError(format!("can't compute on {threads} threads: use 1 to {MAX_THREADS}")));
        }
        let pool = Pool::new(threads, subnormals)
            .map_err(|cause| DeviceError(format!("can't start {threads} threads: {cause}")))?;
        Ok(Self { isa, proof, pool, has_all_cores: threads >= self::threads(None), subnormals })
    }

    pub fn isa(&self) -> Isa {
        self.isa
    }

    pub fn threads(&self) -> usize {
        self.pool.threads()
    }

    fn compute<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        Ok(self.subnormals.apply(work))
    }
}

impl Device for Cpu {
    fn pack(&self, matrix: &Matrix) -> Option<Matrix> {
        pack::pack(self, matrix)
    }

    /// A Mac would rather compress or swap the trunk than drop its file cache. Unmapping ends the lock.
    #[cfg(target_os = "macos")]
    fn settle(&self, matrix: Matrix, _on_card: bool) -> Result<Matrix> {
        // SAFETY: the range is the matrix's own, and locking changes none of it.
        unsafe { rustix::mm::mlock(matrix.values.as_ptr().cast_mut().cast(), matrix.values.len()) }.ok();
        Ok(matrix)
    }

    fn take_side_job(&self, job: SideJob) -> Option<SideJob> {
        if self.has_all_cores { self.pool.take_side_job(job) } else { Some(job) }
    }

    fn zeros(&self, rows: usize, width: usize) -> Result<Buffer> {
        Ok(Buffer::of_shape(allocator::zeros(rows * width)?, rows, width))
    }

    fn upload(&self, values: &[f32], width: usize) -> Result<Buffer> {
        Ok(Buffer::from_values(allocator::copy_of(values)?, width))
    }

    fn download(&self, buffer: &Buffer) -> Result<Vec<f32>> {
        allocator::copy_of(buffer.values())
    }

    fn cut(&self, x: &Buffer, rows: Range<usize>, columns: Range<usize>) -> Result<Buffer> {
        let mut part = Buffer::zeros(rows.len(), columns.len());
        for (index, row) in rows.enumerate() {
            part.row_mut(index).copy_from_slice(&x.row(row)[columns.clone()]);
        }
        Ok(part)
    }

    fn join(&self, parts: &[&Buffer], groups: usize) -> Result<Buffer> {
        assert!(parts.iter().all(|part| part.rows() == parts[0].rows() && part.width().is_multiple_of(groups)));
        let mut joined = Buffer::zeros(parts[0].rows(), parts.iter().map(|part| part.width()).sum());
        let mut at = 0;
        for piece in 0..parts[0].rows() * groups {
            for part in parts {
                let width = part.width() / groups;
                joined.values_mut()[at..at + width].copy_from_slice(&part.values()[piece * width..][..width]);
                at += width;
            }
        }
        Ok(joined)
    }

    fn stack(&self, parts: &[Buffer]) -> Result<Buffer> {
        assert!(parts.iter().all(|part| part.width() == parts[0].width()));
        Ok(Buffer::from_values(Vec::from_iter(parts.iter().map(Buffer::values)).concat(), parts[0].width()))
    }

    fn write_page(&self, page: &mut Buffer, at: usize, x: &Buffer, rows: Range<usize>) -> Result<()> {
        assert!(at + rows.len() <= PAGE_ROWS && x.width() * PAGE_ROWS == page.rows() * page.width());
        for (position, row) in (at..).zip(rows) {
            for (group, piece) in x.row(row).chunks(page.width()).enumerate() {
                page.row_mut(group * PAGE_ROWS + position).copy_from_slice(piece);
            }
        }
        Ok(())
    }

    fn embed(&self, table: &Matrix, ids: &[u32]) -> Result<Buffer> {
        self.compute(|| rows::embed(self, table, ids))
    }

    fn linears(&self, weights: &[&Matrix], x: &Buffer) -> Result<Vec<Buffer>> {
        self.compute(|| linear::linears(self, weights, x))
    }

    fn mlp(&self, mlp: &Mlp, activation: Activation, x: &Buffer) -> Result<Buffer> {
        self.compute(|| linear::mlp(self, mlp, activation, x))
    }

    fn rms_norm(&self, x: &Buffer, weight: &Matrix, epsilon: f32) -> Result<Buffer> {
        self.compute(|| rows::rms_norm(self, x, weight, epsilon))
    }

    fn scale(&self, x: &mut Buffer, factor: f32) -> Result<()> {
        self.compute(|| rows::scale(self, x, factor))
    }

    fn add(&self, total: &mut Buffer, x: &Buffer, factor: f32) -> Result<()> {
        self.compute(|| rows::add(self, total, x, factor))
    }

    fn gate(&self, x: &mut Buffer, gate: &Buffer) -> Result<()> {
        self.compute(|| rows::gate(self, x, gate))
    }

    fn gelu(&self, x: &mut Buffer, kind: Gelu) -> Result<()> {
        self.compute(|| rows::gelu(self, x, kind))
    }

    fn mix(&self, sources: &[&Buffer], norm: &Matrix, projection: &Matrix, epsilon: f32) -> Result<Buffer> {
        self.compute(|| rows::mix(self, sources, norm, projection, epsilon))
    }

    fn rotate(&self, x: &mut Buffer, head_width: usize, table: &Buffer, pairing: Pairing) -> Result<()> {
        self.compute(|| rows::rotate(self, x, head_width, table, pairing))
    }

    fn route(&self, logits: &Buffer, router: Router, per_row: usize) -> Result<Routes> {
        self.compute(|| routing::route(logits, router, per_row))
    }

    fn experts(&self, experts: &[ExpertRows], activation: Activation, x: &Buffer, results: &mut Buffer) -> Result<()> {
        self.compute(|| linear::experts(self, experts, activation, x, results))
    }

    fn combine(&self, results: &Buffer, routes: &Routes) -> Result<Buffer> {
        self.compute(|| routing::combine(self, results, routes))
    }

    fn gather(&self, x: &Buffer, rows: &[u32]) -> Result<Buffer> {
        self.compute(|| routing::gather(self, x, rows))
    }

    fn scatter_add(&self, total: &mut Buffer, x: &Buffer, rows: &[u32], factors: &[f32]) -> Result<()> {
        self.compute(|| routing::scatter_add(self, total, x, rows, factors))
    }

    fn absorb_keys(&self, expansion: &Matrix, heads: LatentHeads, queries: &Buffer) -> Result<Buffer> {
        self.compute(|| attention::absorb_keys(self, expansion, heads, queries))
    }

    fn expand_values(&self, expansion: &Matrix, heads: LatentHeads, latents: &Buffer) -> Result<Buffer> {
        self.compute(|| attention::expand_values(self, expansion, heads, latents))
    }

    fn attend(&self, queries: &Buffer, attention: &Attention) -> Result<Buffer> {
        self.compute(|| attention::attend(self, queries, attention))
    }

    fn attend_sparse(&self, queries: &Buffer, attention: &Attention, index: &Index) -> Result<Buffer> {
        crate::sparse::attend(self, queries, attention, index, |block| self.compute(|| sparse::gather(self, block)))
    }

    fn kda_scan(&self, weights: &Kda, inputs: &KdaInputs, state: &KdaState) -> Result<(Buffer, Buffer)> {
        self.compute(|| kda::scan(self, weights, inputs, state))
    }

    fn kda_replay(&self, state: &mut KdaState, qkv: &[Buffer; 3], updates: &Buffer, rows: Range<usize>) -> Result<()> {
        self.compute(|| kda::replay(self, state, qkv, updates, rows))
    }
}
