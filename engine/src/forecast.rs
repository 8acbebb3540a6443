//! Predicting speed from a memory plan and a machine's ceilings. It leaves out drafts, which only add.

use deltafin_kv::LayerShape;
use serde::Serialize;

use crate::loans::ReadAhead;
use crate::source::is_real_k3;
use crate::{Demands, Plan};

/// The shares of the processor's ceilings that its kernels reach: of memory for the trunk and for MXFP4, and of
/// arithmetic for one row, for many and for attention.
const OF_MEMORY: [f64; 2] = [0.95, 0.75];
const OF_ARITHMETIC: [f64; 3] = [0.4, 0.6, 0.55];
/// The same for a GPU: of its memory, and of its arithmetic for the trunk, the experts, and attention of one row and many.
const OF_CARD_MEMORY: f64 = 0.7;
const OF_CARD_ARITHMETIC: [f64; 4] = [0.42, 0.45, 0.26, 0.45];
/// The share of the drives' speed that a prompt keeps up on a card, where the layers are over in a moment.
const OF_DRIVES: f64 = 0.9;
/// What a card's small kernels and the waits for the routes add to a layer; and a layer's last check and hand-over.
const CARD_LAYER_SECONDS: f64 = 1.2e-3;
const LAST_EXPERT_SECONDS: f64 = 0.7e-3;
/// Of K3's size. Smaller layers have smaller kernels and experts.
const K3_EXPERT_BYTES: f64 = 17.5e6;
/// Of a prompt's attention, the share in which the drives read ahead, if the cache can lend the memory.
const OF_ATTENTION_READ: f64 = 0.8;
/// Of the time between two layers' reads for a token, the share that right guesses fill. On the rigs it is about two
/// thirds, but their guesses come true more often than K3's are reported to.
const OF_GAP_GUESSED: f64 = 0.5;
/// What the processor, the bus and the checksums draw together: this share of the host's memory, and at most the
/// bus and the second share.
const OF_SHARED_MEMORY: f64 = 0.95;
const OF_MEMORY_BESIDE_BUS: f64 = 0.45;
/// Times that a pass goes over the recurrent state.
const STATE_SWEEPS: f64 = 4.0;
/// Published for the real K3 under per-layer LRU: slots a layer, and the share of reads that they save.
const K3_HITS: [(f64, f64); 11] = [
    (0.0, 0.0),
    (5.0, 0.18),
    (10.0, 0.31),
    (16.0, 0.40),
    (32.0, 0.50),
    (48.0, 0.54),
    (64.0, 0.58),
    (97.0, 0.65),
    (160.0, 0.73),
    (200.0, 0.77),
    (896.0, 1.0),
];
/// Likewise: the rows of a prompt, and the distinct experts that they need in a layer.
const K3_UNION: [(f64, f64); 7] =
    [(1.0, 16.0), (4.0, 44.0), (12.0, 109.0), (32.0, 190.0), (270.0, 588.0), (1533.0, 771.0), (8192.0, 896.0)];

