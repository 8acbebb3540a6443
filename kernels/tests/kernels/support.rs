use std::sync::{Arc, LazyLock};

use deltafin_kernels::cuda::{Cuda, Gpu};
use deltafin_kernels::{Buffer, Bytes, Cpu, Device, Format, Isa, Matrix};
use fastrand::Rng;

use crate::definition;

/// With `DELTAFIN_TEST_GPU` set, the first GPU is held to the processor in every test. It is opened twice.
static GPU: LazyLock<Option<Arc<Cuda>>> = LazyLock::new(|| {
    let gpu = std::env::var_os("DELTAFIN_TEST_GPU").map(|_| Gpu::find(0).unwrap())?;
    let mut cuda = Cuda::open(&gpu, None, 4 << 30, Cpu::new(None, None).unwrap()).unwrap();
    cuda.add_card(&gpu, None, 1 << 30).unwrap();
    Some(Arc::new(cuda))
});

pub struct Devices(Vec<(String, Arc<dyn Device>)>);

impl Devices {
    pub fn all() -> Self {
        assert!(!cfg!(target_arch = "aarch64") || Isa::available().any(|isa| isa == Isa::Neon));
        let cpu = |isa, threads| {
            (format!("{isa} on {threads} threads"), Arc::new(Cpu::new(Some(isa), Some(threads)).unwrap()) as _)
        };
        let cpus = Isa::available().flat_map(|isa| [cpu(isa, 1), cpu(isa, 3)]);
        Self(GPU.clone().map(|gpu| ("the GPU".into(), gpu as _)).into_iter().chain(cpus).collect())
    }

    /// The result, which must have the same bits on every device.
    pub fn agree(&self, compute: impl Fn(&dyn Device) -> Buffer) -> Vec<f32> {
        let results: Vec<_> = self.0.iter().map(|(_, device)| device.download(&compute(&**device)).unwrap()).collect();
        for ((name, _), result) in self.0.iter().zip(&results) {
            let (ours, scalar) = (bits(result), bits(&results[results.len() - 1]));
            assert!(
                ours == scalar,
                "{name}: at {:?} of {}",
                ours.iter().zip(&scalar).position(|(a, b)| a != b),
                ours.len()
            );
        }
        results[0].clone()
    }
}

pub fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

pub fn assert_close(ours: &[f32], real: &[f64]) {
    assert_eq!(ours.len(), real.len());
    let size = real.iter().fold(1e-3, |size: f64, value| size.max(value.abs()));
    for (&ours, real) in ours.iter().zip(real) {
        assert!((f64::from(ours) - real).abs() <= 1e-5 * size, "{ours} should be {real}");
    }
}

pub fn values(random: &mut Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| 2.0 * random.f32() - 1.0).collect()
}

pub fn f32_matrix(weights: &[f32], cols: usize) -> Matrix {
    Matrix::new(Format::F32, weights.len() / cols, cols, misaligned(bytemuck::cast_slice(weights)), Bytes::new())
}

/// Tensors lie anywhere in a shard.
fn misaligned(bytes: &[u8]) -> Bytes {
    Bytes::from([&[0], bytes].concat()).slice(1..)
}

/// A random matrix, and its weights as numbers.
pub fn matrix(random: &mut Rng, format: Format, rows: usize, cols: usize) -> (Matrix, Vec<f32>) {
    let mut weights = values(random, rows * cols);
    let (mut stored, mut scales) = (Vec::new(), Vec::new());
    match format {
        Format::F32 => return (f32_matrix(&weights, cols), weights),
        Format::Int8 | Format::Packed => unreachable!("it is made from BF16"),
        Format::Bf16 => {
            for weight in &mut weights {
                *weight = f32::from_bits(weight.to_bits() & 0xffff_0000);
                stored.extend(&weight.to_le_bytes()[2..]);
            }
        }
        Format::Mxfp4 => {
            stored.extend((0..rows * cols / 2).map(|_| random.u8(..)));
            // The first row is all subnormals, which nothing may flush to zero.
            scales.extend(
                (0..rows * cols / 32)
                    .map(|group| if group < cols / 32 { random.u8(0..2) } else { random.u8(120..126) }),
            );
            for (index, weight) in weights.iter_mut().enumerate() {
                let code = if index % 2 == 0 { stored[index / 2] % 16 } else { stored[index / 2] / 16 };
                *weight = definition::mxfp4(code, scales[index / 32]);
            }
        }
    }
    (Matrix::new(format, rows, cols, misaligned(&stored), scales.into()), weights)
}
