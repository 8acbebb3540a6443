//! A Vulkan queue for copies beside wgpu's own, which has only one.

use std::collections::VecDeque;
use std::time::Duration;

use ash::prelude::VkResult;
use ash::vk;
use wgpu::hal::api::Vulkan;

use super::bus::CopyEngine;
use super::memory::Span;
use super::native::wrapped;

/// wgpu's.
pub const COMPUTE_FAMILY: u32 = 0;

/// The family of queues that only copy, which is a card's own engine for that.
pub fn family(families: &[vk::QueueFamilyProperties]) -> Option<u32> {
    let only_copies = |flags: vk::QueueFlags| flags & !vk::QueueFlags::SPARSE_BINDING == vk::QueueFlags::TRANSFER;
    families.iter().position(|family| only_copies(family.queue_flags)).map(|index| index as u32)
}

/// For a buffer that both families use.
pub fn shared<'a>(info: vk::BufferCreateInfo<'a>, families: &'a [u32; 2]) -> vk::BufferCreateInfo<'a> {
    match families[0] == families[1] {
        true => info,
        false => info.sharing_mode(vk::SharingMode::CONCURRENT).queue_family_indices(families),
    }
}

pub struct TransferQueue {
    raw: ash::Device,
    queue: vk::Queue,
    families: [u32; 2],
    pool: vk::CommandPool,
    /// Counts the copies that are done.
    done: vk::Semaphore,
    ticket: u64,
    /// Each with the ticket of its last use, the oldest first.
    commands: VecDeque<(u64, vk::CommandBuffer)>,
    kinds: vk::PhysicalDeviceMemoryProperties,
    /// Keeps the raw one open.
    device: wgpu::Device,
}

fn raw_buffer(buffer: &wgpu::Buffer) -> VkResult<vk::Buffer> {
    // SAFETY: nothing is destroyed through it.
    unsafe { buffer.as_hal::<Vulkan>().map(|hal| hal.raw_handle()).ok_or(vk::Result::ERROR_DEVICE_LOST) }
}

impl TransferQueue {
    /// # Safety
    /// The device must have timeline semaphores and a queue of this family, which nothing else uses at the same time.
    pub unsafe fn open(device: &wgpu::Device, family: u32) -> Option<Self> {
        // SAFETY: the caller's duty. Dropping it destroys what has been made.
        unsafe {
            let hal = device.as_hal::<Vulkan>()?;
            let raw = hal.raw_device().clone();
            let mut own = Self {
                queue: raw.get_device_queue(family, 0),
                families: [COMPUTE_FAMILY, family],
                pool: vk::CommandPool::null(),
                done: vk::Semaphore::null(),
                ticket: 0,
                commands: VecDeque::new(),
                kinds: hal
                    .shared_instance()
                    .raw_instance()
                    .get_physical_device_memory_properties(hal.raw_physical_device()),
                device: device.clone(),
                raw,
            };
            let pool = vk::CommandPoolCreateInfo::default().flags(vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER);
            own.pool = own.raw.create_command_pool(&pool.queue_family_index(family), None).ok()?;
            let mut timeline = vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
            own.done =
                own.raw.create_semaphore(&vk::SemaphoreCreateInfo::default().push_next(&mut timeline), None).ok()?;
            Some(own)
        }
    }

    fn idle_commands(&mut self) -> VkResult<vk::CommandBuffer> {
        // SAFETY: the semaphore and the pool are its own.
        unsafe {
            let done = self.raw.get_semaphore_counter_value(self.done)?;
            if let Some((_, commands)) = self.commands.pop_front_if(|(ticket, _)| *ticket <= done) {
                return Ok(commands);
            }
            let one = vk::CommandBufferAllocateInfo::default().command_pool(self.pool).command_buffer_count(1);
            Ok(self.raw.allocate_command_buffers(&one)?[0])
        }
    }

