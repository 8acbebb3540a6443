//! The expert cache, over a file in which every expert can be recognised.

use std::collections::BTreeSet;
use std::os::unix::fs::FileExt;
use std::path::Path;

use deltafin_kernels::{Cpu, Device, Mlp, Routes};
use deltafin_storage::{CacheRoom, ExpertShape, Experts, Manifest, Residency, Store};
use serde_json::{Map, json};

const LAYERS: usize = 3;
const EXPERTS: usize = 150;
const WIDTH: usize = 5;
const INNER: usize = 3;
/// As in K3's shards, the experts lie past 2³² and on no boundary. The file is sparse.
const HOLE: usize = 5_000_000_003;

/// Value `i` after the hole is `i`.
fn write_model(folder: &Path) {
    let (mut header, mut values) = (Map::new(), 0);
    header.insert("hole".into(), json!({"dtype": "U8", "shape": [HOLE], "data_offsets": [0, HOLE]}));
    for layer in 0..LAYERS {
        for (name, shape) in [("in", [EXPERTS, 2 * INNER, WIDTH]), ("out", [EXPERTS, WIDTH, INNER])] {
            let end = values + shape.iter().product::<usize>();
            header.insert(
                format!("{layer}.{name}"),
                json!({"dtype": "F32", "shape": shape, "data_offsets": [HOLE + 4 * values, HOLE + 4 * end]}),
            );
            values = end;
        }
    }
    std::fs::write(folder.join("config.json"), "{}").unwrap();
    let header = serde_json::to_vec(&header).unwrap();
    let data: Vec<u8> = (0..values).flat_map(|value| (value as f32).to_le_bytes()).collect();
    let file = std::fs::File::create(folder.join("model.safetensors")).unwrap();
    file.write_all_at(&[&(header.len() as u64).to_le_bytes()[..], &header].concat(), 0).unwrap();
    file.write_all_at(&data, (8 + header.len() + HOLE) as u64).unwrap();
}

fn open(folder: &Path, slots: usize) -> Experts {
    let mut manifest = Manifest::open(&Store::alone(folder).unwrap()).unwrap();
    for layer in 0..LAYERS {
        let shape = ExpertShape { layer, count: EXPERTS, per_row: 1, width: WIDTH, inner: INNER };
        manifest.stacked_experts(shape, [format!("{layer}.in"), format!("{layer}.out")]).unwrap();
    }
    let weights = manifest.complete(|_| false, false).unwrap();
    let (residency, slot) = (Residency::whole(&weights.footprint, false), weights.footprint.slot);
    weights
        .load(
            &(std::sync::Arc::new(Cpu::new(None, Some(1)).unwrap()) as _),
            &residency,
            CacheRoom { memory: slots as u64 * slot, card: 0 },
        )
        .unwrap()
        .1
}

fn routes(experts: Vec<u32>) -> Routes {
    Routes { per_row: 1, weights: vec![1.0; experts.len()], experts }
}

fn assert_is(device: &Cpu, mlp: &Mlp, layer: usize, expert: usize) {
    let size = WIDTH * INNER;
    let starts = [2 * expert, 2 * expert + 1, 2 * EXPERTS + expert].map(|index| (3 * layer * EXPERTS + index) * size);
    for (matrix, start) in [&mlp.gate, &mlp.up, &mlp.down].into_iter().zip(starts) {
        let rows = device.embed(matrix, &Vec::from_iter(0..matrix.rows() as u32)).unwrap();
        assert_eq!(device.download(&rows).unwrap(), Vec::from_iter((start..start + size).map(|value| value as f32)));
    }
}

/// Fetches to the end, checks that each expert came once and is the right one, and returns the reads it took.
fn fetch(device: &Cpu, experts: &mut Experts, layer: usize, choices: Vec<u32>) -> u64 {
    let (before, mut wanted) = (experts.traffic(), BTreeSet::from_iter(choices.iter().map(|&expert| expert as usize)));
    let needed = wanted.len() as u64;
    let mut fetch = experts.fetch(layer, &routes(choices)).unwrap();
    while let Some(batch) = Some(fetch.next_batch().unwrap()).filter(|batch| !batch.is_empty()) {
        for (expert, mlp) in batch {
            assert!(wanted.remove(&expert));
            assert_is(device, &mlp, layer, expert);
        }
    }
    assert!(wanted.is_empty());
    drop(fetch);
    assert_eq!(experts.traffic().experts_needed - before.experts_needed, needed);
    let reads = experts.traffic().expert_reads - before.expert_reads;
    assert!(reads <= needed);
    reads
}

