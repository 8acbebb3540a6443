//! The threads that carry out the queue's work, each for one drive.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use deltafin_kernels::SideJob;

use super::drive_stats::DEEPEST;
use super::file::Access;
use super::lost;
use super::queue::{ReadQueue, Work};
use super::transfer::{Landed, Transfer};
use crate::{Catalog, Result, StorageError};

/// Besides those that wait for the drive, some check what it gave or make memory for it.
pub const THREADS_A_DRIVE: usize = DEEPEST + 8;
/// A thread can't be called back from a read, so each stall costs one until the read returns.
const MOST_STUCK: usize = 64;
const WATCH_EVERY: Duration = Duration::from_millis(250);

/// One drive's.
#[derive(Default)]
struct ReaderPool {
    /// Without those that are stuck.
    threads: usize,
    /// Those that have work, or for which some is `ready`.
    busy: usize,
    stuck: usize,
    /// For whichever thread comes first.
    ready: VecDeque<Work>,
}

impl ReaderPool {
    fn may_grow(&self) -> bool {
        self.threads < THREADS_A_DRIVE && self.stuck < MOST_STUCK
    }
}

pub struct State {
    pub queue: ReadQueue,
    pools: Vec<ReaderPool>,
    closed: bool,
}

pub struct Threads {
    pub catalog: Arc<Catalog>,
    state: Mutex<State>,
    /// For each drive.
    drives: Vec<(Condvar, Access)>,
    closing: Condvar,
}

impl Threads {
    pub fn start(catalog: Arc<Catalog>) -> Result<Arc<Self>> {
        let count = catalog.store.drives.len();
        let pools = Vec::from_iter((0..count).map(|_| ReaderPool::default()));
        let state = Mutex::new(State { queue: ReadQueue::new(catalog.clone()), pools, closed: false });
        let drives = Vec::from_iter((0..count).map(|_| Default::default()));
        let threads = Arc::new(Self { catalog, state, drives, closing: Condvar::new() });
        let watched = threads.clone();
        let started = std::thread::Builder::new().name("read watch".into()).spawn(move || watched.watch());
        started.map_err(|cause| StorageError::System { what: "start a reader thread".into(), cause })?;
        Ok(threads)
    }

    pub fn close(&self) {
        self.lock().closed = true;
        self.drives.iter().map(|(work, _)| work).chain([&self.closing]).for_each(Condvar::notify_all);
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.lock();
        state.queue.advance();
        state
    }

    /// Starts all the work that the drives should take now. It follows every change to the queue.
    pub fn dispatch(self: &Arc<Self>, mut state: MutexGuard<State>) {
        let called = self.assign(&mut state);
        drop(state);
        self.wake(&called);
    }

    /// Gives the drive of each piece of work that it has made ready. Choosing here, and not in the readers, spares
    /// waking those that would find nothing to take.
    fn assign(self: &Arc<Self>, State { queue, pools, closed }: &mut State) -> Vec<usize> {
        let mut called = Vec::new();
        let mut turns = VecDeque::from_iter((0..pools.len()).filter(|_| !*closed));
        while let Some(drive) = turns.pop_front() {
            let pool = &mut pools[drive];
            if !queue.may_have_work(drive) {
                continue;
            }
            if pool.busy == pool.threads && pool.may_grow() {
                let own = self.clone();
                let started = std::thread::Builder::new().name("reader".into()).spawn(move || own.serve(drive));
                pool.threads += usize::from(started.is_ok());
            }
            if pool.busy < pool.threads
                && let Some(work) = queue.next(drive)
            {
                pool.busy += 1;
                pool.ready.push_back(work);
                called.push(drive);
                turns.push_back(drive);
            }
        }
        called
    }

    fn wake(&self, drives: &[usize]) {
        drives.iter().for_each(|&drive| self.drives[drive].0.notify_one());
    }

    fn serve(self: Arc<Self>, drive: usize) {
        let mut next = None;
        while let Some(work) = next.take().or_else(|| self.wait_for_work(drive)) {
            let Some(mut state) = self.perform(drive, work) else { return };
            state.pools[drive].busy -= 1;
            let mut called = self.assign(&mut state);
            if let Some(own) = called.iter().position(|&called| called == drive) {
                called.remove(own);
            }
            next = state.pools[drive].ready.pop_front();
            drop(state);
            self.wake(&called);
        }
    }

    /// `None` once the readers are closed.
    fn wait_for_work(&self, drive: usize) -> Option<Work> {
        let is_idle = |state: &mut State| !state.closed && state.pools[drive].ready.is_empty();
        let mut state = self.drives[drive].0.wait_while(self.lock(), is_idle).unwrap_or_else(PoisonError::into_inner);
        state.pools[drive].ready.pop_front()
    }

    /// `None` if it was given up as stalled, and another thread has taken this one's place.
    fn perform(self: &Arc<Self>, drive: usize, work: Work) -> Option<MutexGuard<'_, State>> {
        match work {
            Work::Read(id, transfer) => self.transfer(drive, id, transfer),
            Work::Allocate(allocation) => {
                let slab = caught(|| allocation.slabs.take(allocation.len));
                let mut state = self.state();
                state.queue.allocated(allocation.read, slab);
                Some(state)
            }
        }
    }

    #[allow(unsafe_code)]
    fn transfer(self: &Arc<Self>, drive: usize, id: u64, transfer: Transfer) -> Option<MutexGuard<'_, State>> {
        // SAFETY: the queue hands out each part of a run once, from cut to cut.
        let landed = caught(|| unsafe { transfer.read(&self.catalog, &self.drives[drive].1) });
        let mut state = self.state();
        if !state.queue.land(id, landed.is_ok()) {
            state.pools[drive].stuck -= 1;
            return None;
        }
        match landed {
            Ok(landed) => {
                drop(state);
                self.check(id, landed);
                state = self.state();
            }
            Err(error) => state.queue.end(id, Err(error)),
        }
        Some(state)
    }

    /// On one of the device's threads if it has the time, and else on this one, once another reads in its place.
    fn check(self: &Arc<Self>, id: u64, landed: Landed) {
        let (threads, device) = (self.clone(), landed.device());
        let job: SideJob = Box::new(move || {
            let sample = caught(|| landed.check(&threads.catalog));
            let mut state = threads.state();
            state.queue.end(id, sample);
            threads.dispatch(state);
        });
        let untaken = match device {
            Some(device) => device.take_side_job(job),
            None => Some(job),
        };
        if let Some(job) = untaken {
            self.dispatch(self.state());
            job();
        }
    }

    fn watch(self: Arc<Self>) {
        while !self
            .closing
            .wait_timeout_while(self.lock(), WATCH_EVERY, |state| !state.closed)
            .is_ok_and(|(state, _)| state.closed)
        {
            let mut state = self.state();
            while let Some(drive) = state.queue.give_up_stalled() {
                let pool = &mut state.pools[drive];
                pool.threads -= 1;
                pool.busy -= 1;
                pool.stuck += 1;
            }
            for drive in 0..state.pools.len() {
                if state.pools[drive].threads == 0 && state.pools[drive].stuck >= MOST_STUCK {
                    state.queue.give_up_drive(drive);
                }
            }
            let is_pardon_due = state.queue.is_pardon_due();
            self.dispatch(state);
            if is_pardon_due {
                self.catalog.pieces.iter().for_each(|piece| piece.failed.store(0, Relaxed));
            }
        }
    }
}

fn caught<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(lost()))
}
