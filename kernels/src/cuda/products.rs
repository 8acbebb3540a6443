//! Projections and MLPs, dense and routed.

use bytemuck::{Pod, Zeroable};

use super::driver::Stream;
use super::weights::MatrixArgs;
use super::{Cuda, Result, address};
use crate::{Activation, Buffer, Device, ExpertRows, Matrix, Mlp};

/// In the order of [`Format`](crate::Format).
const FORMATS: [&str; 5] = ["F32", "BF16", "MXFP4", "INT8", "PACKED"];
const JOBS_A_LAUNCH: usize = 48;
/// From here on it pays to widen both sides into panels.
const PANEL_TOKENS: u32 = 48;
pub const EXPERT_UPLOAD_BYTES: u64 = 64 << 20;
pub const PANEL_BYTES: usize = 352 << 20;
/// Tokens whose panel, or whose hidden values in an MLP, are held at once.
const TOKEN_BLOCK: usize = 1024;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ProductArgs {
    w: MatrixArgs,
    x: u64,
    out: u64,
    choices: u64,
    tokens: u32,
    gather: u32,
    scatter: u32,
    out_width: u32,
}

impl ProductArgs {
    fn new(matrix: &Matrix, x: u64, out: u64, tokens: usize) -> Self {
        Self {
            w: MatrixArgs::of(matrix),
            x,
            out,
            choices: 0,
            tokens: tokens as u32,
            gather: 0,
            scatter: 0,
            out_width: matrix.rows() as u32,
        }
    }

    /// The format and the tokens of its kernel for a few tokens, unless its rows aren't whole steps.
    fn few(&self) -> Option<(usize, usize)> {
        self.w
            .cols
            .is_multiple_of(32)
            .then(|| (self.w.format as usize, self.tokens.next_power_of_two().min(8) as usize))
    }
}

impl Cuda {
    /// # Safety
    /// Each job's inputs, choices and outputs must lie in live memory.
    unsafe fn multiply(&self, mut jobs: Vec<ProductArgs>) -> Result<()> {
        for job in jobs.extract_if(.., |job| job.tokens >= PANEL_TOKENS) {
            // SAFETY: the caller's duty.
            unsafe { self.multiply_panels(job) }?;
        }
        jobs.sort_by_key(ProductArgs::few);
        for some in jobs.chunk_by(|a, b| a.few() == b.few()).flat_map(|alike| alike.chunks(JOBS_A_LAUNCH)) {
            let mut batch = [[ProductArgs::zeroed(); 16]; JOBS_A_LAUNCH / 16];
            batch.as_flattened_mut()[..some.len()].copy_from_slice(some);
            let (rows, tokens) = some
                .iter()
                .fold((0, 0), |(rows, tokens), job| (rows.max(job.w.rows as usize), tokens.max(job.tokens as usize)));
            // SAFETY: the caller's duty; blocks beyond a job's rows or tokens do nothing.
            unsafe {
                match some[0].few() {
                    Some((format, tile)) => {
                        let shared_rows = if matches!(
                            (FORMATS[format], tile),
                            ("MXFP4", _) | (_, 8) | ("F32" | "BF16" | "INT8", 4)
                        ) {
                            2
                        } else {
                            1
                        };
                        let (kernel, token_blocks) =
                            (format!("product_{}_{tile}x{shared_rows}", FORMATS[format]), tokens.div_ceil(tile));
                        self.card.launch(
                            &kernel,
                            [rows.div_ceil(16 * shared_rows) * token_blocks, some.len(), 1],
                            64,
                            &[&batch, &token_blocks],
                        )
                    }
                    None => {
                        self.card.launch("product_any", [(rows * tokens).div_ceil(16), some.len(), 1], 256, &[&batch])
                    }
                }
            }?;
        }
        Ok(())
    }

    /// # Safety
    /// As for `multiply`.
    unsafe fn multiply_panels(&self, job: ProductArgs) -> Result<()> {
        let (rows, tokens, depth) =
            (job.w.rows as usize, job.tokens as usize, (job.w.cols as usize).div_ceil(16).next_multiple_of(8));
        let panel = |width: usize| self.card.allocate(64 * depth * width, Stream::Compute);
        let most_rows = (PANEL_BYTES / (64 * depth) / 128).clamp(1, 8192) * 128;
        let row_block = rows.div_ceil(rows.div_ceil(most_rows)).next_multiple_of(128);
        for first_row in (0..rows).step_by(row_block) {
            let row_width = (rows - first_row).min(row_block).next_multiple_of(128);
            let weights = panel(row_width)?;
            // SAFETY: the panel has the size that the grid covers.
            unsafe {
                self.card.launch(
                    "panel_of_weights",
                    [depth / 2, row_width / 64, 1],
                    256,
                    &[&job.w, &first_row, &weights.address, &row_width, &depth],
                )
            }?;
            for first_token in (0..tokens).step_by(TOKEN_BLOCK) {
                let token_width = (tokens - first_token).min(TOKEN_BLOCK).next_multiple_of(64);
                let inputs = panel(token_width)?;
                // SAFETY: as above, and the caller's duty.
                unsafe {
                    self.card.launch(
                        "panel_of_tokens",
                        [depth / 2, token_width / 64, 1],
                        256,
                        &[&job, &first_token, &inputs.address, &token_width, &depth],
                    )?;
                    let grid = [token_width / 64, row_width / 128, 1];
                    self.card.launch(
                        "product_of_panels",
                        grid,
                        128,
                        &[
                            &job,
                            &first_row,
                            &first_token,
                            &weights.address,
                            &row_width,
                            &inputs.address,
                            &token_width,
                            &depth,
                        ],
                    )?;
                }
            }
        }
        Ok(())
    }

