//! One plain thread owns the model, and takes in its clients' requests as places come free.

mod in_order;
mod line;

use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use crate::memo::Replies;
use crate::runner::{PassObserver, Runner};
use crate::seeds::Seeds;
use crate::{Admitted, Engine, Listener, Outcome, Pass, Result, SeedClaim, Served};
use line::{Entry, Shared};

/// A guide recurses as deeply as its schema. What isn't touched takes no memory.
const STACK_BYTES: usize = 64 << 20;

pub trait Client: Listener + Send {
    /// Called after each of its requests. After an error or a cancellation the rest are dropped.
    fn finished(&mut self, result: Result<Outcome>);

    /// Whether a client that has cancelled wants no more of its request. One that has only left may retry, so its prompt
    /// is read on and its work is kept.
    fn cancelled_on_purpose(&self) -> bool {
        false
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the queue is full")]
pub struct QueueFull;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Submitted {
    /// The memo had every reply, and the client has been given them.
    Recalled,
    Queued,
}

/// Counts of submissions, each of which may hold several requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Load {
    pub running: usize,
    pub waiting: usize,
}

pub struct QueueSettings {
    waiting: usize,
    is_unattended: bool,
    observer: Option<PassObserver>,
}

impl QueueSettings {
    /// So many submissions may wait, besides [those that run](Engine::parallel).
    pub fn new(waiting: usize) -> Self {
        Self { waiting, is_unattended: false, observer: None }
    }

    /// Nobody waits for any one reply, so prompts share their passes whatever their lengths.
    pub fn unattended(self) -> Self {
        Self { is_unattended: true, ..self }
    }

    /// Hears of each pass once, on the model's thread, with the number of requests that shared it.
    pub fn on_pass(self, observer: impl FnMut(&Pass, usize) + Send + 'static) -> Self {
        Self { observer: Some(Box::new(observer)), ..self }
    }
}

pub struct Queue {
    shared: Arc<Shared>,
    places: usize,
    replies: Replies,
    seeds: Arc<Seeds>,
    served: Arc<Served>,
    lasting_fault: Arc<OnceLock<String>>,
}

impl Queue {
    /// `waiting` clients may wait, besides those being served. Also gives the model's thread.
    pub fn start(engine: Engine, waiting: usize) -> std::io::Result<(Self, JoinHandle<()>)> {
        Self::start_with(engine, QueueSettings::new(waiting))
    }

    pub fn start_with(engine: Engine, settings: QueueSettings) -> std::io::Result<(Self, JoinHandle<()>)> {
        let shared = Arc::new(Shared::default());
        let places = settings.waiting.saturating_add(engine.parallel());
        let queue = Self {
            shared: shared.clone(),
            places,
            replies: engine.replies.clone(),
            seeds: engine.seeds.clone(),
            served: engine.served(),
            lasting_fault: engine.lasting_fault.clone(),
        };
        let thread = std::thread::Builder::new()
            .name("model".into())
            .stack_size(STACK_BYTES)
            .spawn(move || serve(engine, &shared, settings))?;
        Ok((queue, thread))
    }

    /// Like [`submit_each`](Self::submit_each), for one client that hears of its requests in turn.
    pub fn submit(
        &self,
        requests: Vec<Admitted>,
        client: Box<dyn Client>,
    ) -> std::result::Result<Submitted, QueueFull> {
        let clients = in_order::split(client, requests.len());
        self.submit_each(requests.into_iter().zip(clients).collect())
    }

    /// The requests take one place in the line, and share their passes. If the memo has all their replies they need no
    /// place, and are answered on this thread.
    pub fn submit_each(&self, requests: Vec<Entry>) -> std::result::Result<Submitted, QueueFull> {
        let recall = |(Admitted(request), _): &Entry| self.replies.get(request).filter(|known| known.answers(request));
        let Some(transcripts) = requests.iter().map(recall).collect::<Option<Vec<_>>>() else {
            return self.shared.push(requests, self.places).map(|()| Submitted::Queued);
        };
        for ((Admitted(request), mut client), transcript) in requests.into_iter().zip(transcripts) {
            let result = transcript.replay(request, &self.served.codec, &mut *client);
            client.finished(result);
        }
        Ok(Submitted::Recalled)
    }

    /// A seed for sampled requests that name none: a fresh one, unless the same requests were left unfinished.
    pub fn claim_seed(&self, requests: &[Admitted]) -> SeedClaim {
        self.seeds.claim(requests)
    }

    /// What `submit` submits starts together, once it has returned.
    pub fn together<T>(&self, submit: impl FnOnce() -> T) -> T {
        let _hold = self.shared.hold();
        submit()
    }

    /// Lets the model's thread end once the line is empty and its state is saved. Dropping the queue does too.
    pub fn close(&self) {
        self.shared.close();
    }

    /// Whether a client is being served, and how many wait.
    pub fn load(&self) -> (bool, usize) {
        let Load { running, waiting } = self.counts();
        (running > 0, waiting)
    }

    /// Why no request can succeed until the process is started again, as after a GPU has been lost.
    pub fn lasting_fault(&self) -> Option<&str> {
        self.lasting_fault.get().map(String::as_str)
    }

    pub fn counts(&self) -> Load {
        self.shared.load()
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.close();
    }
}

fn serve(mut engine: Engine, shared: &Shared, settings: QueueSettings) {
    let served = engine.served();
    let parallel = engine.parallel();
    let mut runner = Runner::new(&mut engine, &served, settings.observer);
    loop {
        for (request, turn) in shared.take(parallel) {
            let group = if settings.is_unattended { 0 } else { turn.submission };
            runner.add(request, group, Box::new(turn));
        }
        if !runner.is_idle() {
            runner.step();
        } else if !shared.wait(|| runner.rest()) {
            return;
        }
    }
}
