//! The operations on Metal and Vulkan, with the bits of a processor that [flushes subnormals](crate::Subnormals).
//!
//! One set of WGSL kernels is translated by naga, edited for exact arithmetic, and run through wgpu. As on CUDA,
//! activations and state stay on the card, and an operation returns once it has been recorded.

mod adapter;
#[cfg(all(test, not(target_os = "macos")))]
mod amd_tests;
mod attention;
mod audit;
mod bus;
mod check;
mod kda;
mod kernels;
mod memory;
mod mlps;
#[cfg(any(test, target_os = "macos"))]
mod msl;
#[cfg_attr(target_os = "macos", path = "metal.rs")]
#[cfg_attr(not(target_os = "macos"), path = "vulkan.rs")]
mod native;
mod operations;
mod panels;
mod products;
mod queue;
mod sparse;
#[cfg(not(target_os = "macos"))]
mod spirv;
#[cfg(test)]
mod tests;
#[cfg(not(target_os = "macos"))]
mod transfer;
mod weights;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytemuck::Pod;

use crate::card::{self, Card, Pace, lock};
use crate::{Activation, Buffer, Cpu, Device, DeviceError, ExpertRows, Format, Isa, Matrix, Subnormals};
pub use adapter::{Adapter, Api, skip_mesas_device_layer};
use kernels::Kernel;
use memory::{Block, Memory, Span};
use queue::Queue;
use weights::Stay;

type Result<T> = std::result::Result<T, DeviceError>;

/// A card's clocks take this long to rise.
const WARM_UP: Duration = Duration::from_millis(300);

pub struct Portable {
    adapter: Adapter,
    cpu: Cpu,
    pace: Pace,
    memory: Arc<Memory>,
    queue: Mutex<Queue>,
    /// Uploaded ahead of need: each source, and its copy.
    staged: Mutex<Vec<(Matrix, Matrix)>>,
    audit: Mutex<audit::Audit>,
    /// Of a product that goes through panels. None are needed until the self-check has tried those on its small ones.
    least_panel_results: usize,
}

/// As measured, in bytes and operations a second.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Speeds {
    /// Of a copy, reads and writes together.
    pub memory: f64,
    /// Of a prompt's product.
    pub product: f64,
    pub upload: f64,
    /// The same product's on the processor.
    pub processor_product: f64,
}

/// # Panics
/// If the buffer is another device's.
fn span(buffer: &Buffer) -> Span {
    buffer.on_card.as_ref().expect("a buffer on the card").own::<Block>().span()
}

fn len(buffer: &Buffer) -> usize {
    buffer.rows() * buffer.width()
}

/// As a kernel's argument.
fn bits(value: f32) -> usize {
    value.to_bits() as usize
}

/// Where rows lie in a buffer, in values.
#[derive(Clone, Copy)]
struct Rows {
    at: usize,
    stride: usize,
}

impl Portable {
    /// Fails unless every kernel gives the processor's bits. No more than `budget` bytes are ever allocated.
    pub fn open(adapter: &Adapter, budget: u64, isa: Option<Isa>, threads: Option<usize>) -> Result<Self> {
        let mut device = Self::unchecked(adapter, budget, Cpu::with_subnormals(isa, threads, Subnormals::Flush)?)?;
        device.check()?;
        device.least_panel_results = panels::LEAST_RESULTS;
        device.memory.trim();
        Ok(device)
    }

    fn unchecked(adapter: &Adapter, budget: u64, cpu: Cpu) -> Result<Self> {
        let (memory, queue) = Queue::open(adapter, budget)?;
        Ok(Self {
            adapter: adapter.clone(),
            cpu,
            pace: Pace::new(),
            memory,
            queue: Mutex::new(queue),
            staged: Mutex::default(),
            audit: Mutex::default(),
            least_panel_results: 0,
        })
    }

    /// Waits for all that has been recorded.
    pub fn finish(&self) -> Result<()> {
        lock(&self.queue).finish()
    }

    /// It takes about a second, and also teaches the device what to leave to the processor.
    pub fn measure(&self) -> Result<Speeds> {
        const SIDE: usize = 2048;
        const TOKENS: usize = 256;
        fn best(amount: usize, work: impl Fn() -> Result<()>) -> Result<f64> {
            let (start, mut best) = (Instant::now(), 0.0f64);
            while start.elapsed() < WARM_UP {
                let round = Instant::now();
                work()?;
                best = best.max(amount as f64 / round.elapsed().as_secs_f64());
            }
            Ok(best)
        }
        let calls = if self.adapter.is_software { 1 } else { 8 };
        let repeated = |work: &dyn Fn() -> Result<()>| (0..calls).try_for_each(|_| work()).and_then(|()| self.finish());
        let weights = Matrix::new(Format::Bf16, SIDE, SIDE, vec![0x3c; 2 * SIDE * SIDE].into(), Default::default());
        let (on_card, x) = (self.settle(weights.clone(), true)?, self.zeros(TOKENS, SIDE)?);
        let operations = 2 * SIDE * SIDE * TOKENS;
        let product = best(calls * operations, || repeated(&|| self.linears(&[&on_card], &x).map(drop)))?;
        lock(&self.queue).note_speed(product);
        let processor_product =
            best(operations, || self.cpu.linears(&[&weights], &Buffer::zeros(TOKENS, SIDE)).map(drop))?;

        let bytes = (self.room() / 4).min(self.memory.largest / 2).min(512 << 20) / 8 * 8;
        let (from, to) = (self.memory.block(bytes)?, self.memory.block(bytes)?);
        let copy = || lock(&self.queue).carry(&to.span(), 0, &from.span(), bytes as usize);
        let memory = best(calls * 2 * bytes as usize, || repeated(&copy))?;
        drop((from, to));
        let upload = card::rates(self)?.upload;
        self.memory.trim();
        Ok(Speeds { memory, product, upload: if self.reads_in_place() { memory } else { upload }, processor_product })
    }

