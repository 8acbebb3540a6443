//! A card, through CUDA's driver. Kernels run in order on one stream, and weights are uploaded beside them on another.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_void};
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use bytemuck::Pod;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use super::Result;
use super::nvrtc::NVRTC_REMEDY;
use crate::DeviceError;
use crate::card::{CardMemory, out_of_memory};

/// Stream-ordered allocation, and machine code from NVRTC 12 or 13.
const LEAST_DRIVER: i32 = 12_000;
const LEAST_CAPABILITY: u32 = 70;

fn check(doing: impl Display, status: CUresult) -> Result<()> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(out_of_memory()),
        other => Err(DeviceError(format!("the GPU failed while {doing}: {other:?}"))),
    }
}

/// Calls a function of the driver that writes one result.
///
/// # Safety
/// On success it must have written it.
unsafe fn result_of<T>(doing: impl Display, call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    // SAFETY: the caller's duty.
    check(doing, call(value.as_mut_ptr())).map(|()| unsafe { value.assume_init() })
}

/// A handle of the driver's.
#[derive(Clone, Copy)]
pub struct Handle<T>(pub T);

// SAFETY: the driver's handles may be used from any thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

/// A card that has been found. Its context lasts as long as the process.
#[derive(Clone)]
pub struct Gpu {
    pub name: String,
    pub capability: u32,
    pub free: u64,
    /// Peak F32 operations a second.
    pub arithmetic: f64,
    /// Whether its memory is the host's, as on a DGX Spark or a Jetson.
    pub is_integrated: bool,
    /// The major version of CUDA that the driver is for.
    pub(super) driver: u32,
    device: sys::CUdevice,
    context: Handle<sys::CUcontext>,
}

