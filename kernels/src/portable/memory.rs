//! The card's memory within a budget, and the host's as far as the card may read it.

use std::collections::{BTreeMap, VecDeque};
use std::panic::RefUnwindSafe;
use std::sync::{Arc, Mutex, Weak};

use bytes::Bytes;

use super::Result;
use super::bus::{Arrival, CopyEngine};
use super::native::{Native, PAGE, Resident};
use crate::DeviceError;
use crate::card::{CardMemory, lock, out_of_memory};

/// No device asks more of a binding's start.
const BINDING_ALIGNMENT: u64 = 256;
/// Kernels load this much at once.
pub const WORD: usize = 8;
/// Blocks that wait to be used again.
const MOST_IDLE_BYTES: u64 = 1 << 30;

/// Keeps imported pages mapped.
pub type Owner = Box<dyn Send + Sync>;

pub fn buffer_descriptor(size: u64, usage: wgpu::BufferUsages) -> wgpu::BufferDescriptor<'static> {
    wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false }
}

pub fn largest_buffer(limits: &wgpu::Limits) -> u64 {
    limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(1 << 31) - PAGE as u64
}

/// In steps of a sixteenth, so that blocks are used again.
pub fn reusable_size(bytes: usize) -> usize {
    bytes.next_multiple_of((bytes.next_power_of_two() / 32).max(BINDING_ALIGNMENT as usize))
}

/// What a kernel is given.
#[derive(Clone)]
pub struct Span {
    pub buffer: wgpu::Buffer,
    pub offset: u64,
    pub size: u64,
    /// The bytes before those that are meant.
    pub lead: usize,
    /// The host's bytes, which must stay as they are until the kernel has run.
    pub lease: Bytes,
    /// The upload that a kernel must wait for.
    pub arrival: Option<Arc<Arrival>>,
}

impl Span {
    pub fn whole(buffer: &wgpu::Buffer) -> Self {
        Self { buffer: buffer.clone(), offset: 0, size: buffer.size(), lead: 0, lease: Bytes::new(), arrival: None }
    }

    /// Whether the next one's leased bytes follow this one's.
    pub fn runs_into(&self, next: &Self) -> bool {
        self.buffer == next.buffer && self.lease.as_ptr_range().end == next.lease.as_ptr()
    }
}

/// Kernels run in order, so it may be dropped as soon as its last one has been recorded.
pub struct Block {
    buffer: wgpu::Buffer,
    is_for_uploads: bool,
    home: Arc<Memory>,
}

impl RefUnwindSafe for Block {}

impl CardMemory for Block {}

impl Block {
    pub fn span(&self) -> Span {
        Span::whole(&self.buffer)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let (mut pool, size) = (lock(&self.home.pool), self.buffer.size());
        pool.used -= size;
        if self.is_for_uploads {
            return pool.for_uploads.push_back(self.buffer.clone());
        }
        if pool.idle_bytes + size > MOST_IDLE_BYTES {
            pool.trim();
        }
        pool.idle_bytes += size;
        pool.idle.entry(size).or_default().push(self.buffer.clone());
    }
}

#[derive(Default)]
struct Pool {
    used: u64,
    /// By size.
    idle: BTreeMap<u64, Vec<wgpu::Buffer>>,
    idle_bytes: u64,
    /// Idle blocks of the copy engine, the longest unused first. They are slow to make, so they go one by one.
    for_uploads: VecDeque<wgpu::Buffer>,
}

impl Pool {
    fn trim(&mut self) {
        self.idle.clear();
        self.idle_bytes = 0;
    }

    /// Lets go of idle blocks until all are within so many bytes.
    fn shrink_to(&mut self, bytes: u64) {
        let mut spare: u64 = self.for_uploads.iter().map(wgpu::Buffer::size).sum();
        if self.used + self.idle_bytes + spare > bytes {
            self.trim();
        }
        while let Some(oldest) = self.for_uploads.pop_front_if(|_| self.used + spare > bytes) {
            spare -= oldest.size();
        }
    }
}

/// Pages of the host's that kernels can read, until this is dropped.
pub struct Import {
    _resident: Resident,
    pub buffer: wgpu::Buffer,
    start: usize,
    home: Weak<Memory>,
}

impl Drop for Import {
    fn drop(&mut self) {
        if let Some(home) = self.home.upgrade() {
            lock(&home.imports).remove(&self.start);
        }
    }
}

