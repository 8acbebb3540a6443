//! The GPU's products against its ceilings. `cargo bench -p deltafin-kernels --bench gpu` fails if a target is missed.
//! With `-- portable` it measures Metal or Vulkan, and not CUDA.

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;

use deltafin_kernels::cuda::{Cuda, Gpu};
use deltafin_kernels::portable::{Adapter, Api, Portable};
use deltafin_kernels::{Activation, Attention, Buffer, Cpu, Device, ExpertRows, Format, Index, Matrix, Mlp, PAGE_ROWS};

/// K3's commonest projection.
const ROWS: usize = 12_288;
const COLS: usize = 7168;
/// Copies in rotation, which together are far larger than a card's cache.
const COPIES: usize = 8;

fn matrix(format: Format, rows: usize, cols: usize) -> Matrix {
    let mut values = vec![0; rows * format.bytes(cols)];
    fastrand::Rng::with_seed(0).fill(&mut values);
    if format == Format::Bf16 {
        values.iter_mut().skip(1).step_by(2).for_each(|high| *high = *high & 0x83 | 0x38);
    }
    Matrix::new(format, rows, cols, values.into(), vec![120; rows * format.scale_bytes(cols)].into())
}

struct Card {
    name: String,
    device: Arc<dyn Device>,
    /// Waits for all that has been queued.
    finish: Box<dyn Fn()>,
    copy: f64,
    /// The share of the copy that a layer's experts should reach.
    experts_target: f64,
}

fn cuda() -> Option<Card> {
    let gpu = Gpu::find(0).ok()?;
    let cuda = Arc::new(Cuda::open(&gpu, None, gpu.free, Cpu::new(None, None).expect("a processor")).expect("a card"));
    let (device, copy) = (cuda.clone(), cuda.copy_speed(1 << 30).expect("a copy"));
    println!("{:?}", cuda.rates().expect("rates"));
    let finish = Box::new(move || cuda.finish().expect("a working card"));
    Some(Card { name: gpu.name, device, finish, copy, experts_target: 0.6 })
}

fn portable() -> Option<Card> {
    let adapter = Adapter::all(Api::OWN).ok()?.into_iter().find(|adapter| !adapter.is_software)?;
    let portable = Arc::new(Portable::open(&adapter, adapter.free, None, None).expect("an exact device"));
    let (device, copy) = (portable.clone(), portable.measure().expect("speeds").memory);
    let finish = Box::new(move || portable.finish().expect("a working card"));
    Some(Card { name: adapter.name, device, finish, copy, experts_target: 0.35 })
}

/// With as many calls at a time as take 20 ms, since starting and waiting take a Vulkan device several tenths of one.
fn seconds(card: &Card, work: impl Fn(usize)) -> f64 {
    let rough = seconds_of(card, 1, &work);
    if rough > 0.02 {
        return rough;
    }
    let calls = |seconds: f64| ((0.02 / seconds) as usize).max(1);
    seconds_of(card, calls(seconds_of(card, calls(rough), &work)), work)
}

/// The median seconds of one call, of several that are queued together.
fn seconds_of(card: &Card, calls: usize, work: impl Fn(usize)) -> f64 {
    let time = |_| {
        let start = Instant::now();
        (0..calls).for_each(|call| work(call % COPIES));
        (card.finish)();
        start.elapsed().as_secs_f64() / calls as f64
    };
    let mut times = Vec::from_iter((0..9).map(time));
    times.sort_by(f64::total_cmp);
    times[4]
}

/// K3.1's attention for one token against K3's, over all of `dense_pages`. Returns whether the target is met.
fn sparse_attention(card: &Card, dense_pages: &[Arc<Buffer>]) -> bool {
    const TARGET: f64 = 0.2;
    let (device, len) = (&card.device, dense_pages.len() * PAGE_ROWS);
    let noise = |rows: usize, width: usize| {
        device.upload(&Vec::from_iter((0..rows * width).map(|_| fastrand::f32() - 0.5)), width).expect("room")
    };
    let sparse_pages = Vec::from_iter(dense_pages.iter().map(|_| Arc::new(noise(PAGE_ROWS, 576 + 128))));
    let [queries, index_queries, weights] = [96 * 576, 32 * 128, 32].map(|width| noise(1, width));
    let index = Index::new(&index_queries, &weights, 576..704, 2048);
    let over = |pages| Attention { pages, len, key: 0..576, value: 0..512, scale: 0.07, causal: true };
    let dense = seconds(card, |_| drop(device.attend(&queries, &over(dense_pages)).expect("attention")));
    let sparse =
        seconds(card, |_| drop(device.attend_sparse(&queries, &over(&sparse_pages), &index).expect("attention")));
    let (share, verdict) = (sparse / dense, if sparse > TARGET * dense { "MISSED" } else { "met" });
    println!("sparse attention, 1 x {len}: {:.1} µs, {share:.3} of dense; target {TARGET}, {verdict}", 1e6 * sparse);
    share <= TARGET
}

