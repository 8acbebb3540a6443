//! Saved prefixes: states that earlier requests reached, in memory and on disk. A request resumes from the longest.

mod contents;
mod disk;
mod eviction;
mod files;
mod keys;
mod memory;
mod offload;
mod paused;
mod room;
mod writer;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use deltafin_kernels::Device;

use crate::{LayerShape, Segment, Sequence};
use disk::Disk;
use memory::Memory;
use offload::HostOffload;
use writer::Writer;

/// The most prefixes that one pass hands out, and that wait to be written.
const MOST_IN_FLIGHT: u64 = 16;
/// A stalled disk must not stop the model.
const DISK_PATIENCE: Duration = Duration::from_secs(30);

pub struct Room {
    pub memory: u64,
    /// A folder, which other processes and models may share, and the most that all its files may take.
    pub disk: Option<(PathBuf, u64)>,
}

pub struct Prefixes {
    memory: Memory,
    disk: Option<(Arc<Disk>, Writer)>,
    in_flight: usize,
    per_pass: usize,
    offload: Option<HostOffload>,
}

impl Prefixes {
    /// `identity` stands for all that decides a state besides the tokens: weights, their form and the arithmetic.
    pub fn open(
        device: Arc<dyn Device>,
        shapes: &[LayerShape],
        identity: [u8; 32],
        room: Room,
    ) -> std::io::Result<Self> {
        let in_flight = Self::in_flight(shapes, room.memory, room.disk.is_some());
        let disk = room.disk.map(|(folder, budget)| Arc::new(Disk::new(folder, budget, identity, device, shapes)));
        let disk = disk.map(|disk| Writer::start(disk.clone(), in_flight).map(|writer| (disk, writer))).transpose()?;
        Ok(Self { memory: Memory::new(room.memory), disk, in_flight, per_pass: in_flight, offload: None })
    }

    /// For sequences that run on a card, which has room for this many prefixes from one pass. `host` is the device that
    /// they were opened with.
    pub fn beside(self, card: Arc<dyn Device>, host: Arc<dyn Device>, per_pass: usize) -> Self {
        Self { per_pass: self.per_pass.min(per_pass), offload: Some(HostOffload::new(card, host)), ..self }
    }

    /// Recurrent state is large, so its copies are limited: to those that memory has room for, or two for the disk.
    pub fn in_flight(shapes: &[LayerShape], memory: u64, disk: bool) -> usize {
        let each = shapes.iter().map(|shape| shape.fixed_bytes()).sum::<u64>().max(1);
        (memory / each).clamp(if disk { 2 } else { 0 }, MOST_IN_FLIGHT) as usize
    }

    pub fn is_on(&self) -> bool {
        self.in_flight > 0
    }

    /// How many prefixes one pass may hand out.
    pub fn per_pass(&self) -> usize {
        self.per_pass
    }

    /// The longest saved prefix of `tokens`. With a `drafter`, only one that holds its rows will do.
    ///
    /// Those saved at the `landmarks` count as used too, for other conversations and later turns will need them.
    pub fn longest(&mut self, tokens: &[u32], landmarks: &[usize], drafter: Option<u64>) -> Option<Sequence> {
        let found = self.find(tokens, landmarks, drafter)?;
        match &mut self.offload {
            Some(offload) => {
                offload.move_to_card(found).inspect_err(|cause| tracing::warn!("can't resume a prefix: {cause}")).ok()
            }
            None => Some(found),
        }
    }

    fn find(&mut self, tokens: &[u32], landmarks: &[usize], drafter: Option<u64>) -> Option<Sequence> {
        let in_memory = self.memory.longest(tokens, landmarks, drafter);
        let Some((disk, writer)) = &self.disk else { return in_memory };
        let known = in_memory.as_ref().map_or(0, |sequence| sequence.tokens.len());
        let (on_disk, used) = disk.longest(tokens, in_memory.as_ref(), landmarks, drafter);
        writer.touch(used);
        let waiting = writer.longest(tokens, drafter);
        let found = [on_disk, waiting].into_iter().flatten().max_by_key(|sequence| sequence.tokens.len());
        let found = found.filter(|sequence| sequence.tokens.len() > known);
        found.inspect(|sequence| self.memory.insert(sequence.clone(), &writer.unwritten())).or(in_memory)
    }

