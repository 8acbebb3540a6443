//! Page-aligned memory to read into.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use deltafin_kernels::{Device, Pin};
use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};

use super::file::PAGE;
use crate::{Result, StorageError};

/// A mapping gets huge pages only between its first and last multiple of 2 MiB, so small experts share one this large.
const BATCH_BYTES: usize = 16 << 20;

/// The memory for `len` bytes, wherever in a page they start.
pub fn slab_len(len: u64) -> usize {
    (len as usize + PAGE - 1).next_multiple_of(PAGE)
}

/// Weights are mapped, not allocated, so they can't use memory that glibc's allocator has freed and is holding on to.
pub fn release_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        // SAFETY: this is glibc's signature, and the function takes the allocator's own locks.
        unsafe extern "C" {
            safe fn malloc_trim(pad: usize) -> std::ffi::c_int;
        }
        malloc_trim(0);
    }
}

struct Area {
    map: Arc<MmapRaw>,
    pin: Option<Arc<Pin>>,
    bytes: Range<usize>,
    /// Whether it may hold pages of real memory.
    is_touched: bool,
}

struct Pool {
    /// `None` for slabs of a few sizes, which are made in batches and all kept.
    capacity: Option<u64>,
    /// The longest unused first.
    free: Vec<Area>,
    /// Of all slabs, free or not.
    bytes: u64,
}

impl Pool {
    /// The free areas that must go for the rest to fit.
    fn surplus(&mut self) -> Vec<Area> {
        let mut surplus = Vec::new();
        while self.capacity.is_some_and(|capacity| self.bytes > capacity) && !self.free.is_empty() {
            self.bytes -= self.free[0].bytes.len() as u64;
            surplus.push(self.free.remove(0));
        }
        surplus
    }
}

/// Mapping, pinning and their undoing are slow, so none is done under the pool's lock.
#[derive(Clone)]
pub struct Slabs {
    pool: Arc<Mutex<Pool>>,
    /// Weak, since a device holds the slabs that it is copying from.
    device: Option<Weak<dyn Device>>,
}

impl Slabs {
    /// Slabs that are used again, as far as they fit in the capacity with those in use.
    pub fn new(capacity: u64) -> Self {
        Self::with_capacity(Some(capacity))
    }

    pub fn uniform() -> Self {
        Self::with_capacity(None)
    }

    fn with_capacity(capacity: Option<u64>) -> Self {
        Self { pool: Arc::new(Mutex::new(Pool { capacity, free: Vec::new(), bytes: 0 })), device: None }
    }

    /// In memory that the device can copy straight from. Its threads may check what is read into them.
    pub fn pinned_for(self, device: &Arc<dyn Device>) -> Self {
        Self { device: Some(Arc::downgrade(device)), ..self }
    }

    fn device(&self) -> Option<Arc<dyn Device>> {
        self.device.as_ref()?.upgrade()
    }

    fn pool(&self) -> MutexGuard<'_, Pool> {
        self.pool.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// One that needs no new memory, if there is one.
    pub fn take_free(&self, len: usize) -> Option<Slab> {
        let mut pool = self.pool();
        let index = pool.free.iter().rposition(|area| area.bytes.len() == len)?;
        Some(Slab { area: Some(pool.free.remove(index)), home: self.clone() })
    }

    pub fn take(&self, len: usize) -> Result<Slab> {
        if let Some(slab) = self.take_free(len) {
            return Ok(slab);
        }
        let mut pool = self.pool();
        let count = if pool.capacity.is_none() { (BATCH_BYTES / len).max(1) } else { 1 };
        pool.bytes += (count * len) as u64;
        let surplus = pool.surplus();
        drop(pool);
        drop(surplus);

        let mut areas = self.map(count, len).inspect_err(|_| self.pool().bytes -= (count * len) as u64)?;
        let area = areas.pop();
        self.pool().free.extend(areas);
        Ok(Slab { area, home: self.clone() })
    }

    fn map(&self, count: usize, len: usize) -> Result<Vec<Area>> {
        let failed = |cause| StorageError::System { what: format!("allocate {len} bytes for weights"), cause };
        let map = Arc::new(MmapRaw::from(MmapOptions::new().len(count * len).map_anon().map_err(failed)?));
        // Only a hint. Huge pages make both the reads and the products faster.
        #[cfg(target_os = "linux")]
        map.advise(memmap2::Advice::HugePage).ok();
        // Pages that are there already keep neither the drive nor the card's driver waiting. Asking the kernel to
        // populate them would hold a lock that other threads need for their mappings.
        if self.device.is_some() && count == 1 {
            // SAFETY: the bytes are in the mapping, which nothing else has seen.
            (0..len).step_by(PAGE).for_each(|at| unsafe { map.as_mut_ptr().add(at).write_volatile(0) });
        }
        let pin = self.device().and_then(|device| device.pin(map.clone())).map(Arc::new);
        let area = |index| Area {
            map: map.clone(),
            pin: pin.clone(),
            is_touched: false,
            bytes: index * len..(index + 1) * len,
        };
        Ok((0..count).rev().map(area).collect())
    }

    /// No slab is used again.
    pub fn close(&self) {
        self.pool().capacity = Some(0);
        self.release(0);
    }

    /// Gives the system the memory of unused slabs, but for the last used `kept` bytes of them.
    pub fn release(&self, kept: u64) {
        let mut pool = self.pool();
        let mut excess = pool.free.iter().map(|area| area.bytes.len() as u64).sum::<u64>().saturating_sub(kept);
        let is_surplus = |area: &mut Area| {
            let Some(rest) = excess.checked_sub(area.bytes.len() as u64) else { return false };
            excess = rest;
            let has_own_map = area.bytes.len() == area.map.len();
            if !has_own_map && area.pin.is_none() && std::mem::take(&mut area.is_touched) {
                // SAFETY: the area is free, so nothing refers to its bytes.
                unsafe {
                    area.map.unchecked_advise_range(UncheckedAdvice::DontNeed, area.bytes.start, area.bytes.len())
                }
                .ok();
            }
            has_own_map
        };
        let surplus = Vec::from_iter(pool.free.extract_if(.., is_surplus));
        pool.bytes -= surplus.iter().map(|area| area.bytes.len() as u64).sum::<u64>();
        drop(pool);
    }
}

/// Goes back to its [`Slabs`] only when dropped, so no read can land in weights that are still in use.
pub struct Slab {
    area: Option<Area>,
    home: Slabs,
}

impl Slab {
    pub fn device(&self) -> Option<Arc<dyn Device>> {
        self.home.device()
    }

    /// Several threads fill a slab at once, each its own part.
    pub fn part(&self, bytes: Range<usize>) -> *mut [u8] {
        let area = self
            .area
            .as_ref()
            .filter(|area| bytes.start <= bytes.end && bytes.end <= area.bytes.len())
            .expect("bytes of the slab");
        std::ptr::slice_from_raw_parts_mut(
            area.map.as_mut_ptr().wrapping_add(area.bytes.start + bytes.start),
            bytes.len(),
        )
    }

    pub fn all(&mut self) -> &mut [u8] {
        // SAFETY: the slab is borrowed whole, and shares no byte with another.
        unsafe { &mut *self.part(0..self.area.as_ref().map_or(0, |area| area.bytes.len())) }
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        let Some(area) = self.area.take() else { return };
        let mut pool = self.home.pool();
        if pool.capacity.is_some_and(|capacity| pool.bytes > capacity) {
            pool.bytes -= area.bytes.len() as u64;
            drop(pool);
        } else {
            pool.free.push(Area { is_touched: true, ..area });
        }
    }
}