fn main() -> ExitCode {
    let Some(card) = (if std::env::args().any(|argument| argument == "portable") { portable() } else { cuda() }) else {
        println!("NOT RUN: there is no GPU");
        return ExitCode::SUCCESS;
    };
    // Only CUDA tells the peak. Without it, no target that depends on it is met.
    let peak = Gpu::find(0).map_or(f64::NAN, |gpu| gpu.arithmetic);
    let (device, copy, mut met) = (&card.device, card.copy, true);
    println!("{}: copy {:.0} GB/s, F32 peak {:.1} TFLOP/s", card.name, copy / 1e9, peak / 1e12);
    let mut report = |name: &str, seconds: f64, bytes: u64, operations: usize, target: f64| {
        let shares = [bytes as f64 / seconds / copy, operations as f64 / seconds / peak];
        let verdict = if target == 0.0 {
            ""
        } else if shares[0].max(shares[1]) >= target {
            "met"
        } else {
            "MISSED"
        };
        met &= verdict != "MISSED";
        println!(
            "{name:24}{:9.1} µs{:5.0}% of the copy{:5.0}% of the peak  {verdict}",
            1e6 * seconds,
            100.0 * shares[0],
            100.0 * shares[1]
        );
    };
    let on_card = |matrix: &Matrix| device.settle(matrix.clone(), true).expect("room");
    let inputs = |rows: usize, cols: usize| {
        device.upload(&Vec::from_iter((0..rows * cols).map(|at| (at % 97) as f32 / 97.0 - 0.5)), cols).expect("room")
    };

    let plain = matrix(Format::Bf16, ROWS, COLS);
    for (name, matrix) in [
        ("BF16", plain.clone()),
        ("packed", device.pack(&plain).expect("even weights")),
        ("int8", matrix(Format::Int8, ROWS, COLS)),
    ] {
        let copies = [(); COPIES].map(|()| on_card(&matrix));
        for (tokens, target) in [(1, 0.7), (8, 0.0), (512, 0.5)] {
            let x = inputs(tokens, COLS);
            let time = seconds(&card, |copy| drop(device.linears(&[&copies[copy]], &x).expect("a product")));
            report(
                &format!("{name}, {tokens} rows"),
                time,
                matrix.bytes(),
                2 * ROWS * COLS * tokens,
                if name == "BF16" { target } else { 0.0 },
            );
        }
    }

    let [gate, up, down] =
        [(3072, 3584), (3072, 3584), (3584, 3072)].map(|(rows, cols)| matrix(Format::Mxfp4, rows, cols));
    let (mlp, choices) = (Mlp { gate, up, down }, Vec::from_iter(0..16));
    // As the cache places them.
    let expert = |choices| ExpertRows { mlp: device.settle_expert(&mlp, 0).expect("room"), choices };
    let (layers, x) = ([(); COPIES].map(|()| Vec::from_iter(choices.chunks(1).map(expert))), inputs(1, 3584));
    let activation = Activation::Situ { gate_cap: 4.0, up_cap: 25.0 };
    let time = seconds(&card, |layer| {
        device.experts(&layers[layer], activation, &x, &mut device.unfilled(16, 3584).expect("room")).expect("experts")
    });
    report("a layer's 16 experts", time, 48 * mlp.gate.bytes(), 0, card.experts_target);

    // K3's 96 heads over its cache, whose rows are 576 wide with values in the first 512.
    let pages = Vec::from_iter((0..256).map(|_| Arc::new(inputs(PAGE_ROWS, 576))));
    for (rows, len) in [1, 8, 512].into_iter().flat_map(|rows| [4096, 32_768, 65_536].map(|len| (rows, len))) {
        let queries = inputs(rows, 96 * 576);
        let attention = Attention { pages: &pages, len, key: 0..576, value: 0..512, scale: 0.07, causal: true };
        let time = seconds(&card, |_| drop(device.attend(&queries, &attention).expect("attention")));
        let operations = 2 * rows * 96 * (len - rows / 2) * (576 + 512);
        report(&format!("attention, {rows} x {len}"), time, 4 * 576 * len as u64, operations, 0.0);
    }
    met &= sparse_attention(&card, &pages);
    if met { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
