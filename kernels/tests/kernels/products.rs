use deltafin_kernels::{Activation, ExpertRows, Format, Matrix, Mlp, Routes};
use fastrand::Rng;

use crate::definition::{self, sigmoid};
use crate::support::{Devices, assert_close, bits, matrix, values};

const FORMATS: [Format; 3] = [Format::F32, Format::Bf16, Format::Mxfp4];

fn check(devices: &Devices, random: &mut Rng, format: Format, rows: usize, cols: usize, tokens: usize) {
    let cols = if format == Format::Mxfp4 { cols.next_multiple_of(32) } else { cols };
    let ((matrix, weights), x) = (matrix(random, format, rows, cols), values(random, tokens * cols));
    let ours = devices.agree(|device| device.linear(&matrix, &device.upload(&x, cols).unwrap()).unwrap());
    assert!(
        bits(&ours) == bits(&definition::product(&weights, &x, cols)),
        "{format:?} {rows} x {cols}, {tokens} tokens"
    );
}

#[test]
fn every_number_of_tokens_gives_the_definition_at_odd_shapes() {
    let (devices, mut random) = (Devices::all(), Rng::with_seed(1));
    for format in FORMATS {
        for tokens in (1..=40).chain([255, 257, 530]) {
            let (rows, cols) = (random.usize(1..100), random.usize(1..if tokens > 40 { 50 } else { 300 }));
            check(&devices, &mut random, format, rows, cols, tokens);
        }
    }
}

#[test]
fn rows_longer_than_a_cache_block_keep_their_order() {
    let (devices, mut random) = (Devices::all(), Rng::with_seed(2));
    for format in FORMATS {
        for tokens in [1, 2, 3, 4, 5, 6, 18] {
            check(&devices, &mut random, format, 18, 8200 + 7 * tokens, tokens);
        }
    }
}

#[test]
fn rows_of_whole_steps_give_the_definition_for_every_tile() {
    let (devices, mut random) = (Devices::all(), Rng::with_seed(4));
    for tokens in (2..=20).chain([55, 56, 57]) {
        let (rows, steps) = (random.usize(1..80), random.usize(1..80));
        check(&devices, &mut random, Format::Bf16, rows, 32 * steps, tokens);
    }
}

#[test]
fn every_mxfp4_code_under_every_scale_is_widened_exactly() {
    let codes = [0x10, 0x32, 0x54, 0x76, 0x98, 0xba, 0xdc, 0xfe, 0x01, 0x23, 0x45, 0x67, 0x89, 0xab, 0xcd, 0xef];
    // Above scale 252 the largest codes are infinite.
    let matrix = Matrix::new(Format::Mxfp4, 253, 32, codes.repeat(253).into(), Vec::from_iter(0..253).into());
    let devices = Devices::all();
    for col in 0..32 {
        let x = Vec::from_iter((0..32).map(|index| f32::from(index == col)));
        let ours = devices.agree(|device| device.linear(&matrix, &device.upload(&x, 32).unwrap()).unwrap());
        let code = (codes[col / 2] >> (4 * (col % 2))) & 15;
        assert_eq!(ours, Vec::from_iter((0..253).map(|scale| definition::mxfp4(code, scale))));
    }
}

#[test]
fn one_token_by_wide_mxfp4_rows_gives_the_definition_under_any_scale() {
    let devices = Devices::all();
    let mut random = Rng::with_seed(17);
    for (rows, cols) in [(1, 512), (31, 1536), (64, 1024), (97, 3584), (200, 512)] {
        check(&devices, &mut random, Format::Mxfp4, rows, cols, 1);

        // A GPU's quick widening can't take the upper half of the scales, wherever in a row one stands.
        let steps = cols / 32;
        let codes = Vec::from_iter((0..rows * cols / 2).map(|_| random.u8(..)));
        let mut scales = vec![126; rows * steps];
        scales.chunks_mut(steps).step_by(2).for_each(|row| row[random.usize(..steps)] = random.u8(127..200));
        let weight = |at: usize| definition::mxfp4((codes[at / 2] >> (4 * (at % 2))) & 15, scales[at / 32]);
        let weights = Vec::from_iter((0..rows * cols).map(weight));
        let matrix = Matrix::new(Format::Mxfp4, rows, cols, codes.into(), scales.into());
        let x = values(&mut random, cols);
        let ours = devices.agree(|device| device.linear(&matrix, &device.upload(&x, cols).unwrap()).unwrap());
        assert!(bits(&ours) == bits(&definition::product(&weights, &x, cols)), "{rows} x {cols}");
    }
}

