//! Threads that wait for the drives, so that the compute threads never do.

mod drive_stats;
mod file;
#[allow(unsafe_code)]
mod pending;
mod queue;
mod schedule;
#[allow(unsafe_code)]
mod slab;
mod threads;
#[allow(unsafe_code)]
mod transfer;

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Weak};

use deltafin_kernels::Bytes;

use crate::catalog::Part;
use crate::{Catalog, Result, StorageError};
pub(crate) use file::{Access, PAGE};
use pending::ReadRequest;
pub(crate) use pending::{Arrival, CancelToken};
pub(crate) use schedule::Rank;
pub use slab::release_heap;
pub(crate) use slab::{Slabs, slab_len};
use threads::{THREADS_A_DRIVE, Threads};
pub(crate) use transfer::{fault, is_zero, nan_scale};

/// Running totals.
#[derive(Clone, Debug, Default)]
pub struct Traffic {
    /// Distinct experts, layer by layer and pass by pass.
    pub experts_needed: u64,
    pub expert_reads: u64,
    /// With any read under way.
    pub reading_seconds: f64,
    pub drives: Vec<DriveTraffic>,
}

#[derive(Clone, Debug)]
pub struct DriveTraffic {
    pub path: String,
    pub bytes_read: u64,
    /// The most bytes a second that it has kept up while it had work.
    pub best_speed: f64,
}

/// Shows the drives to any thread, also in the middle of a pass.
pub struct DriveGauge(pub(crate) Weak<Readers>);

impl DriveGauge {
    /// The most files that the readers and the downloaders have open at once.
    pub fn most_open_files(&self) -> usize {
        self.0.upgrade().map_or(0, |readers| {
            let catalog = readers.catalog();
            catalog.store.shown() * THREADS_A_DRIVE + catalog.hub.as_ref().map_or(0, |_| crate::hub::MOST_OPEN_FILES)
        })
    }

    pub fn read(&self) -> Vec<DriveTraffic> {
        self.0.upgrade().map(|readers| readers.traffic().drives).unwrap_or_default()
    }
}

/// Each drive's threads start when it is first needed, and end when this is dropped.
pub(crate) struct Readers(Arc<Threads>);

impl Readers {
    pub fn start(catalog: Arc<Catalog>) -> Result<Self> {
        Threads::start(catalog).map(Self)
    }

    pub fn catalog(&self) -> &Arc<Catalog> {
        &self.0.catalog
    }

    /// `reply` hears once of each part, unless its cancel token is dropped first.
    pub fn submit<'a>(
        &self,
        reads: impl IntoIterator<Item = (Part, Rank, &'a CancelToken)>,
        slabs: &Slabs,
        reply: &Sender<Arrival>,
    ) {
        let mut state = self.0.state();
        for (part, rank, cancel_token) in reads {
            state.queue.add(ReadRequest {
                part,
                rank,
                slabs: slabs.clone(),
                reply: reply.clone(),
                cancel_token: Arc::downgrade(cancel_token),
            });
        }
        self.0.dispatch(state);
    }

    /// The guesses that still have their cancel tokens were right.
    pub fn demand_guesses(&self) {
        let mut state = self.0.state();
        state.queue.demand_guesses();
        self.0.dispatch(state);
    }

    /// Hands `take` each of some distinct parts as it lands, with its index, in memory of its own. Past the part that
    /// `take` has, `ahead` bytes are read, or one part.
    pub fn read_each(
        &self,
        parts: &[Part],
        ahead: u64,
        take: &mut dyn FnMut(usize, Bytes) -> Result<()>,
    ) -> Result<()> {
        let (cancel_token, (reply, arrivals)) = (CancelToken::default(), channel());
        // Fresh pages cost more than the reads that fill them, so the memory that `take` lets go of is used again.
        let slabs = Slabs::new(ahead.checked_mul(2).unwrap_or(0));
        let len = |part: Part| self.catalog().pieces[part.piece].run(part.run).0.len;
        let (mut unread, mut coming, mut bytes, mut arrived) =
            (parts.iter().copied().enumerate().peekable(), HashMap::new(), 0, None);
        loop {
            while let Some((index, part)) = unread.next_if(|&(_, part)| coming.is_empty() || bytes + len(part) <= ahead)
            {
                self.submit([(part, Rank::Demand, &cancel_token)], &slabs, &reply);
                coming.insert((part.piece, part.run), index);
                bytes += len(part);
            }
            if let Some((index, data)) = arrived.take() {
                take(index, data)?;
            }
            if coming.is_empty() {
                slabs.close();
                return Ok(());
            }
            let (part, data) = wait(&arrivals)?;
            bytes -= len(part);
            arrived = Some((coming.remove(&(part.piece, part.run)).ok_or_else(lost)?, data?));
        }
    }

    pub fn read(&self, parts: &[Part]) -> Result<Vec<Bytes>> {
        let mut all = vec![Bytes::new(); parts.len()];
        self.read_each(parts, u64::MAX, &mut |index, bytes| {
            all[index] = bytes;
            Ok(())
        })
        .map(|()| all)
    }

    pub fn read_piece(&self, piece: usize) -> Result<Vec<Bytes>> {
        self.read(&Vec::from_iter((0..self.catalog().pieces[piece].runs()).map(|run| Part { piece, run })))
    }

    /// Of all the drives that have been read, in bytes a second.
    pub fn speed(&self) -> f64 {
        self.0.state().queue.drive_stats.iter().filter(|stats| stats.bytes_read > 0).map(|stats| stats.speed()).sum()
    }

    pub fn traffic(&self) -> Traffic {
        let (state, store) = (self.0.state(), &self.catalog().store);
        let drives = store.drives.iter().zip(&state.queue.drive_stats).enumerate();
        let drives = drives.filter(|(index, (_, stats))| *index < store.shown() || stats.bytes_read > 0).map(
            |(_, (drive, stats))| DriveTraffic {
                path: drive.path.display().to_string(),
                bytes_read: stats.bytes_read,
                best_speed: if stats.bytes_read > 0 { stats.best.max(stats.speed()) } else { stats.best },
            },
        );
        Traffic { reading_seconds: state.queue.busy.as_secs_f64(), drives: drives.collect(), ..Traffic::default() }
    }
}

impl Drop for Readers {
    fn drop(&mut self) {
        self.0.close();
    }
}

pub(crate) fn wait(arrivals: &Receiver<Arrival>) -> Result<Arrival> {
    arrivals.recv().map_err(|_| lost())
}

fn lost() -> StorageError {
    StorageError::System { what: "read weights".into(), cause: std::io::Error::other("a reader thread failed") }
}
