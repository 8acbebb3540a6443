//! What wgpu doesn't offer of Metal: the limit on memory, buffers over the host's pages, and keeping weights resident.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use objc2::Message;
use objc2::rc::Retained;
use objc2::runtime::ProtocolObject;
use objc2_metal::{
    MTLAllocation, MTLCommandQueue, MTLDevice, MTLResidencySet, MTLResidencySetDescriptor, MTLResourceOptions,
};
use wgpu::hal::api::Metal;

use super::bus::CopyEngine;
use super::kernels::Translated;
use super::memory::{Owner, buffer_descriptor};
use super::{Adapter, Result, msl};
use crate::DeviceError;
use crate::card::lock;

pub const NONE_FOUND: &str = "no Metal device was found";
pub const PAGE: usize = if cfg!(target_arch = "aarch64") { 16 << 10 } else { 4096 };

/// macOS lets go of a residency set after about a second without work.
const RENEWAL: Duration = Duration::from_millis(500);

/// What macOS lets the GPU hold. `sysctl iogpu.wired_limit_mb` changes it.
pub fn free_memory(adapter: &wgpu::Adapter, _is_unified: bool) -> u64 {
    // SAFETY: nothing is destroyed through it.
    unsafe { adapter.as_hal::<Metal>() }.map_or(0, |raw| raw.raw_device().recommendedMaxWorkingSetSize())
}

pub fn details(adapter: &wgpu::Adapter) -> Vec<(&'static str, String)> {
    vec![("working set", free_memory(adapter, true).to_string())]
}

struct Set(Retained<ProtocolObject<dyn MTLResidencySet>>);

// SAFETY: a set may be used from any thread, one at a time.
unsafe impl Send for Set {}

pub struct Native {
    set: Arc<Mutex<Set>>,
    pub imports_freely: bool,
}

/// A buffer in the residency set.
pub struct Resident(Arc<Mutex<Set>>, Option<Retained<ProtocolObject<dyn MTLAllocation>>>);

// SAFETY: the buffer is only named to the set, under its lock.
unsafe impl Send for Resident {}
// SAFETY: as above.
unsafe impl Sync for Resident {}

impl Drop for Resident {
    fn drop(&mut self) {
        if let Some(buffer) = &self.1 {
            lock(&self.0).0.removeAllocation(buffer);
        }
    }
}

impl Native {
    pub fn open(adapter: &Adapter) -> Result<(wgpu::Device, wgpu::Queue, Self)> {
        let failed = |cause: &dyn std::fmt::Display| DeviceError(format!("can't open {}: {cause}", adapter.name));
        if !objc2::available!(macos = 15.0) {
            return Err(failed(&"exact arithmetic needs macOS 15 or later"));
        }
        let (device, queue) =
            pollster::block_on(adapter.wgpu.request_device(&adapter.descriptor()?)).map_err(|cause| failed(&cause))?;
        // SAFETY: nothing is destroyed through them.
        let (raw_device, raw_queue) =
            unsafe { device.as_hal::<Metal>().zip(queue.as_hal::<Metal>()) }.expect("a Metal device");
        let set = raw_device.raw_device().newResidencySetWithDescriptor_error(&MTLResidencySetDescriptor::new());
        let set = set.map_err(|cause| failed(&format_args!("{cause:?}")))?;
        raw_queue.as_raw().addResidencySet(&set);
        drop((raw_device, raw_queue));

        let set = Arc::new(Mutex::new(Set(set)));
        let weak = Arc::downgrade(&set);
        let renew = move || {
            while let Some(set) = weak.upgrade() {
                let guard = lock(&set);
                guard.0.commit();
                guard.0.requestResidency();
                drop(guard);
                drop(set);
                std::thread::sleep(RENEWAL);
            }
        };
        std::thread::Builder::new().name("residency".into()).spawn(renew).map_err(|cause| failed(&cause))?;
        Ok((device, queue, Self { set, imports_freely: true }))
    }

    /// A Mac's kernels read the host's memory where it is.
    pub fn copy_engine(&self, _: &wgpu::Device) -> Option<Box<dyn CopyEngine>> {
        None
    }

    pub fn code(&self, kernel: &Translated) -> wgpu::ShaderModuleDescriptorPassthrough<'static> {
        let (msl, entry_points) = (Some(msl::write(kernel).into()), kernel.entry_points(msl::ENTRY_POINT));
        wgpu::ShaderModuleDescriptorPassthrough { msl, entry_points, ..Default::default() }
    }

    pub fn keep_resident(&self, buffer: &wgpu::Buffer) -> Resident {
        // SAFETY: nothing is destroyed through it.
        let raw =
            unsafe { buffer.as_hal::<Metal>() }.map(|raw| ProtocolObject::from_retained(raw.raw_handle().retain()));
        if let Some(raw) = &raw {
            lock(&self.set).0.addAllocation(raw);
        }
        Resident(self.set.clone(), raw)
    }

    /// # Safety
    /// They must be whole pages, which stay mapped as long as `owner` lives.
    pub unsafe fn import(
        &self,
        device: &wgpu::Device,
        start: *const u8,
        len: usize,
        owner: Owner,
    ) -> Option<wgpu::Buffer> {
        let owner = Mutex::new(Some(owner));
        let release = block2::RcBlock::new(move |_: NonNull<c_void>, _: usize| drop(lock(&owner).take()));
        // SAFETY: the pages are the caller's duty, and the block keeps them until Metal has done with the buffer.
        unsafe {
            let raw = device.as_hal::<Metal>()?.raw_device().newBufferWithBytesNoCopy_length_options_deallocator(
                NonNull::new(start.cast_mut().cast())?,
                len,
                MTLResourceOptions::StorageModeShared,
                Some(&release),
            )?;
            let buffer = wgpu::hal::metal::Device::buffer_from_raw(raw);
            Some(
                device.create_buffer_from_hal::<Metal>(
                    buffer,
                    &buffer_descriptor(len as u64, wgpu::BufferUsages::STORAGE),
                ),
            )
        }
    }
}