    pub(super) fn project(&self, weights: &[&Matrix], x: &Buffer) -> Result<Vec<Buffer>> {
        assert!(weights.iter().all(|matrix| matrix.cols() == x.width()));
        if self.suits_processor(weights, x.rows())? {
            return self
                .cpu
                .linears(weights, &self.to_host(x)?)?
                .iter()
                .map(|output| self.upload(output.values(), output.width()))
                .collect();
        }
        let outputs = weights.iter().map(|matrix| self.blank(x.rows(), matrix.rows())).collect::<Result<Vec<_>>>()?;
        // Those that are uploaded go one by one, so that each is multiplied while the next is copied.
        let at_once = if weights.iter().all(|matrix| matrix.is_on_card()) { weights.len() } else { 1 };
        for (weights, outputs) in weights.chunks(at_once).zip(outputs.chunks(at_once)) {
            let weights = self.on_card(weights)?;
            let jobs = weights
                .iter()
                .zip(outputs)
                .map(|(matrix, output)| ProductArgs::new(matrix, address(x), address(output), x.rows()));
            // SAFETY: the widths were checked, and each output was made for its matrix.
            unsafe { self.multiply(jobs.collect()) }?;
        }
        Ok(outputs)
    }

    pub(super) fn dense(&self, mlp: &Mlp, activation: Activation, x: &Buffer) -> Result<Buffer> {
        if self.suits_processor(&[&mlp.gate, &mlp.up, &mlp.down], x.rows())? {
            let output = self.cpu.mlp(mlp, activation, &self.to_host(x)?)?;
            return self.upload(output.values(), output.width());
        }
        let (mut results, choices) = (self.blank(x.rows(), mlp.down.rows())?, Vec::from_iter(0..x.rows()));
        self.together(&[&ExpertRows { mlp: mlp.clone(), choices: &choices }], activation, x, &mut results)
            .map(|()| results)
    }

    /// Those on the card go first and together. The others go a few at a time, each few computed while the next are copied.
    pub(super) fn routed(
        &self,
        experts: &[ExpertRows],
        activation: Activation,
        x: &Buffer,
        results: &mut Buffer,
    ) -> Result<()> {
        let (near, far): (Vec<_>, Vec<_>) = experts.iter().partition(|expert| expert.mlp.gate.is_on_card());
        let at_once = far.first().map_or(1, |expert| EXPERT_UPLOAD_BYTES.div_ceil(3 * expert.mlp.gate.bytes().max(1)));
        [&near[..]]
            .into_iter()
            .chain(far.chunks(at_once as usize))
            .try_for_each(|some| self.together(some, activation, x, results))
    }

    fn together(
        &self,
        experts: &[&ExpertRows],
        activation: Activation,
        x: &Buffer,
        results: &mut Buffer,
    ) -> Result<()> {
        let Some(inner) = experts.first().map(|expert| expert.mlp.gate.rows()) else { return Ok(()) };
        let shape = |matrix: &Matrix| (matrix.rows(), matrix.cols());
        for ExpertRows { mlp, choices } in experts {
            assert_eq!(
                [&mlp.gate, &mlp.up, &mlp.down].map(shape),
                [(inner, x.width()), (inner, x.width()), (results.width(), inner)]
            );
            assert!(results.rows().is_multiple_of(x.rows()) && choices.iter().all(|&choice| choice < results.rows()));
        }
        let matrices = self.on_card(&Vec::from_iter(
            experts.iter().flat_map(|ExpertRows { mlp, .. }| [&mlp.gate, &mlp.up, &mlp.down]),
        ))?;
        let (per_row, out) = ((results.rows() / x.rows()) as u32, self.writable(results)?);
        let (is_situ, caps) = match activation {
            Activation::Silu => (0usize, [0.0f32; 2]),
            Activation::Situ { gate_cap, up_cap } => (1, [gate_cap, up_cap]),
        };

        let mut pieces = experts
            .iter()
            .zip(matrices.chunks(3))
            .flat_map(|(expert, mlp)| expert.choices.chunks(TOKEN_BLOCK).map(move |some| (mlp, some)))
            .peekable();
        while pieces.peek().is_some() {
            let (mut batch, mut choices) = (Vec::new(), Vec::new());
            while let Some((mlp, some)) = pieces.next_if(|(_, some)| choices.len() + some.len() <= TOKEN_BLOCK) {
                batch.push((mlp, choices.len() as u64, some.len()));
                choices.extend(some.iter().map(|&choice| choice as u32));
            }
            let (list, gates, ups) =
                (self.list(&choices)?, self.blank(choices.len(), inner)?, self.blank(choices.len(), inner)?);
            let (mut inward, mut outward) = (Vec::new(), Vec::new());
            for (mlp, first, tokens) in batch {
                let (choices, hidden) =
                    (list.address + 4 * first, [&gates, &ups].map(|values| address(values) + 4 * first * inner as u64));
                inward.extend([0, 1].map(|part| ProductArgs {
                    choices,
                    gather: per_row,
                    ..ProductArgs::new(&mlp[part], address(x), hidden[part], tokens)
                }));
                outward.push(ProductArgs { choices, scatter: 1, ..ProductArgs::new(&mlp[2], hidden[0], out, tokens) });
            }
            // SAFETY: the shapes and the choices were checked, and each token has a row of both hidden buffers.
            unsafe {
                self.multiply(inward)?;
                self.for_each(
                    "activate",
                    choices.len() * inner,
                    &[&address(&gates), &address(&ups), &is_situ, &caps[0], &caps[1]],
                )?;
                self.multiply(outward)?;
            }
        }
        Ok(())
    }
}