#[test]
fn int8_is_within_half_a_step_and_scales_each_sum_once() {
    let (devices, mut random) = (Devices::all(), Rng::with_seed(5));
    for tokens in (1..=8).chain([13, 40, 257]) {
        let (rows, cols) = (random.usize(1..70), random.usize(1..200));
        let ((exact, weights), x) = (matrix(&mut random, Format::Bf16, rows, cols), values(&mut random, tokens * cols));
        let mut codes = vec![0; rows * cols];
        let scales =
            Vec::from_iter(codes.chunks_mut(cols).enumerate().map(|(row, codes)| exact.quantise_row(row, codes)));
        let steps = Vec::from_iter(codes.iter().map(|&code| f32::from(code as i8)));
        assert!((0..rows * cols).all(|at| (weights[at] / scales[at / cols] - steps[at]).abs() <= 0.5001));
        assert!(steps.chunks(cols).all(|row| row.iter().any(|step| step.abs() == 127.0)));

        let rounded =
            Matrix::new(Format::Int8, rows, cols, codes.into(), bytemuck::cast_slice(&scales).to_vec().into());
        let ours = devices.agree(|device| device.linear(&rounded, &device.upload(&x, cols).unwrap()).unwrap());
        let sums = definition::product(&steps, &x, cols);
        assert_eq!(
            bits(&ours),
            bits(&Vec::from_iter(sums.iter().zip(scales.iter().cycle()).map(|(sum, scale)| sum * scale)))
        );
    }
}

#[test]
fn packing_loses_no_bit_whatever_escapes() {
    let (devices, mut random) = (Devices::all(), Rng::with_seed(6));
    let bf16 = |rows, cols, bits: &[u16]| {
        Matrix::new(Format::Bf16, rows, cols, bytemuck::cast_slice(bits).to_vec().into(), Default::default())
    };
    for tokens in (1..=13).chain([40, 257]) {
        let (rows, cols) = (random.usize(40..150), 32 * random.usize(4..12));
        let mut stored =
            Vec::from_iter(values(&mut random, rows * cols).iter().map(|weight| (weight.to_bits() >> 16) as u16));
        // Zeros, subnormals and outliers; a row of zeros; and codes that look like an escape.
        (0..9).for_each(|_| stored[random.usize(..rows * cols)] = random.choice([0, 0x8000, 1, 0x4180]).unwrap());
        stored[cols..2 * cols].fill(0);
        stored[2 * cols..][..8].fill(0xc100);
        let (plain, x) = (bf16(rows, cols, &stored), values(&mut random, tokens * cols));
        let ours = devices.agree(|device| {
            let packed = device.pack(&plain).unwrap();
            assert!(packed.bytes() < plain.bytes() * 4 / 5);
            let widened = device.download(&device.embed(&packed, &Vec::from_iter(0..rows as u32)).unwrap()).unwrap();
            assert!(bits(&widened).into_iter().eq(stored.iter().map(|&bits| u32::from(bits) << 16)));
            device.linear(&packed, &device.upload(&x, cols).unwrap()).unwrap()
        });
        assert_eq!(
            bits(&ours),
            bits(&devices.agree(|device| device.linear(&plain, &device.upload(&x, cols).unwrap()).unwrap()))
        );
    }
    let noise = bf16(64, 64, &Vec::from_iter((0..64 * 64).map(|_| random.u16(..))));
    assert!(deltafin_kernels::Device::pack(&deltafin_kernels::Cpu::new(None, None).unwrap(), &noise).is_none());
}

