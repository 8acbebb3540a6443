//! Every operation of a device, on ragged shapes and in every format, held to scalar code.

use std::sync::Arc;

use bytes::Bytes;
use fastrand::Rng;

use crate::matrix::FORMATS;
use crate::{
    Activation, Attention, Buffer, Cpu, Device, DeviceError, ExpertRows, Format, Gelu, Index, Isa, Kda, KdaInputs,
    KdaState, LatentHeads, Matrix, Mlp, PAGE_ROWS, Pairing, Routes, Subnormals,
};

type Result<T> = std::result::Result<T, DeviceError>;

/// The first result that is not the scalar code's, in words. `subnormals` is the device's mode.
pub fn check_operations(device: &dyn Device, subnormals: Subnormals) -> Result<Option<String>> {
    type Trial = fn(&mut Maker) -> Result<Vec<Buffer>>;
    let trials: [(&str, Trial); 8] = [
        ("products", |maker| maker.products()),
        ("experts", |maker| maker.experts()),
        ("MXFP4 experts", |maker| [288, 512].into_iter().map(|width| maker.mxfp4_experts(width)).collect()),
        ("norms and mixtures", |maker| maker.rows()),
        ("attention", |maker| maker.attention()),
        ("sparse attention", |maker| maker.sparse_attention()),
        ("KDA", |maker| maker.kda(19)),
        ("KDA at K3's size", |maker| maker.kda(128)),
    ];
    let scalar = Cpu::with_subnormals(Some(Isa::Scalar), Some(1), subnormals)?;
    for (name, trial) in trials {
        let results = |device: &dyn Device| -> Result<Vec<Vec<f32>>> {
            let buffers = trial(&mut Maker { device, random: Rng::with_seed(1) })?;
            buffers.iter().map(|result| device.download(result)).collect()
        };
        for (number, (theirs, ours)) in results(device)?.into_iter().zip(results(&scalar)?).enumerate() {
            if let Some((theirs, ours)) = theirs.into_iter().zip(ours).find(|&(a, b)| !subnormals.are_alike(a, b)) {
                return Ok(Some(format!("{name}, trial {number}: {theirs:e}, not {ours:e}")));
            }
        }
    }
    Ok(None)
}

/// Operands that are the same for every device.
struct Maker<'a> {
    device: &'a dyn Device,
    random: Rng,
}

