//! Uploading weights beside the kernels: when an operation needs them, or ahead of it while the drives read.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::driver::{Event, Memory, Stream};
use super::products::PANEL_BYTES;
use super::{Cuda, Result, lock};
use crate::Matrix;

/// Uploads that hold the host's memory until they are done, and the card's until the kernels get to them. The card may
/// have more as far as its budget is unused.
pub const UPLOAD_AHEAD_BYTES: u64 = 256 << 20;
/// Enough for the bus to go on through a long prompt's shared experts.
const MOST_UNUSED_BYTES: u64 = 4 << 30;
/// Uploads ahead of need leave this much of the budget, so that they are seldom thrown out again.
const STAGING_MARGIN: u64 = 256 << 20;
/// In bytes a second, until it has been measured.
const ASSUMED_UPLOAD: f64 = 25e9;

/// Both in order.
#[derive(Default)]
pub struct Uploads {
    /// Each with the point at which it is done.
    sources: VecDeque<(Event, Vec<Matrix>)>,
    /// Their bytes, each with the point at which the kernels have got to them.
    unused: VecDeque<(Event, u64)>,
}

fn total(matrices: &[Matrix]) -> u64 {
    matrices.iter().map(Matrix::bytes).sum()
}

/// Forgets the entries that have passed, and waits for more until the rest are within `most` bytes.
fn drain<T>(entries: &mut VecDeque<(Event, T)>, bytes: impl Fn(&T) -> u64, most: u64) -> Result<()> {
    while let Some((reached, _)) = entries.front() {
        if entries.iter().map(|(_, entry)| bytes(entry)).sum::<u64>() > most {
            reached.wait()?;
        } else if !reached.has_passed() {
            break;
        }
        entries.pop_front();
    }
    Ok(())
}

/// A matrix that was uploaded ahead of need.
struct Staged {
    source: Matrix,
    on_card: Matrix,
    uploaded: Event,
}

impl Staged {
    /// It holds its source, so no other matrix can have that address.
    fn is(&self, matrix: &Matrix) -> bool {
        let name = |of: &Matrix| (of.values.as_ptr_range(), of.scales.as_ptr_range(), of.format, of.rows());
        name(&self.source) == name(matrix)
    }
}

impl Drop for Staged {
    /// The copy may still be using the memory on both sides.
    fn drop(&mut self) {
        self.uploaded.wait().ok();
    }
}

pub struct Bus {
    uploads: Mutex<Uploads>,
    staged: Mutex<Vec<Staged>>,
    /// An estimate.
    busy_until: Mutex<Instant>,
}

impl Bus {
    pub fn new() -> Self {
        Self { uploads: Mutex::default(), staged: Mutex::default(), busy_until: Mutex::new(Instant::now()) }
    }

    /// The seconds until it is free.
    pub fn backlog(&self) -> f64 {
        lock(&self.busy_until).saturating_duration_since(Instant::now()).as_secs_f64()
    }

    /// What is still to be uploaded for this matrix.
    pub fn bytes_to_upload(&self, matrix: &Matrix) -> u64 {
        if lock(&self.staged).iter().any(|staged| staged.is(matrix)) { 0 } else { matrix.bytes() }
    }
}

fn scales_at(matrix: &Matrix) -> usize {
    matrix.values.len().next_multiple_of(16)
}

fn bytes_on_card(matrix: &Matrix) -> usize {
    scales_at(matrix) + matrix.scales.len()
}

impl Cuda {
    /// Staged weights give way to it, the last first.
    pub(super) fn allocate(&self, bytes: usize, stream: Stream) -> Result<Memory> {
        loop {
            match self.card.allocate(bytes, stream) {
                Err(_) if lock(&self.bus.staged).pop().is_some() => {}
                allocated => return allocated,
            }
        }
    }

    pub(super) fn upload_seconds(&self, bytes: u64) -> f64 {
        bytes as f64 / self.rates.get().map_or(ASSUMED_UPLOAD, |rates| rates.upload)
    }