#[test]
fn every_expert_comes_once_whatever_the_cache_and_whatever_was_abandoned() {
    let (folder, device) = (tempfile::tempdir().unwrap(), Cpu::new(None, Some(1)).unwrap());
    write_model(folder.path());
    let mut random = fastrand::Rng::with_seed(5);
    for slots in [0, 1, 7, 100, LAYERS * EXPERTS] {
        let mut experts = open(folder.path(), slots);
        for _ in 0..60 {
            let (layer, rows) = (random.usize(..LAYERS), 1 << random.u32(0..9));
            let choices: Vec<_> = (0..rows).map(|_| random.u32(..EXPERTS as u32)).collect();
            if rows <= 16 && random.bool() {
                experts.guess(
                    layer,
                    &routes(choices.iter().map(|&expert| expert ^ u32::from(random.u8(0..50) == 0)).collect()),
                );
            }
            if random.u8(0..5) == 0 {
                experts.fetch(layer, &routes(choices)).unwrap().next_batch().unwrap();
            } else {
                fetch(&device, &mut experts, layer, choices);
            }
        }
    }
}

#[test]
fn experts_come_in_order_although_guesses_of_later_ones_fill_the_window() {
    let (folder, device) = (tempfile::tempdir().unwrap(), Cpu::new(None, Some(1)).unwrap());
    write_model(folder.path());
    let mut experts = open(folder.path(), 0);
    let later = routes((50..EXPERTS as u32).collect());
    for _ in 0..3 {
        experts.guess(0, &later);
        fetch(&device, &mut experts, 0, later.experts.clone());
    }
    let before = experts.traffic().expert_reads;
    experts.guess(0, &later);
    assert_eq!(experts.traffic().expert_reads - before, 64);
    let (reply, outcome) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let mut fetch = experts.fetch(0, &routes((0..EXPERTS as u32).collect())).unwrap();
        let batches = std::iter::from_fn(|| Some(fetch.next_in_order().unwrap()).filter(|batch| !batch.is_empty()));
        let order = Vec::from_iter(batches.flatten().map(|(expert, _)| expert));
        reply.send((order, experts.traffic().expert_reads - before)).unwrap();
    });
    let outcome =
        outcome.recv_timeout(std::time::Duration::from_secs(30)).expect("it waits for a read that it never began");
    assert_eq!(outcome, (Vec::from_iter(0..EXPERTS), EXPERTS as u64));
}

#[test]
fn each_layer_keeps_its_share_although_layers_are_visited_in_a_cycle() {
    let (folder, device) = (tempfile::tempdir().unwrap(), Cpu::new(None, Some(1)).unwrap());
    write_model(folder.path());
    for (slots, misses) in [(0, [10, 10, 10]), (13, [5, 6, 6]), (30, [0, 0, 0])] {
        let mut experts = open(folder.path(), slots);
        let mut pass = || [0, 1, 2].map(|layer| fetch(&device, &mut experts, layer, (0..10).collect()));
        assert_eq!([pass(), pass(), pass()], [[10; 3], misses, misses]);
    }
}

#[test]
fn a_file_cut_short_in_mid_run_is_named_and_works_again_once_mended() {
    let (folder, device) = (tempfile::tempdir().unwrap(), Cpu::new(None, Some(1)).unwrap());
    write_model(folder.path());
    let mut experts = open(folder.path(), 10);
    let file = std::fs::File::options().write(true).open(folder.path().join("model.safetensors")).unwrap();
    file.set_len(file.metadata().unwrap().len() - 1).unwrap();
    let last = EXPERTS as u32 - 1;
    let message = experts.fetch(2, &routes(vec![last])).unwrap().next_batch().err().unwrap().to_string();
    assert!(message.contains("model.safetensors: tensor `2.out` is cut off"), "{message}");
    write_model(folder.path());
    assert_eq!(fetch(&device, &mut experts, 2, vec![last]), 1);
}
