//! Recording kernels, submitting them in short batches, and reading results back.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use memmap2::{MmapMut, MmapRaw};
use wgpu::BufferUsages as Usage;

use super::bus::Bus;
use super::kernels::{Kernel, Pipeline};
use super::memory::{Import, Memory, Span, WORD};
use super::native::Native;
use super::{Adapter, Result};
use crate::DeviceError;
use crate::card::{UPLOAD_AHEAD_BYTES, out_of_memory};

/// Watchdogs end a submission after two seconds. This takes the slowest GPU that is of any use under a tenth of one.
pub const MOST_OPERATIONS: usize = 1 << 34;
/// A card whose speed is known may have as many as take it this long.
const SUBMISSION_SECONDS: f64 = 0.01;
/// The card starts on these while the next are recorded.
const MOST_DISPATCHES: usize = 128;
/// One is recorded while the others run.
const BATCHES: usize = 4;
const INBOX_BYTES: usize = 8 << 20;
const OUTBOX_BYTES: u64 = 8 << 20;
/// As in `math.wgsl`.
const GRID_SIDE: usize = 32_768;
const PATIENCE: Duration = Duration::from_secs(120);

/// Carries a batch's values from the host.
struct Inbox {
    map: Arc<MmapRaw>,
    buffer: wgpu::Buffer,
    /// Without it the bytes go by way of the driver, which is far slower.
    import: Option<Import>,
}

impl Inbox {
    fn new(memory: &Arc<Memory>) -> Result<Self> {
        let map = Arc::new(MmapRaw::from(MmapMut::map_anon(INBOX_BYTES).map_err(|_| out_of_memory())?));
        // SAFETY: it is a mapping of its own.
        let import = unsafe { memory.import(map.as_ptr(), INBOX_BYTES, Box::new(map.clone())) };
        let buffer = match &import {
            Some(import) => import.buffer.clone(),
            None => memory.create(INBOX_BYTES as u64, Usage::STORAGE | Usage::COPY_DST)?,
        };
        Ok(Self { map, buffer, import })
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: only the card shares the mapping, and it reads only while the inbox is in flight.
        unsafe { std::slice::from_raw_parts_mut(self.map.as_mut_ptr(), INBOX_BYTES) }
    }
}

#[derive(Clone)]
struct Dispatch {
    pipeline: wgpu::ComputePipeline,
    group: wgpu::BindGroup,
    arguments: Vec<u32>,
    grid: [u32; 3],
}

#[derive(Default)]
struct Batch {
    /// `None` ends a compute pass.
    dispatches: Vec<Option<Dispatch>>,
    inbox_bytes: usize,
    operations: usize,
    /// The spans with a lease or an arrival.
    held: Vec<Span>,
    leased_bytes: usize,
}

pub struct Queue {
    memory: Arc<Memory>,
    /// Before all that its copies and the kernels use, as dropping it waits for both.
    bus: Option<Bus>,
    wgpu: wgpu::Queue,
    pipelines: Vec<Pipeline>,
    /// Of a submission.
    pub most_operations: usize,
    batch: Batch,
    /// The first is the batch's.
    inboxes: VecDeque<Inbox>,
    in_flight: VecDeque<(wgpu::SubmissionIndex, Vec<Span>)>,
    outbox: wgpu::Buffer,
    /// The passes that have run, and those that were submitted. wgpu takes a failed Metal command buffer for a success.
    counter: wgpu::Buffer,
    pub(super) passes: u32,
    /// Once set, nothing is read from the card again.
    fault: Arc<OnceLock<String>>,
    #[cfg(test)]
    pub(super) calls: Option<Vec<super::tests::Call>>,
}