    /// # Safety
    /// The matrix must be kept until the stream of uploads has passed this point.
    unsafe fn send(&self, matrix: &Matrix, memory: &Memory) -> Result<()> {
        let mut busy_until = lock(&self.bus.busy_until);
        *busy_until = Instant::now().max(*busy_until) + Duration::from_secs_f64(self.upload_seconds(matrix.bytes()));
        for (at, bytes) in [(0, &matrix.values), (scales_at(matrix), &matrix.scales)] {
            if !bytes.is_empty() {
                // SAFETY: the caller's duty.
                unsafe { self.card.write(memory, at, bytes, Stream::Uploads) }?;
            }
        }
        Ok(())
    }

    /// Waits until there is room for a further upload, and lets go of the sources that have been copied.
    pub(super) fn catch_up(&self) -> Result<MutexGuard<'_, Uploads>> {
        let mut uploads = lock(&self.bus.uploads);
        drain(&mut uploads.sources, |sources| total(sources), UPLOAD_AHEAD_BYTES)?;
        let spare = self.card.room().saturating_sub(3 * PANEL_BYTES as u64).min(MOST_UNUSED_BYTES);
        drain(&mut uploads.unused, |&bytes| bytes, UPLOAD_AHEAD_BYTES.max(spare))?;
        Ok(uploads)
    }

    /// Uploads as many as the bus can in this time, and as fit in memory that nothing else is using.
    pub(super) fn stage(&self, weights: &[&Matrix], seconds: f64) -> Result<()> {
        let mut staged = lock(&self.bus.staged);
        staged.clear();
        for &matrix in weights.iter().filter(|matrix| !matrix.is_on_card()) {
            let is_late = self.bus.backlog() + self.upload_seconds(matrix.bytes()) / 2.0 > seconds;
            if is_late || self.card.room() < matrix.bytes() + STAGING_MARGIN {
                continue;
            }
            let Ok(memory) = self.card.allocate(bytes_on_card(matrix), Stream::Uploads) else { break };
            // SAFETY: the entry keeps the source until its event has passed, also after a failure.
            let sent = unsafe { self.send(matrix, &memory) };
            let uploaded = self.card.mark(Stream::Uploads)?;
            let on_card = matrix.moved_to(memory, scales_at(matrix) as u64);
            let entry = Staged { source: matrix.clone(), on_card, uploaded };
            sent?;
            staged.push(entry);
        }
        Ok(())
    }

    fn without_upload(&self, matrix: &Matrix) -> Result<Option<Matrix>> {
        if matrix.is_on_card() {
            return Ok(Some(matrix.clone()));
        }
        let all = lock(&self.bus.staged);
        let Some(staged) = all.iter().find(|staged| staged.is(matrix)) else { return Ok(None) };
        self.card.await_upload(&staged.uploaded)?;
        Ok(Some(staged.on_card.clone()))
    }

    /// The matrices on the card. The host doesn't wait for those that have to be uploaded; the kernels do.
    pub(super) fn on_card(&self, matrices: &[&Matrix]) -> Result<Vec<Matrix>> {
        let mut found = matrices.iter().map(|matrix| self.without_upload(matrix)).collect::<Result<Vec<_>>>()?;
        if found.iter().any(Option::is_none) {
            let mut uploads = self.catch_up()?;
            let mut sources = Vec::new();
            let mut missing = matrices.iter().zip(&mut found).filter(|(_, found)| found.is_none());
            let sent = missing.try_for_each(|(&matrix, found)| {
                let memory = self.allocate(bytes_on_card(matrix), Stream::Uploads)?;
                sources.push(matrix.clone());
                // SAFETY: the sources are kept in `uploads` until they have been copied.
                let sent = unsafe { self.send(matrix, &memory) };
                *found = Some(matrix.moved_to(memory, scales_at(matrix) as u64));
                sent
            });
            // Also after a failure, as what was begun is freed in the kernels' order.
            let uploaded = self.card.mark(Stream::Uploads)?;
            self.card.await_upload(&uploaded)?;
            uploads.unused.push_back((self.card.mark(Stream::Compute)?, total(&sources)));
            uploads.sources.push_back((uploaded, sources));
            sent?;
        }
        Ok(found.into_iter().flatten().collect())
    }
}
