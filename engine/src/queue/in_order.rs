//! For a client that can't tell its requests' events apart: each request's wait until those before it have finished.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::Client;
use crate::{Event, Finish, Listener, Notice, Outcome, Result};

#[derive(Default)]
struct Backlog {
    events: Vec<Event>,
    notices: Vec<Notice>,
    result: Option<Result<Outcome>>,
}

struct InOrder {
    client: Box<dyn Client>,
    backlogs: Vec<Backlog>,
    current: usize,
    /// After an error or a cancellation.
    has_stopped: bool,
}

impl InOrder {
    fn deliver(&mut self) {
        while let Some(backlog) = self.backlogs.get_mut(self.current).filter(|_| !self.has_stopped) {
            backlog.events.drain(..).for_each(|event| self.client.event(event));
            backlog.notices.drain(..).for_each(|notice| self.client.notice(notice));
            let Some(result) = backlog.result.take() else { return };
            self.has_stopped = !result.as_ref().is_ok_and(|outcome| outcome.finish != Finish::Cancelled);
            self.current += 1;
            self.client.finished(result);
        }
    }
}

struct Part {
    whole: Arc<Mutex<InOrder>>,
    index: usize,
}

pub fn split(client: Box<dyn Client>, count: usize) -> impl Iterator<Item = Box<dyn Client>> {
    let backlogs = (0..count).map(|_| Backlog::default()).collect();
    let whole = Arc::new(Mutex::new(InOrder { client, backlogs, current: 0, has_stopped: false }));
    (0..count).map(move |index| Box::new(Part { whole: whole.clone(), index }) as _)
}

impl Part {
    fn whole(&self) -> MutexGuard<'_, InOrder> {
        self.whole.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Listener for Part {
    fn event(&mut self, event: Event) {
        let mut whole = self.whole();
        whole.backlogs[self.index].events.push(event);
        whole.deliver();
    }

    fn notice(&mut self, notice: Notice) {
        let mut whole = self.whole();
        whole.backlogs[self.index].notices.push(notice);
        whole.deliver();
    }

    fn cancelled(&self) -> bool {
        let whole = self.whole();
        whole.has_stopped || whole.client.cancelled()
    }
}

impl Client for Part {
    fn finished(&mut self, result: Result<Outcome>) {
        let mut whole = self.whole();
        whole.backlogs[self.index].result = Some(result);
        whole.deliver();
    }

    fn cancelled_on_purpose(&self) -> bool {
        self.whole().client.cancelled_on_purpose()
    }
}
