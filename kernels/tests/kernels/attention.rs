use std::ops::Range;
use std::sync::Arc;

use deltafin_kernels::{Attention, Buffer, Device, Format, LatentHeads, PAGE_ROWS};
use fastrand::Rng;

use crate::definition::{self, real_dot, softmax_mean};
use crate::support::{Devices, assert_close, bits, matrix, values};

struct Case {
    groups: usize,
    group_heads: usize,
    width: usize,
    key: Range<usize>,
    value: Range<usize>,
    cache: Vec<f32>,
}

impl Case {
    fn query_width(&self) -> usize {
        self.groups * self.group_heads * self.key.len()
    }

    fn attend(&self, device: &dyn Device, queries: &[f32], len: usize, causal: bool) -> Buffer {
        let rows = device.upload(&self.cache, self.groups * self.width).unwrap();
        let page = |first: usize| {
            let mut page = device.zeros(self.groups * PAGE_ROWS, self.width).unwrap();
            device.write_page(&mut page, 0, &rows, first..rows.rows().min(first + PAGE_ROWS)).unwrap();
            Arc::new(page)
        };
        let pages: Vec<_> = (0..rows.rows()).step_by(PAGE_ROWS).map(page).collect();
        let attention =
            Attention { pages: &pages, len, key: self.key.clone(), value: self.value.clone(), scale: 0.7, causal };
        device.attend(&device.upload(queries, self.query_width()).unwrap(), &attention).unwrap()
    }

    fn real(&self, query: &[f32], len: usize) -> Vec<f64> {
        let head = |(head, query): (usize, &[f32])| {
            let rows = self.cache.chunks(self.width).skip(head / self.group_heads).step_by(self.groups).take(len);
            let scores: Vec<_> = rows.clone().map(|row| 0.7 * real_dot(query, &row[self.key.clone()])).collect();
            softmax_mean(&scores, &Vec::from_iter(rows.map(|row| &row[self.value.clone()])))
        };
        query.chunks(self.key.len()).enumerate().flat_map(head).collect()
    }
}

#[test]
fn a_query_gets_the_softmax_mean_and_the_same_bits_alone_as_in_a_block() {
    let (devices, mut random) = (Devices::all(), Rng::with_seed(1));
    let shapes =
        [(1, 5, 44, 0..44, 0..36), (1, 20, 83, 0..83, 0..70), (3, 2, 12, 0..6, 6..12), (2, 1, 64, 0..32, 32..64)];
    for (groups, group_heads, width, key, value) in shapes {
        let mut case = Case { groups, group_heads, width, key, value, cache: Vec::new() };
        for (len, rows) in [(1, 1), (19, 19), (256, 2), (262, 11), (515, 5)] {
            case.cache = values(&mut random, len * groups * width);
            let queries = values(&mut random, rows * case.query_width());
            let block = devices.agree(|device| case.attend(device, &queries, len, true));
            let unmasked = devices.agree(|device| case.attend(device, &queries, len, false));
            let out = block.len() / rows;
            for (row, query) in queries.chunks(case.query_width()).enumerate().step_by(3) {
                let (seen, ours) = (len - rows + row + 1, &block[row * out..][..out]);
                assert_close(ours, &case.real(query, seen));
                assert_close(&unmasked[row * out..][..out], &case.real(query, len));
                assert_eq!(bits(ours), bits(&devices.agree(|device| case.attend(device, query, seen, true))));
            }
        }
    }
}

#[test]
fn a_later_row_that_is_not_a_number_reaches_no_earlier_query() {
    let (devices, mut random) = (Devices::all(), Rng::with_seed(2));
    let mut case =
        Case { groups: 1, group_heads: 2, width: 20, key: 0..20, value: 0..16, cache: values(&mut random, 60) };
    let queries = values(&mut random, 3 * 40);
    let first_two =
        |case: &Case| devices.agree(|device| device.rows(&case.attend(device, &queries, 3, true), 0..2).unwrap());
    let sound = first_two(&case);
    case.cache[40..].fill(f32::NAN);
    assert_eq!(bits(&first_two(&case)), bits(&sound));
}

#[test]
fn the_absorbed_form_folds_keys_down_columns_and_expands_values_along_rows() {
    let (devices, mut random) = (Devices::all(), Rng::with_seed(3));
    for (plain, shared, value, rank, rows) in
        [(20, 8, 12, 36, 1), (7, 0, 33, 130, 20), (0, 5, 3, 16, 3), (4, 2, 2, 9, 270)]
    {
        let heads = LatentHeads { count: 3, plain, shared, value };
        let (expansion, weights) = matrix(&mut random, Format::Bf16, 3 * (plain + value), rank);
        let of_head = |index: usize| {
            weights[index % 3 * (plain + value) * rank..][..(plain + value) * rank].split_at(plain * rank)
        };

        let queries = values(&mut random, rows * 3 * (plain + shared));
        let folded = queries.chunks(plain + shared).enumerate().flat_map(|(index, query)| {
            [definition::down_columns(&query[..plain], of_head(index).0, rank), query[plain..].to_vec()].concat()
        });
        let ours = devices
            .agree(|d| d.absorb_keys(&expansion, heads, &d.upload(&queries, 3 * (plain + shared)).unwrap()).unwrap());
        assert_eq!(bits(&ours), bits(&Vec::from_iter(folded)));

        let latents = values(&mut random, rows * 3 * rank);
        let expanded =
            latents.chunks(rank).enumerate().flat_map(|(index, c)| definition::product(of_head(index).1, c, rank));
        let ours =
            devices.agree(|d| d.expand_values(&expansion, heads, &d.upload(&latents, 3 * rank).unwrap()).unwrap());
        assert_eq!(bits(&ours), bits(&Vec::from_iter(expanded)));
    }
}

#[test]
fn many_heads_over_many_pages_have_the_bits_of_one_row_and_ignore_what_is_past_the_end() {
    let (devices, mut random) = (Devices::all(), Rng::with_seed(4));
    let cases = [(7, 0..21, 3..21, 800, 300), (96, 2..50, 0..132, 2300, 3), (70, 0..5, 1..2, 66_000, 1)];
    for (group_heads, key, value, len, rows) in cases {
        let width = key.end.max(value.end);
        let mut cache = values(&mut random, len * width);
        cache.extend(vec![f32::NAN; 3 * width]);
        let case = Case { groups: 1, group_heads, width, key, value, cache };
        let queries = values(&mut random, rows * case.query_width());
        devices.agree(|device| case.attend(device, &queries, len, false));
        let block = devices.agree(|device| case.attend(device, &queries, len, true));
        let alone = devices.agree(|device| case.attend(device, &queries[..case.query_width()], len - rows + 1, true));
        assert_eq!(bits(&block[..alone.len()]), bits(&alone));
        assert!(block.iter().all(|mean| mean.is_finite()));
    }
}
