use std::sync::{Arc, LazyLock};

use deltafin_kernels::cuda::{Cuda, Gpu};
use deltafin_kernels::portable::{Adapter, Api, Portable};
use deltafin_kernels::{Buffer, Bytes, Cpu, Device, Format, Isa, Matrix, Subnormals};
use fastrand::Rng;

use crate::definition;

/// With `DELTAFIN_TEST_GPU` set, the first GPU is held to the processor in every test. It is opened twice.
static GPU: LazyLock<Option<Arc<Cuda>>> = LazyLock::new(|| {
    let gpu = std::env::var_os("DELTAFIN_TEST_GPU").map(|_| Gpu::find(0).unwrap())?;
    let mut cuda = Cuda::open(&gpu, None, 4 << 30, Cpu::new(None, None).unwrap()).unwrap();
    cuda.add_card(&gpu, None, 1 << 30).unwrap();
    Some(Arc::new(cuda))
});

/// With `DELTAFIN_TEST_PORTABLE` set, so is the first Metal or Vulkan device, among those that flush.
static PORTABLE: LazyLock<Option<Arc<Portable>>> = LazyLock::new(|| {
    let all = std::env::var_os("DELTAFIN_TEST_PORTABLE").map(|_| Adapter::all(Api::OWN).unwrap())?;
    Some(Arc::new(Portable::open(&all[0], 2 << 30, None, None).unwrap()))
});

type Named = (String, Arc<dyn Device>);

/// Those that keep subnormals, and those that flush them. The last of each is scalar code.
pub struct Devices([Vec<Named>; 2]);

impl Devices {
    pub fn all() -> Self {
        assert!(!cfg!(target_arch = "aarch64") || Isa::available().any(|isa| isa == Isa::Neon));
        let cpus = |mode| {
            let cpu = move |isa, threads| -> Named {
                let cpu = Cpu::with_subnormals(Some(isa), Some(threads), mode).unwrap();
                (format!("{isa} on {threads} threads, {mode:?}"), Arc::new(cpu))
            };
            Isa::available().flat_map(move |isa| [cpu(isa, 1), cpu(isa, 3)])
        };
        let keeping = GPU.clone().map(|gpu| ("CUDA".into(), gpu as _)).into_iter().chain(cpus(Subnormals::Keep));
        let portable = PORTABLE.clone().map(|gpu| (Api::OWN.name().into(), gpu as _));
        Self([keeping.collect(), portable.into_iter().chain(cpus(Subnormals::Flush).skip(1).step_by(2)).collect()])
    }

    /// The result with subnormals kept. In each mode it must have the same bits on every device.
    pub fn agree(&self, compute: impl Fn(&dyn Device) -> Buffer) -> Vec<f32> {
        let [kept, _] = self.0.each_ref().map(|devices| {
            let mut results =
                Vec::from_iter(devices.iter().map(|(_, device)| device.download(&compute(&**device)).unwrap()));
            let scalar = bits(&results[results.len() - 1]);
            for ((name, _), ours) in devices.iter().zip(results.iter().map(|result| bits(result))) {
                let first = ours.iter().zip(&scalar).position(|(a, b)| a != b);
                assert!(ours == scalar, "{name}: at {first:?} of {}", ours.len());
            }
            results.remove(0)
        });
        kept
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