    /// Whether kernels take weights straight from the host's memory.
    pub fn reads_in_place(&self) -> bool {
        self.adapter.is_unified && self.memory.imports_freely()
    }

    /// Uploads give way to it: first those that are still being used, and then the staged ones.
    fn block(&self, bytes: usize) -> Result<Block> {
        let after_waiting = || self.finish().and_then(|()| self.memory.block(bytes as u64));
        self.memory.block(bytes as u64).or_else(|_| after_waiting()).or_else(|_| {
            lock(&self.staged).clear();
            after_waiting()
        })
    }

    fn list<T: Pod>(&self, values: &[T]) -> Result<Block> {
        let block = self.block(size_of_val(values))?;
        lock(&self.queue).write(&block.span(), 0, bytemuck::cast_slice(values))?;
        Ok(block)
    }

    /// Once no clone shares it.
    fn writable(&self, buffer: &mut Buffer) -> Result<Span> {
        if buffer.on_card.as_ref().is_some_and(|memory| Arc::strong_count(memory) > 1) {
            *buffer = self.cut(buffer, 0..buffer.rows(), 0..buffer.width())?;
        }
        Ok(span(buffer))
    }

    /// Runs a kernel that has a thread, or else a group, for each of `count` things. The count is its first argument.
    fn for_each(&self, kernel: Kernel, count: usize, bindings: &[&Span], arguments: &[usize]) -> Result<()> {
        lock(&self.queue).for_each(kernel, count, bindings, &[&[count], arguments].concat(), 0)
    }

    fn copy(&self, out: &Span, to: Rows, source: &Span, from: Rows, rows: usize, width: usize) -> Result<()> {
        let arguments = [width, to.at, to.stride, from.at, from.stride, 1, 0];
        self.for_each(Kernel::Copy, rows * width, &[out, source], &arguments)
    }

    fn copy_run(&self, out: &Span, to: usize, source: &Span, from: usize, count: usize) -> Result<()> {
        self.copy(out, Rows { at: to, stride: 0 }, source, Rows { at: from, stride: 0 }, 1, count)
    }

    fn scatter(&self, out: &Span, rows: &[usize], source: &Buffer) -> Result<()> {
        let list = self.list(&Vec::from_iter(rows.iter().map(|&row| row as u32)))?;
        self.for_each(Kernel::Gather, len(source), &[out, &span(source), &list.span()], &[source.width(), 1])
    }
}

impl Card for Portable {
    const PRODUCT_SCRATCH: u64 = 0;

    fn processor(&self) -> &Cpu {
        &self.cpu
    }

    fn pace(&self) -> &Pace {
        &self.pace
    }

    fn room(&self) -> u64 {
        self.memory.room()
    }

    fn bytes_to_upload(&self, matrix: &Matrix) -> u64 {
        let is_in_place = self.reads_in_place() && self.memory.find(&matrix.values).is_some();
        if is_in_place || self.staged_copy(matrix).is_some() { 0 } else { matrix.bytes() }
    }

    fn carry(&self, matrices: &[&Matrix]) -> Result<()> {
        matrices.iter().try_for_each(|matrix| self.placed(matrix, Stay::Briefly).map(drop))?;
        self.finish()
    }

    fn blank(&self, rows: usize, width: usize) -> Result<Buffer> {
        let block = self.block(memory::reusable_size(4 * rows * width))?;
        Ok(Buffer::sharing(Arc::new(block), rows, width))
    }

    fn project_on_card(&self, weights: &[&Matrix], x: &Buffer) -> Result<Vec<Buffer>> {
        weights.iter().map(|matrix| self.linear(&self.on_card(matrix)?, x)).collect()
    }

    fn start(&self) -> Result<()> {
        lock(&self.queue).submit()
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
        self.scatter(&self.writable(buffer)?, rows, &self.upload(values, buffer.width())?)
    }
}

impl Drop for Portable {
    /// Kernels may still be reading the host's memory.
    fn drop(&mut self) {
        self.finish().ok();
    }
}
