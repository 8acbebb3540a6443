//! Tensors large enough to be split between drives, and a table that is read by row.

use std::fs;
use std::path::Path;

use deltafin_kernels::{Cpu, Device};
use deltafin_storage::{CacheRoom, Manifest, Residency, Store, Trunk, Weight};
use serde_json::json;
use std::sync::Arc;

const COLS: usize = 1000;
const TABLE_ROWS: usize = 17_000;
const ROWS: usize = 1500;
const NAMES: [&str; 3] = ["a", "b", "c"];

fn value(row: usize, col: usize) -> f32 {
    (row * COLS + col + 1) as f32
}

/// A shard, and a second drive with the matrices as loose files, whose bytes lie elsewhere in their pages.
fn write(model: &Path, drive: &Path) {
    let data = Vec::from_iter(
        (0..TABLE_ROWS + 3 * ROWS).flat_map(|row| (0..COLS).flat_map(move |col| value(row, col).to_le_bytes())),
    );
    let entry = |first: usize, rows: usize| json!({"dtype": "F32", "shape": [rows, COLS], "data_offsets": [4 * COLS * first, 4 * COLS * (first + rows)]});
    let mut header = json!({"table": entry(3 * ROWS, TABLE_ROWS)});
    fs::create_dir(drive.join("tensors")).unwrap();
    for (index, (name, bytes)) in NAMES.iter().zip(data.chunks(4 * ROWS * COLS)).enumerate() {
        header[name] = entry(index * ROWS, ROWS);
        fs::write(drive.join("tensors").join(name), bytes).unwrap();
    }
    let header = header.to_string().into_bytes();
    fs::write(model.join("model.safetensors"), [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat())
        .unwrap();
    fs::write(model.join("config.json"), "{}").unwrap();
}

fn assert_rows(trunk: &Trunk, weight: Weight, first: usize, ids: &[u32]) {
    let (cpu, (matrix, places)) = (Cpu::new(None, Some(1)).unwrap(), trunk.rows(weight, ids).unwrap());
    let expected = ids.iter().flat_map(|&id| (0..COLS).map(move |col| value(first + id as usize, col)));
    assert!(cpu.download(&cpu.embed(&matrix, &places).unwrap()).unwrap().into_iter().eq(expected));
}

#[test]
fn a_streamed_trunk_comes_from_both_drives_in_any_order_and_past_a_hole_of_zeros() {
    let (model, drive) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    write(model.path(), drive.path());
    fs::write(drive.path().join("tensors/b"), vec![0; 4 * ROWS * COLS]).unwrap();
    let mut manifest = Manifest::open(&Store::open(model.path(), &[drive.path().into()], None).unwrap()).unwrap();
    let table = manifest.table("table", TABLE_ROWS, COLS).unwrap();
    let matrices = NAMES.map(|name| {
        manifest.start_group();
        manifest.weight(name, &[ROWS, COLS]).unwrap()
    });
    let weights = manifest.complete(|_| true, false).unwrap();
    assert_eq!(weights.footprint.table, (4 * TABLE_ROWS * COLS) as u64);
    let residency = Residency::within(&weights.footprint, 0, 2 * weights.footprint.least_trunk());
    let (trunk, experts) =
        weights.load(&(Arc::new(Cpu::new(None, Some(1)).unwrap()) as _), &residency, CacheRoom::default()).unwrap();

    let (mut random, all) = (fastrand::Rng::with_seed(9), Vec::from_iter(0..ROWS as u32));
    for step in 0..24 {
        let index = if step < 12 { step % 3 } else { random.usize(..3) };
        assert_rows(&trunk, matrices[index], index * ROWS, &all);
        assert_rows(
            &trunk,
            table,
            3 * ROWS,
            &Vec::from_iter((0..1 + 30 * step).map(|_| random.u32(..TABLE_ROWS as u32))),
        );
    }
    assert!(experts.traffic().drives.iter().all(|drive| drive.bytes_read > 6_000_000));
}

#[test]
fn a_large_trunk_is_packed_within_its_footprint_or_not_loaded() {
    const SIDE: usize = 8224;
    let (model, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(10));
    let header =
        json!({"w": {"dtype": "BF16", "shape": [SIDE, SIDE], "data_offsets": [0, 2 * SIDE * SIDE]}}).to_string();
    fs::write(model.path().join("config.json"), "{}").unwrap();
    for (exponents, packs) in [(0x03, true), (0x3f, false)] {
        let row = Vec::from_iter((0..SIDE).flat_map(|_| [random.u8(..), random.u8(..) & (0x80 | exponents)]));
        fs::write(
            model.path().join("model.safetensors"),
            [&(header.len() as u64).to_le_bytes()[..], header.as_bytes(), &row.repeat(SIDE)].concat(),
        )
        .unwrap();
        let mut manifest = Manifest::open(&Store::alone(model.path()).unwrap()).unwrap();
        let weight = manifest.projection("w", SIDE, SIDE).unwrap();
        let mut weights = manifest.complete(|_| true, false).unwrap();
        weights.pack();
        let residency = Residency::whole(&weights.footprint, false);
        assert!(residency.resident < weights.footprint.trunk() * 77 / 100);
        match weights.load(&(Arc::new(Cpu::new(None, None).unwrap()) as _), &residency, CacheRoom::default()) {
            Ok((trunk, _)) => assert!(packs && trunk.lease(weight).unwrap().bytes() <= residency.resident),
            Err(error) => assert!(!packs && matches!(error, deltafin_storage::StorageError::Unpackable)),
        }
    }
}

#[test]
fn each_tensor_is_packed_as_far_as_it_lends_itself_within_the_footprint() {
    const ROWS: usize = 3000;
    const COLS: usize = 8192;
    let (model, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(11));
    let bytes = 2 * ROWS * COLS;
    // One weight in so many is too small for its row's codes.
    let tensors = [("even", usize::MAX), ("some", 640), ("wild", 20)];
    let mut header = serde_json::Map::new();
    let mut data = Vec::new();
    for (name, rarity) in tensors {
        let offsets = [data.len(), data.len() + bytes];
        header.insert(name.into(), json!({"dtype": "BF16", "shape": [ROWS, COLS], "data_offsets": offsets}));
        let weight = |_| [random.u8(..), if random.usize(..rarity) == 0 { 0x10 } else { random.u8(0x38..0x3c) }];
        data.extend(Vec::from_iter((0..100 * COLS).flat_map(weight)).repeat(ROWS / 100));
    }
    let header = serde_json::to_string(&header).unwrap();
    let file = [&(header.len() as u64).to_le_bytes()[..], header.as_bytes(), &data].concat();
    fs::write(model.path().join("model.safetensors"), file).unwrap();
    fs::write(model.path().join("config.json"), "{}").unwrap();

    let mut manifest = Manifest::open(&Store::alone(model.path()).unwrap()).unwrap();
    let declared = tensors.map(|(name, _)| manifest.projection(name, ROWS, COLS).unwrap());
    let mut weights = manifest.complete(|_| true, false).unwrap();
    let cpu = Cpu::new(None, None).unwrap();
    weights.pack_as_sampled(&cpu);
    let residency = Residency::whole(&weights.footprint, false);
    let (trunk, _) = weights.load(&(Arc::new(cpu) as _), &residency, CacheRoom::default()).unwrap();
    let sizes = declared.map(|weight| trunk.lease(weight).unwrap().bytes());
    assert_eq!(sizes.map(|size| 100 * size / bytes as u64), [75, 77, 100]);
    let all: u64 = sizes.iter().sum();
    assert!((all..all + all / 100).contains(&residency.resident));
}
