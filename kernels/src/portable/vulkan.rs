//! What wgpu doesn't offer of Vulkan: free memory, float controls, a promised FMA, and importing the host's memory.

use std::ffi::{CStr, c_void};

use ash::vk;
use wgpu::hal::api::Vulkan;

use super::bus::CopyEngine;
use super::kernels::Translated;
use super::memory::{Owner, buffer_descriptor};
use super::spirv::{self, Controls};
use super::transfer::{self, COMPUTE_FAMILY, TransferQueue};
use super::{Adapter, Result};
use crate::DeviceError;

pub const NONE_FOUND: &str = "no Vulkan device was found; install the Vulkan loader (libvulkan1) and your GPU's driver";
pub const PAGE: usize = 4096;

const AMD: u32 = 0x1002;
const FMA_EXTENSION: &CStr = c"VK_KHR_shader_fma";
const HOST: vk::ExternalMemoryHandleTypeFlags = vk::ExternalMemoryHandleTypeFlags::HOST_ALLOCATION_EXT;

/// `VkPhysicalDeviceShaderFmaFeaturesKHR`, which is newer than ash.
#[repr(C)]
struct FmaFeatures {
    kind: vk::StructureType,
    next: *mut c_void,
    /// For 16, 32 and 64 bits.
    widths: [vk::Bool32; 3],
}

// SAFETY: it is laid out as Vulkan defines it.
unsafe impl vk::ExtendsPhysicalDeviceFeatures2 for FmaFeatures {}
// SAFETY: as above.
unsafe impl vk::ExtendsDeviceCreateInfo for FmaFeatures {}

impl FmaFeatures {
    fn new(widths: [vk::Bool32; 3]) -> Self {
        Self { kind: vk::StructureType::from_raw(1_000_579_000), next: std::ptr::null_mut(), widths }
    }
}

fn with_raw<T>(adapter: &wgpu::Adapter, ask: impl FnOnce(&wgpu::hal::vulkan::Adapter, &ash::Instance) -> T) -> T {
    // SAFETY: nothing is destroyed through it.
    let raw = unsafe { adapter.as_hal::<Vulkan>() }.expect("a Vulkan adapter");
    ask(&raw, raw.shared_instance().raw_instance())
}

fn is_recent(raw: &wgpu::hal::vulkan::Adapter) -> bool {
    raw.physical_device_capabilities().properties().api_version >= vk::API_VERSION_1_2
        && raw.shared_instance().instance_api_version() >= vk::API_VERSION_1_2
}

/// Of the card's largest heap, or of all the heaps where they are the host's memory.
pub fn free_memory(adapter: &wgpu::Adapter, is_unified: bool) -> u64 {
    with_raw(adapter, |raw, instance| {
        let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let has_budget =
            is_recent(raw) && raw.physical_device_capabilities().supports_extension(ash::ext::memory_budget::NAME);
        // SAFETY: the handle is the adapter's, and the second query is made only where it exists.
        let memory = unsafe {
            if has_budget {
                let mut query = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
                instance.get_physical_device_memory_properties2(raw.raw_physical_device(), &mut query);
            }
            instance.get_physical_device_memory_properties(raw.raw_physical_device())
        };
        let heaps = memory.memory_heaps_as_slice().iter().enumerate();
        let own = heaps.filter(|(_, heap)| is_unified || heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
        let free = own.map(|(index, heap)| match has_budget {
            true => budget.heap_budget[index].saturating_sub(budget.heap_usage[index]),
            false => heap.size,
        });
        if is_unified { free.sum() } else { free.max().unwrap_or(0) }
    })
}

#[derive(Clone, Copy, Default)]
struct Offer {
    controls: Controls,
    imports: bool,
    transfer_family: Option<u32>,
}

fn offer(adapter: &wgpu::Adapter) -> Option<Offer> {
    with_raw(adapter, |raw, instance| {
        if !is_recent(raw) {
            return None;
        }
        let has = |extension| raw.physical_device_capabilities().supports_extension(extension);
        let mut floats = vk::PhysicalDeviceFloatControlsProperties::default();
        let mut host = vk::PhysicalDeviceExternalMemoryHostPropertiesEXT::default();
        let mut fma = FmaFeatures::new([vk::FALSE; 3]);
        let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut floats);
        if has(ash::ext::external_memory_host::NAME) {
            properties = properties.push_next(&mut host);
        }
        // SAFETY: the handle is the adapter's, and only extensions that it has are asked about.
        unsafe {
            instance.get_physical_device_properties2(raw.raw_physical_device(), &mut properties);
            if has(FMA_EXTENSION) {
                let mut features = vk::PhysicalDeviceFeatures2::default().push_next(&mut fma);
                instance.get_physical_device_features2(raw.raw_physical_device(), &mut features);
            }
        }
        let controls = Controls {
            preserves_specials: floats.shader_signed_zero_inf_nan_preserve_float32 == vk::TRUE,
            flushes: floats.shader_denorm_flush_to_zero_float32 == vk::TRUE,
            promises_fma: fma.widths[1] == vk::TRUE,
        };
        let imports = (1..=PAGE as u64).contains(&host.min_imported_host_pointer_alignment);
        // SAFETY: the handle is the adapter's.
        let families = unsafe { instance.get_physical_device_queue_family_properties(raw.raw_physical_device()) };
        Some(Offer { controls, imports, transfer_family: transfer::family(&families) })
    })
}

