//! The operations on an NVIDIA card, with the processor's bits. Activations and state stay on the card, and an operation
//! returns once it has been queued, unless it hands values back.

mod attention;
mod compile;
mod driver;
mod operations;
mod products;
mod weights;

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use bytemuck::Pod;

use crate::{Buffer, Cpu, DeviceError};
pub use compile::{Shelf, compile};
pub use driver::Gpu;
pub(crate) use driver::Memory;
use driver::{Argument, Context, Stream};
pub use weights::Rates;

type Result<T> = std::result::Result<T, DeviceError>;

const BLOCK_THREADS: usize = 256;

/// The most that operations take beyond their inputs and results, for a model of these `weights` in all, none of whose
/// matrices is larger than `largest`: uploads that wait, attention's sums by page, and one product's weights and panels.
pub fn scratch_bytes(weights: u64, largest: u64) -> u64 {
    let uploads = weights::UPLOAD_AHEAD_BYTES + 2 * products::EXPERT_UPLOAD_BYTES;
    uploads.min(weights) + attention::PAGE_SUMS_BYTES as u64 + (3 * products::PANEL_BYTES as u64).min(6 * largest)
}

pub struct Cuda {
    card: Arc<Context>,
    /// For weights that aren't worth uploading.
    cpu: Cpu,
    uploads: Mutex<weights::Uploads>,
    rates: OnceLock<Rates>,
}

/// # Panics
/// If the buffer is another device's.
fn memory(buffer: &Buffer) -> &Memory {
    buffer.on_card.as_ref().expect("a buffer on the card")
}

fn address(buffer: &Buffer) -> u64 {
    memory(buffer).address
}

impl Cuda {
    /// No more than `budget` bytes are ever allocated.
    pub fn open(gpu: &Gpu, shelf: Option<Shelf>, budget: u64, cpu: Cpu) -> Result<Self> {
        // SAFETY: the code was just compiled, or was kept under the hash of its source.
        let card =
            compile::with_kernels(gpu.capability, shelf, |code| unsafe { Context::open(gpu.clone(), code, budget) })?;
        Ok(Self { card, cpu, uploads: Mutex::default(), rates: OnceLock::new() })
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

    /// For a kernel to fill.
    fn blank(&self, rows: usize, width: usize) -> Result<Buffer> {
        Ok(Buffer::sharing(Arc::new(self.card.allocate(4 * rows * width, Stream::Compute)?), rows, width))
    }

    fn list<T: Pod>(&self, values: &[T]) -> Result<Memory> {
        let memory = self.card.allocate(size_of_val(values), Stream::Compute)?;
        // A short list goes as a kernel's argument, as the card takes longer to switch to a copy and back.
        let mut words = [0u32; 64];
        if let Some(start) = words.get_mut(..size_of_val(values) / 4) {
            start.copy_from_slice(bytemuck::cast_slice(values));
            // SAFETY: the memory has the size of those words.
            return unsafe { self.for_each("put", memory.bytes / 4, &[&memory.address, &words]) }.map(|()| memory);
        }
        // SAFETY: only weights are ever pinned.
        unsafe { self.card.write(&memory, 0, bytemuck::cast_slice(values), Stream::Compute) }.map(|()| memory)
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

    fn to_host(&self, buffer: &Buffer) -> Result<Buffer> {
        crate::Device::upload(&self.cpu, &self.card.read(memory(buffer))?, buffer.width())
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

impl Drop for Cuda {
    /// Uploads may still be reading their sources.
    fn drop(&mut self) {
        self.finish().ok();
    }
}
