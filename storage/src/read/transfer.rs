//! Moving part of a run from one of its copies into memory, and looking at what came.

use std::ops::Range;
use std::sync::Arc;

use deltafin_kernels::{Bytes, Device, Format};

use super::file::{Access, PAGE};
use super::slab::{Slab, Slabs, slab_len};
use crate::catalog::{Copies, Kind, Part};
use crate::{Catalog, Result, StorageError, checksums};

/// In the Microscaling standard this scale is NaN; no checkpoint should hold it.
const NAN_SCALE: u8 = 255;
/// Of a file that is touched again and again.
const MOST_REREADS: usize = 3;
const BOUNCE_BYTES: usize = 4 << 20;

/// A run's memory. Every read holds it, so one that returns late writes to nothing that is in use.
pub struct ReadBuffer {
    slab: Slab,
    /// The run's bytes. They start as far into a page as in the file that was read first.
    bytes: Range<usize>,
}

struct FilledBuffer(Arc<ReadBuffer>);

impl AsRef<[u8]> for FilledBuffer {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: all reads into it had ended when this was made, and no more begin.
        unsafe { &*self.0.slab.part(self.0.bytes.clone()) }
    }
}

impl ReadBuffer {
    pub fn new(slab: Slab, offset: u64, len: usize) -> Arc<Self> {
        let lead = offset as usize % PAGE;
        Arc::new(Self { slab, bytes: lead..lead + len })
    }

    /// The end of a read of about `bytes` from `from`: reads must not share a page.
    pub fn cut(&self, from: usize, bytes: u64) -> usize {
        (self.bytes.start + from + bytes as usize).next_multiple_of(PAGE).min(self.bytes.end) - self.bytes.start
    }

    /// # Safety
    /// Every read into it must have ended, and no more may begin.
    pub unsafe fn finish(self: Arc<Self>) -> Bytes {
        Bytes::from_owner(FilledBuffer(self))
    }
}

/// What came of one read.
pub struct Sample {
    pub from: usize,
    pub copy: Copies,
    pub is_zero: bool,
    pub sum: crc32fast::Hasher,
}

pub struct Transfer {
    pub part: Part,
    pub copy: Copies,
    pub buffer: Arc<ReadBuffer>,
    /// Of the run.
    pub bytes: Range<usize>,
    /// Whether zeros would be suspect.
    pub minds_zeros: bool,
    pub sums: bool,
}

impl Transfer {
    /// # Safety
    /// The ends of its bytes must be the run's or [cuts](ReadBuffer::cut), and no other transfer may have any of them.
    pub unsafe fn read(self, catalog: &Catalog, access: &Access) -> Result<Landed> {
        let (path, offset, file_len) = catalog.locate(self.part, self.copy);
        // Returns where in the pages the bytes are.
        let read = |bytes: Range<usize>, pages: &mut [u8]| {
            let lead = (offset as usize + bytes.start) % PAGE;
            let start = offset + bytes.start as u64 - lead as u64;
            let needed = lead + bytes.len();
            for _ in 0..MOST_REREADS {
                let (filled, stamp) = access
                    .read(&path, file_len, start, &mut pages[..needed.next_multiple_of(PAGE)], needed)
                    .inspect_err(|_| catalog.notice_new_shards())
                    .map_err(|cause| catalog.unreadable(self.part, self.copy, bytes.start as u64, cause))?;
                if filled < needed {
                    let end = (bytes.start + filled.saturating_sub(lead)) as u64;
                    return Err(catalog.complain(self.part, self.copy, end, "is cut off: the file is truncated"));
                }
                if catalog.is_unchanged(self.part, self.copy, stamp)? {
                    return Ok(lead..needed);
                }
            }
            Err(catalog.changed(self.part, self.copy))
        };
        let (start, end) = (self.buffer.bytes.start + self.bytes.start, self.buffer.bytes.start + self.bytes.end);
        // SAFETY: cuts lie between pages, so by the caller's duty these pages are this transfer's alone.
        let pages = unsafe { &mut *self.buffer.slab.part(start / PAGE * PAGE..end.next_multiple_of(PAGE)) };
        if offset as usize % PAGE == self.buffer.bytes.start {
            read(self.bytes.clone(), pages)?;
        } else {
            // A direct read keeps a byte's place in its page, and in this copy that place is another.
            thread_local!(static BOUNCE: Slabs = Slabs::new(u64::MAX));
            let mut bounce = BOUNCE.with(|slabs| slabs.take(slab_len(BOUNCE_BYTES as u64)))?;
            let targets = pages[start % PAGE..][..self.bytes.len()].chunks_mut(BOUNCE_BYTES);
            for (target, from) in targets.zip(self.bytes.clone().step_by(BOUNCE_BYTES)) {
                let place = read(from..from + target.len(), bounce.all())?;
                target.copy_from_slice(&bounce.all()[place]);
            }
        }
        Ok(Landed(self))
    }
}

