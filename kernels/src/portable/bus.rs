//! Uploads that run beside the kernels, on a card that has an engine for copies.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::memory::{Block, Span};
use crate::card::UPLOAD_AHEAD_BYTES;

/// Copies are done in order, and their tickets count them from 1. An error is the driver's own words.
pub trait CopyEngine: Send {
    /// A buffer that both it and the kernels can use.
    fn buffer(&self, size: u64) -> Option<wgpu::Buffer>;

    /// Starts putting so many bytes of each source one after another.
    ///
    /// # Safety
    /// `out` must be one of its buffers, with room for them, and the sources imported. All must last until the copy is
    /// done, and no kernel may use `out` before.
    unsafe fn copy(&mut self, out: &wgpu::Buffer, sources: &[(Span, usize)]) -> Result<u64, String>;

    /// The last ticket that is done, once this one is.
    fn wait(&self, ticket: u64, patience: Duration) -> Result<u64, String>;

    /// The queue's next submission does not start before this copy is done.
    fn hold_back(&self, queue: &wgpu::Queue, ticket: u64);
}

/// A block that is being filled. The copy and every batch that reads it hold it, so it is not filled again before.
pub struct Arrival {
    _block: Block,
    pub ticket: u64,
}

struct Upload {
    arrival: Arc<Arrival>,
    _sources: Vec<(Span, usize)>,
    /// Of the host's memory that could be used for something else.
    held_bytes: u64,
}

pub struct Bus {
    /// Before the uploads, as dropping it waits for them.
    pub engine: Box<dyn CopyEngine>,
    uploads: VecDeque<Upload>,
}

impl Bus {
    pub fn new(engine: Box<dyn CopyEngine>) -> Self {
        Self { engine, uploads: VecDeque::new() }
    }

    /// Waits for this ticket, and lets go of all that is done.
    pub fn catch_up(&mut self, ticket: u64, patience: Duration) -> Result<(), String> {
        if !self.uploads.is_empty() {
            let done = self.engine.wait(ticket, patience)?;
            self.uploads.retain(|upload| upload.arrival.ticket > done);
        }
        Ok(())
    }

    pub fn last_ticket(&self) -> u64 {
        self.uploads.back().map_or(0, |upload| upload.arrival.ticket)
    }

    /// The last that must be done before another upload may hold the host's memory.
    pub fn overdue_ticket(&self) -> u64 {
        let mut held = 0;
        let is_overdue = |upload: &&Upload| {
            held += upload.held_bytes;
            held > UPLOAD_AHEAD_BYTES
        };
        self.uploads.iter().rev().find(is_overdue).map_or(0, |upload| upload.arrival.ticket)
    }

    /// `block` is of the engine's buffers, and `sources` are imported. Those that `are_resident` hold nothing up.
    pub fn send(&mut self, block: Block, sources: Vec<(Span, usize)>, are_resident: bool) -> Result<Span, String> {
        let out = block.span();
        let bytes = sources.iter().map(|(_, bytes)| *bytes as u64).sum();
        assert!(bytes <= out.size);
        // SAFETY: the upload keeps both sides, and a batch that is given the span waits for its ticket.
        let ticket = unsafe { self.engine.copy(&out.buffer, &sources) }?;
        let arrival = Arc::new(Arrival { _block: block, ticket });
        let held_bytes = if are_resident { 0 } else { bytes };
        self.uploads.push_back(Upload { arrival: arrival.clone(), _sources: sources, held_bytes });
        Ok(Span { arrival: Some(arrival), ..out })
    }
}
