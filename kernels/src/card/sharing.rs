//! Sharing products out between the cards and the processor, which work at the same time and give the same bits. An
//! operation runs where its weights are, unless moving them is faster.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::{Card, CardMemory, Result, SMALL_BYTES, STAGING_MARGIN, UPLOAD_AHEAD_BYTES, lock, rates};
use crate::{Activation, Buffer, Device, ExpertRows, Matrix, Mlp};

/// Fetching rows from the card, waking the threads, and sending the results back.
const HANDOVER_SECONDS: f64 = 2.5e-4;
/// The weight of the processor's last job in its pace, and what is left of a slow pace after each job that it lost.
const SMOOTHING: f64 = 0.1;
const FORGIVENESS: f64 = 0.998;
/// A layer's input and its experts'.
const MIRRORS: usize = 2;

/// Host copies of the buffers that were last wanted there. Holding a buffer keeps it from being written in place.
pub type Mirrors = VecDeque<(Arc<dyn CardMemory>, Arc<Buffer>)>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Worker {
    Card(usize),
    Processor,
}

/// Weights that stay together, and how many tokens they multiply.
type Job<'a> = (Vec<&'a Matrix>, usize);

fn job_of(mlp: &Mlp, tokens: usize) -> Job<'_> {
    (mlp.matrices().to_vec(), tokens)
}

fn jobs_of<'a>(experts: impl Iterator<Item = &'a ExpertRows<'a>>) -> Vec<Job<'a>> {
    experts.map(|expert| job_of(&expert.mlp, expert.choices.len())).collect()
}

fn share_of<T>(worker: Worker, workers: &[Worker], jobs: impl IntoIterator<Item = T>) -> Vec<T> {
    jobs.into_iter().zip(workers).filter(|(_, chosen)| **chosen == worker).map(|(job, _)| job).collect()
}

impl<C: Card> Sharing for C {}

pub(crate) trait Sharing: Card {
    fn cards(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(self.helpers())
    }

    /// The card that has these weights, or else this one. A helper is only ever given its own.
    fn home(&self, matrix: &Matrix) -> Worker {
        Worker::Card(matrix.card().filter(|_| !self.helpers().is_empty()).unwrap_or(0))
    }

    /// Gives each job to whichever would finish it first, of the processor and so many cards.
    fn share_out(&self, jobs: &[Job], cards: usize) -> Result<Vec<Worker>> {
        let mut workers = Vec::from_iter(jobs.iter().map(|(weights, _)| self.home(weights[0])));
        let to_upload = |index: usize| jobs[index].0.iter().map(|matrix| self.bytes_to_upload(matrix)).sum::<u64>();
        let mut far = Vec::from_iter((0..jobs.len()).filter(|&index| to_upload(index) > SMALL_BYTES));
        if far.is_empty() {
            return Ok(workers);
        }
        // The processor is best left the last ones: those with few tokens, and those that even things out.
        far.sort_by_key(|&index| std::cmp::Reverse((jobs[index].1, to_upload(index))));
        let rates = rates(self)?;
        let mut buses = Vec::from_iter(self.cards().take(cards).map(|card| (card, card.pace().backlog())));
        let slowness = *lock(&self.pace().slowness);
        let mut processor = slowness * HANDOVER_SECONDS;
        for index in far {
            let (weights, tokens) = &jobs[index];
            let bytes = to_upload(index);
            let ends = buses.iter().map(|(card, busy)| busy + card.pace().upload_seconds(bytes)).enumerate();
            let (card, uploaded) = ends.min_by(|a, b| a.1.total_cmp(&b.1)).expect("a card");
            let computed = processor + slowness * rates.job_seconds(weights, *tokens);
            // The plan sets no memory aside for so large a matrix.
            let has_no_room = |matrix: &&Matrix| {
                matrix.bytes() > UPLOAD_AHEAD_BYTES && 2 * bytes + Self::PRODUCT_SCRATCH > self.room()
            };
            if computed < uploaded || weights.iter().any(has_no_room) {
                workers[index] = Worker::Processor;
                processor = computed;
            } else {
                workers[index] = Worker::Card(card);
                buses[card].1 = uploaded;
            }
        }
        if !workers.contains(&Worker::Processor) {
            *lock(&self.pace().slowness) = (slowness * FORGIVENESS).max(slowness.min(1.0));
        }
        Ok(workers)
    }