/// A transfer whose bytes have been read.
pub struct Landed(Transfer);

impl Landed {
    /// The one that the bytes are for.
    pub fn device(&self) -> Option<Arc<dyn Device>> {
        self.0.buffer.slab.device()
    }

    pub fn check(self, catalog: &Catalog) -> Result<Sample> {
        let Transfer { part, copy, buffer, bytes, minds_zeros, sums } = self.0;
        let start = buffer.bytes.start;
        // SAFETY: these bytes are still the transfer's alone.
        let data = unsafe { &*buffer.slab.part(start + bytes.start..start + bytes.end) };
        if let Some(at) = nan_scale(catalog, part, bytes.start, data) {
            return Err(catalog.complain(part, copy, at as u64, "holds the scale 255 (NaN)"));
        }
        let sum = checksum(if sums { data } else { &[] });
        Ok(Sample { from: bytes.start, copy, is_zero: minds_zeros && is_zero(data), sum })
    }
}

/// A core draws several streams from memory faster than one.
fn checksum(data: &[u8]) -> crc32fast::Hasher {
    const STREAMS: usize = 4;
    const STEP: usize = 1024;
    let stream_len = data.len().div_ceil(STREAMS).next_multiple_of(PAGE).max(PAGE);
    let mut streams = Vec::from_iter(data.chunks(stream_len).map(|part| (part.chunks(STEP), crc32fast::Hasher::new())));
    for _ in 0..stream_len / STEP {
        for (steps, sum) in &mut streams {
            let Some(step) = steps.next() else { continue };
            #[cfg(target_arch = "x86_64")]
            for line in (STEP..2 * STEP).step_by(64) {
                use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
                // SAFETY: a prefetch never faults.
                unsafe { _mm_prefetch::<_MM_HINT_T1>(step.as_ptr().wrapping_add(line).cast()) };
            }
            sum.update(step);
        }
    }
    let mut sum = crc32fast::Hasher::new();
    streams.iter().for_each(|(_, part)| sum.combine(part));
    sum
}

pub fn is_zero(data: &[u8]) -> bool {
    data.chunks(PAGE).all(|page| page == &[0; PAGE][..page.len()])
}

/// Where in a run the first block of scales with a NaN starts, among `data`, which starts at `from`.
pub fn nan_scale(catalog: &Catalog, part: Part, from: usize, data: &[u8]) -> Option<usize> {
    let piece = &catalog.pieces[part.piece];
    let (Kind::Expert { layer, .. }, start) = (piece.kind, piece.run(part.run).1 as usize + from) else { return None };
    let scales = catalog.layers[layer]
        .matrices
        .iter()
        .filter(|matrix| matrix.format == Format::Mxfp4)
        .map(|matrix| matrix.scales());
    let mut within =
        scales.map(|scales| scales.start.saturating_sub(start)..scales.end.saturating_sub(start).min(data.len()));
    within
        .find(|scales| !scales.is_empty() && data[scales.clone()].contains(&NAN_SCALE))
        .map(|scales| from + scales.start)
}

/// What is wrong with a run that one copy gave, if anything.
pub fn fault(catalog: &Catalog, part: Part, copy: Copies, sum: u32, is_zero: bool) -> Option<StorageError> {
    let piece = &catalog.pieces[part.piece];
    let problem = match piece.sums.get().map(|sums| sums[part.run]) {
        Some(recorded) if recorded == sum => return None,
        _ if is_zero && piece.is_expert() => "is all zeros".into(),
        Some(_) => format!(
            "doesn't match the checksum in a drive's {} (`deltafin setup` mends both in an install)",
            checksums::path("".as_ref()).display()
        ),
        None => return None,
    };
    Some(catalog.complain(part, copy, 0, problem))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_checksum_in_streams_is_the_plain_one() {
        let mut random = fastrand::Rng::with_seed(3);
        for len in [0, 1, 4096, 16_384, 16_385].into_iter().chain([(); 40].map(|()| random.usize(..200_000))) {
            let data = Vec::from_iter((0..len).map(|_| random.u8(..)));
            assert_eq!(super::checksum(&data).finalize(), crc32fast::hash(&data));
        }
    }
}