#[test]
fn matrices_of_different_formats_share_a_call() {
    let (devices, mut random) = (Devices::all(), Rng::with_seed(3));
    let all = FORMATS.map(|format| matrix(&mut random, format, 45, 96));
    let x = values(&mut random, 5 * 96);
    for (index, (_, weights)) in all.iter().enumerate() {
        let matrices = all.each_ref().map(|(matrix, _)| matrix);
        let ours =
            devices.agree(|device| device.linears(&matrices, &device.upload(&x, 96).unwrap()).unwrap().remove(index));
        assert_eq!(bits(&ours), bits(&definition::product(weights, &x, 96)));
    }
}

fn mlp(random: &mut Rng, format: Format, width: usize, inner: usize) -> (Mlp, [Vec<f32>; 3]) {
    let [gate, up, down] = [(inner, width), (inner, width), (width, inner)].map(|(r, c)| matrix(random, format, r, c));
    (Mlp { gate: gate.0, up: up.0, down: down.0 }, [gate.1, up.1, down.1])
}

#[test]
fn both_activations_follow_their_formulas() {
    let (devices, mut random) = (Devices::all(), Rng::with_seed(4));
    let ((mlp, [gate, up, down]), x) = (mlp(&mut random, Format::Bf16, 37, 21), values(&mut random, 37));
    for activation in [Activation::Silu, Activation::Situ { gate_cap: 1.5, up_cap: 2.5 }] {
        let activate = |(g, u): (f32, f32)| match (activation, f64::from(g), f64::from(u)) {
            (Activation::Silu, g, u) => (g * sigmoid(g) * u) as f32,
            (_, g, u) => (1.5 * (g / 1.5).tanh() * sigmoid(g) * 2.5 * (u / 2.5).tanh()) as f32,
        };
        let (gates, ups) = (definition::product(&gate, &x, 37), definition::product(&up, &x, 37));
        let hidden: Vec<_> = gates.into_iter().zip(ups).map(activate).collect();
        let ours = devices.agree(|device| device.mlp(&mlp, activation, &device.upload(&x, 37).unwrap()).unwrap());
        assert_close(&ours, &Vec::from_iter(down.chunks(21).map(|row| definition::real_dot(row, &hidden))));
    }
}

#[test]
fn experts_in_any_order_and_batches_give_each_row_what_it_gets_alone() {
    let (devices, mut random) = (Devices::all(), Rng::with_seed(5));
    let mlps: Vec<_> = (0..5).map(|_| mlp(&mut random, Format::Mxfp4, 64, 32).0).collect();
    for rows in [1, 9, 300] {
        let experts: Vec<u32> = (0..rows).flat_map(|_| [0, random.u32(1..3), random.u32(3..5)]).collect();
        let routes = Routes { per_row: 3, weights: values(&mut random, 3 * rows), experts };
        let choices: Vec<Vec<_>> =
            (0..5).map(|e| (0..3 * rows).filter(|&c| routes.experts[c] == e).collect()).collect();
        let x = values(&mut random, rows * 64);
        let together = devices.agree(|device| {
            let (x, mut results) = (device.upload(&x, 64).unwrap(), device.zeros(3 * rows, 64).unwrap());
            for batch in [&[4, 0, 2][..], &[3], &[1]] {
                let batch: Vec<_> =
                    batch.iter().map(|&e: &usize| ExpertRows { mlp: mlps[e].clone(), choices: &choices[e] }).collect();
                device.experts(&batch, Activation::Silu, &x, &mut results).unwrap();
            }
            device.combine(&results, &routes).unwrap()
        });
        for row in (0..rows).step_by(29) {
            let alone = |&expert: &u32| {
                let mlp = &mlps[expert as usize];
                devices.agree(|device| {
                    device.mlp(mlp, Activation::Silu, &device.upload(&x[row * 64..][..64], 64).unwrap()).unwrap()
                })
            };
            let results: Vec<_> = routes.experts[3 * row..][..3].iter().flat_map(alone).collect();
            let expected = definition::down_columns(&routes.weights[3 * row..][..3], &results, 64);
            assert_eq!(bits(&together[row * 64..][..64]), bits(&expected));
        }
    }
}

