//! The operations on an NVIDIA card, with the processor's bits. Activations and state stay on the card, and an operation
//! returns once it has been queued, unless it hands values back.

mod attention;
mod bus;
mod compile;
mod driver;
mod latent;
mod mlps;
mod nvrtc;
mod operations;
mod products;
mod sparse;
mod weights;

use std::sync::Arc;
use std::time::Instant;

use bytemuck::Pod;

pub use crate::card::Rates;
use crate::card::{self, Card, Pace};
use crate::{Activation, Buffer, Cpu, DeviceError, ExpertRows, Matrix};
pub use compile::{Shelf, compile};
pub use driver::Gpu;
use driver::{Argument, Context, Memory, Stream};

type Result<T> = std::result::Result<T, DeviceError>;

const BLOCK_THREADS: usize = 256;
/// Values up to this many bytes go as kernels' arguments. A copy would wait behind the weights that are being uploaded.
const MOST_ARGUMENT_BYTES: usize = 128 << 10;

/// The most that operations take beyond their inputs and results, for a model of these `weights` in all, none of whose
/// matrices is larger than `largest`: uploads that wait, attention's sums by page, and one product's weights and panels.
pub fn scratch_bytes(weights: u64, largest: u64) -> u64 {
    let uploads = card::UPLOAD_AHEAD_BYTES + mlps::EXPERT_UPLOAD_BYTES;
    uploads.min(weights) + attention::PAGE_SUMS_BYTES as u64 + (3 * products::PANEL_BYTES as u64).min(6 * largest)
}

pub struct Cuda {
    card: Arc<Context>,
    cpu: Cpu,
    bus: bus::Bus,
    pace: Pace,
    helpers: Vec<Cuda>,
}

/// # Panics
/// If the buffer is another device's.
fn memory(buffer: &Buffer) -> &Memory {
    buffer.on_card.as_ref().expect("a buffer on the card").own()
}

fn address(buffer: &Buffer) -> u64 {
    memory(buffer).address
}

impl Cuda {
    /// No more than `budget` bytes are ever allocated.
    pub fn open(gpu: &Gpu, shelf: Option<Shelf>, budget: u64, cpu: Cpu) -> Result<Self> {
        Self::open_as(0, gpu, shelf, budget, cpu)
    }

    fn open_as(number: usize, gpu: &Gpu, shelf: Option<Shelf>, budget: u64, cpu: Cpu) -> Result<Self> {
        // SAFETY: the code was just compiled, or was kept under the hash of its source.
        let open = |code: &[u8]| unsafe { Context::open(gpu.clone(), number, code, budget) };
        let card = compile::with_kernels(gpu, shelf, open)?;
        Ok(Self { card, cpu, bus: bus::Bus::default(), pace: Pace::new(), helpers: Vec::new() })
    }

    /// A further card holds experts, and takes its share of those that must be uploaded.
    pub fn add_card(&mut self, gpu: &Gpu, shelf: Option<Shelf>, budget: u64) -> Result<()> {
        self.helpers.push(Self::open_as(self.helpers.len() + 1, gpu, shelf, budget, Cpu::new(None, Some(1))?)?);
        Ok(())
    }

    pub fn gpu(&self) -> &Gpu {
        &self.card.gpu
    }

    /// Waits for all that has been queued.
    pub fn finish(&self) -> Result<()> {
        self.card.finish()
    }

    /// The bytes a second that a copy within the card reads and writes.
    pub fn copy_speed(&self, bytes: usize) -> Result<f64> {
        let (from, to) = (self.card.allocate(bytes, Stream::Compute)?, self.card.allocate(bytes, Stream::Compute)?);
        self.card.clear(&from)?;
        (0..5).try_fold(0.0, |best: f64, _| {
            let start = self.finish().map(|()| Instant::now())?;
            (0..8).try_for_each(|_| self.card.copy(&to, 0, &from))?;
            self.finish().map(|()| best.max(16.0 * bytes as f64 / start.elapsed().as_secs_f64()))
        })
    }

    /// Measured when first needed. Ask before any work, as a busy machine measures badly.
    pub fn rates(&self) -> Result<Rates> {
        card::rates(self)
    }

