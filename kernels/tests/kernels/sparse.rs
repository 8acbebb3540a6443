use std::sync::Arc;

use deltafin_kernels::{Attention, Buffer, Device, Index, PAGE_ROWS};
use fastrand::Rng;

use crate::definition;
use crate::support::{Devices, bits, values};

const HEADS: usize = 3;

/// A row of the cache is a key, whose start is also the value, and then the index's key.
#[derive(Clone, Copy)]
struct Shape {
    key: usize,
    index_heads: usize,
    index_key: usize,
    count: usize,
}

struct Case {
    shape: Shape,
    cache: Vec<f32>,
    queries: Vec<f32>,
    index_queries: Vec<f32>,
    weights: Vec<f32>,
}

impl Case {
    fn new(random: &mut Rng, shape: Shape, len: usize, rows: usize) -> Self {
        Self {
            shape,
            cache: values(random, len * (shape.key + shape.index_key)),
            queries: values(random, rows * HEADS * shape.key),
            index_queries: values(random, rows * shape.index_heads * shape.index_key),
            weights: values(random, rows * shape.index_heads),
        }
    }

    fn width(&self) -> usize {
        self.shape.key + self.shape.index_key
    }

    fn pages(&self, device: &dyn Device, cache: &[f32]) -> Vec<Arc<Buffer>> {
        let page = |rows: &[f32]| {
            let mut rows = rows.to_vec();
            rows.resize(PAGE_ROWS * self.width(), f32::NAN);
            Arc::new(device.upload(&rows, self.width()).unwrap())
        };
        cache.chunks(PAGE_ROWS * self.width()).map(page).collect()
    }

    fn over<'a>(&self, pages: &'a [Arc<Buffer>], cache: &[f32]) -> Attention<'a> {
        let (len, key) = (cache.len() / self.width(), self.shape.key);
        Attention { pages, len, key: 0..key, value: 0..key - 3, scale: 0.7, causal: true }
    }

    fn sparse(&self, device: &dyn Device) -> Buffer {
        let Shape { key, index_heads, index_key, count } = self.shape;
        let index_queries = device.upload(&self.index_queries, index_heads * index_key).unwrap();
        let weights = device.upload(&self.weights, index_heads).unwrap();
        let index = Index::new(&index_queries, &weights, key..self.width(), count);
        let (queries, pages) = (device.upload(&self.queries, HEADS * key).unwrap(), self.pages(device, &self.cache));
        device.attend_sparse(&queries, &self.over(&pages, &self.cache), &index).unwrap()
    }

    /// The rows of the cache that a row selects, by a stable sort of plainly computed scores.
    fn selection(&self, row: usize) -> Vec<f32> {
        let Shape { key, index_heads, index_key, count } = self.shape;
        let mut cache = Vec::from_iter(self.cache.chunks(self.width()));
        cache.truncate(cache.len() + row + 1 - self.weights.len() / index_heads);
        let score = |cached: &&[f32]| {
            let heads = self.index_queries.chunks(index_key).zip(&self.weights).skip(row * index_heads);
            let add =
                |sum, (query, weight): (_, &f32)| weight.mul_add(definition::dot(query, &cached[key..]).max(0.0), sum);
            heads.take(index_heads).fold(0.0, add)
        };
        let scores: Vec<f32> = cache.iter().map(score).collect();
        let mut positions = Vec::from_iter(0..cache.len());
        positions.sort_by(|&a, &b| scores[b].partial_cmp(&scores[a]).unwrap());
        positions.truncate(count);
        positions.sort_unstable();
        positions.into_iter().flat_map(|position| cache[position]).copied().collect()
    }

    fn assert_is_dense_over_the_selection(&self, devices: &Devices) {
        let ours = devices.agree(|device| self.sparse(device));
        let cpu = deltafin_kernels::Cpu::new(None, Some(1)).unwrap();
        for (row, (query, ours)) in
            self.queries.chunks(HEADS * self.shape.key).zip(ours.chunks(HEADS * (self.shape.key - 3))).enumerate()
        {
            let selection = self.selection(row);
            let pages = self.pages(&cpu, &selection);
            let dense = cpu.attend(&cpu.upload(query, query.len()).unwrap(), &self.over(&pages, &selection)).unwrap();
            assert_eq!(bits(ours), bits(&cpu.download(&dense).unwrap()), "row {row}");
        }
    }
}

#[test]
fn each_row_has_the_bits_of_dense_attention_over_its_own_selection() {
    let (devices, mut random) = (Devices::all(), Rng::with_seed(1));
    // With one or two heads, many positions tie at zero.
    for (key, index_heads, index_key, count, len, rows) in [
        (9, 4, 20, 12, 12, 12),
        (9, 1, 20, 12, 40, 40),
        (20, 2, 5, 1, 300, 3),
        (16, 11, 32, 256, 262, 11),
        (7, 1, 16, 600, 1500, 9),
        (16, 32, 128, 300, 2100, 1),
        (4, 1, 16, 5000, 9000, 2),
        (4, 1, 16, 40, 1000, 10),
        (4, 5, 16, 3, 500, 3),
    ] {
        let case = Case::new(&mut random, Shape { key, index_heads, index_key, count }, len, rows);
        case.assert_is_dense_over_the_selection(&devices);
    }
}

#[test]
fn a_score_that_is_not_a_number_spoils_the_rows_that_see_it_and_no_earlier_one() {
    let (devices, mut random) = (Devices::all(), Rng::with_seed(2));
    let mut case = Case::new(&mut random, Shape { key: 8, index_heads: 2, index_key: 4, count: 5 }, 20, 4);
    let sound = devices.agree(|device| case.sparse(device));
    case.cache[18 * 12 + 9] = f32::NAN;
    let earlier = devices.agree(|device| device.rows(&case.sparse(device), 0..2).unwrap());
    assert_eq!(bits(&earlier), bits(&sound[..earlier.len()]));
    let are_spoilt = devices.agree(|device| {
        let later = device.download(&device.rows(&case.sparse(device), 2..4).unwrap()).unwrap();
        device.upload(&[later.iter().all(|mean| mean.is_nan()).into()], 1).unwrap()
    });
    assert_eq!(are_spoilt, [1.0]);
}
