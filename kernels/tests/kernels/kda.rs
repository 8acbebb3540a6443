use std::ops::Range;

use deltafin_kernels::{Buffer, Device, Kda, KdaInputs, KdaState};
use fastrand::Rng;

use crate::definition::sigmoid;
use crate::support::{Devices, assert_close, bits, f32_matrix, values};

const ROWS: usize = 9;

struct Case {
    heads: usize,
    dim: usize,
    taps: usize,
    convolutions: [Vec<f32>; 3],
    bias: Vec<f32>,
    log_rate: Vec<f32>,
    qkv: [Vec<f32>; 3],
    decay: Vec<f32>,
    strength: Vec<f32>,
}

impl Case {
    fn new(random: &mut Rng, heads: usize, dim: usize, taps: usize) -> Self {
        let width = heads * dim;
        let (convolutions, qkv) =
            ([0; 3].map(|_| values(random, width * taps)), [0; 3].map(|_| values(random, ROWS * width)));
        let [bias, log_rate, decay, strength] =
            [width, heads + 2, ROWS * width, ROWS * heads].map(|n| values(random, n));
        Self { heads, dim, taps, convolutions, bias, log_rate, qkv, decay, strength }
    }

    fn empty_state(&self, device: &dyn Device) -> KdaState {
        let history = [0; 3].map(|_| device.zeros(self.taps - 1, self.heads * self.dim).unwrap());
        KdaState { history, memory: device.zeros(self.heads * self.dim, self.dim).unwrap() }
    }

    /// Scans `rows`, keeps the first `kept` of them, and returns the outputs of all.
    fn advance(&self, device: &dyn Device, state: &mut KdaState, rows: Range<usize>, kept: usize) -> Buffer {
        let part = |all: &[f32]| device.rows(&device.upload(all, all.len() / ROWS).unwrap(), rows.clone()).unwrap();
        let convolutions = self.convolutions.each_ref().map(|taps| f32_matrix(taps, self.taps));
        let [decay_bias, log_rate] = &[&self.bias, &self.log_rate].map(|vector| f32_matrix(vector, vector.len()));
        let kda = Kda { convolutions: convolutions.each_ref(), decay_bias, log_rate, decay_floor: -2.0 };
        let qkv = &self.qkv.each_ref().map(|all| part(all));
        let inputs = KdaInputs { qkv, decay: &part(&self.decay), strength: &part(&self.strength) };
        let (outputs, updates) = device.kda_scan(&kda, &inputs, state).unwrap();
        // In two steps, as when the state is wanted at a row in between.
        device.kda_replay(state, qkv, &updates, 0..kept / 2).unwrap();
        device.kda_replay(state, qkv, &updates, kept / 2..kept).unwrap();
        outputs
    }

    fn real(&self) -> Vec<f64> {
        let (dim, width) = (self.dim, self.heads * self.dim);
        let (mut memory, mut outputs) = (vec![0.0; width * dim], Vec::new());
        for (row, head) in (0..ROWS).flat_map(|row| (0..self.heads).map(move |head| (row, head))) {
            let [q, k, v] = [0, 1, 2].map(|i| {
                let convolved = |c: usize| {
                    let term = |age: usize| {
                        self.convolutions[i][(c + 1) * self.taps - 1 - age] * self.qkv[i][(row - age) * width + c]
                    };
                    (0..self.taps.min(row + 1)).map(|age| f64::from(term(age))).sum::<f64>()
                };
                Vec::from_iter((head * dim..(head + 1) * dim).map(convolved).map(|y| y * sigmoid(y)))
            });
            let [q_length, k_length] = [&q, &k].map(|x| (x.iter().map(|x| x * x).sum::<f64>() + 1e-6).sqrt());
            let memory = &mut memory[head * dim * dim..];
            for b in 0..dim {
                for a in 0..dim {
                    let z = self.decay[row * width + head * dim + a] + self.bias[head * dim + a];
                    memory[a * dim + b] *= (-2.0 * sigmoid(f64::from(self.log_rate[head]).exp() * f64::from(z))).exp();
                }
                let recalled: f64 = (0..dim).map(|a| k[a] / k_length * memory[a * dim + b]).sum();
                let correction = sigmoid(self.strength[row * self.heads + head].into()) * (v[b] - recalled);
                (0..dim).for_each(|a| memory[a * dim + b] += k[a] / k_length * correction);
                outputs.push((0..dim).map(|a| q[a] / q_length / (dim as f64).sqrt() * memory[a * dim + b]).sum());
            }
        }
        outputs
    }
}

#[test]
fn a_scan_follows_the_recurrence_and_a_replay_of_any_length_resumes_it_exactly() {
    let (devices, mut random) = (Devices::all(), Rng::with_seed(1));
    for (heads, dim, taps) in [(3, 16, 4), (2, 5, 1), (5, 37, 2), (1, 64, 7), (2, 128, 4)] {
        let case = Case::new(&mut random, heads, dim, taps);
        let whole = devices.agree(|device| case.advance(device, &mut case.empty_state(device), 0..ROWS, ROWS));
        assert_close(&whole, &case.real());
        for kept in 0..ROWS {
            let resumed = devices.agree(|device| {
                let mut state = case.empty_state(device);
                case.advance(device, &mut state, 0..ROWS, kept);
                case.advance(device, &mut state, kept..ROWS, 0)
            });
            assert_eq!(bits(&resumed), bits(&whole[kept * heads * dim..]));
        }
    }
}