#[test]
fn more_experts_than_one_kernel_takes_give_the_same_bits_at_any_width() {
    let (devices, mut random) = (Devices::all(), Rng::with_seed(15));
    for (width, inner) in [(96, 544), (800, 32), (512, 256)] {
        let mlps = Vec::from_iter((0..37).map(|_| mlp(&mut random, Format::Mxfp4, width, inner).0));
        let mut choices = Vec::from_iter(0..3 * mlps.len());
        random.shuffle(&mut choices);
        let x = values(&mut random, 3 * width);
        devices.agree(|device| {
            let mut rest = &choices[..];
            let experts = Vec::from_iter(mlps.iter().enumerate().map(|(index, mlp)| ExpertRows {
                mlp: if index % 2 == 0 { device.settle_expert(mlp, 0).unwrap() } else { mlp.clone() },
                choices: rest.split_off(..1 + index % 5).unwrap(),
            }));
            let mut results = device.zeros(choices.len(), width).unwrap();
            device.experts(&experts, Activation::Silu, &device.upload(&x, width).unwrap(), &mut results).unwrap();
            results
        });
    }
}

#[test]
fn experts_with_one_token_each_give_the_same_bits_for_any_row() {
    let devices = Devices::all();
    let mut random = Rng::with_seed(18);
    let situ = Activation::Situ { gate_cap: 1.5, up_cap: 2.5 };
    for (width, inner, activation) in [(512, 96, situ), (1024, 512, Activation::Silu), (64, 512, situ)] {
        let mlps = Vec::from_iter((0..27).map(|_| mlp(&mut random, Format::Mxfp4, width, inner).0));
        let mut choices = Vec::from_iter(0..mlps.len());
        random.shuffle(&mut choices);
        let x = values(&mut random, 3 * width);
        devices.agree(|device| {
            let on_card = mlps.iter().map(|mlp| device.settle_expert(mlp, 0).unwrap());
            let experts = on_card.zip(choices.chunks(1)).map(|(mlp, choices)| ExpertRows { mlp, choices });
            let mut results = device.unfilled(choices.len(), width).unwrap();
            device
                .experts(&Vec::from_iter(experts), activation, &device.upload(&x, width).unwrap(), &mut results)
                .unwrap();
            results
        });
    }
}

#[test]
fn weights_give_the_same_bits_wherever_they_are_and_whoever_multiplies_them() {
    const WIDTH: usize = 1024;
    let (devices, mut random) = (Devices::all(), Rng::with_seed(13));
    let mlps = Vec::from_iter((0..12).map(|_| mlp(&mut random, Format::Mxfp4, WIDTH, WIDTH).0));
    let projections = Vec::from_iter((0..4).map(|_| matrix(&mut random, Format::Bf16, 1500, WIDTH).0));
    let x = values(&mut random, WIDTH);
    let choices = Vec::from_iter(0..mlps.len());
    devices.agree(|device| {
        let mut mlps = mlps.clone();
        for (card, mlp) in mlps.iter_mut().take(2).enumerate() {
            *mlp = device.settle_expert(mlp, card).unwrap();
        }
        device.prefetch(&[&projections[1], &mlps[2].gate, &mlps[2].up, &mlps[2].down, &mlps[3].up], 0, 1.0).unwrap();
        let x = device.upload(&x, WIDTH).unwrap();
        let mut outputs = device.linears(&Vec::from_iter(&projections), &x).unwrap();
        let experts = mlps.into_iter().zip(choices.chunks(1)).map(|(mlp, choices)| ExpertRows { mlp, choices });
        let mut results = device.zeros(choices.len(), WIDTH).unwrap();
        device.experts(&Vec::from_iter(experts), Activation::Silu, &x, &mut results).unwrap();
        outputs.extend(choices.iter().map(|&row| device.rows(&results, row..row + 1).unwrap()));
        device.join(&Vec::from_iter(&outputs), 1).unwrap()
    });
}