    /// The disk is written behind, and skips some prefixes if it can't keep up.
    pub fn save(&mut self, sequence: Sequence) {
        self.store(sequence, false);
    }

    /// For a prefix that a reply is to go on from. If the disk is behind, this waits for it.
    pub fn save_for_retry(&mut self, sequence: Sequence) {
        self.store(sequence, true);
    }

    fn store(&mut self, mut sequence: Sequence, is_needed: bool) {
        // A pass that was given up has left its pages there.
        sequence.cut_caches(sequence.tokens.len());
        if let Some(offload) = &mut self.offload {
            match offload.move_to_host(sequence) {
                Ok(on_host) => sequence = on_host,
                Err(cause) => return tracing::warn!("can't save a prefix: {cause}"),
            }
        }
        if let Some((_, writer)) = &self.disk {
            writer.write(sequence.clone(), is_needed);
        }
        let unwritten = self.disk.as_ref().map(|(_, writer)| writer.unwritten());
        self.memory.insert(sequence, &unwritten.unwrap_or_default());
    }

    /// Before a pass that will hand out more: waits for the disk while what it has yet to take is over the budget.
    pub fn catch_up(&self) {
        if let Some((_, writer)) = self.disk.as_ref().filter(|(_, writer)| self.memory.excess(&writer.unwritten()) > 0)
        {
            writer.wait(DISK_PATIENCE);
        }
    }

    fn disk(&self) -> Option<&Disk> {
        self.disk.as_ref().map(|(disk, _)| &**disk)
    }

    /// Writes a prompt's unfinished pass to the disk, and says whether that could be done. `drafter` is the one that its
    /// taps are for.
    pub fn pause(&self, device: &dyn Device, sequence: &Sequence, segment: &Segment, drafter: Option<u64>) -> bool {
        let Some(disk) = self.disk() else { return false };
        disk.write_pass(device, sequence, segment, drafter)
            .inspect_err(|error| tracing::warn!("can't save a prompt's pass in {}: {error}", disk.folder()))
            .unwrap_or(false)
    }

    pub fn has_paused(&self, tokens: &[u32], known: usize, drafter: Option<u64>) -> bool {
        self.disk().is_some_and(|disk| disk.find_pass(tokens, known, drafter).is_some())
    }

    /// The longest [paused](Self::pause) pass over a prefix of `tokens`, if it ends past `known` of them.
    pub fn paused(
        &self,
        device: &dyn Device,
        tokens: &[u32],
        known: usize,
        drafter: Option<u64>,
        offloads: bool,
    ) -> Option<(Sequence, Segment)> {
        self.disk()?.read_pass(device, tokens, known, drafter, offloads)
    }

    /// Removes the paused pass that ends with these tokens.
    pub fn forget_paused(&self, tokens: &[u32], drafter: Option<u64>) {
        self.disk().inspect(|disk| disk.remove_pass(tokens, drafter));
    }

    /// Writes an unfinished reply to the disk, under a hash of its request.
    pub fn save_reply(&self, request: &[u8; 32], reply: &[u8]) {
        if let Some(disk) = self.disk()
            && let Err(error) = disk.write_reply(request, reply)
        {
            tracing::warn!("can't save an unfinished reply in {}: {error}", disk.folder());
        }
    }

    pub fn reply(&self, request: &[u8; 32]) -> Option<Vec<u8>> {
        self.disk()?.read_reply(request)
    }

    pub fn forget_reply(&self, request: &[u8; 32]) {
        self.disk().inspect(|disk| disk.remove_reply(request));
    }
}

fn serves(saved: &Sequence, tokens: &[u32], drafter: Option<u64>) -> bool {
    tokens.starts_with(&saved.tokens) && drafter.is_none_or(|drafter| saved.drafter() == Some(drafter))
}
