//! The submissions that wait or run, as all threads see them.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use super::{Client, Load, QueueFull};
use crate::events::Caller;
use crate::{Admitted, Event, Listener, Notice, Outcome, Result};

pub type Entry = (Admitted, Box<dyn Client>);

struct Submission {
    id: u64,
    unstarted: VecDeque<Entry>,
    /// Its requests that the model's thread has, and those of them whose client has left.
    taken: usize,
    deserted: usize,
    /// Whether the model has started on any. One that was taken may still wait for memory.
    has_begun: bool,
}

impl Submission {
    fn live(&self) -> usize {
        self.taken - self.deserted
    }
}

#[derive(Default)]
struct Line {
    submissions: Vec<Submission>,
    next_id: u64,
    holds: usize,
    closed: bool,
}

impl Line {
    fn has_unstarted(&self) -> bool {
        self.submissions.iter().any(|submission| !submission.unstarted.is_empty())
    }
}

#[derive(Default)]
pub struct Shared {
    line: Mutex<Line>,
    change: Condvar,
}

/// Keeps the model's thread from taking requests, until it is dropped.
pub struct Hold<'a>(&'a Shared);

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.0.line().holds -= 1;
        self.0.change.notify_one();
    }
}

impl Shared {
    /// The line, without the clients that have left it.
    fn line(&self) -> MutexGuard<'_, Line> {
        let mut line = self.line.lock().unwrap_or_else(PoisonError::into_inner);
        line.submissions.retain_mut(|submission| {
            while submission.unstarted.pop_front_if(|(_, client)| client.cancelled()).is_some() {}
            submission.taken > 0 || !submission.unstarted.is_empty()
        });
        line
    }

    /// A deserted submission's place is free for its retry.
    pub fn push(&self, requests: Vec<Entry>, places: usize) -> std::result::Result<(), QueueFull> {
        let mut line = self.line();
        if line.submissions.iter().filter(|other| other.live() > 0 || !other.unstarted.is_empty()).count() >= places {
            return Err(QueueFull);
        }
        let id = line.next_id;
        line.next_id += 1;
        line.submissions.push(Submission { id, unstarted: requests.into(), taken: 0, deserted: 0, has_begun: false });
        self.change.notify_one();
        Ok(())
    }

    /// Up to `parallel` submissions run. A list's further requests take only the places that no submission does, so a
    /// newcomer never waits for them.
    pub fn take(&self, parallel: usize) -> Vec<(Admitted, Turn<'_>)> {
        let mut line = self.line();
        let mut taken = Vec::new();
        if line.holds > 0 || !line.has_unstarted() {
            return taken;
        }
        let mut start = |submission: &mut Submission| {
            let (request, client) = submission.unstarted.pop_front()?;
            submission.taken += 1;
            let turn = Turn {
                client,
                shared: self,
                submission: submission.id,
                has_begun: false,
                is_deserted: Cell::new(false),
            };
            taken.push((request, turn));
            Some(())
        };
        let running = line.submissions.iter().filter(|submission| submission.live() > 0).count();
        let next = line.submissions.iter_mut().filter(|other| other.live() == 0 && !other.unstarted.is_empty());
        for submission in next.take(parallel.saturating_sub(running)) {
            start(submission);
        }
        let mut live: usize = line.submissions.iter().map(Submission::live).sum();
        for submission in line.submissions.iter_mut().filter(|submission| submission.live() > 0) {
            while live < parallel && start(submission).is_some() {
                live += 1;
            }
        }
        taken
    }

    /// Until there is something to take, or false if there never will be. `meanwhile` runs first, if there is time.
    pub fn wait(&self, meanwhile: impl FnOnce()) -> bool {
        let is_idle = |line: &mut Line| line.holds > 0 || !line.has_unstarted() && !line.closed;
        if is_idle(&mut self.line()) {
            meanwhile();
        }
        self.change.wait_while(self.line(), is_idle).unwrap_or_else(PoisonError::into_inner).has_unstarted()
    }

    pub fn hold(&self) -> Hold<'_> {
        self.line().holds += 1;
        Hold(self)
    }

    pub fn close(&self) {
        self.line().closed = true;
        self.change.notify_one();
    }

    pub fn load(&self) -> Load {
        let line = self.line();
        let running = line.submissions.iter().filter(|submission| submission.has_begun).count();
        Load { running, waiting: line.submissions.len() - running }
    }
}

/// A client whose request the model's thread has.
pub struct Turn<'a> {
    client: Box<dyn Client>,
    shared: &'a Shared,
    pub submission: u64,
    has_begun: bool,
    is_deserted: Cell<bool>,
}

impl Turn<'_> {
    fn update(&self, change: impl FnOnce(&mut Submission)) {
        self.shared.line().submissions.iter_mut().find(|other| other.id == self.submission).map(change);
    }
}

impl Listener for Turn<'_> {
    fn event(&mut self, event: Event) {
        if !std::mem::replace(&mut self.has_begun, true) {
            self.update(|submission| submission.has_begun = true);
        }
        self.client.event(event);
    }

    fn notice(&mut self, notice: Notice) {
        self.client.notice(notice);
    }

    fn cancelled(&self) -> bool {
        self.client.cancelled()
    }

    fn worth_saving(&self, _prefix: &[u32]) -> bool {
        if !self.is_deserted.replace(true) {
            self.update(|submission| submission.deserted += 1);
        }
        self.may_retry() && !self.shared.line().closed
    }
}

impl Caller for Turn<'_> {
    fn may_retry(&self) -> bool {
        !self.client.cancelled_on_purpose()
    }

    fn finished(&mut self, result: Result<Outcome>) {
        // Before the client hears, so that its next request never finds its last one still holding the place.
        self.update(|submission| {
            submission.taken -= 1;
            submission.deserted -= usize::from(self.is_deserted.get());
        });
        self.client.finished(result);
    }
}
