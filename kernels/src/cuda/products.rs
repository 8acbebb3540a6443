//! Products on the card.

use bytemuck::{Pod, Zeroable};

use super::driver::Stream;
use super::weights::MatrixArgs;
use super::{Cuda, Result, address};
use crate::card::Card;
use crate::{Buffer, Matrix};

/// In the order of [`Format`](crate::Format).
const FORMATS: [&str; 5] = ["F32", "BF16", "MXFP4", "INT8", "PACKED"];
const JOBS_A_LAUNCH: usize = 48;
/// From here on it pays to widen both sides into panels.
const PANEL_TOKENS: u32 = 48;
const PANELS_A_LAUNCH: usize = 16;
pub const PANEL_BYTES: usize = 352 << 20;
/// Tokens whose panel, or whose hidden values in an MLP, are held at once.
pub const TOKEN_BLOCK: usize = 2048;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ProductArgs {
    pub w: MatrixArgs,
    pub x: u64,
    pub out: u64,
    pub choices: u64,
    pub tokens: u32,
    pub gather: u32,
    pub scatter: u32,
    pub out_width: u32,
}

/// Some rows and tokens of a product, and their panels.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct PanelArgs {
    pub job: ProductArgs,
    pub weights: u64,
    pub tokens: u64,
    pub first_row: u32,
    pub first_token: u32,
    pub row_width: u32,
    pub token_width: u32,
    pub depth: u32,
    pub unused: u32,
}

#[derive(Clone, Copy)]
pub enum PanelStage {
    Weights,
    Tokens,
    Product,
}

/// A panel has 16 lanes of this many values for each row.
pub fn panel_depth(cols: usize) -> usize {
    cols.div_ceil(16).next_multiple_of(8)
}

impl PanelArgs {
    /// Their panels are still to be allocated.
    fn blocks_of(job: ProductArgs) -> Vec<Self> {
        let (rows, tokens) = (job.w.rows as usize, job.tokens as usize);
        let depth = panel_depth(job.w.cols as usize);
        let most_rows = (PANEL_BYTES / (64 * depth) / 128).clamp(1, 8192) * 128;
        let row_block = rows.div_ceil(rows.div_ceil(most_rows)).next_multiple_of(128);
        let mut blocks = Vec::new();
        for first_row in (0..rows).step_by(row_block) {
            blocks.extend((0..tokens).step_by(TOKEN_BLOCK).map(|first_token| Self {
                job,
                first_row: first_row as u32,
                first_token: first_token as u32,
                row_width: (rows - first_row).min(row_block).next_multiple_of(128) as u32,
                token_width: (tokens - first_token).min(TOKEN_BLOCK).next_multiple_of(64) as u32,
                depth: depth as u32,
                ..Self::zeroed()
            }));
        }
        blocks
    }

    fn bytes(&self) -> usize {
        64 * self.depth as usize * (self.row_width + self.token_width) as usize
    }
}

impl ProductArgs {
    pub fn new(w: MatrixArgs, x: u64, out: u64, tokens: usize) -> Self {
        Self { w, x, out, choices: 0, tokens: tokens as u32, gather: 0, scatter: 0, out_width: w.rows }
    }

    fn kernel(&self) -> FewKernel {
        let format = FORMATS[self.w.format as usize];
        match (format, self.tokens) {
            ("MXFP4", 1) if self.w.cols.is_multiple_of(512) => FewKernel::Mxfp4,
            _ if self.w.cols.is_multiple_of(32) => {
                FewKernel::Tiled { format, tile: self.tokens.next_power_of_two().min(8) as usize }
            }
            _ => FewKernel::Any,
        }
    }
}

/// The kernels for a few tokens.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum FewKernel {
    Mxfp4,
    Tiled { format: &'static str, tile: usize },
    Any,
}

impl Cuda {
    /// # Safety
    /// Each job's inputs, choices and outputs must lie in live memory.
    pub(super) unsafe fn multiply(&self, mut jobs: Vec<ProductArgs>) -> Result<()> {
        // SAFETY: the caller's duty.
        unsafe { self.multiply_panels(jobs.extract_if(.., |job| job.tokens >= PANEL_TOKENS)) }?;
        jobs.sort_by_key(ProductArgs::kernel);
        for some in jobs.chunk_by(|a, b| a.kernel() == b.kernel()).flat_map(|alike| alike.chunks(JOBS_A_LAUNCH)) {
            // SAFETY: the caller's duty.
            unsafe { self.launch_few(some) }?;
        }
        Ok(())
    }

