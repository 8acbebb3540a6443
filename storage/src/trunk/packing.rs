//! Finding out from a few rows how well each tensor will pack, so that the memory plan needn't assume it.

use deltafin_kernels::{Bytes, Device, Format, Matrix};

use super::Member;
use crate::Catalog;
use crate::catalog::{Part, each_copy};
use crate::read::{Access, PAGE, Slabs, slab_len};

/// Of a tensor that hasn't been seen: a quarter, less room for the steps that escape.
pub const USUAL_SAVING: f64 = 0.235;
const MOST_SAVING: f64 = 0.25;
/// A tensor that saves less is near the point where packing refuses it, and a sample can't tell on which side.
const LEAST_SAVING: f64 = 0.215;
/// The rest of a tensor is allowed this many times the sample's escapes, and this share of its bytes more.
const MARGIN: (f64, f64) = (1.2, 0.003);
const PLACES: usize = 4;
const BYTES_A_PLACE: usize = 32 << 10;

/// `None` if it is not worth packing. A tensor that can't be read is left for the loader to complain of.
pub fn sample_saving(device: &dyn Device, catalog: &Catalog, access: &Access, member: &Member) -> Option<f64> {
    let Some(sample) = sample(catalog, access, member) else { return Some(USUAL_SAVING) };
    let saving = 1.0 - device.pack(&sample)?.bytes() as f64 / sample.bytes() as f64;
    (saving >= LEAST_SAVING).then_some(MOST_SAVING - MARGIN.0 * (MOST_SAVING - saving) - MARGIN.1)
}

fn sample(catalog: &Catalog, access: &Access, member: &Member) -> Option<Matrix> {
    let part = Part { piece: member.piece, run: 0 };
    let (path, offset, _) = catalog.locate(part, each_copy(catalog.copies(part)).next()?);
    let row_bytes = Format::Bf16.bytes(member.stored.cols);
    let rows = BYTES_A_PLACE.div_ceil(row_bytes).min(member.stored.rows);
    let mut slab = Slabs::new(0).take(slab_len((rows * row_bytes) as u64)).ok()?;
    let mut values = Vec::new();
    for place in 0..PLACES {
        let first_row = (member.stored.rows - rows) * (2 * place + 1) / (2 * PLACES);
        let start = offset + (first_row * row_bytes) as u64;
        let lead = start as usize % PAGE;
        let needed = lead + rows * row_bytes;
        access
            .read(&path, None, start - lead as u64, slab.all(), needed)
            .ok()
            .filter(|&(filled, _)| filled >= needed)?;
        values.extend_from_slice(&slab.all()[lead..needed]);
    }
    Some(Matrix::new(Format::Bf16, PLACES * rows, member.stored.cols, values.into(), Bytes::new()))
}
