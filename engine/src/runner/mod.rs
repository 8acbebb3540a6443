//! The loop that takes all requests through the layers: choose a step, run it, record what came of it.

mod admission;
mod branching;
mod ending;
mod execution;
mod rounds;

use std::rc::Rc;

use deltafin_storage::StayAwake;

use crate::error::catch_panic;
use crate::events::Caller;
use crate::generation::Generation;
use crate::output::Output;
use crate::plan::Usage;
use crate::scheduler::{Candidate, Kind, Scheduler, Step};
use crate::stats::Stopwatch;
use crate::{Admitted, Engine, EngineError, Event, Pass, Result, Served};
pub use ending::Paused;

/// Hears of each pass once, with the number of requests that it ended for.
pub type PassObserver = Box<dyn FnMut(&Pass, usize) + Send>;

pub struct Runner<'a> {
    engine: &'a mut Engine,
    served: &'a Served,
    /// In the order of their arrival.
    generations: Vec<Generation<'a>>,
    scheduler: Scheduler,
    observer: Option<PassObserver>,
    next_id: u64,
    /// Whether anything has happened that might let a waiting prompt start.
    may_admit: bool,
    /// The listeners' time at the start of the decoding pass under way.
    verifying_seconds: f64,
    awake: Option<StayAwake>,
}

impl<'a> Runner<'a> {
    pub fn new(engine: &'a mut Engine, served: &'a Served, observer: Option<PassObserver>) -> Self {
        let scheduler = Scheduler::new(engine.layers());
        Self {
            engine,
            served,
            generations: Vec::new(),
            scheduler,
            observer,
            next_id: 0,
            may_admit: false,
            verifying_seconds: 0.0,
            awake: None,
        }
    }

    /// Prompts of one `group` go through the layers together, whatever their lengths.
    pub fn add(&mut self, Admitted(request): Admitted, group: u64, caller: Box<dyn Caller + 'a>) {
        self.awake.get_or_insert_with(StayAwake::begin);
        let drafters = self.engine.drafting.begin(&request, self.is_idle());
        let output = Output::new(Rc::new(request), &self.served.codec, caller);
        self.generations.push(Generation::new(self.next_id, group, output, drafters, self.engine.blank_stats()));
        self.next_id += 1;
        self.may_admit = true;
        self.guard(self.generations.len() - 1, |runner, index| runner.generations[index].recall(runner.engine));
    }

    pub fn is_idle(&self) -> bool {
        self.generations.is_empty()
    }

    /// One layer, for some of the requests.
    pub fn step(&mut self) {
        let stepped = catch_panic(|| {
            if let Some(step) = self.choose() {
                let cost = self.run(&step);
                self.record(&step, &cost);
            }
        });
        // A request's own panics are caught nearer to it, so this one can't be blamed on any.
        if let Err(error) = stepped {
            let message = if let EngineError::Panicked(message) = error { message } else { error.to_string() };
            (0..self.generations.len()).for_each(|index| self.fail(index, EngineError::Panicked(message.clone())));
        }
        self.retire_ended();
    }

    /// Gives back what was borrowed, once there is nothing to do.
    pub fn rest(&mut self) {
        self.engine.cover(self.usage());
        self.awake = None;
    }

    fn choose(&mut self) -> Option<Step> {
        self.notice_cancellations();
        self.retire_ended();
        self.begin_rounds();
        self.admit();
        let step = self.scheduler.choose(&self.candidates())?;
        self.engine.cover(self.usage());
        Some(step)
    }

    fn candidates(&self) -> Vec<Candidate> {
        let candidate = |generation: &Generation| {
            let pass = generation.pass.as_ref().filter(|_| generation.end.is_none())?;
            let is_awaited = || self.generations.iter().any(|other| other.awaits == Some(generation.id));
            let kind = match pass.segment.is_verify_block() {
                true => Kind::Decode,
                false if generation.is_deserted && !is_awaited() => Kind::Background,
                false => Kind::Prompt,
            };
            let rows = pass.segment.tokens().len();
            Some(Candidate { id: generation.id, group: pass.group, kind, layer: pass.segment.layer, rows })
        };
        self.generations.iter().filter_map(candidate).collect()
    }

    fn run(&mut self, step: &Step) -> Pass {
        let stopwatch = Stopwatch::start(&self.engine.model);
        self.run_or_isolate(step.layer, &self.members(step));
        stopwatch.read(&self.engine.model)
    }

    fn record(&mut self, step: &Step, cost: &Pass) {
        self.scheduler.record(step, cost.seconds);
        let mut members = self.members(step);
        self.charge(&members, cost);
        members.retain(|&index| self.generations[index].cost.own.kept > 0);
        if members.is_empty() {
            return;
        }
        self.teach_policy(&members);
        let mut shared = Pass::empty(false);
        for &index in &members {
            let cost = &self.generations[index].cost;
            let own = cost.own.clone();
            shared.add_cost(&cost.counted);
            shared.is_prompt |= own.is_prompt;
            shared.rows += own.rows;
            shared.kept += own.kept;
            self.tell(index, Event::Passed(own));
        }
        if shared.is_prompt {
            self.generations.iter_mut().for_each(|generation| generation.blocked_at = None);
        }
        self.observer.iter_mut().for_each(|observer| observer(&shared, members.len()));
        self.may_admit = true;
    }

    fn charge(&mut self, members: &[usize], cost: &Pass) {
        let has_prompt = members.iter().any(|&index| self.generations[index].cost.own.is_prompt);
        for &index in members {
            let charged = &mut self.generations[index].cost;
            charged.own.add_cost(cost);
            charged.was_shared |= members.len() > 1;
            charged.met_a_prompt |= has_prompt;
            if index == members[0] {
                charged.counted.add_cost(cost);
            }
        }
    }

    /// Their indexes, by position, which puts a branch after its parent.
    fn members(&self, step: &Step) -> Vec<usize> {
        let mut members = Vec::from_iter(step.ids().filter_map(|id| self.index_of(id)));
        members.sort_by_key(|&index| self.generations[index].position());
        members
    }

    fn index_of(&self, id: u64) -> Option<usize> {
        self.generations.binary_search_by_key(&id, |generation| generation.id).ok()
    }

    /// All that requests hold.
    fn usage(&self) -> Usage {
        let running = self.generations.iter().map(|generation| generation.usage(&self.engine.pools));
        let paused = self.engine.paused.iter().map(|paused| paused.pass.usage(0, &self.engine.pools));
        running.chain(paused).sum::<Usage>() + Usage::bytes(self.engine.drafting.bytes())
    }

    /// Does some of one request's work, of which an error or a panic ends that request alone.
    fn guard<T>(&mut self, index: usize, work: impl FnOnce(&mut Self, usize) -> Result<T>) -> Option<T> {
        let result = catch_panic(|| work(self, index)).flatten();
        result.map_err(|error| self.fail(index, error)).ok()
    }

    fn tell(&mut self, index: usize, event: Event) {
        self.guard(index, |runner, index| {
            runner.generations[index].output.caller.event(event);
            Ok(())
        });
    }
}