impl Gpu {
    pub fn find(number: usize) -> Result<Self> {
        // SAFETY: it only tries to load a library.
        if !unsafe { sys::is_culib_present() } {
            return Err(DeviceError("NVIDIA's driver (libcuda.so) is not installed".into()));
        }
        // SAFETY: each call writes its result, and the name's buffer has the length given.
        unsafe {
            check("starting the driver", sys::cuInit(0))
                .map_err(|error| DeviceError(format!("NVIDIA's driver finds no usable card ({error})")))?;
            let count = result_of("counting the cards", |count| sys::cuDeviceGetCount(count))?;
            if number >= count as usize {
                return Err(DeviceError(format!("there is no GPU {number}: this machine has {count}")));
            }
            let (device, mut name) =
                (result_of("finding the card", |device| sys::cuDeviceGet(device, number as i32))?, [0u8; 256]);
            let attribute = |which| {
                result_of("describing the card", |value| sys::cuDeviceGetAttribute(value, which, device))
                    .map(|value| value as u32)
            };
            let capability = 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
            let driver = result_of("asking the driver's version", |version| sys::cuDriverGetVersion(version))?;
            if capability < LEAST_CAPABILITY || driver < LEAST_DRIVER {
                return Err(DeviceError(
                    "it needs a card of compute capability 7.0 or more, and a driver for CUDA 12 or later".into(),
                ));
            }
            check("describing the card", sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
            let context = result_of("opening the card", |context| sys::cuDevicePrimaryCtxRetain(context, device))?;
            check("opening the card", sys::cuCtxSetCurrent(context))?;
            let lanes = f64::from(
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?
                    * if capability <= 80 { 64 } else { 128 },
            );
            Ok(Self {
                name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
                capability,
                free: result_of("measuring free memory", |free| sys::cuMemGetInfo_v2(free, &mut 0))? as u64,
                arithmetic: 2e3 * lanes * f64::from(attribute(Attribute::CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?),
                is_integrated: attribute(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
                driver: driver as u32 / 1000,
                device,
                context: Handle(context),
            })
        }
    }
}

#[derive(Clone, Copy)]
pub enum Stream {
    Compute,
    Uploads,
}

pub struct Context {
    pub gpu: Gpu,
    /// Among its device's cards.
    number: usize,
    streams: [Handle<sys::CUstream>; 2],
    pool: Handle<sys::CUmemoryPool>,
    module: Handle<sys::CUmodule>,
    functions: Mutex<HashMap<String, Handle<sys::CUfunction>>>,
    budget: u64,
    used: AtomicU64,
}

/// It is freed in the compute stream's order, so it may be dropped as soon as its last kernel has been launched.
pub struct Memory {
    card: Arc<Context>,
    pub address: u64,
    pub bytes: usize,
}

impl CardMemory for Memory {
    fn card_number(&self) -> usize {
        self.card.number
    }
}

pub struct Event(Handle<sys::CUevent>);

/// A kernel's argument. A `usize` also does for an `int`: the driver copies as many bytes as the kernel takes.
pub trait Argument {}

impl<T: Pod> Argument for T {}

impl Context {
    /// # Safety
    /// `code` must be what [`compile`](super::compile) gave.
    pub unsafe fn open(gpu: Gpu, number: usize, code: &[u8], budget: u64) -> Result<Arc<Self>> {
        // SAFETY: each call writes its result, and the threshold is the u64 that its attribute takes.
        unsafe {
            check("opening the card", sys::cuCtxSetCurrent(gpu.context.0))?;
            let stream = || {
                result_of("making a stream", |stream| {
                    sys::cuStreamCreate(stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)
                })
                .map(Handle)
            };
            let (pool, mut keep) =
                (result_of("setting up memory", |pool| sys::cuDeviceGetDefaultMemPool(pool, gpu.device))?, budget);
            check(
                "setting up memory",
                sys::cuMemPoolSetAttribute(
                    pool,
                    sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
                    (&raw mut keep).cast(),
                ),
            )?;
            let module = Handle(
                result_of("loading the kernels", |module| sys::cuModuleLoadData(module, code.as_ptr().cast()))
                    .map_err(|cause| {
                        DeviceError(format!("the driver can't load the kernels ({cause}). {NVRTC_REMEDY}"))
                    })?,
            );
            Ok(Arc::new(Self {
                gpu,
                number,
                streams: [stream()?, stream()?],
                pool: Handle(pool),
                module,
                functions: Mutex::default(),
                budget,
                used: 0.into(),
            }))
        }
    }

    /// Also makes the card this thread's.
    fn stream(&self, stream: Stream) -> sys::CUstream {
        // SAFETY: the context is never released. A failure shows in the next call.
        unsafe { sys::cuCtxSetCurrent(self.gpu.context.0) };
        self.streams[stream as usize].0
    }

    /// What is left of the budget.
    pub fn room(&self) -> u64 {
        self.budget.saturating_sub(self.used.load(Relaxed))
    }

    pub fn allocate(self: &Arc<Self>, bytes: usize, stream: Stream) -> Result<Memory> {
        let mut memory = Memory { card: self.clone(), address: 0, bytes };
        if self.used.fetch_add(bytes as u64, Relaxed) + bytes as u64 > self.budget {
            return Err(out_of_memory());
        }
        // SAFETY: the call writes the address.
        let allocate = || unsafe {
            result_of("allocating", |address| sys::cuMemAllocAsync(address, bytes.max(16), self.stream(stream)))
        };
        // What has been freed may not be free yet, or may be in pieces.
        let tidy = |_| {
            self.finish()?;
            // SAFETY: the pool is the card's own.
            check("giving memory back", unsafe { sys::cuMemPoolTrimTo(self.pool.0, 0) })?;
            allocate()
        };
        memory.address = allocate().or_else(tidy)?;
        Ok(memory)
    }

    pub fn finish(&self) -> Result<()> {
        // SAFETY: the stream is the card's own.
        check("running the queued kernels", unsafe { sys::cuStreamSynchronize(self.stream(Stream::Compute)) })
    }

    /// # Safety
    /// If `bytes` are pinned, they must stay as they are until the stream has passed this point.
    pub unsafe fn write(&self, memory: &Memory, at: usize, bytes: &[u8], stream: Stream) -> Result<()> {
        assert!(at + bytes.len() <= memory.bytes);
        // SAFETY: both ranges are in bounds, and the driver copies bytes that aren't pinned before it returns.
        check("uploading", unsafe {
            sys::cuMemcpyHtoDAsync_v2(
                memory.address + at as u64,
                bytes.as_ptr().cast(),
                bytes.len(),
                self.stream(stream),
            )
        })
    }

    /// Waits for the kernels before it.
    pub fn read<T: Pod>(&self, memory: &Memory) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); memory.bytes / size_of::<T>()];
        // SAFETY: both ranges are in bounds, and the copy is waited for.
        check("downloading", unsafe {
            sys::cuMemcpyDtoHAsync_v2(
                values.as_mut_ptr().cast(),
                memory.address,
                size_of_val(&values[..]),
                self.stream(Stream::Compute),
            )
        })?;
        self.finish().map(|()| values)
    }

    pub fn copy(&self, to: &Memory, at: usize, from: &Memory) -> Result<()> {
        assert!(at + from.bytes <= to.bytes);
        // SAFETY: both ranges are in bounds.
        check("copying on the card", unsafe {
            sys::cuMemcpyDtoDAsync_v2(to.address + at as u64, from.address, from.bytes, self.stream(Stream::Compute))
        })
    }

    pub fn clear(&self, memory: &Memory) -> Result<()> {
        // SAFETY: the range is the memory's own.
        check("clearing memory", unsafe {
            sys::cuMemsetD32Async(memory.address, 0, memory.bytes / 4, self.stream(Stream::Compute))
        })
    }

