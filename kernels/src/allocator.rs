//! Surviving a failed allocation, which Rust would answer with an abort.
//!
//! Some address space is held in reserve. When an allocation fails, the reserve is given up so that it succeeds, and no
//! further [`Buffer`](crate::Buffer) is made until the reserve can be had again. So it is a request that fails, and its
//! memory comes free.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use crate::DeviceError;

/// It is never touched, and so takes no memory.
const RESERVE_LAYOUT: Layout = Layout::new::<[u8; 128 << 20]>();

static RESERVE: AtomicPtr<u8> = AtomicPtr::new(null_mut());

/// The system's allocator, with that reserve. A program makes it its `#[global_allocator]`.
#[derive(Default)]
#[non_exhaustive]
pub struct Allocator;

impl Allocator {
    pub const fn new() -> Self {
        Self
    }
}

fn with_reserve(allocate: impl Fn() -> *mut u8) -> *mut u8 {
    let memory = allocate();
    if !memory.is_null() {
        return memory;
    }
    let reserve = RESERVE.swap(null_mut(), AcqRel);
    if !reserve.is_null() {
        // SAFETY: it was allocated so, and the swap gave it to this thread alone.
        unsafe { System.dealloc(reserve, RESERVE_LAYOUT) };
    }
    allocate()
}

// SAFETY: every call is the system allocator's, and one that fails changes nothing, so it may be made again.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's duty.
        with_reserve(|| unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's duty.
        with_reserve(|| unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's duty.
        with_reserve(|| unsafe { System.realloc(memory, layout, size) })
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's duty.
        unsafe { System.dealloc(memory, layout) }
    }
}

fn out_of_memory() -> DeviceError {
    DeviceError("the machine is out of memory; close other programs, or lower --memory".into())
}

fn hold_reserve() -> Result<(), DeviceError> {
    if RESERVE.load(Acquire).is_null() {
        // SAFETY: the layout is not empty.
        let reserve = unsafe { System.alloc(RESERVE_LAYOUT) };
        if reserve.is_null() {
            return Err(out_of_memory());
        }
        if RESERVE.compare_exchange(null_mut(), reserve, AcqRel, Acquire).is_err() {
            // SAFETY: it was just allocated so, and another thread's is the one that is kept.
            unsafe { System.dealloc(reserve, RESERVE_LAYOUT) };
        }
    }
    Ok(())
}

pub fn zeros(len: usize) -> Result<Vec<f32>, DeviceError> {
    hold_reserve()?;
    bytemuck::allocation::try_zeroed_vec(len).map_err(|()| out_of_memory())
}

pub fn copy_of(values: &[f32]) -> Result<Vec<f32>, DeviceError> {
    hold_reserve()?;
    let mut copy = Vec::new();
    copy.try_reserve_exact(values.len()).map_err(|_| out_of_memory())?;
    copy.extend_from_slice(values);
    Ok(copy)
}

/// For where no error can be returned, as in a clone: it unwinds with the error, and calls no panic hook.
pub fn or_unwind<T>(result: Result<T, DeviceError>) -> T {
    result.unwrap_or_else(|error| std::panic::resume_unwind(Box::new(error)))
}