    /// # Safety
    /// As for `multiply`, and the jobs must all have one kernel.
    unsafe fn launch_few(&self, jobs: &[ProductArgs]) -> Result<()> {
        let mut batch = [[ProductArgs::zeroed(); 16]; JOBS_A_LAUNCH / 16];
        batch.as_flattened_mut()[..jobs.len()].copy_from_slice(jobs);
        let most = |size: fn(&ProductArgs) -> u32| jobs.iter().map(size).max().unwrap_or(0) as usize;
        let rows = most(|job| job.w.rows);
        let tokens = most(|job| job.tokens);
        let grid = |blocks: usize| [blocks, jobs.len(), 1];
        // SAFETY: the caller's duty; blocks beyond a job's rows or tokens do nothing.
        unsafe {
            match jobs[0].kernel() {
                FewKernel::Mxfp4 => self.card.launch("product_mxfp4", grid(rows.div_ceil(64)), 128, &[&batch]),
                FewKernel::Tiled { format, tile } => {
                    let shares_rows = matches!((format, tile), ("MXFP4", _) | (_, 8) | ("F32" | "BF16" | "INT8", 4));
                    let shared_rows = if shares_rows { 2 } else { 1 };
                    let token_blocks = tokens.div_ceil(tile);
                    let blocks = rows.div_ceil(16 * shared_rows) * token_blocks;
                    let kernel = format!("product_{format}_{tile}x{shared_rows}");
                    self.card.launch(&kernel, grid(blocks), 64, &[&batch, &token_blocks])
                }
                FewKernel::Any => self.card.launch("product_any", grid((rows * tokens).div_ceil(16)), 256, &[&batch]),
            }
        }
    }

    /// Small products share their launches, since each alone would leave most of the card idle.
    ///
    /// # Safety
    /// As for `multiply`.
    unsafe fn multiply_panels(&self, jobs: impl Iterator<Item = ProductArgs>) -> Result<()> {
        let most_bytes = (2 * PANEL_BYTES).min(self.card.room() as usize);
        let mut blocks = jobs.flat_map(PanelArgs::blocks_of).peekable();
        while let Some(first) = blocks.next() {
            let mut group = vec![first];
            let mut bytes = first.bytes();
            while let Some(next) =
                blocks.next_if(|next| group.len() < PANELS_A_LAUNCH && bytes + next.bytes() <= most_bytes)
            {
                bytes += next.bytes();
                group.push(next);
            }
            let mut panels = Vec::new();
            for block in &mut group {
                for (address, width) in [(&mut block.weights, block.row_width), (&mut block.tokens, block.token_width)]
                {
                    let panel = self.allocate(64 * block.depth as usize * width as usize, Stream::Compute)?;
                    *address = panel.address;
                    panels.push(panel);
                }
            }
            for stage in [PanelStage::Weights, PanelStage::Tokens, PanelStage::Product] {
                // SAFETY: each panel has the size of its block, and the rest is the caller's duty.
                unsafe { self.launch_panels(stage, &group) }?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// What the stage reads and writes of each block must lie in live memory.
    pub(super) unsafe fn launch_panels(&self, stage: PanelStage, group: &[PanelArgs]) -> Result<()> {
        let most = |size: fn(&PanelArgs) -> u32| group.iter().map(size).max().unwrap_or(0) as usize;
        let [depth, rows, tokens] = [most(|of| of.depth), most(|of| of.row_width), most(|of| of.token_width)];
        let (kernel, [x, y], threads) = match stage {
            PanelStage::Weights => ("panel_of_weights", [depth / 2, rows / 64], 256),
            PanelStage::Tokens => ("panel_of_tokens", [depth / 2, tokens / 64], 256),
            PanelStage::Product => ("product_of_panels", [tokens / 64, rows / 128], 128),
        };
        let mut all = [PanelArgs::zeroed(); PANELS_A_LAUNCH];
        all[..group.len()].copy_from_slice(group);
        // SAFETY: the caller's duty; blocks of threads beyond a panel do nothing.
        unsafe { self.card.launch(kernel, [x, y, group.len()], threads, &[&all]) }
    }

    pub(super) fn products(&self, weights: &[&Matrix], x: &Buffer) -> Result<Vec<Buffer>> {
        let outputs = weights.iter().map(|matrix| self.blank(x.rows(), matrix.rows())).collect::<Result<Vec<_>>>()?;
        // Those that are uploaded go one by one, so that each is multiplied while the next is copied.
        let at_once = if weights.iter().all(|matrix| matrix.is_on_card()) { weights.len().max(1) } else { 1 };
        for (weights, outputs) in weights.chunks(at_once).zip(outputs.chunks(at_once)) {
            let weights = self.on_card(weights)?;
            let job =
                |(matrix, output)| ProductArgs::new(MatrixArgs::of(matrix), address(x), address(output), x.rows());
            // SAFETY: the caller checked the widths, and each output was made for its matrix.
            unsafe { self.multiply(weights.iter().zip(outputs).map(job).collect()) }?;
        }
        Ok(outputs)
    }
}
