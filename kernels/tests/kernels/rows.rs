use deltafin_kernels::{Cpu, Device, Format, Gelu, Pairing, Rotation, Router, best_token, log_sum_exp};
use fastrand::Rng;

use crate::definition::{self, real_dot, sigmoid, softmax_mean};
use crate::support::{Devices, assert_close, bits, f32_matrix, matrix, values};

fn normed(x: &[f32], weight: &[f32]) -> Vec<f32> {
    let factor = 1.0 / (definition::dot(x, x) / x.len() as f32 + 0.01).sqrt();
    x.iter().zip(weight).map(|(x, weight)| x * factor * weight).collect()
}

#[test]
fn norms_gates_and_mixtures_follow_their_formulas() {
    let (devices, mut random) = (Devices::all(), Rng::with_seed(1));
    for width in [1, 15, 16, 50, 1031] {
        let ((norm, weight), (projection, probe)) =
            (matrix(&mut random, Format::Bf16, 1, width), matrix(&mut random, Format::F32, 1, width));
        let [a, b] = [0; 2].map(|_| values(&mut random, 12 * width));

        let ours = devices.agree(|d| d.rms_norm(&d.upload(&a, 3 * width).unwrap(), &norm, 0.01).unwrap());
        assert_eq!(bits(&ours), bits(&Vec::from_iter(a.chunks(width).flat_map(|head| normed(head, &weight)))));

        let ours = devices.agree(|d| {
            let (mut x, y) = (d.upload(&a, width).unwrap(), d.upload(&b, width).unwrap());
            d.gate(&mut x, &y).and_then(|()| d.add(&mut x, &y, 0.25)).and_then(|()| d.scale(&mut x, 3.0)).unwrap();
            x
        });
        let real = a.iter().zip(&b).map(|(&a, &b)| 3.0 * (f64::from(a) * sigmoid(b.into()) + 0.25 * f64::from(b)));
        assert_close(&ours, &Vec::from_iter(real));

        let ours = devices.agree(|d| {
            d.mix(&[&d.upload(&a, width).unwrap(), &d.upload(&b, width).unwrap()], &norm, &projection, 0.01).unwrap()
        });
        let score = |source: &[f32]| real_dot(&probe, &normed(source, &weight));
        let real = a.chunks(width).zip(b.chunks(width)).flat_map(|(a, b)| softmax_mean(&[score(a), score(b)], &[a, b]));
        assert_close(&ours, &Vec::from_iter(real));
    }
}

#[test]
fn each_kind_of_gelu_is_its_own_on_every_device() {
    let mut inputs = vec![-3.0, 1.0];
    inputs.extend(values(&mut Rng::with_seed(5), 1031).iter().map(|value| 8.0 * value));
    for (kind, known) in [(Gelu::Exact, [-0.004_049_694, 0.841_344_746]), (Gelu::Tanh, [-0.003_637_392, 0.841_191_991])]
    {
        let ours = Devices::all().agree(|device| {
            let mut x = device.upload(&inputs, inputs.len()).unwrap();
            device.gelu(&mut x, kind).unwrap();
            x
        });
        assert_close(&ours[..2], &known);
    }
}

#[test]
fn rotation_turns_the_last_values_of_a_head_in_either_pairing() {
    let devices = Devices::all();
    let rotation = Rotation::new(100.0, 4);
    let ([s0, s1], [c0, c1]) = ([3f64.sin(), 0.3f64.sin()], [3f64.cos(), 0.3f64.cos()]);
    let halves = [9.0, c0 - 3.0 * s0, 2.0 * c1 - 4.0 * s1, 3.0 * c0 + s0, 4.0 * c1 + 2.0 * s1];
    let adjacent = [9.0, c0 - 2.0 * s0, 2.0 * c0 + s0, 3.0 * c1 - 4.0 * s1, 4.0 * c1 + 3.0 * s1];
    for (pairing, real) in [(Pairing::Halves, halves), (Pairing::Adjacent, adjacent)] {
        let ours = devices.agree(|device| {
            let mut x = device.upload(&[9.0, 1.0, 2.0, 3.0, 4.0].repeat(2), 10).unwrap();
            device.rotate(&mut x, 5, &device.upload(&rotation.table(3..4), 4).unwrap(), pairing).unwrap();
            x
        });
        assert_close(&ours, &real.repeat(2));
    }
}

#[test]
fn the_bias_only_chooses_and_ties_go_to_the_lowest_id() {
    let cpu = Cpu::new(None, None).unwrap();
    let logits = cpu.upload(&[0.0, 2.0, 0.0, -1.0, 0.0], 5).unwrap();
    let bias = &f32_matrix(&[0.0, 0.0, 0.0, 1.0, 0.0], 5);
    let routes = cpu.route(&logits, Router::Sigmoid { bias, scale: 2.0 }, 3).unwrap();
    let scores = [0.0, 2.0, -1.0].map(sigmoid);
    assert_eq!(routes.experts, [0, 1, 3]);
    assert_close(&routes.weights, &scores.map(|score| 2.0 * score / scores.iter().sum::<f64>()));

    let routes = cpu.route(&logits, Router::Softmax, 2).unwrap();
    assert_eq!(routes.experts, [0, 1]);
    assert_close(&routes.weights, &[sigmoid(-2.0), sigmoid(2.0)]);

    let broken = cpu.route(&cpu.upload(&[1.0, -f32::NAN, 2.0], 3).unwrap(), Router::Softmax, 2).unwrap();
    assert!(broken.weights.iter().all(|weight| weight.is_nan()));
}

#[test]
fn logits_give_their_first_best_token_or_none() {
    assert_eq!(best_token(&[1.0, 3.0, f32::NEG_INFINITY, 3.0]), Some(1));
    assert_eq!([best_token(&[5.0, f32::NAN]), best_token(&[5.0, f32::INFINITY])], [None, None]);
    let logits: Vec<f32> = values(&mut Rng::with_seed(2), 1000).iter().map(|value| 30.0 * value).collect();
    let real = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
    assert!((log_sum_exp(&logits) - real).abs() < 1e-6);
}

#[test]
fn gathered_rows_are_added_back_with_one_fma_each() {
    let devices = Devices::all();
    let mut random = Rng::with_seed(12);
    for (count, width) in [(1, 1), (9, 17), (700, 130)] {
        let x = values(&mut random, count * width);
        let rows = Vec::from_iter((0..2 * count).map(|_| random.u32(..count as u32)));
        let sources = Vec::from_iter((0..rows.len()).map(|_| random.u32(..count as u32)));
        let factors = values(&mut random, rows.len());
        let ours = devices.agree(|d| {
            let mut total = d.upload(&x, width).unwrap();
            let gathered = d.gather(&total, &sources).unwrap();
            d.scatter_add(&mut total, &gathered, &rows, &factors).unwrap();
            total
        });
        let mut expected = x.clone();
        for ((&row, &source), factor) in rows.iter().zip(&sources).zip(factors) {
            for column in 0..width {
                let sum = &mut expected[row as usize * width + column];
                *sum = factor.mul_add(x[source as usize * width + column], *sum);
            }
        }
        assert_eq!(bits(&ours), bits(&expected));
    }
}
