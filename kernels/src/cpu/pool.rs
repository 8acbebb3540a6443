//! The threads that share an operation.
//!
//! Work is claimed, never assigned, and the caller works too. A thread that has lost its core to another process
//! therefore delays an operation only by the piece it holds, and the caller soon sleeps to let it have this core.
//! Other threads' short jobs are run between claims, where they hold up no piece.

use std::collections::VecDeque;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use super::disjoint::Disjoint;
use crate::card::lock;
use crate::{SideJob, Subnormals};

/// Multiply-adds, about a microsecond's worth, below which handing work over costs more than doing it.
const SMALLEST_PIECE: usize = 16_384;
/// Operations follow each other within microseconds, and waking a sleeping thread takes tens.
const WORKER_PATIENCE: Duration = Duration::from_micros(300);
const CALLER_PATIENCE: Duration = Duration::from_micros(100);
/// Multiply-adds. A side job would wait long for a larger task's claims, and does it little harm by taking a core.
const LONG_TASK: usize = 1 << 32;

struct ParallelTask<'a> {
    units: usize,
    work: &'a (dyn Fn(Range<usize>) + Sync),
    caller: Thread,
}

#[derive(Default)]
struct WorkQueue {
    threads: usize,
    /// Points at a `ParallelTask` for as long as `unfinished` is above zero.
    task: AtomicPtr<()>,
    smallest_claim: AtomicUsize,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    is_long: AtomicBool,
    panicked: AtomicBool,
    closing: AtomicBool,
    side_jobs: Mutex<VecDeque<SideJob>>,
    /// Spares the workers that lock.
    has_side_jobs: AtomicBool,
    /// For each worker: whether it waits, and has not been called to a side job.
    are_free: Vec<AtomicBool>,
}

impl WorkQueue {
    /// Claims shrink as the task runs out: long runs stream well from memory, and short ones end together.
    fn claim(&self) -> Option<(usize, usize)> {
        let mut size = 0;
        let take = |left: usize| {
            size = (left / (2 * self.threads)).max(self.smallest_claim.load(Relaxed)).min(left);
            (size > 0).then(|| left - size)
        };
        self.unclaimed.fetch_update(SeqCst, SeqCst, take).ok().map(|left| (left, size))
    }

    /// False if nothing was left to claim.
    fn run_claim(&self) -> bool {
        let Some((left, size)) = self.claim() else { return false };
        // SAFETY: the claim is part of `unfinished` until the subtraction below, and `Pool::run` keeps the task alive
        // until that count is zero.
        let task = unsafe { &*self.task.load(Acquire).cast::<ParallelTask>() };
        let first = task.units - left;
        if catch_unwind(AssertUnwindSafe(|| (task.work)(first..first + size))).is_err() {
            self.panicked.store(true, Relaxed);
        }
        let caller = task.caller.clone();
        if self.unfinished.fetch_sub(size, SeqCst) == size {
            caller.unpark();
        }
        true
    }

    /// False if there was none.
    fn run_side_job(&self) -> bool {
        if !self.has_side_jobs.load(SeqCst) {
            return false;
        }
        let mut jobs = lock(&self.side_jobs);
        let Some(job) = jobs.pop_front() else { return false };
        self.has_side_jobs.store(!jobs.is_empty(), SeqCst);
        drop(jobs);
        // The hook has reported a panic, and it is no fault of any operation's.
        catch_unwind(AssertUnwindSafe(job)).ok();
        true
    }

    fn serve(&self, worker: usize) {
        let is_free = &self.are_free[worker];
        let has_work = || self.unclaimed.load(SeqCst) > 0 || self.has_side_jobs.load(SeqCst);
        let is_wanted = || has_work() || !is_free.load(SeqCst) || self.closing.load(Acquire);
        while !self.closing.load(Acquire) {
            while self.run_side_job() || self.run_claim() {}
            is_free.store(true, SeqCst);
            // Yielding keeps an idle worker from taking time from a caller on the same core.
            wait_until(is_wanted, WORKER_PATIENCE, thread::yield_now);
            is_free.store(false, SeqCst);
        }
    }
}

fn wait_until(ready: impl Fn() -> bool, patience: Duration, between_spins: fn()) {
    let start = Instant::now();
    loop {
        for _ in 0..128 {
            if ready() {
                return;
            }
            std::hint::spin_loop();
        }
        if start.elapsed() < patience { between_spins() } else { thread::park() }
    }
}

pub struct Pool {
    queue: Arc<WorkQueue>,
    workers: Vec<JoinHandle<()>>,
    turn: Mutex<()>,
}

