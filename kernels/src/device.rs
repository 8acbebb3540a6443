use std::ops::Range;
use std::sync::Arc;

use memmap2::MmapRaw;

use crate::{
    Activation, Attention, Buffer, ExpertRows, Gelu, Index, Kda, KdaInputs, KdaState, LatentHeads, Matrix, Mlp,
    Pairing, Router, Routes,
};

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct DeviceError(pub(crate) String);

impl DeviceError {
    pub fn new(cause: String) -> Self {
        Self(cause)
    }
}

type Result<T> = std::result::Result<T, DeviceError>;

/// Keeps memory where a card can copy straight from it, until it is dropped.
pub type Pin = Box<dyn Send + Sync>;

/// Up to about a millisecond's work that is no part of an operation, and waits for none.
pub type SideJob = Box<dyn FnOnce() + Send>;

/// Every operation of a forward pass. Implementations must agree bit for bit, and what they give for one row must not
/// depend on the other rows of the call.
///
/// Shapes that don't fit together are the caller's bug, and panic.
pub trait Device: Send + Sync {
    /// Whether weights may have a bus to cross.
    fn has_card(&self) -> bool {
        false
    }

    /// After an error: whether no later operation can succeed in this process.
    fn is_lost(&self) -> bool {
        false
    }

    /// The same BF16 weights in fewer bytes, if they lend themselves to it.
    fn pack(&self, matrix: &Matrix) -> Option<Matrix>;

    /// Readies weights that will be used again and again, in the device's own memory or in the host's. Any operation
    /// also takes weights as they were read.
    fn settle(&self, matrix: Matrix, _on_card: bool) -> Result<Matrix> {
        Ok(matrix)
    }

    /// [`pack`](Self::pack) and [`settle`](Self::settle) on the card in one, by way of `staging`: pinned memory at least
    /// as large as the matrix. Also gives the packed size.
    fn pack_onto_card(&self, matrix: &Matrix, _staging: &mut [u8]) -> Result<Option<(Matrix, u64)>> {
        let Some(packed) = self.pack(matrix) else { return Ok(None) };
        let bytes = packed.bytes();
        Ok(Some((self.settle(packed, true)?, bytes)))
    }

    /// Moves an expert to one of the device's cards, counted from zero.
    fn settle_expert(&self, mlp: &Mlp, _card: usize) -> Result<Mlp> {
        mlp.try_map(|matrix| self.settle(matrix.clone(), true))
    }

    /// A hint, which replaces the last: these weights are needed next. Before them come `bytes_before` of other weights
    /// in the host's memory, and reads that take `seconds`.
    fn prefetch(&self, _weights: &[&Matrix], _bytes_before: u64, _seconds: f64) -> Result<()> {
        Ok(())
    }

    /// For memory that weights are read into again and again.
    fn pin(&self, _memory: Arc<MmapRaw>) -> Option<Pin> {
        None
    }

    /// Runs the job soon on a compute thread, or gives it back for the caller to run. Where those threads have all the
    /// cores, a job on any other takes one's core from it, and the whole operation waits for that one.
    fn take_side_job(&self, job: SideJob) -> Option<SideJob> {
        Some(job)
    }

    fn zeros(&self, rows: usize, width: usize) -> Result<Buffer>;

    /// For results that will replace every row. Until then its values may be any.
    fn unfilled(&self, rows: usize, width: usize) -> Result<Buffer> {
        self.zeros(rows, width)
    }

    fn upload(&self, values: &[f32], width: usize) -> Result<Buffer>;

    fn download(&self, buffer: &Buffer) -> Result<Vec<f32>>;

    /// A copy of some rows and columns.
    fn cut(&self, x: &Buffer, rows: Range<usize>, columns: Range<usize>) -> Result<Buffer>;

    /// Cuts the rows of each part into `groups` equal pieces, and lays the parts' pieces side by side, group by group.
    fn join(&self, parts: &[&Buffer], groups: usize) -> Result<Buffer>;

    /// The parts' rows, one part below another.
    fn stack(&self, parts: &[Buffer]) -> Result<Buffer>;

    /// Writes rows of `x`, one piece for each group of heads, into a page of an attention cache from position `at`.
    fn write_page(&self, page: &mut Buffer, at: usize, x: &Buffer, rows: Range<usize>) -> Result<()>;

    /// The rows `ids` of a table.
    fn embed(&self, table: &Matrix, ids: &[u32]) -> Result<Buffer>;

    /// `W x` for each of several matrices and every row of `x`.
    fn linears(&self, weights: &[&Matrix], x: &Buffer) -> Result<Vec<Buffer>>;

    fn mlp(&self, mlp: &Mlp, activation: Activation, x: &Buffer) -> Result<Buffer>;

    /// Normalises each piece of a row that is as long as `weight`: the whole row, or a head.
    fn rms_norm(&self, x: &Buffer, weight: &Matrix, epsilon: f32) -> Result<Buffer>;