    /// # Safety
    /// As for [`CopyEngine::copy`].
    unsafe fn submit(&mut self, out: &wgpu::Buffer, sources: &[(Span, usize)]) -> VkResult<u64> {
        let (commands, tickets, semaphores) = ([self.idle_commands()?], [self.ticket + 1], [self.done]);
        let once = vk::CommandBufferBeginInfo::default().flags(vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT);
        let mut timeline = vk::TimelineSemaphoreSubmitInfo::default().signal_semaphore_values(&tickets);
        let submission = vk::SubmitInfo::default().command_buffers(&commands).signal_semaphores(&semaphores);
        // SAFETY: the command buffer is idle, and the buffers are the caller's duty.
        unsafe {
            self.raw.begin_command_buffer(commands[0], &once)?;
            let mut at = 0;
            for (source, bytes) in sources.iter().filter(|(_, bytes)| *bytes > 0) {
                let src_offset = source.offset + source.lead as u64;
                let region = vk::BufferCopy { src_offset, dst_offset: at, size: *bytes as u64 };
                self.raw.cmd_copy_buffer(commands[0], raw_buffer(&source.buffer)?, raw_buffer(out)?, &[region]);
                at += region.size;
            }
            self.raw.end_command_buffer(commands[0])?;
            self.raw.queue_submit(self.queue, &[submission.push_next(&mut timeline)], vk::Fence::null())?;
        }
        self.ticket += 1;
        self.commands.push_back((self.ticket, commands[0]));
        Ok(self.ticket)
    }
}

impl CopyEngine for TransferQueue {
    fn buffer(&self, size: u64) -> Option<wgpu::Buffer> {
        let usage = vk::BufferUsageFlags::STORAGE_BUFFER | vk::BufferUsageFlags::TRANSFER_DST;
        let info = shared(vk::BufferCreateInfo::default().size(size).usage(usage), &self.families);
        let is_on_card = |kind: &u32| {
            self.kinds.memory_types[*kind as usize].property_flags.contains(vk::MemoryPropertyFlags::DEVICE_LOCAL)
        };
        // SAFETY: the memory is of a kind and a size that the buffer asks for.
        unsafe {
            let buffer = self.raw.create_buffer(&info, None).ok()?;
            let needs = self.raw.get_buffer_memory_requirements(buffer);
            let mut kinds = (0..self.kinds.memory_type_count).filter(|kind| needs.memory_type_bits >> kind & 1 == 1);
            let memory = kinds.find(is_on_card).and_then(|kind| {
                let info = vk::MemoryAllocateInfo::default().allocation_size(needs.size).memory_type_index(kind);
                self.raw.allocate_memory(&info, None).ok()
            });
            wrapped(&self.device, self.raw.clone(), (buffer, memory), size, Box::new(()))
        }
    }

    unsafe fn copy(&mut self, out: &wgpu::Buffer, sources: &[(Span, usize)]) -> Result<u64, String> {
        // SAFETY: the caller's duty.
        unsafe { self.submit(out, sources) }.map_err(|cause| format!("an upload was refused ({cause})"))
    }

    fn wait(&self, ticket: u64, patience: Duration) -> Result<u64, String> {
        let (semaphores, tickets) = ([self.done], [ticket]);
        let wait = vk::SemaphoreWaitInfo::default().semaphores(&semaphores).values(&tickets);
        // SAFETY: the semaphore is its own.
        let done = unsafe {
            self.raw
                .wait_semaphores(&wait, patience.as_nanos() as u64)
                .and_then(|()| self.raw.get_semaphore_counter_value(self.done))
        };
        done.map_err(|cause| format!("an upload did not end ({cause})"))
    }

    fn hold_back(&self, queue: &wgpu::Queue, ticket: u64) {
        // SAFETY: nothing is destroyed through it, and the semaphore outlives every submission.
        if let Some(queue) = unsafe { queue.as_hal::<Vulkan>() } {
            queue.add_wait_semaphore(self.done, Some(ticket), vk::PipelineStageFlags::ALL_COMMANDS);
        }
    }
}

impl Drop for TransferQueue {
    fn drop(&mut self) {
        // SAFETY: it goes with the owner of both queues, and nothing uses its objects once they are idle.
        unsafe {
            self.raw.device_wait_idle().ok();
            self.raw.destroy_semaphore(self.done, None);
            self.raw.destroy_command_pool(self.pool, None);
        }
    }
}