impl Pool {
    pub fn new(threads: usize, subnormals: Subnormals) -> std::io::Result<Self> {
        let are_free = Vec::from_iter((1..threads).map(|_| AtomicBool::new(false)));
        let queue = Arc::new(WorkQueue { threads, are_free, ..WorkQueue::default() });
        let mut pool = Self { queue, workers: Vec::new(), turn: Mutex::new(()) };
        for worker in 0..threads - 1 {
            let queue = pool.queue.clone();
            let serve = move || subnormals.apply(|| queue.serve(worker));
            pool.workers.push(thread::Builder::new().name("compute".into()).spawn(serve)?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.queue.threads
    }

    /// Gives the job back if no worker could start on it soon.
    pub fn take_side_job(&self, job: SideJob) -> Option<SideJob> {
        let queue = &self.queue;
        if self.workers.is_empty() || queue.is_long.load(Relaxed) {
            return Some(job);
        }
        let mut jobs = lock(&queue.side_jobs);
        jobs.push_back(job);
        queue.has_side_jobs.store(true, SeqCst);
        drop(jobs);
        if let Some(free) = queue.are_free.iter().position(|is_free| is_free.swap(false, SeqCst)) {
            self.workers[free].thread().unpark();
        }
        None
    }

    /// Calls `work` on ranges that cover `0..units` once. A unit costs about `cost` multiply-adds.
    pub fn run(&self, units: usize, cost: usize, work: impl Fn(Range<usize>) + Sync) {
        let smallest_claim = SMALLEST_PIECE.div_ceil(cost.max(1));
        if self.workers.is_empty() || units < 2 * smallest_claim {
            return work(0..units);
        }
        let _turn = lock(&self.turn);
        let (queue, task) = (&self.queue, ParallelTask { units, work: &work, caller: thread::current() });
        queue.task.store(std::ptr::from_ref(&task).cast_mut().cast(), Relaxed);
        queue.smallest_claim.store(smallest_claim, Relaxed);
        queue.is_long.store(units.saturating_mul(cost) > LONG_TASK, Relaxed);
        queue.unfinished.store(units, Relaxed);
        queue.unclaimed.store(units, SeqCst);
        for worker in self.workers.iter().take(units / smallest_claim - 1) {
            worker.thread().unpark();
        }
        while queue.run_claim() {}
        wait_until(|| queue.unfinished.load(SeqCst) == 0, CALLER_PATIENCE, || {});
        queue.is_long.store(false, Relaxed);
        assert!(!queue.panicked.swap(false, Relaxed), "a compute thread panicked");
    }

    /// Calls `work` with the index and the values of each piece of `width` values.
    pub fn for_pieces<T: Send>(
        &self,
        values: &mut [T],
        width: usize,
        cost: usize,
        work: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let pieces = values.len().checked_div(width).unwrap_or(0);
        let values = Disjoint::new(values);
        self.run(pieces, cost, |pieces| {
            for piece in pieces {
                // SAFETY: `run` hands each index to one thread, and pieces don't overlap.
                work(piece, unsafe { values.part(piece * width, width) });
            }
        });
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.queue.closing.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // Workers catch their panics, so there is nothing to report.
            let _ = worker.join();
        }
        while self.queue.run_side_job() {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_unit_runs_once() {
        let mut random = fastrand::Rng::with_seed(1);
        for threads in [1, 2, 5] {
            let pool = Pool::new(threads, Subnormals::Keep).unwrap();
            for _ in 0..500 {
                let mut visits = vec![0usize; random.usize(0..200)];
                pool.for_pieces(&mut visits, 1, 1 << random.u32(0..16), |index, visit| visit[0] += index + 1);
                assert!(visits.iter().enumerate().all(|(index, &visit)| visit == index + 1));
            }
        }
    }

    #[test]
    fn a_stalled_thread_holds_back_only_its_own_claim() {
        let (pool, done) = (Pool::new(2, Subnormals::Keep).unwrap(), AtomicUsize::new(0));
        pool.run(64, SMALLEST_PIECE, |units| {
            // Whoever takes the first claim waits for all the rest, which the other thread must then do alone.
            while units.start == 0 && done.load(SeqCst) < 64 - units.len() {
                thread::yield_now();
            }
            done.fetch_add(units.len(), SeqCst);
        });
        assert_eq!(done.into_inner(), 64);
    }

    #[test]
    fn side_jobs_each_run_once_whether_the_workers_sleep_or_work() {
        let mut random = fastrand::Rng::with_seed(2);
        let (pool, (done, finished)) = (Pool::new(3, Subnormals::Keep).unwrap(), std::sync::mpsc::channel());
        for _ in 0..300 {
            let count = random.usize(1..6);
            thread::sleep(Duration::from_micros(random.u64(..700)));
            for number in 0..count {
                let done = done.clone();
                assert!(pool.take_side_job(Box::new(move || done.send(number).unwrap())).is_none());
                pool.run(random.usize(..8), SMALLEST_PIECE, |_| thread::yield_now());
            }
            let mut numbers =
                Vec::from_iter((0..count).map(|_| finished.recv_timeout(Duration::from_secs(60)).unwrap()));
            numbers.sort_unstable();
            assert_eq!(numbers, Vec::from_iter(0..count));
        }
    }

    #[test]
    fn a_side_job_is_given_back_without_workers_and_during_a_long_task() {
        let refuses = |pool: &Pool| pool.take_side_job(Box::new(|| {})).is_some();
        assert!(refuses(&Pool::new(1, Subnormals::Keep).unwrap()));
        let pool = Pool::new(2, Subnormals::Keep).unwrap();
        pool.run(4, LONG_TASK, |_| assert!(refuses(&pool)));
        assert!(!refuses(&pool));
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_lives_on() {
        let pool = Pool::new(3, Subnormals::Keep).unwrap();
        let failing = AssertUnwindSafe(|| pool.run(9, SMALLEST_PIECE, |units| assert!(!units.contains(&7))));
        assert!(catch_unwind(failing).is_err());
        let mut values = [0; 9];
        pool.for_pieces(&mut values, 1, SMALLEST_PIECE, |_, value| value[0] = 1);
        assert_eq!(values, [1; 9]);
    }
}
