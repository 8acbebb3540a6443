//! The thread that writes prefixes, so that tokens never wait for the disk.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use super::disk::{Disk, Files};
use super::serves;
use crate::Sequence;

/// Marking files as used is only a hint, so a stalled disk may lose some.
const MOST_TOUCHES: usize = 256;

#[derive(Default)]
struct Work {
    writing: Option<Sequence>,
    /// Each with whether a reply needs it.
    waiting: VecDeque<(Sequence, bool)>,
    used: Vec<Files>,
    closing: bool,
}

#[derive(Default)]
struct Shared {
    work: Mutex<Work>,
    arrival: Condvar,
    departure: Condvar,
}

impl Shared {
    fn work(&self) -> MutexGuard<'_, Work> {
        self.work.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(&self, disk: &Disk) {
        let mut failing = false;
        loop {
            let mut work = self.work();
            work.writing = None;
            self.departure.notify_one();
            let idle = |work: &mut Work| work.waiting.is_empty() && work.used.is_empty() && !work.closing;
            let mut work = self.arrival.wait_while(work, idle).unwrap_or_else(PoisonError::into_inner);
            work.writing = work.waiting.pop_front().map(|(sequence, _)| sequence);
            self.departure.notify_one();
            let (next, used, closing) = (work.writing.clone(), std::mem::take(&mut work.used), work.closing);
            drop(work);
            used.iter().for_each(|files| disk.touch(files));
            match next.map(|sequence| disk.write(&sequence)) {
                Some(Err(error)) if !std::mem::replace(&mut failing, true) => {
                    tracing::warn!("can't save state in {}: {error}; `--state-disk 0` stops trying", disk.folder());
                }
                Some(Ok(())) => failing = false,
                None if closing => return,
                _ => {}
            }
        }
    }
}

/// Dropping it waits for what is still to be written.
pub struct Writer {
    shared: Arc<Shared>,
    places: usize,
    thread: Option<JoinHandle<()>>,
}

impl Writer {
    pub fn start(disk: Arc<Disk>, places: usize) -> std::io::Result<Self> {
        let shared = Arc::new(Shared::default());
        let theirs = shared.clone();
        let thread = std::thread::Builder::new().name("state".into()).spawn(move || theirs.serve(&disk))?;
        Ok(Self { shared, places, thread: Some(thread) })
    }

    /// If the disk falls behind, the newest prefix takes the place of the one before it. The oldest are kept, as they
    /// are the shortest of a conversation and the most widely shared. One that is needed is never dropped.
    pub fn write(&self, sequence: Sequence, is_needed: bool) {
        let mut work = self.shared.work();
        let is_full = |work: &mut Work| work.waiting.len() >= self.places;
        if is_full(&mut work) {
            match work.waiting.iter().rposition(|(_, is_needed)| !is_needed) {
                Some(newest) => drop(work.waiting.remove(newest)),
                None if !is_needed => return,
                None => work = self.shared.departure.wait_while(work, is_full).unwrap_or_else(PoisonError::into_inner),
            }
        }
        work.waiting.push_back((sequence, is_needed));
        self.shared.arrival.notify_one();
    }

    pub fn touch(&self, used: Vec<Files>) {
        let mut work = self.shared.work();
        work.used.extend(used);
        work.used.truncate(MOST_TOUCHES);
        self.shared.arrival.notify_one();
    }

    pub fn unwritten(&self) -> Vec<Sequence> {
        let work = self.shared.work();
        work.writing.iter().chain(work.waiting.iter().map(|(sequence, _)| sequence)).cloned().collect()
    }

    /// Until all is written, or for so long.
    pub fn wait(&self, patience: Duration) {
        let is_busy = |work: &mut Work| work.writing.is_some() || !work.waiting.is_empty();
        drop(self.shared.departure.wait_timeout_while(self.shared.work(), patience, is_busy));
    }

    /// Of those that aren't on disk yet.
    pub fn longest(&self, tokens: &[u32], drafter: Option<u64>) -> Option<Sequence> {
        let work = self.shared.work();
        let waiting = work.waiting.iter().map(|(sequence, _)| sequence);
        let usable = work.writing.iter().chain(waiting).filter(|saved| serves(saved, tokens, drafter));
        usable.max_by_key(|saved| saved.tokens.len()).cloned()
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.shared.work().closing = true;
        self.shared.arrival.notify_one();
        self.thread.take().map(JoinHandle::join);
    }
}