/// In bytes and operations a second.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Speeds {
    pub memory: f64,
    pub arithmetic: f64,
    /// Of the drives together, as far as the copies let them share the reads.
    pub experts: f64,
    pub trunk: f64,
    pub gpu: Option<CardSpeeds>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct CardSpeeds {
    /// Of a copy, reads and writes together.
    pub memory: f64,
    pub arithmetic: f64,
    pub upload: f64,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Forecast {
    pub cache_hits: f64,
    /// From the drives.
    pub bytes_per_token: u64,
    pub tokens_per_second: f64,
    pub seconds_to_first_token: f64,
}

fn along(curve: &[(f64, f64)], x: f64) -> f64 {
    let next = curve.partition_point(|point| point.0 < x).clamp(1, curve.len() - 1);
    let ((x0, y0), (x1, y1)) = (curve[next - 1], curve[next]);
    y0 + (y1 - y0) * ((x - x0) / (x1 - x0)).min(1.0)
}

/// The experts that some rows need in a layer. K3's grow with a power of the rows, which falls from point to point.
fn distinct_experts(demands: &Demands, rows: f64) -> f64 {
    if is_real_k3(&demands.shape) {
        return along(&K3_UNION.map(|(rows, distinct)| (rows.ln(), distinct.ln())), rows.ln()).exp();
    }
    let count = demands.footprint.experts_per_layer.max(1) as f64;
    count * share_needed(demands.footprint.experts_per_row as f64 / count, rows)
}

/// Of experts that each row needs with this chance.
fn share_needed(chance: f64, rows: f64) -> f64 {
    1.0 - (1.0 - chance.min(1.0)).powf(rows)
}

/// Some work, in bytes and operations.
#[derive(Clone, Copy)]
struct Work {
    bytes: f64,
    operations: f64,
}

impl Work {
    fn times(self, share: f64) -> Self {
        Self { bytes: share * self.bytes, operations: share * self.operations }
    }

    fn seconds(self, memory: f64, arithmetic: f64) -> f64 {
        (self.bytes / memory).max(self.operations / arithmetic)
    }
}

/// All that one pass has to do.
struct Pass {
    rows: f64,
    trunk: Work,
    /// The share of the trunk that is multiplied while the experts are read.
    beside: f64,
    attention: Work,
    experts: Work,
    /// Of the experts' bytes.
    unread: f64,
    cached_on_card: f64,
    /// In all layers.
    last_experts: f64,
}

impl Pass {
    /// `context` is what a row sees on average.
    fn new(demands: &Demands, plan: &Plan, rows: f64, context: f64, hits: f64) -> Self {
        let Demands { shape, footprint, .. } = demands;
        let layers = footprint.expert_layers as f64;
        let per_row = footprint.experts_per_row as f64;
        let distinct = distinct_experts(demands, rows);
        let total = |bytes: fn(LayerShape) -> u64| shape.layers.iter().copied().map(bytes).sum::<u64>() as f64;
        let trunk = (plan.trunk.on_card + plan.trunk.resident + plan.trunk.streamed) as f64;
        let expert_bytes = layers * distinct * footprint.expert_bytes as f64;
        let (attended, index_bytes, index_operations) = demands.sparsity.map_or((context, 0.0, 0.0), |sparsity| {
            (context.min(sparsity.positions as f64), sparsity.index_bytes as f64, sparsity.index_operations as f64)
        });
        Self {
            rows,
            trunk: Work { bytes: trunk, operations: 2.0 * rows * footprint.trunk_weights as f64 },
            beside: shape.weights_beside_reads as f64 / footprint.trunk_weights as f64,
            attention: Work {
                bytes: STATE_SWEEPS * total(LayerShape::fixed_bytes)
                    + attended * total(LayerShape::bytes_per_token)
                    + context * index_bytes,
                operations: rows * (attended * demands.attention_operations as f64 + context * index_operations),
            },
            experts: Work {
                bytes: expert_bytes,
                operations: 2.0 * rows * layers * per_row * footprint.expert_weights as f64,
            },
            unread: expert_bytes * (1.0 - hits),
            cached_on_card: expert_bytes * hits * plan.expert_cache.card as f64
                / plan.expert_cache.total().max(1) as f64,
            last_experts: layers * LAST_EXPERT_SECONDS * footprint.expert_bytes as f64 / K3_EXPERT_BYTES,
        }
    }

    /// The seconds before the layers' routes are known, and those of the work that the reads can hide behind.
    fn on_processor(&self, speeds: Speeds) -> (f64, f64) {
        let arithmetic = OF_ARITHMETIC[usize::from(self.rows > 1.0)] * speeds.arithmetic;
        let trunk = self.trunk.seconds(OF_MEMORY[0] * speeds.memory, arithmetic);
        let attention = self.attention.seconds(OF_MEMORY[0] * speeds.memory, OF_ARITHMETIC[2] * speeds.arithmetic);
        let experts = self.experts.seconds(OF_MEMORY[1] * speeds.memory, arithmetic);
        let checks = self.unread / (OF_MEMORY[0] * speeds.memory);
        (trunk * (1.0 - self.beside) + attention, trunk * self.beside + experts + checks)
    }

    /// The same. What isn't on the card is shared between the processor and the bus.
    fn on_card(&self, demands: &Demands, plan: &Plan, speeds: Speeds, gpu: CardSpeeds) -> (f64, f64) {
        // A Metal or Vulkan device's arithmetic is measured on a product.
        let peak = if demands.portable.is_some() { gpu.arithmetic / OF_CARD_ARITHMETIC[0] } else { gpu.arithmetic };
        let on_card =
            |work: Work, share: usize| work.seconds(OF_CARD_MEMORY * gpu.memory, OF_CARD_ARITHMETIC[share] * peak);
        let size = (demands.footprint.expert_bytes as f64 / K3_EXPERT_BYTES).clamp(0.2, 1.0);
        let launches = demands.shape.layers.len() as f64 * CARD_LAYER_SECONDS * size;
        let attention = on_card(self.attention, if self.rows > 1.0 { 3 } else { 2 });
        let before = on_card(self.trunk.times(1.0 - self.beside), 0) + attention + launches;
        let beside = on_card(self.trunk.times(self.beside), 0) + on_card(self.experts, 1);
        if demands.portable.is_some() && demands.is_one_pool {
            return (before, beside);
        }

        // The largest groups go on the card first, and those are attention's.
        let far_trunk = (plan.trunk.resident + plan.trunk.streamed) as f64;
        let far_before = (far_trunk - self.beside * self.trunk.bytes).max(0.0);
        let far_beside = far_trunk - far_before + self.experts.bytes - self.cached_on_card;
        if self.rows > 1.0 {
            return (before.max(far_before / gpu.upload), beside.max(far_beside / gpu.upload));
        }
        // The processor, the bus and the checksums all draw on the host's memory, which bounds the whole token.
        let drawn = (far_before + far_beside + self.unread)
            / (OF_SHARED_MEMORY * speeds.memory).min(gpu.upload + OF_MEMORY_BESIDE_BUS * speeds.memory);
        (before, beside.max(drawn - before))
    }

    fn seconds(&self, demands: &Demands, plan: &Plan, speeds: Speeds) -> f64 {
        let (before, beside) = match speeds.gpu.filter(|_| plan.card.is_some()) {
            Some(gpu) => self.on_card(demands, plan, speeds, gpu),
            None => self.on_processor(speeds),
        };
        let of_drives = if plan.card.is_some() && self.rows > 1.0 { OF_DRIVES } else { 1.0 };
        let reading = self.unread / (of_drives * speeds.experts);
        let room = (plan.expert_cache.memory / 2 * demands.footprint.expert_layers as u64) as f64;
        let may_read_ahead = self.rows >= ReadAhead::new(plan.card.is_some()).least_rows as f64;
        let ahead = if may_read_ahead { (OF_ATTENTION_READ * before).min(room / speeds.experts) } else { 0.0 };
        let gap = before + self.last_experts;
        let guessed = if self.rows > 1.0 { 0.0 } else { OF_GAP_GUESSED * gap.min(reading) };
        let waiting = if self.unread > 0.0 { reading - ahead - guessed + self.last_experts } else { 0.0 };
        // A streamed trunk is read ahead, but on the same drives.
        (before + beside.max(waiting)).max(reading + plan.trunk.streamed as f64 / speeds.trunk)
    }
}

impl Forecast {
    /// Decoding is predicted for the tokens right after the prompt.
    pub fn new(demands: &Demands, plan: &Plan, speeds: Speeds, prompt_tokens: usize) -> Self {
        let share = plan.expert_cache.total() as f64 / plan.all_experts as f64;
        let cached = if plan.all_experts > 0 { share.min(1.0) } else { 1.0 };
        let slots = cached * demands.footprint.experts_per_layer as f64;
        let cache_hits = if is_real_k3(&demands.shape) { along(&K3_HITS, slots) } else { cached };
        let token = Pass::new(demands, plan, 1.0, prompt_tokens as f64, cache_hits);
        let chunk = |first: usize| {
            let rows = (prompt_tokens - first).min(plan.chunk_rows) as f64;
            // After the first chunk the cache holds the most used experts, and not just any.
            let chance = cache_hits * demands.footprint.experts_per_row as f64 / slots.max(1.0);
            let hot = slots * share_needed(chance, rows) / distinct_experts(demands, rows).max(1.0);
            let hits = if first == 0 { cached } else { hot.clamp(cached, 1.0) };
            Pass::new(demands, plan, rows, first as f64 + rows / 2.0, hits).seconds(demands, plan, speeds)
        };
        Self {
            cache_hits,
            bytes_per_token: token.unread as u64 + plan.trunk.streamed,
            tokens_per_second: 1.0 / token.seconds(demands, plan, speeds),
            seconds_to_first_token: (0..prompt_tokens).step_by(plan.chunk_rows).map(chunk).sum(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Options;

    const GIB: u64 = 1 << 30;

    /// GiB of card and of host, and the drives' GB/s.
    type Machine = (u64, u64, f64);

    const WORKSTATION: Machine = (94, 56, 36.0);
    const GAMING_PC: Machine = (22, 88, 21.0);
    const NO_CARD: Machine = (0, 98, 28.0);

    /// `memory` and `upload` are in GB/s.
    fn with_options(machine: Machine, [memory, upload]: [f64; 2], prompt: usize, options: &Options) -> Forecast {
        let (card, host, drives) = machine;
        let mut demands = Demands::imagine(&deltafin_verifier::k3_config().unwrap(), options).unwrap();
        demands.card = (card > 0).then_some(card * GIB);
        let gpu = Some(CardSpeeds { memory: 4236e9, arithmetic: 66.9e12, upload: upload * 1e9 });
        let speeds =
            Speeds { memory: memory * 1e9, arithmetic: 1490e9, experts: drives * 1e9, trunk: drives * 1e9, gpu };
        Forecast::new(&demands, &Plan::new(&demands, host * GIB, options).unwrap(), speeds, prompt)
    }

    fn forecast(machine: Machine, speeds: [f64; 2], prompt: usize) -> Forecast {
        with_options(machine, speeds, prompt, &Options::default())
    }

    /// The figures are those of docs/performance.md. Each comes with the speeds of the memory
    /// and the bus, as `plan` measured them on that machine.
    #[test]
    fn it_is_within_15_percent_of_what_the_rigs_measured() {
        let no_cache = Options { expert_cache: Some(0), ..Options::default() };
        let in_chunks = |rows| Options { prefill_chunk: Some(rows), ..Options::default() };
        let ratios = [
            forecast(WORKSTATION, [98.5, 52.0], 512).tokens_per_second / 2.41,
            forecast((76, 74, 36.0), [72.9, 40.9], 512).tokens_per_second / 1.17,
            forecast(WORKSTATION, [98.5, 52.0], 512).seconds_to_first_token / 31.6,
            forecast(WORKSTATION, [113.7, 52.0], 6769).seconds_to_first_token / 52.1,
            with_options(WORKSTATION, [106.6, 51.6], 64, &in_chunks(8)).seconds_to_first_token / 21.4,
            with_options(WORKSTATION, [110.8, 52.0], 192, &in_chunks(64)).seconds_to_first_token / 40.5,
            with_options(WORKSTATION, [115.7, 52.0], 1, &no_cache).tokens_per_second / 1.31,
            forecast(GAMING_PC, [93.8, 52.0], 512).tokens_per_second / 0.89,
            forecast(GAMING_PC, [93.8, 52.0], 512).seconds_to_first_token / 53.3,
            forecast(GAMING_PC, [103.0, 52.0], 6769).seconds_to_first_token / 70.7,
            forecast(NO_CARD, [121.0, 0.0], 1).tokens_per_second / 0.87,
            forecast(NO_CARD, [113.9, 0.0], 1).tokens_per_second / 0.75,
            forecast(NO_CARD, [76.1, 0.0], 1).tokens_per_second / 0.464,
        ];
        assert!(ratios.iter().all(|ratio| (0.85..=1.15).contains(ratio)), "{ratios:.2?}");
    }

    #[test]
    fn a_long_context_costs_more_a_token_and_a_large_card_beats_none() {
        let [short, long] = [512, 65_000].map(|prompt| forecast((0, 128, 28.0), [80.0, 50.5], prompt));
        assert!(long.tokens_per_second < 0.95 * short.tokens_per_second);
        assert!(long.seconds_to_first_token / 65_000.0 > 1.1 * short.seconds_to_first_token / 512.0);
        let [without, with] = [0, 94].map(|card| forecast((card, 256, 28.0), [80.0, 50.5], 512).tokens_per_second);
        assert!(with > 1.5 * without);
    }
}
