//! A span's print: the CRC of its bytes, or in a large model of some from all over it.

use std::fs::{File, Metadata};
use std::os::unix::fs::{FileExt, MetadataExt};

use serde::{Deserialize, Serialize};

use crate::Catalog;
use crate::catalog::{Copies, Part};
use crate::read::{is_zero, nan_scale};

/// A model up to this size is read whole, and so is a span of a larger one.
const WHOLE_MODEL_BYTES: u64 = 1 << 30;
const WHOLE_SPAN_BYTES: u64 = 64 << 10;
const CHUNK_BYTES: u64 = 1 << 20;
/// Less than any matrix of K3's experts.
const STRIDE: u64 = 4 << 20;
const LEAST_SAMPLES: u64 = 4;
const SAMPLE_BYTES: u64 = 512;

/// The lowest bit of a sound one says whether it has holes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Print(u32);

impl Print {
    pub const ZEROS: Self = Self(0);
    pub const UNUSABLE: Self = Self(1);

    pub fn is_sound(self) -> bool {
        self.0 > Self::UNUSABLE.0
    }

    /// Whether over a quarter of it is blank, which is more than a vocabulary's padding.
    pub fn has_holes(self) -> bool {
        self == Self::ZEROS || self.is_sound() && self.0 & 1 == 1
    }
}

/// What any write to a file changes. Its time of modification can be set back, but not that of its last change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp(u64, [i64; 4]);

impl From<Metadata> for Stamp {
    fn from(about: Metadata) -> Self {
        Self(about.len(), [about.mtime(), about.mtime_nsec(), about.ctime(), about.ctime_nsec()])
    }
}

pub fn reads_whole(catalog: &Catalog) -> bool {
    catalog.pieces.iter().map(|piece| piece.len()).sum::<u64>() <= WHOLE_MODEL_BYTES
}

/// `span.run` counts the piece's spans.
pub fn print(catalog: &Catalog, span: Part, copy: Copies, whole: bool) -> Print {
    let (path, offset, _) = catalog.locate(span, copy);
    let len = catalog.pieces[span.piece].spans[span.run].len;
    let samples = len.div_ceil(STRIDE).max(LEAST_SAMPLES);
    let places: Vec<_> = match whole || len <= WHOLE_SPAN_BYTES {
        true => (0..len).step_by(CHUNK_BYTES as usize).map(|at| (at, CHUNK_BYTES.min(len - at))).collect(),
        false => (0..samples).map(|index| (len / (2 * samples) * (2 * index + 1), SAMPLE_BYTES)).collect(),
    };
    // Opening a pipe would wait for ever.
    let Some(file) = path.is_file().then(|| File::open(&path).ok()).flatten() else { return Print::UNUSABLE };
    let mut sum = crc32fast::Hasher::new();
    let (mut blocks, mut blank) = (0, 0);
    let mut bytes = Vec::new();
    for (at, count) in places {
        bytes.resize(count as usize, 0);
        if file.read_exact_at(&mut bytes, offset + at).is_err()
            || nan_scale(catalog, span, at as usize, &bytes).is_some()
        {
            return Print::UNUSABLE;
        }
        sum.update(&bytes);
        blocks += bytes.len().div_ceil(SAMPLE_BYTES as usize);
        blank += bytes.chunks(SAMPLE_BYTES as usize).filter(|block| is_zero(block)).count();
    }
    let sum = (sum.finalize() & !1).max(Print::UNUSABLE.0 + 1);
    if blank == blocks { Print::ZEROS } else { Print(sum | u32::from(4 * blank > blocks)) }
}