pub struct Memory {
    pub device: wgpu::Device,
    pub native: Native,
    /// The most bytes that a kernel can be given at once.
    pub largest: u64,
    budget: u64,
    pool: Mutex<Pool>,
    /// By their first address.
    imports: Mutex<BTreeMap<usize, wgpu::Buffer>>,
}

impl Memory {
    pub fn new(device: wgpu::Device, native: Native, budget: u64) -> Arc<Self> {
        let largest = largest_buffer(&device.limits());
        Arc::new(Self { device, native, largest, budget, pool: Mutex::default(), imports: Mutex::default() })
    }

    pub fn room(&self) -> u64 {
        self.budget - lock(&self.pool).used
    }

    pub fn trim(&self) {
        lock(&self.pool).shrink_to(0);
    }

    pub fn imports_freely(&self) -> bool {
        self.native.imports_freely
    }

    pub fn block(self: &Arc<Self>, bytes: u64) -> Result<Block> {
        if bytes > self.largest {
            return Err(DeviceError(format!(
                "the GPU can't address {bytes} bytes at once, only {}; lower --prefill-chunk, or use --device cpu",
                self.largest
            )));
        }
        let size = bytes.max(1).next_multiple_of(BINDING_ALIGNMENT);
        let mut pool = lock(&self.pool);
        if pool.used + size > self.budget {
            return Err(out_of_memory());
        }
        let buffer = match pool.idle.get_mut(&size).and_then(Vec::pop) {
            Some(buffer) => {
                pool.idle_bytes -= size;
                buffer
            }
            None => {
                pool.shrink_to(self.budget - size);
                self.create(size, wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC)
                    .inspect_err(|_| pool.shrink_to(0))?
            }
        };
        pool.used += size;
        Ok(Block { buffer, is_for_uploads: false, home: self.clone() })
    }

    /// One of the engine's, if there is room.
    pub fn block_for_upload(self: &Arc<Self>, bytes: usize, engine: &dyn CopyEngine) -> Option<Block> {
        let (size, mut pool) = (reusable_size(bytes) as u64, lock(&self.pool));
        if size > self.largest || pool.used + size > self.budget {
            return None;
        }
        let buffer = match pool.for_uploads.iter().rposition(|idle| idle.size() == size) {
            Some(at) => pool.for_uploads.remove(at)?,
            None => {
                pool.shrink_to(self.budget - size);
                engine.buffer(size)?
            }
        };
        pool.used += size;
        Some(Block { buffer, is_for_uploads: true, home: self.clone() })
    }

    /// Outside the budget.
    pub fn create(&self, size: u64, usage: wgpu::BufferUsages) -> Result<wgpu::Buffer> {
        let scope = self.device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
        let buffer = self.device.create_buffer(&buffer_descriptor(size, usage));
        pollster::block_on(scope.pop()).map_or(Ok(buffer), |_| Err(out_of_memory()))
    }

    /// # Safety
    /// `start` must begin a mapping of at least `len` bytes, which lasts as long as `owner`.
    pub unsafe fn import(self: &Arc<Self>, start: *const u8, len: usize, owner: Owner) -> Option<Import> {
        let len = len.next_multiple_of(PAGE);
        if len as u64 > self.device.limits().max_buffer_size || lock(&self.imports).contains_key(&start.addr()) {
            return None;
        }
        // SAFETY: a mapping is whole pages.
        let buffer = unsafe { self.native.import(&self.device, start, len, owner) }?;
        lock(&self.imports).insert(start.addr(), buffer.clone());
        Some(Import {
            _resident: self.native.keep_resident(&buffer),
            buffer,
            start: start.addr(),
            home: Arc::downgrade(self),
        })
    }

    /// These bytes where they are, if they have been imported and a kernel can load them.
    pub fn find(&self, bytes: &Bytes) -> Option<Span> {
        let address = bytes.as_ptr().addr();
        let imports = lock(&self.imports);
        let (start, buffer) = imports.range(..=address).next_back()?;
        let first = (address - start) as u64;
        let end = (first + bytes.len() as u64).next_multiple_of(WORD as u64);
        let offset = first / BINDING_ALIGNMENT * BINDING_ALIGNMENT;
        (!bytes.is_empty() && address.is_multiple_of(WORD) && end <= buffer.size()).then(|| Span {
            buffer: buffer.clone(),
            offset,
            size: end - offset,
            lead: (first - offset) as usize,
            lease: bytes.clone(),
            arrival: None,
        })
    }
}