    /// `x *= factor`
    fn scale(&self, x: &mut Buffer, factor: f32) -> Result<()>;

    /// `total += factor · x`
    fn add(&self, total: &mut Buffer, x: &Buffer, factor: f32) -> Result<()>;

    /// `x *= σ(gate)`
    fn gate(&self, x: &mut Buffer, gate: &Buffer) -> Result<()>;

    fn gelu(&self, x: &mut Buffer, kind: Gelu) -> Result<()> {
        let mut values = self.download(x)?;
        crate::math::gelu(&mut values, kind);
        self.upload(&values, x.width()).map(|values| *x = values)
    }

    /// Attention over depth: the sources' mean, weighted by the softmax of `projection · rms_norm(source)`.
    fn mix(&self, sources: &[&Buffer], norm: &Matrix, projection: &Matrix, epsilon: f32) -> Result<Buffer>;

    /// Turns the last values of each head by its row of a [`Rotation::table`](crate::Rotation::table).
    fn rotate(&self, x: &mut Buffer, head_width: usize, table: &Buffer, pairing: Pairing) -> Result<()>;

    fn route(&self, logits: &Buffer, router: Router, per_row: usize) -> Result<Routes>;

    /// Runs experts on their rows of `x`. `results` has a row for each choice, so the order of calls doesn't matter.
    fn experts(&self, experts: &[ExpertRows], activation: Activation, x: &Buffer, results: &mut Buffer) -> Result<()>;

    /// Each row's weighted sum of its experts' results.
    fn combine(&self, results: &Buffer, routes: &Routes) -> Result<Buffer>;

    /// A copy of these rows, in this order.
    fn gather(&self, x: &Buffer, rows: &[u32]) -> Result<Buffer> {
        let values = self.download(x)?;
        let row = |&row: &u32| &values[row as usize * x.width()..][..x.width()];
        self.upload(&Vec::from_iter(rows.iter().map(row)).concat(), x.width())
    }

    /// `total[rows[i]] += factors[i] · x[i]`, for each `i` in turn.
    fn scatter_add(&self, total: &mut Buffer, x: &Buffer, rows: &[u32], factors: &[f32]) -> Result<()> {
        let width = x.width();
        let mut sums = self.download(total)?;
        let terms = self.download(x)?;
        for ((&row, &factor), term) in rows.iter().zip(factors).zip(terms.chunks(width)) {
            crate::math::add_scaled(&mut sums[row as usize * width..][..width], term, factor);
        }
        self.upload(&sums, width).map(|sums| *total = sums)
    }

    /// Folds each head's key matrix into its query, which then meets cached latents as they are.
    fn absorb_keys(&self, expansion: &Matrix, heads: LatentHeads, queries: &Buffer) -> Result<Buffer>;

    /// Applies each head's value matrix to its mean of latents.
    fn expand_values(&self, expansion: &Matrix, heads: LatentHeads, latents: &Buffer) -> Result<Buffer>;

    fn attend(&self, queries: &Buffer, attention: &Attention) -> Result<Buffer>;

    /// Causal attention of one group of heads, with each row over the positions that it selects. A row that sees no more
    /// than it may select has the bits of [`attend`](Self::attend), and one with a NaN among its scores gives NaN.
    fn attend_sparse(&self, _queries: &Buffer, _attention: &Attention, _index: &Index) -> Result<Buffer> {
        Err(DeviceError("this device has no sparse attention".into()))
    }

    /// Runs KDA's recurrence over the rows, leaving `state` as it is. Returns the heads' outputs, and a record of each
    /// row's update for [`kda_replay`](Self::kda_replay).
    fn kda_scan(&self, kda: &Kda, inputs: &KdaInputs, state: &KdaState) -> Result<(Buffer, Buffer)>;

    /// Advances `state` over some rows of a scan, to the very bits that the scan had after them.
    fn kda_replay(&self, state: &mut KdaState, qkv: &[Buffer; 3], updates: &Buffer, rows: Range<usize>) -> Result<()>;
}

impl dyn Device + '_ {
    pub fn linear(&self, weights: &Matrix, x: &Buffer) -> Result<Buffer> {
        self.project([weights], x).map(|[y]| y)
    }

    /// [`linears`](Device::linears), for a fixed number of matrices.
    pub fn project<const N: usize>(&self, weights: [&Matrix; N], x: &Buffer) -> Result<[Buffer; N]> {
        let mut outputs = self.linears(&weights, x)?.into_iter();
        Ok(std::array::from_fn(|_| outputs.next().expect("one output per matrix")))
    }

    pub fn rows(&self, x: &Buffer, rows: Range<usize>) -> Result<Buffer> {
        self.cut(x, rows, 0..x.width())
    }

    pub fn columns(&self, x: &Buffer, columns: Range<usize>) -> Result<Buffer> {
        self.cut(x, 0..x.rows(), columns)
    }
}