#[test]
fn an_expert_that_is_cached_behind_staged_weights_can_be_used_at_once() {
    let (devices, mut random) = (Devices::all(), Rng::with_seed(16));
    let (expert, _) = mlp(&mut random, Format::Mxfp4, 256, 64);
    let (upcoming, _) = matrix(&mut random, Format::Bf16, 1500, 1024);
    for rows in [1, 12] {
        let (x, choices) = (values(&mut random, rows * 256), Vec::from_iter(0..rows));
        devices.agree(|device| {
            let (x, mut results) = (device.upload(&x, 256).unwrap(), device.zeros(rows, 256).unwrap());
            device.prefetch(&[&upcoming], 0, 1.0).unwrap();
            let mlp = device.settle_expert(&expert, 0).unwrap();
            device.experts(&[ExpertRows { mlp, choices: &choices }], Activation::Silu, &x, &mut results).unwrap();
            results
        });
    }
}

#[test]
fn an_expert_that_was_read_as_one_run_gives_the_same_bits_wherever_it_starts() {
    const WIDTH: usize = 256;
    const VALUES: usize = WIDTH * WIDTH / 2;
    const MATRIX: usize = VALUES + VALUES / 16;
    let devices = Devices::all();
    let mut random = Rng::with_seed(14);
    let x = values(&mut random, WIDTH);
    for lead in [0, 5] {
        let run = deltafin_kernels::Bytes::from_iter((0..lead + 3 * MATRIX).map(|_| random.u8(100..126)));
        let [gate, down, up] = [0, 1, 2].map(|index| {
            let own = run.slice(lead + index * MATRIX..).slice(..MATRIX);
            Matrix::new(Format::Mxfp4, WIDTH, WIDTH, own.slice(..VALUES), own.slice(VALUES..))
        });
        let mlp = Mlp { gate, up, down };
        devices.agree(|device| {
            let settled = device.settle_expert(&mlp, 0).unwrap();
            device.mlp(&settled, Activation::Silu, &device.upload(&x, WIDTH).unwrap()).unwrap()
        });
    }
}

#[test]
fn weights_that_are_packed_on_their_way_to_the_card_give_the_same_bits() {
    let mut random = Rng::with_seed(15);
    let bytes = (0..300 * 512).flat_map(|_| (((random.f32() - 0.5).to_bits() >> 16) as u16).to_le_bytes());
    let plain = Matrix::new(Format::Bf16, 300, 512, bytes.collect(), Default::default());
    let x = values(&mut random, 512);
    Devices::all().agree(|device| {
        let (packed, bytes) = device.pack_onto_card(&plain, &mut vec![0; 2 * 300 * 512]).unwrap().unwrap();
        assert!(bytes < plain.bytes() * 4 / 5);
        let x = device.upload(&x, 512).unwrap();
        let [packed, plain] = device.project([&packed, &plain], &x).unwrap();
        assert_eq!(device.download(&packed).unwrap(), device.download(&plain).unwrap());
        packed
    });
}

/// A card's driver refuses a copy that is partly in pinned pages.
#[test]
fn values_that_share_a_page_with_settled_weights_can_still_be_uploaded() {
    let all = deltafin_kernels::Bytes::from(vec![0x3c; 5 << 20]);
    let weights = Matrix::new(Format::Bf16, 2000, 1001, all.slice(..2 * 2000 * 1001), Default::default());
    let neighbours: &[f32] = bytemuck::cast_slice(&all[2 * 2000 * 1001..][..4 * 1001 * 100]);
    Devices::all().agree(|device| {
        let settled = device.settle(weights.clone(), false).unwrap();
        device.linear(&settled, &device.rows(&device.upload(neighbours, 1001).unwrap(), 0..1).unwrap()).unwrap()
    });
}
