//! Operations that treat each row alone and multiply no matrix.

use super::Cpu;
use super::simd::with_simd;
use crate::math::{self, add_scaled, dot, inverse_rms};
use crate::softmax::softmax;
use crate::{Buffer, Gelu, Matrix, Pairing};

/// Runs a block, compiled for the processor's instruction set, on every row of a buffer.
macro_rules! for_rows {
    ($cpu:expr, $buffer:expr, |$row:pat, $values:ident| $body:expr) => {{
        let width = $buffer.width();
        $cpu.pool.for_pieces($buffer.values_mut(), width, 4 * width, |$row, $values| with_simd!($cpu.proof, $body));
    }};
}

fn assert_same_shape(a: &Buffer, b: &Buffer) {
    assert_eq!((a.rows(), a.width()), (b.rows(), b.width()));
}

pub fn embed(cpu: &Cpu, table: &Matrix, ids: &[u32]) -> Buffer {
    let mut out = Buffer::zeros(ids.len(), table.cols());
    for_rows!(cpu, out, |row, values| {
        let (table, id) = (table.view(), ids[row] as usize);
        table.widen(id, 0, values);
        if table.format() == crate::Format::Int8 {
            values.iter_mut().for_each(|value| *value *= table.row_scale(id));
        }
    });
    out
}

pub fn rms_norm(cpu: &Cpu, x: &Buffer, weight: &Matrix, epsilon: f32) -> Buffer {
    let (weight, mut out) = (weight.widened(), Buffer::zeros(x.rows(), x.width()));
    assert!(x.width().is_multiple_of(weight.len()));
    for_rows!(cpu, out, |row, values| {
        values.copy_from_slice(x.row(row));
        for piece in values.chunks_exact_mut(weight.len()) {
            math::rms_norm(piece, &weight, epsilon);
        }
    });
    out
}

pub fn scale(cpu: &Cpu, x: &mut Buffer, factor: f32) {
    for_rows!(cpu, x, |_, values| for value in values {
        *value *= factor;
    });
}

pub fn add(cpu: &Cpu, total: &mut Buffer, x: &Buffer, factor: f32) {
    assert_same_shape(total, x);
    for_rows!(cpu, total, |row, values| add_scaled(values, x.row(row), factor));
}

pub fn gate(cpu: &Cpu, x: &mut Buffer, gate: &Buffer) {
    assert_same_shape(x, gate);
    for_rows!(cpu, x, |row, values| for (value, gate) in values.iter_mut().zip(gate.row(row)) {
        *value *= math::sigmoid(*gate);
    });
}

pub fn gelu(cpu: &Cpu, x: &mut Buffer, kind: Gelu) {
    for_rows!(cpu, x, |_, values| math::gelu(values, kind));
}

pub fn mix(cpu: &Cpu, sources: &[&Buffer], norm: &Matrix, projection: &Matrix, epsilon: f32) -> Buffer {
    let probe: Vec<f32> = norm.widened().iter().zip(projection.widened()).map(|(a, b)| a * b).collect();
    let mut out = Buffer::zeros(sources[0].rows(), probe.len());
    for_rows!(cpu, out, |row, values| {
        let mut shares = Vec::with_capacity(sources.len());
        for source in sources {
            shares.push(dot(&probe, source.row(row)) * inverse_rms(source.row(row), epsilon));
        }
        softmax(&mut shares);
        for (source, share) in sources.iter().zip(shares) {
            add_scaled(values, source.row(row), share);
        }
    });
    out
}

pub fn rotate(cpu: &Cpu, x: &mut Buffer, head_width: usize, table: &Buffer, pairing: Pairing) {
    assert!(x.rows() == table.rows() && x.width().is_multiple_of(head_width));
    let pairs = table.width() / 2;
    let (step, partner) = if pairing == Pairing::Halves { (1, pairs) } else { (2, 1) };
    for_rows!(cpu, x, |row, values| for head in values.chunks_exact_mut(head_width) {
        let turned = &mut head[head_width - 2 * pairs..];
        for (pair, [cos, sin]) in table.row(row).as_chunks().0.iter().enumerate() {
            let (a, b) = (turned[pair * step], turned[pair * step + partner]);
            turned[pair * step] = a * cos - b * sin;
            turned[pair * step + partner] = b * cos + a * sin;
        }
    });
}
