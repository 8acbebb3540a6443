//! Threads that wait for the drives, so that the compute threads never do.

mod drive_stats;
mod file;
#[allow(unsafe_code)]
mod pending;
mod queue;
mod schedule;
#[allow(unsafe_code)]
mod slab;
#[allow(unsafe_code)]
mod transfer;

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use deltafin_kernels::Bytes;

use crate::catalog::{Part, any_copy};
use crate::{Catalog, Result, StorageError};
pub(crate) use file::{Access, PAGE};
use pending::ReadRequest;
pub(crate) use pending::{Arrival, CancelToken};
use queue::{ReadQueue, Work};
pub(crate) use schedule::Rank;
pub use slab::release_heap;
pub(crate) use slab::{Slabs, slab_len};
use transfer::Transfer;
pub(crate) use transfer::{fault, is_zero, nan_scale};

/// Besides those that wait for the drive, some check what it gave or make memory for it.
const THREADS_A_DRIVE: usize = drive_stats::DEEPEST + 8;
/// A thread can't be called back from a read, so each stall costs one until the read returns.
const MOST_STUCK: usize = 64;
const WATCH_EVERY: Duration = Duration::from_millis(250);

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

#[derive(Clone, Copy, Default)]
struct ReaderPool {
    threads: usize,
    idle: usize,
    stuck: usize,
}

struct State {
    queue: ReadQueue,
    pools: Vec<ReaderPool>,
    closed: bool,
}

struct Shared {
    catalog: Arc<Catalog>,
    state: Mutex<State>,
    /// For each drive.
    work: Vec<(Condvar, Access)>,
    closing: Condvar,
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        state.queue.advance();
        state
    }

    /// Wakes one reader of each drive that may have work. It wakes the next in its turn: waking all at once would have
    /// them queue for the lock while the drives stand idle.
    fn call_readers(self: &Arc<Self>, mut state: MutexGuard<State>) {
        let State { queue, pools, .. } = &mut *state;
        let waiting = queue.waiting();
        let has_work = |drive: usize| waiting & any_copy(drive) != 0 && schedule::has_room(&queue.drive_stats[drive]);
        let mut woken = Vec::new();
        for (drive, pool) in pools.iter_mut().enumerate().filter(|&(drive, _)| has_work(drive)) {
            if pool.idle > 0 {
                woken.push(drive);
            } else if pool.threads < THREADS_A_DRIVE && pool.stuck < MOST_STUCK {
                let shared = self.clone();
                let started = std::thread::Builder::new().name("reader".into()).spawn(move || shared.read(drive));
                pool.threads += usize::from(started.is_ok());
            }
        }
        drop(state);
        woken.into_iter().for_each(|drive| self.work[drive].0.notify_one());
    }

    fn read(self: Arc<Self>, drive: usize) {
        let mut state = self.state();
        while !state.closed {
            let Some(work) = state.queue.next(drive) else {
                state.pools[drive].idle += 1;
                state = self.work[drive].0.wait(state).unwrap_or_else(PoisonError::into_inner);
                state.pools[drive].idle -= 1;
                state.queue.advance();
                continue;
            };
            self.call_readers(state);
            match work {
                Work::Allocate(allocation) => {
                    let slab = caught(|| allocation.slabs.take(allocation.len));
                    state = self.state();
                    state.queue.allocated(allocation.read, slab);
                }
                Work::Read(id, transfer) => match self.transfer(drive, id, transfer) {
                    Some(ended) => state = ended,
                    None => return,
                },
            }
            // A failure, new memory or the backlog may have left other drives something to read.
            if state.queue.waiting() & !any_copy(drive) != 0 {
                self.call_readers(state);
                state = self.state();
            }
        }
    }

    /// `None` if it was given up as stalled, and another thread has taken this one's place.
    #[allow(unsafe_code)]
    fn transfer(self: &Arc<Self>, drive: usize, id: u64, transfer: Transfer) -> Option<MutexGuard<'_, State>> {
        // SAFETY: the queue hands out each part of a run once, from cut to cut.
        let data = caught(|| unsafe { transfer.read(&self.catalog, &self.work[drive].1) });
        let mut state = self.state();
        if !state.queue.land(id, data.is_ok()) {
            state.pools[drive].stuck -= 1;
            return None;
        }
        let sample = match data {
            Ok(data) => {
                self.call_readers(state);
                let sample = caught(|| transfer.check(&self.catalog, data));
                state = self.state();
                sample
            }
            Err(error) => Err(error),
        };
        drop(transfer);
        state.queue.end(id, sample);
        Some(state)
    }

    fn watch(self: Arc<Self>) {
        while !self
            .closing
            .wait_timeout_while(self.state(), WATCH_EVERY, |state| !state.closed)
            .is_ok_and(|(state, _)| state.closed)
        {
            let mut state = self.state();
            while let Some(drive) = state.queue.give_up_stalled() {
                let pool = &mut state.pools[drive];
                (pool.threads, pool.stuck) = (pool.threads - 1, pool.stuck + 1);
            }
            for drive in 0..state.pools.len() {
                if state.pools[drive].threads == 0 && state.pools[drive].stuck >= MOST_STUCK {
                    state.queue.give_up_drive(drive);
                }
            }
            let is_pardon_due = state.queue.is_pardon_due();
            self.call_readers(state);
            if is_pardon_due {
                self.catalog.pieces.iter().for_each(|piece| piece.failed.store(0, Relaxed));
            }
        }
    }
}

/// Each drive's threads start when it is first needed, and end when this is dropped.
pub(crate) struct Readers(Arc<Shared>);

impl Readers {
    pub fn start(catalog: Arc<Catalog>) -> Result<Self> {
        let drives = catalog.store.drives.len();
        let state = Mutex::new(State {
            queue: ReadQueue::new(catalog.clone()),
            pools: vec![ReaderPool::default(); drives],
            closed: false,
        });
        let shared = Arc::new(Shared {
            catalog,
            state,
            work: (0..drives).map(|_| Default::default()).collect(),
            closing: Condvar::new(),
        });
        let watched = shared.clone();
        let started = std::thread::Builder::new().name("read watch".into()).spawn(move || watched.watch());
        started
            .map(|_| Self(shared))
            .map_err(|cause| StorageError::System { what: "start a reader thread".into(), cause })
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
        self.0.call_readers(state);
    }

    /// The guesses that still have their cancel tokens were right.
    pub fn demand_guesses(&self) {
        let mut state = self.0.state();
        state.queue.demand_guesses();
        self.0.call_readers(state);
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
        self.0.state().closed = true;
        self.0.work.iter().map(|(work, _)| work).chain([&self.0.closing]).for_each(Condvar::notify_all);
    }
}

pub(crate) fn wait(arrivals: &Receiver<Arrival>) -> Result<Arrival> {
    arrivals.recv().map_err(|_| lost())
}

fn caught<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(lost()))
}

fn lost() -> StorageError {
    StorageError::System { what: "read weights".into(), cause: std::io::Error::other("a reader thread failed") }
}
