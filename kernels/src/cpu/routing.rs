//! Choosing a row's experts, and adding up what they gave.

use super::Cpu;
use super::disjoint::Disjoint;
use super::simd::with_simd;
use crate::math::{add_scaled, sigmoid, sum};
use crate::softmax::softmax;
use crate::{Buffer, Router, Routes};

pub fn route(logits: &Buffer, router: Router, per_row: usize) -> Routes {
    let mut routes = Routes { per_row, experts: Vec::new(), weights: Vec::new() };
    let bias = match router {
        Router::Sigmoid { bias, .. } => bias.widened(),
        Router::Softmax => vec![0.0; logits.width()],
    };
    for row in 0..logits.rows() {
        let mut scores = logits.row(row).to_vec();
        if let Router::Sigmoid { .. } = router {
            scores.iter_mut().for_each(|score| *score = sigmoid(*score));
        }
        let mut ranked: Vec<(f32, u32)> =
            (0..).zip(scores.iter().zip(&bias)).map(|(id, (s, b))| (rank(s + b), id)).collect();
        ranked.select_nth_unstable_by(per_row - 1, |a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
        let mut chosen: Vec<u32> = ranked[..per_row].iter().map(|&(_, id)| id).collect();
        chosen.sort_unstable();

        let mut weights: Vec<f32> = chosen.iter().map(|&id| scores[id as usize]).collect();
        match router {
            Router::Sigmoid { scale, .. } => {
                let total = sum(&weights) + 1e-20;
                weights.iter_mut().for_each(|weight| *weight = *weight / total * scale);
            }
            Router::Softmax => softmax(&mut weights),
        }
        if ranked.iter().any(|(rank, _)| *rank == f32::INFINITY) {
            weights.fill(f32::NAN);
        }
        routes.experts.extend(chosen);
        routes.weights.extend(weights);
    }
    routes
}

/// A score that is not a number ranks first and spoils the row's weights, so that it ends as an error and not as a
/// quietly different choice.
fn rank(score: f32) -> f32 {
    if score.is_nan() { f32::INFINITY } else { score }
}

pub fn combine(cpu: &Cpu, results: &Buffer, routes: &Routes) -> Buffer {
    let (per_row, width) = (routes.per_row, results.width());
    let mut totals = Buffer::zeros(results.rows() / per_row, width);
    cpu.pool.for_pieces(totals.values_mut(), width, per_row * width, |row, total| {
        with_simd!(
            cpu.proof,
            for choice in row * per_row..(row + 1) * per_row {
                add_scaled(total, results.row(choice), routes.weights[choice]);
            }
        );
    });
    totals
}

pub fn gather(cpu: &Cpu, x: &Buffer, rows: &[u32]) -> Buffer {
    let mut gathered = Buffer::zeros(rows.len(), x.width());
    cpu.pool.for_pieces(gathered.values_mut(), x.width(), x.width(), |index, row| {
        row.copy_from_slice(x.row(rows[index] as usize));
    });
    gathered
}

pub fn scatter_add(cpu: &Cpu, total: &mut Buffer, x: &Buffer, rows: &[u32], factors: &[f32]) {
    let width = total.width();
    assert!(x.width() == width && rows.iter().all(|&row| (row as usize) < total.rows()));
    let sums = Disjoint::new(total.values_mut());
    let mut first = 0;
    for rising in rows.chunk_by(|a, b| a < b) {
        cpu.pool.run(rising.len(), width, |some| {
            for index in first + some.start..first + some.end {
                // SAFETY: these rows rise, so each is one thread's.
                let sum = unsafe { sums.part(rows[index] as usize * width, width) };
                with_simd!(cpu.proof, add_scaled(sum, x.row(index), factors[index]));
            }
        });
        first += rising.len();
    }
}
