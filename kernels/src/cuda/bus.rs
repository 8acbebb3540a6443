//! Uploading weights beside the kernels: when an operation needs them, or ahead of it while the drives read.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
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

/// Of what the kernels copy at once.
const ALIGNMENT: usize = 16;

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

/// Matrices that share their memory on the card.
struct Parcel<'a> {
    matrices: &'a [&'a Matrix],
    /// Each with its place.
    copies: Vec<(usize, &'a [u8])>,
    /// Of each matrix's values and scales.
    starts: Vec<[usize; 2]>,
}

impl<'a> Parcel<'a> {
    fn single(matrix: &'a &'a Matrix) -> Self {
        let scales_at = matrix.values.len().next_multiple_of(ALIGNMENT);
        let copies = vec![(0, &matrix.values[..]), (scales_at, &matrix.scales[..])];
        Self { matrices: std::slice::from_ref(matrix), copies, starts: vec![[0, scales_at]] }
    }

    /// An expert that was read as one run goes in one copy. Six would take the host half as long as they take the bus.
    fn expert(matrices: &'a [&'a Matrix; 3]) -> Option<Self> {
        let mut parts = matrices.map(|matrix| [&matrix.values, &matrix.scales].map(|part| part.as_ptr_range()));
        let parts = parts.as_flattened_mut();
        parts.sort_by_key(|part| part.start);
        let first = parts[0].start;
        let place = |address: *const u8| address.addr() - first.addr();
        let is_one_run = parts.windows(2).all(|pair| pair[0].end == pair[1].start);
        let is_aligned = parts.iter().all(|part| !part.is_empty() && place(part.start).is_multiple_of(ALIGNMENT));
        (is_one_run && is_aligned).then(|| Self {
            matrices,
            // SAFETY: the matrices hold all these bytes, and no two buffers of weights with scales touch.
            copies: vec![(0, unsafe { std::slice::from_raw_parts(first, place(parts[5].end)) })],
            starts: matrices.map(|matrix| [place(matrix.values.as_ptr()), place(matrix.scales.as_ptr())]).into(),
        })
    }

    fn bytes(&self) -> usize {
        self.copies.last().map_or(0, |(at, bytes)| at + bytes.len())
    }

    fn moved_to(&self, memory: Memory) -> Vec<Matrix> {
        let memory = Arc::new(memory);
        let moved = self.matrices.iter().zip(&self.starts);
        moved.map(|(matrix, &starts)| matrix.moved_to(memory.clone(), starts)).collect()
    }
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
    /// The matrices must be kept until the stream of uploads has passed this point.
    unsafe fn send(&self, parcel: &Parcel, memory: &Memory) -> Result<()> {
        let mut busy_until = lock(&self.bus.busy_until);
        let seconds = self.upload_seconds(parcel.bytes() as u64);
        *busy_until = Instant::now().max(*busy_until) + Duration::from_secs_f64(seconds);
        for &(at, bytes) in parcel.copies.iter().filter(|(_, bytes)| !bytes.is_empty()) {
            // SAFETY: the caller's duty.
            unsafe { self.card.write(memory, at, bytes, Stream::Uploads) }?;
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

    /// Uploads as many as the bus has time for, and as fit in memory that nothing else is using.
    pub(super) fn stage(&self, weights: &[&Matrix], bytes_before: u64, seconds: f64) -> Result<()> {
        lock(&self.bus.staged).clear();
        let far = Vec::from_iter(weights.iter().filter(|matrix| !matrix.is_on_card()));
        if far.is_empty() {
            return Ok(());
        }
        // Even if the drives are done sooner, the bus goes on until it and the processor would end together.
        let bytes = bytes_before + far.iter().map(|matrix| matrix.bytes()).sum::<u64>();
        let slowness = *lock(&self.slowness);
        let seconds = seconds.max(self.rates()?.shared_seconds(bytes, slowness));
        for matrix in far {
            let is_late = self.bus.backlog() + self.upload_seconds(matrix.bytes()) / 2.0 > seconds;
            if is_late || self.card.room() < matrix.bytes() + STAGING_MARGIN {
                continue;
            }
            let parcel = Parcel::single(matrix);
            let Ok(memory) = self.card.allocate(parcel.bytes(), Stream::Uploads) else { break };
            // SAFETY: the entry keeps the source until its event has passed, also after a failure.
            let sent = unsafe { self.send(&parcel, &memory) };
            let uploaded = self.card.mark(Stream::Uploads)?;
            let entry = Staged { source: (*matrix).clone(), on_card: parcel.moved_to(memory).remove(0), uploaded };
            sent?;
            lock(&self.bus.staged).push(entry);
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
        let found = matrices.iter().map(|matrix| self.without_upload(matrix)).collect::<Result<Vec<_>>>()?;
        let missing = matrices.iter().zip(&found).filter(|(_, found)| found.is_none());
        let mut uploaded = self.upload_now(&Vec::from_iter(missing.map(|(&matrix, _)| matrix)))?.into_iter();
        Ok(found.into_iter().filter_map(|found| found.or_else(|| uploaded.next())).collect())
    }

    fn upload_now(&self, matrices: &[&Matrix]) -> Result<Vec<Matrix>> {
        if matrices.is_empty() {
            return Ok(Vec::new());
        }
        let mut uploads = self.catch_up()?;
        let mut moved = Vec::new();
        let mut send_all = || {
            while let rest @ [first, ..] = &matrices[moved.len()..] {
                let parcel = rest.first_chunk().and_then(Parcel::expert).unwrap_or_else(|| Parcel::single(first));
                let memory = self.allocate(parcel.bytes(), Stream::Uploads)?;
                // SAFETY: the sources are kept in `uploads` until they have been copied.
                let sent = unsafe { self.send(&parcel, &memory) };
                moved.extend(parcel.moved_to(memory));
                sent?;
            }
            Ok(())
        };
        let sent = send_all();
        // Also after a failure, as what was begun is freed in the kernels' order.
        let sources = Vec::from_iter(matrices.iter().copied().cloned());
        let uploaded = self.card.mark(Stream::Uploads)?;
        self.card.await_upload(&uploaded)?;
        uploads.unused.push_back((self.card.mark(Stream::Compute)?, total(&sources)));
        uploads.sources.push_back((uploaded, sources));
        sent.map(|()| moved)
    }
}
