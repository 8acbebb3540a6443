//! Making the [packed](crate::packing) form of a matrix.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use memmap2::MmapMut;

use super::Cpu;
use super::disjoint::Disjoint;
use super::simd::with_simd;
use crate::packing::{ESCAPE, STEP_BYTES, STEP_WEIGHTS, base, pack_step};
use crate::{Format, Matrix};

/// If more than one step in this many escapes, the mispredicted branches cost more than the bytes save.
const STEPS_PER_ESCAPE: usize = 12;

/// Its rows' bytes, and the most escapes that may follow them.
fn room(matrix: &Matrix) -> Option<(usize, usize)> {
    let (rows, cols) = (matrix.rows(), matrix.cols());
    let may_pack = matrix.format == Format::Bf16 && cols.is_multiple_of(STEP_WEIGHTS);
    may_pack.then(|| (rows * Format::Packed.bytes(cols), rows * cols / STEP_WEIGHTS / STEPS_PER_ESCAPE))
}

pub fn pack(cpu: &Cpu, matrix: &Matrix) -> Option<Matrix> {
    let (row_bytes, most_escapes) = room(matrix)?;
    // Room for escapes that is never touched takes no memory.
    let mut memory = MmapMut::map_anon(row_bytes + most_escapes * STEP_WEIGHTS).ok()?;
    #[cfg(target_os = "linux")]
    let _ = memory.advise_range(memmap2::Advice::HugePage, 0, row_bytes / 4096 * 4096);
    let (len, bases) = pack_into(cpu, matrix, &mut memory)?;
    Some(Matrix::packed(matrix.rows(), matrix.cols(), Bytes::from_owner(memory).slice(..len), bases.into()))
}

/// Gives the bytes written, and the rows' bases. The matrix's own size is always room enough.
pub fn pack_into(cpu: &Cpu, matrix: &Matrix, memory: &mut [u8]) -> Option<(usize, Vec<u8>)> {
    let (row_bytes, most_escapes) = room(matrix)?;
    assert!(row_bytes + most_escapes * STEP_WEIGHTS <= memory.len());
    let view = matrix.view();
    let cols = matrix.cols();
    let stride = Format::Packed.bytes(cols);
    let all = Disjoint::new(memory);
    let escapes = AtomicUsize::new(0);
    let mut bases = vec![0; matrix.rows()];

    cpu.pool.for_pieces(&mut bases, 1, cols, |row, own_base| {
        // SAFETY: each row's bytes go to one thread.
        let (weights, steps) = (&view.starting_at(row).0[..2 * cols], unsafe { all.part(row * stride, stride) });
        let mut escaped = Vec::new();
        with_simd!(cpu.proof, {
            let base = base(weights);
            own_base[0] = base;
            for (index, (weights, step)) in weights.as_chunks().0.iter().zip(steps.as_chunks_mut().0).enumerate() {
                if let Some(high) = pack_step(weights, base, step) {
                    escaped.push((index, high));
                }
            }
        });
        // Once a row, or the threads would spend most of their time on the counter.
        let first = escapes.fetch_add(escaped.len(), Relaxed);
        for (escape, (index, high)) in (first..most_escapes).zip(escaped) {
            let place = row_bytes + escape * STEP_WEIGHTS;
            // SAFETY: the counter gives each place out once.
            unsafe { all.part(place, STEP_WEIGHTS) }.copy_from_slice(&high);
            let step = &mut steps[index * STEP_BYTES..][..STEP_BYTES];
            let distance = (place - row * stride - index * STEP_BYTES) as u64;
            step[STEP_WEIGHTS..][..4].copy_from_slice(&ESCAPE);
            step[STEP_BYTES - 8..].copy_from_slice(&distance.to_le_bytes());
        }
    });
    let escapes = Some(escapes.into_inner()).filter(|&escapes| escapes <= most_escapes)?;
    Some((row_bytes + escapes * STEP_WEIGHTS, bases))
}
