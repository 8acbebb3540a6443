//! Uploading weights beside the kernels: when an operation needs them, or ahead of it while the drives read.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};

use super::driver::{Event, Memory, Stream};
use super::products::PANEL_BYTES;
use super::{Cuda, Result};
use crate::card::{Sharing, UPLOAD_AHEAD_BYTES, lock};
use crate::{Matrix, Mlp};

/// Enough for the bus to go on through a long prompt's shared experts.
const MOST_UNUSED_BYTES: u64 = 4 << 30;

/// Of the host's memory that late experts may hold.
const MOST_LATE_BYTES: u64 = 128 << 20;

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
    fn brings(&self, matrix: &Matrix) -> bool {
        let memories = self.on_card.on_card.as_ref().zip(matrix.on_card.as_ref());
        memories.is_some_and(|((own, _), (other, _))| Arc::ptr_eq(own, other))
    }
}

impl Drop for Staged {
    /// The copy may still be using the memory on both sides.
    fn drop(&mut self) {
        self.uploaded.wait().ok();
    }
}

#[derive(Default)]
pub struct Bus {
    uploads: Mutex<Uploads>,
    staged: Mutex<Vec<Staged>>,
    /// Experts that are on their way to the cache behind staged weights, a matrix each.
    late: Mutex<Vec<Staged>>,
}

impl Bus {
    /// What is still to be uploaded for this matrix.
    pub fn bytes_to_upload(&self, matrix: &Matrix) -> u64 {
        if lock(&self.staged).iter().any(|staged| staged.source.is(matrix)) { 0 } else { matrix.bytes() }
    }

    fn still_late(&self) -> MutexGuard<'_, Vec<Staged>> {
        let mut late = lock(&self.late);
        late.retain(|entry| !entry.uploaded.has_passed());
        late
    }

    /// The host's copy of an expert that is still on its way to the cache.
    pub fn source_of_late(&self, mlp: &Mlp) -> Option<Mlp> {
        let late = self.still_late();
        let source = |matrix: &Matrix| Some(late.iter().find(|entry| entry.brings(matrix))?.source.clone());
        mlp.try_map(|matrix| source(matrix).ok_or(())).ok()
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

    /// # Safety
    /// The matrices must be kept until the stream of uploads has passed this point.
    unsafe fn send(&self, parcel: &Parcel, memory: &Memory) -> Result<()> {
        self.pace.note_upload(parcel.bytes() as u64);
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

    pub(super) fn stage(&self, weights: &[&Matrix], bytes_before: u64, seconds: f64) -> Result<()> {
        lock(&self.bus.staged).clear();
        self.upload_ahead(weights, bytes_before, seconds, |matrix| {
            let bytes = Parcel::single(&matrix).bytes();
            let Ok(memory) = self.card.allocate(bytes, Stream::Uploads) else { return Ok(false) };
            let entry = self.send_ahead(matrix, memory)?;
            lock(&self.bus.staged).push(entry);
            Ok(true)
        })
    }

    /// The kernels don't wait for it.
    fn send_ahead(&self, matrix: &Matrix, memory: Memory) -> Result<Staged> {
        let parcel = Parcel::single(&matrix);
        // SAFETY: the entry keeps the source until its event has passed, also after a failure.
        let sent = unsafe { self.send(&parcel, &memory) };
        let uploaded = self.card.mark(Stream::Uploads)?;
        let entry = Staged { source: matrix.clone(), on_card: parcel.moved_to(memory).remove(0), uploaded };
        sent.map(|()| entry)
    }

    /// An expert for the cache. Kernels that waited for it behind staged weights would hold up the next layer's router,
    /// and with that the processor and the drives.
    pub(super) fn cached(&self, mlp: &Mlp) -> Result<Mlp> {
        let is_behind_staged = lock(&self.bus.staged).last().is_some_and(|last| !last.uploaded.has_passed());
        let mut late = self.bus.still_late();
        if !is_behind_staged || late.iter().map(|entry| entry.source.bytes()).sum::<u64>() > MOST_LATE_BYTES {
            drop(late);
            let moved = self.on_card(&mlp.matrices())?;
            let [gate, up, down] = std::array::from_fn(|part| moved[part].clone());
            return Ok(Mlp { gate, up, down });
        }
        mlp.try_map(|matrix| {
            let entry = self.send_ahead(matrix, self.allocate(Parcel::single(&matrix).bytes(), Stream::Uploads)?)?;
            let on_card = entry.on_card.clone();
            late.push(entry);
            Ok(on_card)
        })
    }

    fn without_upload(&self, matrix: &Matrix) -> Result<Option<Matrix>> {
        if matrix.is_on_card() {
            if let Some(late) = lock(&self.bus.late).iter().find(|late| late.brings(matrix)) {
                self.card.await_upload(&late.uploaded)?;
            }
            return Ok(Some(matrix.clone()));
        }
        let all = lock(&self.bus.staged);
        let Some(staged) = all.iter().find(|staged| staged.source.is(matrix)) else { return Ok(None) };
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