    /// Gives `send` as many of the weights as the bus has time for, and as fit in memory that nothing else is using. It
    /// says whether to go on.
    fn upload_ahead(
        &self,
        weights: &[&Matrix],
        bytes_before: u64,
        seconds: f64,
        send: impl Fn(&Matrix) -> Result<bool>,
    ) -> Result<()> {
        let far = Vec::from_iter(weights.iter().filter(|matrix| self.bytes_to_upload(matrix) > 0));
        if far.is_empty() {
            return Ok(());
        }
        // Even if the drives are done sooner, the bus goes on until it and the processor would end together.
        let bytes = bytes_before + far.iter().map(|matrix| matrix.bytes()).sum::<u64>();
        let pace = self.pace();
        let slowness = *lock(&pace.slowness);
        let seconds = seconds.max(rates(self)?.shared_seconds(bytes, slowness));
        for matrix in far {
            let is_late = pace.backlog() + pace.upload_seconds(matrix.bytes()) / 2.0 > seconds;
            if !is_late && self.room() >= matrix.bytes() + STAGING_MARGIN && !send(matrix)? {
                break;
            }
        }
        Ok(())
    }

    /// Runs the processor's share, and learns its pace.
    fn on_processor<T>(&self, jobs: &[Job], work: impl FnOnce() -> Result<T>) -> Result<T> {
        let rates = rates(self)?;
        let due =
            HANDOVER_SECONDS + jobs.iter().map(|(weights, tokens)| rates.job_seconds(weights, *tokens)).sum::<f64>();
        let start = Instant::now();
        let result = work();
        let mut slowness = lock(&self.pace().slowness);
        *slowness += SMOOTHING * ((start.elapsed().as_secs_f64() / due).min(4.0 * *slowness) - *slowness);
        result
    }

    fn remember(&self, on_card: &Buffer, on_host: Buffer) -> Arc<Buffer> {
        let on_host = Arc::new(on_host);
        let mut mirrors = lock(&self.pace().mirrors);
        mirrors.truncate(MIRRORS - 1);
        mirrors.extend(on_card.on_card.clone().map(|memory| (memory, on_host.clone())));
        mirrors.rotate_right(1);
        on_host
    }

    /// A download waits for all the kernels before it, and so for their uploads. So it comes first, and only once.
    fn to_host(&self, buffer: &Buffer) -> Result<Arc<Buffer>> {
        let is_its =
            |(known, _): &&(Arc<dyn CardMemory>, _)| buffer.on_card.as_ref().is_some_and(|own| Arc::ptr_eq(known, own));
        let known = lock(&self.pace().mirrors).iter().find(is_its).map(|(_, on_host)| on_host.clone());
        match known {
            Some(on_host) => Ok(on_host),
            None => Ok(self.remember(buffer, Buffer::from_values(self.download(buffer)?, buffer.width()))),
        }
    }

    fn project(&self, weights: &[&Matrix], x: &Buffer) -> Result<Vec<Buffer>> {
        assert!(weights.iter().all(|matrix| matrix.cols() == x.width()));
        let workers = self.share_out(&Vec::from_iter(weights.iter().map(|&matrix| (vec![matrix], x.rows()))), 1)?;
        if !workers.contains(&Worker::Processor) {
            return self.project_on_card(weights, x);
        }
        let share = |worker| share_of(worker, &workers, weights.iter().copied());
        let on_host = self.to_host(x)?;
        let mut from_card = self.project_on_card(&share(Worker::Card(0)), x)?.into_iter();
        if workers.contains(&Worker::Card(0)) {
            self.start()?;
        }
        let own = share(Worker::Processor);
        let mut from_processor =
            self.on_processor(&[(own.clone(), x.rows())], || self.processor().linears(&own, &on_host))?.into_iter();
        let output = |worker: &Worker| match worker {
            Worker::Card(_) => Ok(from_card.next().expect("an output for each")),
            Worker::Processor => {
                let output = from_processor.next().expect("an output for each");
                let uploaded = self.upload(output.values(), output.width())?;
                if weights.len() == 1 && size_of_val(output.values()) as u64 <= SMALL_BYTES {
                    self.remember(&uploaded, output);
                }
                Ok(uploaded)
            }
        };
        workers.iter().map(output).collect()
    }

