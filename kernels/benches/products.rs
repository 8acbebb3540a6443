//! The products' speed against the machine's ceilings, which are measured beside every sample.
//!
//! `cargo bench -p deltafin-kernels` prints a table and fails if a target is missed. Weights are 3072 × 3584 matrices
//! cycled through 600 MB, and packing the activations is part of the time. Arguments may name an instruction set, a number
//! of threads, and the parts to run: `Mxfp4`, `Bf16`, `Packed`, `Int8`, `attention` and `sparse`.

use std::hint::black_box;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use deltafin_kernels::{Attention, Bytes, Cpu, Device, Format, Index, Isa, Matrix, PAGE_ROWS, ceilings};

const ROWS: usize = 3072;
const COLS: usize = 3584;
const POOL_BYTES: usize = 600_000_000;
/// On a shared host, speed comes and goes in spells. The reference is the best of three runs too.
const RUNS: usize = 3;
const SAMPLES: usize = 7;

/// GFLOP/s of a hand-tuned C++ version of the same arithmetic, on two Zen 3 cores with ceilings of 31 GB/s and
/// 191 GFLOP/s. The target is 90% of its share of the ceiling: whichever of the two bounds it there.
const REFERENCE: [(Format, usize, f64); 8] = [
    (Format::Mxfp4, 1, 64.0),
    (Format::Mxfp4, 4, 123.0),
    (Format::Mxfp4, 8, 124.0),
    (Format::Mxfp4, 64, 128.0),
    (Format::Bf16, 1, 27.0),
    (Format::Bf16, 4, 81.0),
    (Format::Bf16, 8, 106.0),
    (Format::Bf16, 64, 116.0),
];
/// With AVX-512, in percent of the memory's bandwidth.
const ONE_TOKEN_TARGET: f64 = 75.0;
const TOKENS: [usize; 8] = [1, 2, 4, 8, 16, 32, 64, 512];

fn bytes_per_weight(format: Format) -> f64 {
    (format.bytes(COLS) + format.scale_bytes(COLS)) as f64 / COLS as f64
}

const REFERENCE_CEILINGS: [f64; 2] = [31.0, 191.0];

fn gigabytes(format: Format, tokens: usize, gigaflops: f64) -> f64 {
    gigaflops / 2.0 / tokens as f64 * bytes_per_weight(format)
}

fn bound_by_memory(format: Format, tokens: usize) -> bool {
    gigabytes(format, tokens, REFERENCE_CEILINGS[1]) > REFERENCE_CEILINGS[0]
}

/// Random matrices in one run of huge pages, and that run.
fn matrices(cpu: &Cpu, format: Format) -> (Vec<Matrix>, Bytes) {
    if format == Format::Packed {
        let (plain, memory) = matrices(cpu, Format::Bf16);
        return (plain.iter().map(|matrix| cpu.pack(matrix).expect("weights that pack")).collect(), memory);
    }
    let values = ROWS * format.bytes(COLS);
    let size = values + ROWS * format.scale_bytes(COLS);
    let mut memory = memmap2::MmapMut::map_anon(POOL_BYTES / size * size).expect("memory for the weights");
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    let mut random = fastrand::Rng::with_seed(0);
    for matrix in memory.chunks_mut(size) {
        let (values, scales) = matrix.split_at_mut(values);
        random.fill(values);
        scales.fill_with(|| random.u8(118..124));
        if format == Format::Bf16 {
            // Ordinary magnitudes: no NaNs and no subnormals.
            values.iter_mut().skip(1).step_by(2).for_each(|high| *high = *high & 0x83 | 0x38);
        }
    }
    let all = Bytes::from_owner(memory);
    let matrix = |at| Matrix::new(format, ROWS, COLS, all.slice(at..at + values), all.slice(at + values..at + size));
    ((0..all.len()).step_by(size).map(matrix).collect(), all)
}

/// GFLOP/s over the next matrices in the cycle.
fn sample<'a>(device: &dyn Device, cycle: &mut impl Iterator<Item = &'a Matrix>, tokens: usize) -> f64 {
    let values: Vec<f32> = (0..tokens * COLS).map(|i| (i % 97) as f32 / 97.0 - 0.5).collect();
    let x = device.upload(&values, COLS).expect("activations");
    let (start, mut products) = (Instant::now(), 0);
    while start.elapsed().as_secs_f64() < 0.12 {
        black_box(device.linear(cycle.next().expect("a cycle"), &x).expect("a product"));
        products += 1;
    }
    (2 * ROWS * COLS * tokens * products) as f64 / start.elapsed().as_secs_f64() / 1e9
}