    pub fn mark(&self, stream: Stream) -> Result<Event> {
        // SAFETY: the first call writes the event, which the second uses.
        unsafe {
            let stream = self.stream(stream);
            let event = Event(Handle(result_of("making an event", |event| {
                sys::cuEventCreate(event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)
            })?));
            check("recording an event", sys::cuEventRecord(event.0.0, stream)).map(|()| event)
        }
    }

    /// Later kernels wait for it.
    pub fn await_upload(&self, uploaded: &Event) -> Result<()> {
        // SAFETY: the event lives through the call.
        check("waiting for an upload", unsafe { sys::cuStreamWaitEvent(self.stream(Stream::Compute), uploaded.0.0, 0) })
    }

    /// # Safety
    /// The arguments must be the kernel's, and all that it touches must lie in live memory of this card.
    pub unsafe fn launch(
        &self,
        kernel: &str,
        grid: [usize; 3],
        threads: usize,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        let (stream, mut functions) =
            (self.stream(Stream::Compute), self.functions.lock().unwrap_or_else(PoisonError::into_inner));
        if !functions.contains_key(kernel) {
            let name = CString::new(kernel).expect("no NUL in a kernel's name");
            // SAFETY: the call writes the function.
            functions.insert(
                kernel.into(),
                Handle(unsafe {
                    result_of(format_args!("launching {kernel}"), |function| {
                        sys::cuModuleGetFunction(function, self.module.0, name.as_ptr())
                    })
                }?),
            );
        }
        let mut pointers: Vec<*mut c_void> =
            arguments.iter().map(|&argument| std::ptr::from_ref(argument).cast_mut().cast()).collect();
        let [x, y, z] = grid.map(|blocks| u32::try_from(blocks).unwrap_or(u32::MAX));
        if grid.contains(&0) {
            return Ok(());
        }
        // SAFETY: the caller's duty. The driver copies the arguments before it returns.
        check(format_args!("launching {kernel}"), unsafe {
            sys::cuLaunchKernel(
                functions[kernel].0,
                x,
                y,
                z,
                threads as u32,
                1,
                1,
                0,
                stream,
                pointers.as_mut_ptr(),
                std::ptr::null_mut(),
            )
        })
    }

    /// Pins the pages of some bytes, for every card, as long as the result holds their `owner`. Or it gives that back.
    ///
    /// The driver refuses any copy that is partly in pinned pages. So heap memory must never be pinned: its neighbours
    /// would fail at random.
    ///
    /// # Safety
    /// The bytes must start a mapping that the owner keeps.
    pub unsafe fn pin<T>(
        self: &Arc<Self>,
        start: *const u8,
        len: usize,
        owner: T,
    ) -> std::result::Result<Pinned<T>, T> {
        let first = start.cast_mut().cast();
        self.stream(Stream::Uploads);
        // SAFETY: the caller's duty.
        match unsafe { sys::cuMemHostRegister_v2(first, len.next_multiple_of(4096), sys::CU_MEMHOSTREGISTER_PORTABLE) }
        {
            CUresult::CUDA_SUCCESS => Ok(Pinned { card: self.clone(), first: Handle(first), owner }),
            _ => Err(owner),
        }
    }
}

pub struct Pinned<T> {
    card: Arc<Context>,
    first: Handle<*mut c_void>,
    owner: T,
}

impl<T: AsRef<[u8]>> AsRef<[u8]> for Pinned<T> {
    fn as_ref(&self) -> &[u8] {
        self.owner.as_ref()
    }
}

impl<T> Drop for Pinned<T> {
    fn drop(&mut self) {
        self.card.stream(Stream::Uploads);
        // SAFETY: it was registered, and the owner is dropped only after this.
        unsafe { sys::cuMemHostUnregister(self.first.0) };
    }
}

impl Event {
    pub fn has_passed(&self) -> bool {
        // SAFETY: the event is live.
        unsafe { sys::cuEventQuery(self.0.0) != CUresult::CUDA_ERROR_NOT_READY }
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is live.
        check("running the queued kernels and uploads", unsafe { sys::cuEventSynchronize(self.0.0) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the driver keeps an event until whatever waits for it is done.
        unsafe { sys::cuEventDestroy_v2(self.0.0) };
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.card.used.fetch_sub(self.bytes as u64, Relaxed);
        if self.address != 0 {
            // SAFETY: it was allocated, and every use of it is earlier in this stream or is awaited by it.
            unsafe { sys::cuMemFreeAsync(self.address, self.card.stream(Stream::Compute)) };
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.finish().ok();
        // SAFETY: no memory is left, and no kernel is running.
        unsafe {
            self.streams.iter().for_each(|stream| _ = sys::cuStreamDestroy_v2(stream.0));
            sys::cuModuleUnload(self.module.0);
            sys::cuMemPoolTrimTo(self.pool.0, 0);
        }
    }
}