    fn dense(&self, mlp: &Mlp, activation: Activation, x: &Buffer) -> Result<Buffer> {
        if !mlp.gate.is_on_card() && self.share_out(&[job_of(mlp, x.rows())], 1)? == [Worker::Processor] {
            let on_host = self.to_host(x)?;
            let output =
                self.on_processor(&[job_of(mlp, x.rows())], || self.processor().mlp(mlp, activation, &on_host))?;
            return self.upload(output.values(), output.width());
        }
        let mut results = self.blank(x.rows(), mlp.down.rows())?;
        let choices = Vec::from_iter(0..x.rows());
        self.experts_on_card(&[&ExpertRows { mlp: mlp.clone(), choices: &choices }], activation, x, &mut results)?;
        Ok(results)
    }

    fn routed(&self, experts: &[ExpertRows], activation: Activation, x: &Buffer, results: &mut Buffer) -> Result<()> {
        let per_row = results.rows() / x.rows();
        // Rows that were gathered for just this call would have to be downloaded anew each time, which stalls the bus.
        let workers = match per_row {
            1 => Vec::from_iter(experts.iter().map(|expert| self.home(&expert.mlp.gate))),
            _ => self.share_out(&jobs_of(experts.iter()), 1 + self.helpers().len())?,
        };
        let share = |worker| share_of(worker, &workers, experts);
        let is_far = |expert: &ExpertRows| 3 * self.bytes_to_upload(&expert.mlp.gate) > SMALL_BYTES;
        if experts.iter().any(is_far) {
            self.pace().has_far_experts.store(true, Relaxed);
        }
        // Later experts may need the rows on the host, and by then a download would wait for these.
        let may_be_shared = per_row > 1 && self.pace().has_far_experts.load(Relaxed);
        if workers.iter().all(|&worker| worker == Worker::Card(0)) && !may_be_shared {
            return self.experts_on_card(&share(Worker::Card(0)), activation, x, results);
        }
        let on_host = self.to_host(x)?;
        self.experts_on_card(&share(Worker::Card(0)), activation, x, results)?;

        // The processor comes last, as the cards only have their work queued.
        let helpers = self.helpers().iter().zip(1..).map(|(helper, card)| (helper as &dyn Device, Worker::Card(card)));
        let mut handed_over = Vec::new();
        for (device, worker) in helpers.chain([(self.processor() as _, Worker::Processor)]) {
            let own = share(worker);
            let run = || hand_over(device, &own, activation, &on_host, per_row);
            let outputs = match worker {
                _ if own.is_empty() => continue,
                Worker::Card(_) => run()?,
                Worker::Processor => self.on_processor(&jobs_of(own.iter().copied()), run)?,
            };
            handed_over.push((device, outputs, own));
        }
        for (device, outputs, own) in handed_over {
            let choices = Vec::from_iter(own.iter().flat_map(|expert| expert.choices).copied());
            assert_eq!(outputs.width(), results.width());
            self.put_rows(results, &choices, &device.download(&outputs)?)?;
        }
        Ok(())
    }
}

/// Runs experts on another device. `x` is the host's, and the result has a row for each of their choices in turn.
fn hand_over(
    device: &dyn Device,
    experts: &[&ExpertRows],
    activation: Activation,
    x: &Buffer,
    per_row: usize,
) -> Result<Buffer> {
    let inputs = Vec::from_iter(experts.iter().flat_map(|expert| expert.choices).map(|choice| x.row(choice / per_row)));
    let places = Vec::from_iter(0..inputs.len());
    let mut rest = &places[..];
    let mut renumbered = Vec::new();
    for expert in experts {
        let choices = rest.split_off(..expert.choices.len()).expect("a place for each choice");
        renumbered.push(ExpertRows { mlp: expert.mlp.clone(), choices });
    }
    let mut results = device.unfilled(inputs.len(), experts[0].mlp.down.rows())?;
    if !inputs.is_empty() {
        device.experts(&renumbered, activation, &device.upload(&inputs.concat(), x.width())?, &mut results)?;
    }
    Ok(results)
}