impl Maker<'_> {
    fn values(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| 2.0 * self.random.f32() - 1.0).collect()
    }

    fn buffer(&mut self, rows: usize, width: usize) -> Result<Buffer> {
        self.device.upload(&self.values(rows * width), width)
    }

    /// Row `r` of MXFP4 has scale `r`, modulo 255.
    fn matrix(&mut self, format: Format, rows: usize, cols: usize) -> Result<Matrix> {
        let weights = self.values(rows * cols);
        let values: Bytes = match format {
            Format::F32 => weights.iter().flat_map(|weight| weight.to_le_bytes()).collect(),
            Format::Mxfp4 | Format::Int8 => (0..rows * format.bytes(cols)).map(|_| self.random.u8(..)).collect(),
            Format::Bf16 | Format::Packed => {
                // A zero makes its step escape.
                let bits =
                    |(at, weight): (usize, &f32)| if at % 2003 == 7 { 0 } else { (weight.to_bits() >> 16) as u16 };
                weights.iter().enumerate().map(bits).flat_map(u16::to_le_bytes).collect()
            }
        };
        let scales = match format {
            Format::Mxfp4 => (0..rows * cols / 32).map(|group| (group / (cols / 32) % 255) as u8).collect(),
            Format::Int8 => self.values(rows).iter().flat_map(|scale| scale.to_le_bytes()).collect(),
            _ => Bytes::new(),
        };
        let matrix = match format {
            Format::Packed => {
                self.device.pack(&Matrix::new(Format::Bf16, rows, cols, values, scales)).expect("even weights")
            }
            _ => Matrix::new(format, rows, cols, values, scales),
        };
        self.device.settle(matrix, true)
    }

    fn moderate_mxfp4(&mut self, rows: usize, cols: usize) -> Result<Matrix> {
        let values = (0..rows * cols / 2).map(|_| self.random.u8(..)).collect();
        let scales = (0..rows * cols / 32).map(|_| self.random.u8(118..126)).collect();
        self.device.settle(Matrix::new(Format::Mxfp4, rows, cols, values, scales), true)
    }

    fn products(&mut self) -> Result<Vec<Buffer>> {
        let mut results = Vec::new();
        let ragged = [Format::F32, Format::Bf16, Format::Int8].map(|format| (format, 21, 37));
        for (format, rows, cols) in FORMATS.map(|format| (format, 259, 160)).into_iter().chain(ragged) {
            let matrix = self.matrix(format, rows, cols)?;
            for tokens in [1, 6, 35, 131] {
                results.push(self.device.linear(&matrix, &self.buffer(tokens, cols)?)?);
            }
            results.push(self.device.embed(&matrix, &[20, 0, 1])?);
        }
        Ok(results)
    }

    fn experts(&mut self) -> Result<Vec<Buffer>> {
        let (device, x) = (self.device, self.buffer(3, 48)?);
        let mut results = device.zeros(6, 48)?;
        let situ = Activation::Situ { gate_cap: 4.0, up_cap: 25.0 };
        for (activation, choices) in [(Activation::Silu, &[0, 5][..]), (situ, &[1, 2, 4])] {
            let [gate, up] = [self.matrix(Format::Bf16, 21, 48)?, self.matrix(Format::F32, 21, 48)?];
            let mlp = Mlp { gate, up, down: self.matrix(Format::Bf16, 48, 21)? };
            device.experts(&[ExpertRows { mlp, choices }], activation, &x, &mut results)?;
        }
        let mut totals =
            device.combine(&results, &Routes { per_row: 2, experts: vec![0; 6], weights: self.values(6) })?;
        device.scatter_add(&mut totals, &results, &[2, 0, 2, 2], &self.values(4))?;
        Ok(vec![results, totals])
    }

    /// More experts than one kernel takes, and rows longer than it loads at once.
    fn mxfp4_experts(&mut self, width: usize) -> Result<Buffer> {
        let (device, x) = (self.device, self.buffer(2, width)?);
        let mut mlps = Vec::new();
        for _ in 0..9 {
            let [gate, up] = [self.moderate_mxfp4(32, width)?, self.moderate_mxfp4(32, width)?];
            mlps.push(Mlp { gate, up, down: self.matrix(Format::Mxfp4, width, 32)? });
        }
        let choices = Vec::from_iter(0..18);
        let experts = mlps.into_iter().zip(choices.chunks(2)).map(|(mlp, choices)| ExpertRows { mlp, choices });
        let mut results = device.zeros(choices.len(), width)?;
        device.experts(&Vec::from_iter(experts), Activation::Silu, &x, &mut results)?;
        Ok(results)
    }

    fn rows(&mut self) -> Result<Vec<Buffer>> {
        let device = self.device;
        let sources = (0..10).map(|_| self.buffer(3, 74)).collect::<Result<Vec<_>>>()?;
        let [norm, projection] = [self.matrix(Format::Bf16, 1, 74)?, self.matrix(Format::F32, 1, 74)?];
        let mixed = device.mix(&Vec::from_iter(&sources), &norm, &projection, 1e-5)?;
        let mut x = device.rms_norm(&sources[0], &self.matrix(Format::Bf16, 1, 37)?, 1e-5)?;
        device.gate(&mut x, &sources[1])?;
        device.add(&mut x, &sources[2], 0.3)?;
        device.scale(&mut x, 1.7)?;
        device.gelu(&mut x, Gelu::Tanh)?;
        device.add(&mut x, &sources[3], 2.0)?;
        device.gelu(&mut x, Gelu::Exact)?;
        device.rotate(&mut x, 37, &self.buffer(3, 10)?, Pairing::Halves)?;
        Ok(vec![mixed, device.join(&[&x, &device.columns(&x, 3..9)?], 2)?])
    }

    fn attention(&mut self) -> Result<Vec<Buffer>> {
        let (device, heads) = (self.device, LatentHeads { count: 6, plain: 5, shared: 3, value: 7 });
        let (expansion, cache) = (self.matrix(Format::Bf16, 72, 18)?, self.buffer(260, 2 * 22)?);
        let mut pages = Vec::new();
        for rows in [0..PAGE_ROWS, PAGE_ROWS..260] {
            let mut page = device.zeros(2 * PAGE_ROWS, 22)?;
            device.write_page(&mut page, 0, &cache, rows)?;
            pages.push(Arc::new(page));
        }
        let queries = device.absorb_keys(&expansion, heads, &self.buffer(7, 48)?)?;
        let attention = Attention { pages: &pages, len: 260, key: 1..22, value: 3..21, scale: 0.7, causal: true };
        Ok(vec![device.expand_values(&expansion, heads, &device.attend(&queries, &attention)?)?])
    }

    fn sparse_attention(&mut self) -> Result<Vec<Buffer>> {
        let pages = [Arc::new(self.buffer(PAGE_ROWS, 15)?), Arc::new(self.buffer(PAGE_ROWS, 15)?)];
        let attention = Attention { pages: &pages, len: 300, key: 0..9, value: 0..7, scale: 0.7, causal: true };
        let [queries, index_queries, weights] = [self.buffer(2, 18)?, self.buffer(2, 18)?, self.buffer(2, 3)?];
        Ok(vec![self.device.attend_sparse(&queries, &attention, &Index::new(&index_queries, &weights, 9..15, 40))?])
    }

    fn kda(&mut self, dim: usize) -> Result<Vec<Buffer>> {
        let width = 2 * dim;
        let taps = self.matrix(Format::Bf16, width, 4)?;
        let [decay_bias, log_rate] = &[self.matrix(Format::F32, 1, width)?, self.matrix(Format::F32, 1, 2)?];
        let kda = Kda { convolutions: [&taps; 3], decay_bias, log_rate, decay_floor: -5.0 };
        let history = [self.buffer(3, width)?, self.buffer(3, width)?, self.buffer(3, width)?];
        let mut state = KdaState { history, memory: self.buffer(width, dim)? };
        let qkv = &[self.buffer(5, width)?, self.buffer(5, width)?, self.buffer(5, width)?];
        let inputs = KdaInputs { qkv, decay: &self.buffer(5, width)?, strength: &self.buffer(5, 2)? };
        let (outputs, updates) = self.device.kda_scan(&kda, &inputs, &state)?;
        self.device.kda_replay(&mut state, qkv, &updates, 0..2)?;
        Ok([outputs, state.memory].into_iter().chain(state.history).collect())
    }
}