impl Queue {
    pub fn open(adapter: &Adapter, budget: u64) -> Result<(Arc<Memory>, Self)> {
        let (device, wgpu, native) = Native::open(adapter)?;
        let fault = Arc::new(OnceLock::new());
        let (on_error, on_loss) = (fault.clone(), fault.clone());
        device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| drop(on_error.set(error.to_string()))));
        device.set_device_lost_callback(move |_, cause| drop(on_loss.set(format!("the device was lost ({cause})"))));
        let memory = Memory::new(device, native, budget);
        let queue = Self {
            bus: memory.native.copy_engine(&memory.device).map(Bus::new),
            wgpu,
            pipelines: Vec::new(),
            most_operations: MOST_OPERATIONS,
            batch: Batch::default(),
            inboxes: (0..BATCHES).map(|_| Inbox::new(&memory)).collect::<Result<_>>()?,
            in_flight: VecDeque::new(),
            outbox: memory.create(OUTBOX_BYTES, Usage::MAP_READ | Usage::COPY_DST)?,
            counter: memory.create(WORD as u64, Usage::STORAGE | Usage::COPY_SRC)?,
            passes: 0,
            fault,
            memory: memory.clone(),
            #[cfg(test)]
            calls: None,
        };
        Ok((memory, queue))
    }

    pub fn fail(&self, cause: impl ToString) -> DeviceError {
        DeviceError(format!("the GPU failed: {}", self.fault.get_or_init(|| cause.to_string())))
    }

    fn check(&self) -> Result<()> {
        self.fault.get().map_or(Ok(()), |cause| Err(self.fail(cause)))
    }

    /// In operations a second. Each piece that a product is cut into leaves a large card half idle at its end.
    pub fn note_speed(&mut self, speed: f64) {
        self.most_operations = MOST_OPERATIONS.max((SUBMISSION_SECONDS * speed) as usize);
    }

    pub fn has_bus(&self) -> bool {
        self.bus.is_some()
    }

    pub fn has_run(&self, kernel: Kernel) -> bool {
        self.pipelines.iter().any(|pipeline| pipeline.kernel == kernel)
    }

    fn pipeline(&mut self, kernel: Kernel) -> Pipeline {
        if !self.has_run(kernel) {
            self.pipelines.push(Pipeline::new(&self.memory.device, &self.memory.native, kernel));
        }
        self.pipelines.iter().find(|pipeline| pipeline.kernel == kernel).expect("just made").clone()
    }

    fn prepare(&mut self, kernel: Kernel, grid: [usize; 3], bindings: &[&Span], arguments: &[usize]) -> Dispatch {
        let pipeline = self.pipeline(kernel);
        assert_eq!(arguments.len(), pipeline.arguments, "{kernel:?}");
        let entries = Vec::from_iter((0..).zip(bindings).map(|(binding, span)| {
            let range =
                wgpu::BufferBinding { buffer: &span.buffer, offset: span.offset, size: NonZeroU64::new(span.size) };
            wgpu::BindGroupEntry { binding, resource: wgpu::BindingResource::Buffer(range) }
        }));
        let descriptor = wgpu::BindGroupDescriptor { label: None, layout: &pipeline.layout, entries: &entries };
        let narrow = |value: usize| u32::try_from(value).expect("a binding has under 2³² bytes");
        Dispatch {
            group: self.memory.device.create_bind_group(&descriptor),
            pipeline: pipeline.wgpu,
            arguments: arguments.iter().copied().map(narrow).collect(),
            grid: grid.map(narrow),
        }
    }

    pub fn dispatch(
        &mut self,
        kernel: Kernel,
        grid: [usize; 3],
        bindings: &[&Span],
        arguments: &[usize],
        operations: usize,
    ) -> Result<()> {
        if grid.contains(&0) {
            return Ok(());
        }
        if self.batch.operations > 0 && self.batch.operations + operations > self.most_operations {
            self.submit()?;
        }
        let dispatch = self.prepare(kernel, grid, bindings, arguments);
        #[cfg(test)]
        let call = super::tests::Call::before(self, kernel, dispatch.grid, bindings, &dispatch.arguments);
        self.hold(bindings);
        let batch = &mut self.batch;
        batch.dispatches.push(Some(dispatch));
        batch.operations += operations;
        if batch.dispatches.len() >= MOST_DISPATCHES || batch.leased_bytes >= UPLOAD_AHEAD_BYTES as usize / BATCHES {
            self.submit()?;
        }
        #[cfg(test)]
        super::tests::Call::after(call, self, bindings);
        Ok(())
    }

    /// Keeps their bytes as they are until all that has been recorded has run.
    pub fn hold(&mut self, spans: &[&Span]) {
        for span in spans.iter().filter(|span| !span.lease.is_empty() || span.arrival.is_some()) {
            self.batch.held.push((*span).clone());
            self.batch.leased_bytes += span.lease.len();
        }
    }

    /// Kernels of 256 threads have a thread for each of `count` things, and the others a group.
    pub fn for_each(
        &mut self,
        kernel: Kernel,
        count: usize,
        bindings: &[&Span],
        arguments: &[usize],
        operations: usize,
    ) -> Result<()> {
        let groups = if self.pipeline(kernel).threads == 256 { count.div_ceil(256) } else { count };
        self.dispatch(kernel, [groups.min(GRID_SIDE), groups.div_ceil(GRID_SIDE), 1], bindings, arguments, operations)
    }

    /// wgpu puts a barrier before each kernel that changes a buffer's use, unless that is its first use in the pass.
    pub fn end_pass(&mut self) {
        if let Some(Some(_)) = self.batch.dispatches.last() {
            self.batch.dispatches.push(None);
        }
    }

    /// Copies whole words to byte `at` of `out`.
    pub fn carry(&mut self, out: &Span, at: usize, source: &Span, bytes: usize) -> Result<()> {
        let words = bytes.div_ceil(WORD);
        self.for_each(Kernel::Carry, words, &[out, source], &[words, at / WORD, source.lead / WORD], 0)
    }

    pub fn write(&mut self, out: &Span, mut at: usize, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            if self.batch.inbox_bytes == INBOX_BYTES {
                self.submit()?;
            }
            let lead = self.batch.inbox_bytes;
            let some = bytes.split_off(..bytes.len().min(INBOX_BYTES - lead)).expect("no more than there are");
            self.inboxes[0].bytes()[lead..][..some.len()].copy_from_slice(some);
            self.batch.inbox_bytes += some.len().next_multiple_of(WORD);
            self.carry(out, at, &Span { lead, ..Span::whole(&self.inboxes[0].buffer) }, some.len())?;
            at += some.len();
        }
        Ok(())
    }

    pub fn submit(&mut self) -> Result<()> {
        self.submit_with(|_| {})
    }

    fn submit_with(&mut self, last: impl FnOnce(&mut wgpu::CommandEncoder)) -> Result<()> {
        let batch = std::mem::take(&mut self.batch);
        let tick = self.prepare(Kernel::Tick, [1; 3], &[&Span::whole(&self.counter)], &[1]);
        self.check()?;
        let inbox = &mut self.inboxes[0];
        if inbox.import.is_none() && batch.inbox_bytes > 0 {
            self.wgpu.write_buffer(&inbox.buffer.clone(), 0, &inbox.bytes()[..batch.inbox_bytes]);
        }
        let mut encoder = self.memory.device.create_command_encoder(&Default::default());
        for dispatches in batch.dispatches.split(Option::is_none) {
            let mut pass = encoder.begin_compute_pass(&Default::default());
            for Dispatch { pipeline, group, arguments, grid: [x, y, z] } in dispatches.iter().flatten().chain([&tick]) {
                pass.set_pipeline(pipeline);
                pass.set_bind_group(0, group, &[]);
                pass.set_immediates(0, bytemuck::cast_slice(arguments));
                pass.dispatch_workgroups(*x, *y, *z);
            }
            self.passes = self.passes.wrapping_add(1);
        }
        last(&mut encoder);
        let awaited = batch.held.iter().filter_map(|span| Some(span.arrival.as_ref()?.ticket)).max();
        if let Some((bus, ticket)) = self.bus.as_ref().zip(awaited) {
            bus.engine.hold_back(&self.wgpu, ticket);
        }
        let index = self.wgpu.submit([encoder.finish()]).ok_or_else(|| self.fail("it refused its work"))?;
        self.in_flight.push_back((index, batch.held));
        self.inboxes.rotate_left(1);
        self.wait_until(BATCHES - 1)
    }

    /// Sleeps until no more than so many batches are in flight.
    fn wait_until(&mut self, in_flight: usize) -> Result<()> {
        if let Some(last) = self.in_flight.len().checked_sub(in_flight + 1) {
            self.check()?;
            let wait = wgpu::PollType::Wait {
                submission_index: Some(self.in_flight[last].0.clone()),
                timeout: Some(PATIENCE),
            };
            // wgpu panics if it is the wait that finds the device lost.
            let polled = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| self.memory.device.poll(wait)));
            polled.map_err(|_| self.fail("the device was lost"))?.map_err(|cause| self.fail(cause))?;
            self.in_flight.drain(..=last);
        }
        self.await_upload(|_| 0)
    }

    /// Sleeps until the bus has done the upload with this ticket.
    fn await_upload(&mut self, ticket: impl FnOnce(&Bus) -> u64) -> Result<()> {
        self.check()?;
        let caught_up = self.bus.as_mut().map_or(Ok(()), |bus| bus.catch_up(ticket(bus), PATIENCE));
        caught_up.map_err(|cause| self.fail(cause))
    }

    /// Starts an upload beside the kernels, unless there is no engine or no room for that.
    pub fn send(&mut self, sources: Vec<(Span, usize)>, are_resident: bool) -> Result<Option<Span>> {
        self.await_upload(|bus| if are_resident { 0 } else { bus.overdue_ticket() })?;
        let Some(bus) = &mut self.bus else { return Ok(None) };
        let bytes = sources.iter().map(|(_, bytes)| bytes).sum();
        let block = self.memory.block_for_upload(bytes, &*bus.engine);
        block.map(|block| bus.send(block, sources, are_resident)).transpose().map_err(|cause| self.fail(cause))
    }

    /// Waits for all kernels and uploads.
    pub fn finish(&mut self) -> Result<()> {
        self.read(&[])?;
        self.await_upload(Bus::last_ticket)
    }

    /// The first so many words of each block, one after another, once all that has been recorded is known to have run.
    pub fn read(&mut self, blocks: &[(&Span, usize)]) -> Result<Vec<f32>> {
        let mut all = crate::allocator::zeros(blocks.iter().map(|(_, words)| words).sum())?;
        let mut left = VecDeque::from_iter(blocks.iter().map(|&(span, words)| (span, 0, 4 * words as u64)));
        let mut out: &mut [u8] = bytemuck::cast_slice_mut(&mut all);
        loop {
            let (counter, outbox, mut end) = (self.counter.clone(), self.outbox.clone(), 4);
            self.submit_with(|encoder| {
                encoder.copy_buffer_to_buffer(&counter, 0, &outbox, 0, 4);
                while let Some((span, from, to)) = left.front_mut().filter(|_| end < OUTBOX_BYTES) {
                    let bytes = (*to - *from).min(OUTBOX_BYTES - end);
                    encoder.copy_buffer_to_buffer(&span.buffer, *from, &outbox, end, bytes);
                    (*from, end) = (*from + bytes, end + bytes);
                    left.pop_front_if(|(_, from, to)| from == to);
                }
            })?;
            outbox.map_async(wgpu::MapMode::Read, .., drop);
            self.wait_until(0)?;
            let view = outbox.get_mapped_range(..).map_err(|cause| self.fail(cause))?;
            let (count, bytes) = view[..end as usize].split_at(4);
            let is_whole = count == self.passes.to_le_bytes();
            out.split_off_mut(..bytes.len()).expect("room for all").copy_from_slice(bytes);
            drop(view);
            outbox.unmap();
            if !is_whole {
                return Err(self.fail("it dropped some of its work, as it does after a timeout"));
            }
            if left.is_empty() {
                return Ok(all);
            }
        }
    }
}