    fn list<T: Pod>(&self, values: &[T]) -> Result<Memory> {
        let memory = self.allocate(size_of_val(values), Stream::Compute)?;
        self.put(&memory, 0, bytemuck::cast_slice(values))?;
        Ok(memory)
    }

    /// Writes from byte `at` on, in the kernels' order.
    fn put(&self, memory: &Memory, at: usize, words: &[u32]) -> Result<()> {
        assert!(at + size_of_val(words) <= memory.bytes);
        if size_of_val(words) > MOST_ARGUMENT_BYTES {
            // SAFETY: only weights are ever pinned.
            return unsafe { self.card.write(memory, at, bytemuck::cast_slice(words), Stream::Compute) };
        }
        let mut argument = [[0u32; 64]; 15];
        let mut to = memory.address + at as u64;
        for some in words.chunks(64 * 15) {
            argument.as_flattened_mut()[..some.len()].copy_from_slice(some);
            let kernel = if some.len() <= 64 { "put_64" } else { "put_960" };
            // SAFETY: the range was checked, and either kernel takes the start of the argument.
            unsafe { self.for_each(kernel, some.len(), &[&to, &argument]) }?;
            to += size_of_val(some) as u64;
        }
        Ok(())
    }

    /// A buffer's address, once no clone shares it.
    fn writable(&self, buffer: &mut Buffer) -> Result<u64> {
        if buffer.on_card.as_ref().is_some_and(|memory| Arc::strong_count(memory) > 1) {
            let own = self.blank(buffer.rows(), buffer.width())?;
            self.card.copy(memory(&own), 0, memory(buffer))?;
            *buffer = own;
        }
        Ok(address(buffer))
    }

    /// Launches a kernel with `count` threads, whose first argument is that count.
    ///
    /// # Safety
    /// As for [`Context::launch`].
    unsafe fn for_each(&self, kernel: &str, count: usize, arguments: &[&dyn Argument]) -> Result<()> {
        // SAFETY: the caller's duty.
        unsafe {
            self.card.launch(
                kernel,
                [count.div_ceil(BLOCK_THREADS), 1, 1],
                BLOCK_THREADS,
                &[&[&count as _], arguments].concat(),
            )
        }
    }
}

impl Card for Cuda {
    const PRODUCT_SCRATCH: u64 = products::PANEL_BYTES as u64;

    fn processor(&self) -> &Cpu {
        &self.cpu
    }

    fn pace(&self) -> &Pace {
        &self.pace
    }

    fn helpers(&self) -> &[Self] {
        &self.helpers
    }

    fn room(&self) -> u64 {
        self.card.room()
    }

    fn bytes_to_upload(&self, matrix: &Matrix) -> u64 {
        self.bus.bytes_to_upload(matrix)
    }

    fn carry(&self, matrices: &[&Matrix]) -> Result<()> {
        matrices.iter().try_for_each(|matrix| self.on_card(&[matrix]).map(drop))?;
        self.finish()
    }

    fn blank(&self, rows: usize, width: usize) -> Result<Buffer> {
        Ok(Buffer::sharing(Arc::new(self.allocate(4 * rows * width, Stream::Compute)?), rows, width))
    }

    fn project_on_card(&self, weights: &[&Matrix], x: &Buffer) -> Result<Vec<Buffer>> {
        self.products(weights, x)
    }

    fn experts_on_card(
        &self,
        experts: &[&ExpertRows],
        activation: Activation,
        x: &Buffer,
        results: &mut Buffer,
    ) -> Result<()> {
        self.mlps(experts, activation, x, results)
    }

    fn put_rows(&self, buffer: &mut Buffer, rows: &[usize], values: &[f32]) -> Result<()> {
        self.writable(buffer)?;
        let mut rows = rows.iter().zip(values.chunks(buffer.width()));
        rows.try_for_each(|(row, values)| {
            self.put(memory(buffer), row * size_of_val(values), bytemuck::cast_slice(values))
        })
    }
}

impl Drop for Cuda {
    /// Uploads may still be reading their sources.
    fn drop(&mut self) {
        self.finish().ok();
    }
}