pub fn details(adapter: &wgpu::Adapter) -> Vec<(&'static str, String)> {
    let Offer { controls, imports, transfer_family } = offer(adapter).unwrap_or_default();
    vec![
        ("arithmetic", format!("{controls:?}")),
        ("imports memory", imports.to_string()),
        ("copy engine", transfer_family.is_some().to_string()),
    ]
}

pub struct Native {
    offer: Offer,
    /// AMD's kernel driver walks every imported page at every submission.
    pub imports_freely: bool,
    transfer_family: Option<u32>,
}

/// Vulkan keeps what it has allocated resident.
pub struct Resident;

impl Native {
    pub fn open(adapter: &Adapter) -> Result<(wgpu::Device, wgpu::Queue, Self)> {
        let failed = |cause: &dyn std::fmt::Display| DeviceError(format!("can't open {}: {cause}", adapter.name));
        let offer = offer(&adapter.wgpu).ok_or_else(|| failed(&"it needs a driver for Vulkan 1.2 or later"))?;
        let descriptor = adapter.descriptor()?;
        let imports_freely = offer.imports && adapter.wgpu.get_info().vendor != AMD;
        // The software device stands in for a card in tests, with its one queue for both jobs.
        let transfer_family = offer.transfer_family.or(adapter.is_software.then_some(COMPUTE_FAMILY));
        let transfer_family = transfer_family.filter(|_| imports_freely && !adapter.is_unified);
        let mut fma = FmaFeatures::new([vk::FALSE, vk::TRUE, vk::FALSE]);
        let fma = &raw mut fma;
        let extend = move |arguments: wgpu::hal::vulkan::CreateDeviceCallbackArgs| {
            arguments.extensions.extend(offer.imports.then_some(ash::ext::external_memory_host::NAME));
            if let Some(family) = transfer_family.filter(|&family| family != COMPUTE_FAMILY) {
                let queue = vk::DeviceQueueCreateInfo::default().queue_family_index(family).queue_priorities(&[1.0]);
                arguments.queue_create_infos.push(queue);
            }
            if offer.controls.promises_fma {
                arguments.extensions.push(FMA_EXTENSION);
                // SAFETY: the features outlive the opening.
                *arguments.create_info = arguments.create_info.push_next(unsafe { &mut *fma });
            }
        };
        let wgpu::DeviceDescriptor { required_features, required_limits, memory_hints, .. } = &descriptor;
        // SAFETY: only what the device offers is added.
        let open = with_raw(&adapter.wgpu, |raw, _| unsafe {
            raw.open_with_callback(*required_features, required_limits, memory_hints, Some(Box::new(extend)))
        });
        let open = open.map_err(|cause| failed(&cause))?;
        // SAFETY: it was opened from this adapter, with these features.
        let (device, queue) =
            unsafe { adapter.wgpu.create_device_from_hal(open, &descriptor) }.map_err(|cause| failed(&cause))?;
        Ok((device, queue, Self { offer, imports_freely, transfer_family }))
    }

