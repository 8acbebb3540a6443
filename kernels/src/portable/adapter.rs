//! Finding the devices.

use super::memory::largest_buffer;
use super::{Result, native};
use crate::DeviceError;

/// The experts' buffers, and their product's own three.
pub(super) const BINDINGS: u32 = 19;
/// The largest kernel's arguments.
pub(super) const ARGUMENT_BYTES: u32 = 64;
const GROUP_THREADS: u32 = 256;
const GROUP_BYTES: u32 = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Api {
    Vulkan,
    Metal,
}

impl Api {
    /// The one that this build has.
    pub const OWN: Self = if cfg!(target_os = "macos") { Self::Metal } else { Self::Vulkan };

    pub fn name(self) -> &'static str {
        match self {
            Self::Vulkan => "vulkan",
            Self::Metal => "metal",
        }
    }
}

/// A device that has been found.
#[derive(Clone)]
pub struct Adapter {
    pub name: String,
    /// With its version.
    pub driver: String,
    /// The most that it may hold now.
    pub free: u64,
    /// Whether its memory is the host's.
    pub is_unified: bool,
    /// Whether the processor imitates it.
    pub is_software: bool,
    pub(super) wgpu: wgpu::Adapter,
}

/// Without a desktop, Mesa's layer for choosing a device prints an "error" that is none. We choose by ourselves. This does
/// nothing once the process has a second thread.
pub fn skip_mesas_device_layer() {
    let is_alone = std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1);
    if is_alone && std::env::var_os("XDG_RUNTIME_DIR").is_none() {
        // SAFETY: no other thread can be reading the environment.
        unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
    }
}

impl Adapter {
    /// Cards first, and imitations last.
    pub fn all(api: Api) -> Result<Vec<Self>> {
        if api != Api::OWN {
            let instead = if api == Api::Metal { "only a Mac has Metal" } else { "a Mac has Metal, not Vulkan" };
            return Err(DeviceError(instead.into()));
        }
        let backends = wgpu::Backends::VULKAN | wgpu::Backends::METAL;
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
            backends,
            flags: wgpu::InstanceFlags::empty(),
            ..wgpu::InstanceDescriptor::new_without_display_handle()
        });
        let mut all =
            Vec::from_iter(pollster::block_on(instance.enumerate_adapters(backends)).into_iter().map(Self::of));
        all.sort_by_key(|adapter| (adapter.is_software, adapter.is_unified));
        if all.is_empty() { Err(DeviceError(native::NONE_FOUND.into())) } else { Ok(all) }
    }

    fn of(wgpu: wgpu::Adapter) -> Self {
        let info = wgpu.get_info();
        let is_unified = info.device_type != wgpu::DeviceType::DiscreteGpu;
        Self {
            name: info.name,
            driver: format!("{} {}", info.driver, info.driver_info).trim().into(),
            free: native::free_memory(&wgpu, is_unified),
            is_unified,
            is_software: info.device_type == wgpu::DeviceType::Cpu,
            wgpu,
        }
    }

    /// Names and values for a report. None tells one machine from another of its kind.
    pub fn details(&self) -> Vec<(&'static str, String)> {
        let (info, limits) = (self.wgpu.get_info(), self.wgpu.limits());
        let mut details = vec![
            ("kind", format!("{:?} {:04x}:{:04x}", info.device_type, info.vendor, info.device)),
            ("driver", self.driver.clone()),
            ("subgroup", format!("{} to {}", info.subgroup_min_size, info.subgroup_max_size)),
            ("largest binding", limits.max_storage_buffer_binding_size.to_string()),
            ("largest buffer", limits.max_buffer_size.to_string()),
        ];
        details.extend(native::details(&self.wgpu));
        details
    }

    /// The most bytes that a kernel can be given at once.
    pub fn largest_buffer(&self) -> u64 {
        largest_buffer(&self.wgpu.limits())
    }

    pub(super) fn descriptor(&self) -> Result<wgpu::DeviceDescriptor<'static>> {
        let features = wgpu::Features::PASSTHROUGH_SHADERS | wgpu::Features::IMMEDIATES;
        let limits = self.wgpu.limits();
        let is_enough = self.wgpu.features().contains(features)
            && limits.max_storage_buffers_per_shader_stage >= BINDINGS
            && limits.max_immediate_size >= ARGUMENT_BYTES
            && limits.max_compute_invocations_per_workgroup >= GROUP_THREADS
            && limits.max_compute_workgroup_storage_size >= GROUP_BYTES;
        if !is_enough {
            return Err(DeviceError(format!(
                "{} lacks what the kernels need: {BINDINGS} storage buffers, and groups of {GROUP_THREADS} threads with \
                 {GROUP_BYTES} bytes",
                self.name
            )));
        }
        Ok(wgpu::DeviceDescriptor { required_features: features, required_limits: limits, ..Default::default() })
    }
}
