//! One run on its way into memory: in parts from several copies, and again from others if one fails.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Weak};

use deltafin_kernels::Bytes;

use super::schedule::Rank;
use super::slab::{Slab, Slabs, slab_len};
use super::transfer::{ReadBuffer, Sample, Transfer, fault};
use crate::catalog::{Copies, Part, any_copy, each_copy, is_loose};
use crate::{Catalog, Result, StorageError};

/// Reads are cancelled when their cancel token is dropped.
pub type CancelToken = Arc<()>;
pub type Arrival = (Part, Result<Bytes>);

pub struct ReadRequest {
    pub part: Part,
    pub rank: Rank,
    pub slabs: Slabs,
    pub reply: Sender<Arrival>,
    pub cancel_token: Weak<()>,
}

impl ReadRequest {
    pub fn is_wanted(&self) -> bool {
        self.cancel_token.strong_count() > 0
    }
}

/// A new slab for a read, to be made outside the queue's lock.
pub struct Allocation {
    pub read: u64,
    pub slabs: Slabs,
    pub len: usize,
}

pub struct PendingRead {
    pub id: u64,
    pub request: ReadRequest,
    /// Those still to be tried.
    pub copies: Copies,
    /// Those that have failed before, for when the others fail too.
    last_resort: Copies,
    /// Copies that were all zeros, which a tensor of the trunk may be. They are at fault if another copy isn't.
    doubted: Copies,
    /// Whether one copy must give it all, so that a fault can be blamed on it.
    is_unsplit: bool,
    len: usize,
    /// Its memory, until the first part is taken.
    slab: Option<Slab>,
    is_allocating: bool,
    pub buffer: Option<Arc<ReadBuffer>>,
    /// The copy that gave the first part.
    first: Copies,
    taken: usize,
    arrived: usize,
    samples: Vec<Sample>,
}

pub enum Verdict {
    Pending,
    Sound(Bytes),
    Faulty(Copies, StorageError),
}

impl PendingRead {
    pub fn new(catalog: &Catalog, id: u64, request: ReadRequest) -> Self {
        let (piece, all) = (&catalog.pieces[request.part.piece], catalog.copies(request.part));
        let copies = Some(all & !piece.failed.load(Relaxed)).filter(|&sound| sound != 0).unwrap_or(all);
        let len = piece.run(request.part.run).0.len as usize;
        Self {
            id,
            slab: None,
            is_allocating: false,
            request,
            copies,
            last_resort: all & !copies,
            doubted: 0,
            is_unsplit: false,
            len,
            buffer: None,
            first: 0,
            taken: 0,
            arrived: 0,
            samples: Vec::new(),
        }
    }

    /// The bytes that can be handed out now.
    pub fn left(&self) -> u64 {
        if self.is_allocating { 0 } else { (self.len - self.taken) as u64 }
    }

    /// The copies that may give its next part.
    pub fn sources(&self) -> Copies {
        if self.is_unsplit && self.taken > 0 { self.first } else { self.copies }
    }

    fn copy_on(&self, drive: usize) -> Copies {
        each_copy(self.sources() & any_copy(drive)).next().unwrap_or(0)
    }

    /// Whether this drive's bytes would have to be moved, as a shard's lie elsewhere in their pages than a loose file's.
    pub fn is_misaligned_on(&self, drive: usize) -> bool {
        self.buffer.is_some() && is_loose(self.first) != is_loose(self.copy_on(drive))
    }

    pub fn allocated(&mut self, slab: Slab) {
        self.slab = Some(slab);
        self.is_allocating = false;
    }

    /// Its next part, or else the memory that it needs first.
    pub fn take(&mut self, catalog: &Catalog, drive: usize, bytes: u64) -> std::result::Result<Transfer, Allocation> {
        let part = self.request.part;
        let copy = self.copy_on(drive);
        let buffer = match &self.buffer {
            Some(buffer) => buffer.clone(),
            None => {
                let len = slab_len(self.len as u64);
                let Some(slab) = self.slab.take().or_else(|| self.request.slabs.take_free(len)) else {
                    self.is_allocating = true;
                    return Err(Allocation { read: self.id, slabs: self.request.slabs.clone(), len });
                };
                self.first = copy;
                self.buffer.insert(ReadBuffer::new(slab, catalog.locate(part, copy).1, self.len)).clone()
            }
        };
        let (piece, bytes) = (&catalog.pieces[part.piece], self.taken..buffer.cut(self.taken, bytes));
        self.taken = bytes.end;
        let minds_zeros = piece.is_expert() || (self.copies | self.doubted).count_ones() > 1;
        Ok(Transfer { part, copy, buffer, bytes, minds_zeros, sums: piece.sums.get().is_some() })
    }

    /// Starts again in fresh memory, as reads into the old may still be under way.
    pub fn restart(&mut self, without: Copies) {
        (self.copies, self.buffer, self.taken, self.arrived) = (self.copies & !without, None, 0, 0);
        self.samples.clear();
        if self.copies == 0 {
            self.copies = std::mem::take(&mut self.last_resort);
        }
    }

    pub fn arrive(&mut self, catalog: &Catalog, bytes: usize, sample: Sample) -> Verdict {
        self.samples.push(sample);
        self.arrived += bytes;
        if self.arrived < self.len {
            return Verdict::Pending;
        }
        self.samples.sort_by_key(|sample| sample.from);
        let (part, mut sum) = (self.request.part, self.samples[0].sum.clone());
        self.samples[1..].iter().for_each(|sample| sum.combine(&sample.sum));
        let zeros = self.samples.iter().filter(|sample| sample.is_zero).count();
        let (is_zero, is_unchecked) = (zeros == self.samples.len(), catalog.pieces[part.piece].sums.get().is_none());
        let fault = fault(catalog, part, self.first, sum.finalize(), is_zero);

        if self.samples.iter().any(|sample| sample.copy != self.first) && (fault.is_some() || is_unchecked && zeros > 0)
        {
            self.is_unsplit = true;
            self.restart(0);
        } else if let Some(error) = fault {
            return Verdict::Faulty(self.first, error);
        } else if is_zero && is_unchecked && self.copies != self.first {
            self.doubted |= self.first;
            self.restart(self.first);
        } else if let Some(buffer) = self.buffer.take() {
            for copy in each_copy(self.doubted).filter(|_| !is_zero) {
                catalog.pass_over(part, copy, &catalog.complain(part, copy, 0, "is all zeros"));
            }
            // SAFETY: every byte has arrived, and the read gives out no more transfers.
            return Verdict::Sound(unsafe { buffer.finish() });
        }
        Verdict::Pending
    }
}

impl Catalog {
    pub(crate) fn pass_over(&self, part: Part, copy: Copies, error: &StorageError) {
        let piece = &self.pieces[part.piece];
        piece.failed.fetch_or(copy, Relaxed);
        if piece.reported.fetch_or(copy, Relaxed) & copy == 0 {
            tracing::warn!("{error}. Using another copy");
        }
    }
}