fn medians<const N: usize>(mut measure: impl FnMut() -> [f64; N]) -> [f64; N] {
    let samples: Vec<_> = (0..SAMPLES).map(|_| measure()).collect();
    std::array::from_fn(|figure| {
        let mut values: Vec<_> = samples.iter().map(|sample| sample[figure]).collect();
        values.sort_by(f64::total_cmp);
        values[SAMPLES / 2]
    })
}

/// The share of its speed that a stream of small products keeps while another thread spins.
fn beside_a_busy_neighbour(cpu: &Cpu, matrices: &[Matrix]) -> f64 {
    let cycle = &mut matrices.iter().cycle();
    let [kept] = medians(|| {
        let (alone, busy) = (sample(cpu, cycle, 1), AtomicBool::new(true));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while busy.load(Ordering::Relaxed) {
                    black_box(());
                }
            });
            let crowded = sample(cpu, cycle, 1);
            busy.store(false, Ordering::Relaxed);
            [crowded / alone]
        })
    });
    kept
}

/// GFLOP/s and the ceiling beside it, for each number of tokens: the medians of the run with the best ratio.
fn measure(cpu: &Cpu, format: Format, matrices: &[Matrix], memory: &[u8]) -> [[f64; 2]; TOKENS.len()] {
    let cycle = &mut matrices.iter().cycle();
    let mut best = [[0.0, 1.0]; TOKENS.len()];
    for _ in 0..RUNS {
        for (tokens, best) in TOKENS.into_iter().zip(&mut best) {
            let ceiling = || {
                if bound_by_memory(format, tokens) {
                    ceilings::memory(memory, cpu.threads())
                } else {
                    ceilings::arithmetic(cpu.threads())
                }
            };
            let run = medians(|| [sample(cpu, cycle, tokens), ceiling()]);
            if run[0] / run[1] > best[0] / best[1] {
                *best = run;
            }
        }
    }
    best
}

/// K3's latent attention over a long context, each layer with a cache of its own. Returns whether the target is met.
fn long_attention(cpu: &Cpu, rows: usize) -> bool {
    const CONTEXT: usize = 32_768;
    const TARGET: f64 = 0.5;
    let (heads, key, value) = (96, 576, 512);
    let noise = |len: usize| Vec::from_iter((0..len).map(|i| (i % 89) as f32 / 89.0 - 0.5));
    let page = cpu.upload(&noise(PAGE_ROWS * key), key).expect("a page");
    let caches = [(); 4].map(|()| Vec::from_iter((0..CONTEXT / PAGE_ROWS).map(|_| Arc::new(page.clone()))));
    let (queries, mut cycle) =
        (cpu.upload(&noise(rows * heads * key), heads * key).expect("queries"), caches.iter().cycle());
    let [speed, ceiling] = medians(|| {
        let attention = Attention {
            pages: cycle.next().expect("a cycle"),
            len: CONTEXT,
            key: 0..key,
            value: 0..value,
            scale: 0.07,
            causal: true,
        };
        let start = Instant::now();
        black_box(cpu.attend(&queries, &attention).expect("means"));
        [
            (2 * rows * heads * CONTEXT * (key + value)) as f64 / start.elapsed().as_secs_f64() / 1e9,
            ceilings::arithmetic(cpu.threads()),
        ]
    });
    let (share, verdict) = (100.0 * speed / ceiling, if speed < TARGET * ceiling { "MISSED" } else { "met" });
    println!(
        "attention of {rows} rows over {CONTEXT} tokens: {speed:.1} GFLOP/s, {share:.0}% of {ceiling:.1}; target 50%, {verdict}"
    );
    speed >= TARGET * ceiling
}