    /// For the owner of wgpu's queue, who must use only one of the two at a time.
    pub fn copy_engine(&self, device: &wgpu::Device) -> Option<Box<dyn CopyEngine>> {
        // SAFETY: the device was opened with that queue, and wgpu asks for Vulkan 1.2's timeline semaphores.
        unsafe { TransferQueue::open(device, self.transfer_family?) }.map(|queue| Box::new(queue) as _)
    }

    pub fn code(&self, kernel: &Translated) -> wgpu::ShaderModuleDescriptorPassthrough<'static> {
        let spirv = Some(spirv::write(kernel, self.offer.controls).into());
        wgpu::ShaderModuleDescriptorPassthrough {
            spirv,
            entry_points: kernel.entry_points("main"),
            ..Default::default()
        }
    }

    pub fn keep_resident(&self, _: &wgpu::Buffer) -> Resident {
        Resident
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
        if !self.offer.imports {
            return None;
        }
        // SAFETY: the pages are the caller's duty.
        unsafe {
            let (instance, raw) = device
                .as_hal::<Vulkan>()
                .map(|hal| (hal.shared_instance().raw_instance().clone(), hal.raw_device().clone()))?;
            let host = ash::ext::external_memory_host::Device::new(&instance, &raw);
            let mut pages = vk::MemoryHostPointerPropertiesEXT::default();
            (host.fp().get_memory_host_pointer_properties_ext)(raw.handle(), HOST, start.cast(), &mut pages)
                .result()
                .ok()?;

            let mut external = vk::ExternalMemoryBufferCreateInfo::default().handle_types(HOST);
            let usage = vk::BufferUsageFlags::STORAGE_BUFFER | vk::BufferUsageFlags::TRANSFER_SRC;
            let families = [COMPUTE_FAMILY, self.transfer_family.unwrap_or(COMPUTE_FAMILY)];
            let info = vk::BufferCreateInfo::default().size(len as u64).usage(usage).push_next(&mut external);
            let buffer = raw.create_buffer(&transfer::shared(info, &families), None).ok()?;
            let kinds = raw.get_buffer_memory_requirements(buffer).memory_type_bits & pages.memory_type_bits;
            let physical = device.as_hal::<Vulkan>()?.raw_physical_device();
            let all = instance.get_physical_device_memory_properties(physical);
            let is_coherent = |kind: &u32| {
                all.memory_types[*kind as usize].property_flags.contains(vk::MemoryPropertyFlags::HOST_COHERENT)
            };
            let mut import =
                vk::ImportMemoryHostPointerInfoEXT::default().handle_type(HOST).host_pointer(start.cast_mut().cast());
            let memory =
                (0..all.memory_type_count).filter(|kind| kinds >> kind & 1 == 1).find(is_coherent).and_then(|kind| {
                    let info = vk::MemoryAllocateInfo::default().allocation_size(len as u64).memory_type_index(kind);
                    raw.allocate_memory(&info.push_next(&mut import), None).ok()
                });
            wrapped(device, raw, (buffer, memory), len as u64, owner)
        }
    }
}

/// Hands a buffer and its memory to wgpu. They are freed once it has done with them, and only then is `owner` dropped.
///
/// # Safety
/// Both must be new objects of this device that fit each other, for kernels to use `size` bytes of.
pub unsafe fn wrapped(
    device: &wgpu::Device,
    raw: ash::Device,
    (buffer, memory): (vk::Buffer, Option<vk::DeviceMemory>),
    size: u64,
    owner: Owner,
) -> Option<wgpu::Buffer> {
    // SAFETY: the caller's duty.
    unsafe {
        let is_bound = memory.is_some_and(|memory| raw.bind_buffer_memory(buffer, memory, 0).is_ok());
        let free = move || {
            raw.destroy_buffer(buffer, None);
            raw.free_memory(memory.unwrap_or_default(), None);
            drop(owner);
        };
        if !is_bound {
            free();
            return None;
        }
        let buffer = wgpu::hal::vulkan::Buffer::from_raw_externally_owned(buffer, Box::new(free));
        Some(device.create_buffer_from_hal::<Vulkan>(buffer, &buffer_descriptor(size, wgpu::BufferUsages::STORAGE)))
    }
}