/// K3.1's attention for one token against K3's. Returns whether the target is met.
fn sparse_attention(cpu: &Cpu) -> bool {
    const CONTEXT: usize = 65_536;
    const TARGET: f64 = 0.2;
    let mut random = fastrand::Rng::with_seed(0);
    let mut noise = |rows: usize, width: usize| {
        cpu.upload(&Vec::from_iter((0..rows * width).map(|_| random.f32() - 0.5)), width).expect("room")
    };
    let caches = [576, 576 + 128].map(|width| {
        [(); 4].map(|()| Vec::from_iter((0..CONTEXT / PAGE_ROWS).map(|_| Arc::new(noise(PAGE_ROWS, width)))))
    });
    let [queries, index_queries, weights] = [96 * 576, 32 * 128, 32].map(|width| noise(1, width));
    let index = Index::new(&index_queries, &weights, 576..704, 2048);
    let over = |pages| Attention { pages, len: CONTEXT, key: 0..576, value: 0..512, scale: 0.07, causal: true };
    let mut layers = caches[0].iter().zip(&caches[1]).cycle();
    let [dense, sparse] = medians(|| {
        let (dense_cache, sparse_cache) = layers.next().expect("a cycle");
        let start = Instant::now();
        black_box(cpu.attend(&queries, &over(dense_cache)).expect("means"));
        let dense = start.elapsed();
        black_box(cpu.attend_sparse(&queries, &over(sparse_cache), &index).expect("means"));
        [dense, start.elapsed() - dense].map(|time| 1e3 * time.as_secs_f64())
    });
    let (share, verdict) = (sparse / dense, if sparse > TARGET * dense { "MISSED" } else { "met" });
    println!(
        "sparse attention over {CONTEXT} tokens: {sparse:.1} ms, {share:.3} of {dense:.1}; target {TARGET}, {verdict}"
    );
    share <= TARGET
}

fn main() -> ExitCode {
    let words: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let (isa, threads) =
        (words.iter().find_map(|word| word.parse().ok()), words.iter().find_map(|word| word.parse().ok()));
    let parts = ["Mxfp4", "Bf16", "Packed", "Int8", "attention", "sparse"];
    let is_wanted =
        |part: &str| words.iter().any(|word| word == part) || !words.iter().any(|word| parts.contains(&&**word));
    let cpu = Cpu::new(isa, threads).expect("a processor");
    let (threads, mut missed) = (cpu.threads(), false);
    println!("{}, {threads} threads; the best of {RUNS} runs' medians of {SAMPLES}", cpu.isa());
    println!("format  tokens  GFLOP/s    GB/s ceiling           share  target");
    for format in [Format::Mxfp4, Format::Bf16, Format::Packed, Format::Int8]
        .into_iter()
        .filter(|format| is_wanted(&format!("{format:?}")))
    {
        let (matrices, memory) = matrices(&cpu, format);
        for (tokens, [speed, ceiling]) in TOKENS.into_iter().zip(measure(&cpu, format, &matrices, &memory)) {
            let (gigabytes, by_memory) = (|speed| gigabytes(format, tokens, speed), bound_by_memory(format, tokens));
            let percent = |speed: f64, ceiling: f64| 100.0 * if by_memory { gigabytes(speed) } else { speed } / ceiling;
            let (unit, reference_ceiling) =
                if by_memory { ("GB/s", REFERENCE_CEILINGS[0]) } else { ("GFLOP/s", REFERENCE_CEILINGS[1]) };
            let reference = REFERENCE.iter().find(|entry| (entry.0, entry.1) == (format, tokens));
            let (share, target) =
                (percent(speed, ceiling), reference.map(|entry| 0.9 * percent(entry.2, reference_ceiling)));
            let is_wide_and_single = tokens == 1 && cpu.isa() == Isa::Avx512;
            let target =
                if is_wide_and_single { target.into_iter().chain([ONE_TOKEN_TARGET]).reduce(f64::max) } else { target };
            missed |= target.is_some_and(|target| share < target);
            let verdict =
                target.map_or(String::new(), |t| format!("{t:5.0}%  {}", if share < t { "MISSED" } else { "met" }));
            let (name, bytes) = (format!("{format:?}"), gigabytes(speed));
            println!("{name:6} {tokens:7} {speed:8.1} {bytes:7.1} {ceiling:7.1} {unit:8} {share:5.0}%  {verdict}");
        }
        let [share] = medians(|| {
            [sample(&cpu, &mut matrices.iter().cycle(), 1) / sample(&cpu, &mut std::iter::repeat(&matrices[0]), 1)]
        });
        println!("one token: {:.0}% of its speed on one matrix, which stays in the caches", 100.0 * share);
        let kept = beside_a_busy_neighbour(&cpu, &matrices);
        let fair = (threads - 1).max(1) as f64 / threads.max(2) as f64;
        missed |= kept < 0.9 * fair;
        println!("one token beside a busy neighbour: {:.0}% of the speed; target {:.0}%", 100.0 * kept, 90.0 * fair);
    }
    for rows in [1, 8].into_iter().filter(|_| is_wanted("attention")) {
        missed |= !long_attention(&cpu, rows);
    }
    missed |= is_wanted("sparse") && !sparse_attention(&cpu);
    if missed { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}
