//! Dividing memory: working buffers and state, then the trunk, then the expert cache.

mod card;
mod pools;
mod working;

use std::fmt;

use deltafin_storage::{CacheRoom, Residency, Size};

use crate::{Demands, EngineError, Options, Result};
pub use card::CardPlan;
pub(crate) use card::helper_bytes;
pub(crate) use pools::{Pool, Pools, Usage, largest};
use pools::{Sizes, TrunkRoom};
pub(crate) use working::CHUNK_ROWS;
use working::{Spare, Working, saved_bytes};

/// The program, the catalog of weights and the packed activations of a product.
const OVERHEAD: u64 = 160 << 20;
/// Of that, for the bodies of requests.
const LEAST_FOR_REQUESTS: u64 = 24 << 20;
/// The tokenizer's tables, and a prompt's rows of logits.
const BYTES_PER_VOCABULARY_ID: u64 = 1024;
/// A thread's panel of K3's widest matrix, and its tile of attention.
const THREAD_SCRATCH: u64 = 8 << 20;
/// NVIDIA's driver and compiler, and weights on their way to the card.
const GPU_OVERHEAD: u64 = 850 << 20;

/// On a card, longer tiles hide the uploads of the weights that aren't there.
const MOST_TILE_ROWS: usize = 2048;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub budget: u64,
    /// The least budget that these options allow.
    pub floor: u64,
    pub context: usize,
    /// The most rows of a prompt in one pass.
    pub chunk_rows: usize,
    pub widest_draft: usize,
    /// Buffers, drafters and one short request's state, as far as they aren't on the card.
    pub working: u64,
    pub state_memory: u64,
    pub trunk: Residency,
    /// While no request has borrowed from it.
    pub expert_cache: CacheRoom,
    pub all_experts: u64,
    pub card: Option<CardPlan>,
}

impl Plan {
    pub fn new(demands: &Demands, budget: u64, options: &Options) -> Result<Self> {
        Self::with_pools(demands, budget, options).map(|(plan, _)| plan)
    }

    pub(crate) fn with_pools(demands: &Demands, budget: u64, options: &Options) -> Result<(Self, Pools)> {
        let Some(most) = demands.card.filter(|_| demands.is_one_pool) else {
            return Self::with_own_memories(demands, budget, options);
        };
        let budget = budget.min(demands.wired_limit.unwrap_or(u64::MAX));
        // The host gets what it can't do without, and room for saved prefixes. Weights are best on the card's side.
        let (apart, _) = Self::with_own_memories(demands, budget, options)?;
        let card = most.min(budget.saturating_sub(apart.floor + budget / 12));
        Self::with_own_memories(&Demands { card: Some(card), ..demands.clone() }, budget - card, options)
    }

    fn with_own_memories(demands: &Demands, budget: u64, options: &Options) -> Result<(Self, Pools)> {
        let Demands { shape, footprint, drafters, threads, card, .. } = demands;
        if let Some(context) = options.context.filter(|&context| context > shape.max_context) {
            return Err(EngineError::Setup(format!(
                "--context {context} is more than this model's limit of {}",
                shape.max_context
            )));
        }
        let (card, on_card) = card.map(|bytes| CardPlan::new(demands, bytes, budget, options)).transpose()?.unzip();
        let program = OVERHEAD + shape.vocab as u64 * BYTES_PER_VOCABULARY_ID + *threads as u64 * THREAD_SCRATCH;
        let overhead = program
            + footprint.in_flight
            + options.response_memo_bytes
            + card.as_ref().map_or(0, |_| GPU_OVERHEAD)
            + if card.as_ref().is_some_and(|card| card.holds_drafters) { 0 } else { drafters.weights };
        // With this much to spare for each of the context, a chunk and saved prefixes. With a card the host has no
        // pass to hold, but as far as there is room it has a sequence that is being saved.
        let sized = |spare: u64| {
            let working = on_card
                .map(|requests| requests.working)
                .unwrap_or_else(|| Working::new(demands, budget, Spare { context: spare, chunk: spare }, options));
            let in_memory = if card.is_some() { working.sequence.min(spare) } else { working.bytes };
            let state_memory = options.state_memory.unwrap_or((budget / 20).min(spare));
            (working, state_memory, overhead + in_memory + saved_bytes(demands, state_memory, options))
        };

        let card_rest = card.as_ref().map_or(0, |card| card.budget - card.working);
        let card_room = card_rest - on_card.map_or(0, |requests| requests.set_aside);
        let cache_for =
            |room: u64, cached: u64| options.expert_cache.unwrap_or(cached + room).min(footprint.experts()) - cached;
        let left_on_card = card_rest - Residency::within(footprint, card_room, footprint.trunk()).on_card;
        let cache_on_card = cache_for(left_on_card, 0).min(left_on_card / footprint.slot.max(1) * footprint.slot);
        let asked_cache = cache_for(0, cache_on_card);
        // A tensor for the card is read whole and then packed, while the rest of memory is still empty.
        let loading = card.as_ref().map_or(0, |_| overhead + 2 * footprint.least_trunk());
        let floor = loading.max(sized(0).2 + footprint.least_trunk() + asked_cache);
        let spare = budget.checked_sub(floor).ok_or_else(|| too_little(floor, budget, options))?;

        let (working, state_memory, taken) = sized(spare / 5);
        let for_requests = if demands.takes_requests { request_memory(budget).min(spare / 4) } else { 0 };
        let taken = taken + for_requests;
        let trunk = Residency::within(footprint, card_room, budget - taken - asked_cache);
        let least = if card.is_some() { 0 } else { Working::least(demands, options).bytes.min(working.bytes) };
        let set_aside = if card.is_some() { 0 } else { working.bytes - least };
        let taken = taken - set_aside;
        let left = budget - taken - trunk.resident - trunk.ring;
        let expert_cache = CacheRoom { memory: cache_for(left, cache_on_card), card: cache_on_card };

        let trunk_memory = trunk.resident + trunk.ring;
        // What is set aside for prefixes beyond their own memory is for those that a pass hands out.
        let for_marks = saved_bytes(demands, state_memory, options) - state_memory;
        let pools = Pools {
            sizes: Sizes::new(demands),
            most_rows: demands.largest_buffer.filter(|_| card.is_some()).map_or(usize::MAX, |bytes| {
                // The experts' input is half of what is routed, and a buffer is rounded up by a sixteenth.
                (bytes / 17 * 16 / (demands.row_bytes.routed / 2).max(1)) as usize
            }),
            for_requests: LEAST_FOR_REQUESTS + for_requests,
            tile_rows: on_card.map_or(CHUNK_ROWS.0, |_| (working.chunk_rows / 2).clamp(CHUNK_ROWS.0, MOST_TILE_ROWS)),
            card: on_card
                .map(|requests| Pool { own: requests.least + left_on_card - cache_on_card, cache: cache_on_card }),
            host: Pool { own: least + for_marks + left - expert_cache.memory, cache: expert_cache.memory },
            trunk: TrunkRoom {
                card: card_room,
                memory: trunk_memory,
                lendable: trunk_memory.saturating_sub(footprint.least_trunk()),
            },
        };
        let plan = Self {
            budget,
            floor,
            context: working.context,
            chunk_rows: match options.prefill_chunk {
                Some(_) => working.chunk_rows,
                None => pools.chunk_rows(working.context, drafters.fixed),
            },
            widest_draft: working.widest_draft,
            // What is set aside counts as working memory only where the cache has no use for it.
            working: taken - state_memory + set_aside.min(left - expert_cache.memory),
            state_memory,
            trunk,
            expert_cache,
            all_experts: footprint.experts(),
            card: card.zip(on_card).map(|(card, requests)| CardPlan {
                working: card.working + requests.set_aside.min(left_on_card - cache_on_card),
                ..card
            }),
        };
        Ok((plan, pools))
    }
}

/// A thirty-second of the budget, or an eighth of a small one.
fn request_memory(budget: u64) -> u64 {
    (budget / 32).clamp((budget / 8).min(256 << 20), 1 << 30)
}

fn what_to_lower(options: &Options) -> String {
    let given = [
        ("--context", options.context.is_some()),
        ("--prefill-chunk", options.prefill_chunk.is_some()),
        ("--draft-width", options.draft_width.is_some()),
        ("--expert-cache", options.expert_cache > Some(0)),
        ("--state-memory", options.state_memory > Some(0)),
    ];
    given.iter().filter(|(_, given)| *given).map(|(flag, _)| format!(", or lower {flag}")).collect()
}

fn too_little(floor: u64, budget: u64, options: &Options) -> EngineError {
    let (needed, has, lower) = (floor.div_ceil(1 << 20), Size(budget), what_to_lower(options));
    EngineError::Setup(format!(
        "this model needs at least {} of memory, and the budget is {has}; give it --memory {needed}M{lower}",
        Size(floor)
    ))
}

impl fmt::Display for Plan {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Residency { on_card, resident, streamed, ring, .. } = self.trunk;
        if let Some(card) = &self.card {
            let [budget, trunk, cache, working] =
                [card.budget, on_card, self.expert_cache.card, card.working].map(Size);
            write!(formatter, "GPU memory {budget}: trunk {trunk}, expert cache {cache}, working {working}; ")?;
        }
        write!(formatter, "memory {}: trunk {} resident", Size(self.budget), Size(resident))?;
        if streamed > 0 {
            write!(formatter, " and {} streamed through {}", Size(streamed), Size(ring))?;
        }
        let [cache, experts, working] = [self.expert_cache.memory, self.all_experts, self.working].map(Size);
        let saved = Size(self.state_memory);
        write!(
            formatter,
            ", expert cache {cache} of {experts}, saved prefixes {saved}, working {working}; context {} tokens",
            self.context
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    #[test]
    fn k3_fits_every_budget_from_its_floor_up_and_wastes_none() {
        let demands = Demands::imagine(&deltafin_verifier::k3_config().unwrap(), &Options::default()).unwrap();
        let (trunk, experts) = (demands.footprint.trunk(), demands.footprint.expert_bytes * 92 * 896);
        assert!(trunk.abs_diff(111_160_730_624) < 50_000_000 && experts == 1_446_456_066_048);
        let asked =
            Options { context: Some(100_000), expert_cache: Some(GIB), state_memory: Some(GIB), ..Options::default() };
        for options in [Options::default(), asked, Options { prefill_chunk: Some(8192), ..Options::default() }] {
            let floor = Plan::new(&demands, 999 * GIB, &options).unwrap().floor;
            let refusal = Plan::new(&demands, floor - 1, &options).unwrap_err().to_string();
            assert!(refusal.contains(&format!("--memory {}M", floor.div_ceil(1 << 20))), "{refusal}");
            assert_eq!(refusal.contains("lower --context"), options.context.is_some());
            for budget in (0..400).map(|step| floor + step * step * 1_234_567) {
                let plan = Plan::new(&demands, budget, &options).unwrap();
                let used =
                    plan.working + plan.state_memory + plan.trunk.resident + plan.trunk.ring + plan.expert_cache.memory;
                assert!(used == budget || used < budget && plan.trunk.streamed == 0 && options.expert_cache.is_some());
                let for_cache = options.expert_cache.unwrap_or(budget / 5 + plan.context as u64 * 55_296);
                let for_cache = for_cache + options.prefill_chunk.map_or(0, |rows| rows as u64 * 1_000_000);
                assert!(plan.trunk.streamed == 0 || plan.expert_cache.memory <= for_cache, "the trunk comes first");
            }
        }
        assert!(Plan::new(&demands, 999 * GIB, &Options::default()).unwrap().trunk.resident < 86_000_000_000);
        assert!(Plan::new(&demands, 7 * GIB, &Options::default()).is_ok());
        let too_long = Options { context: Some(1 << 21), ..Options::default() };
        assert!(Plan::new(&demands, 999 * GIB, &too_long).unwrap_err().to_string().contains("limit of 1048576"));
    }

    #[test]
    fn a_long_prompt_of_k3_is_one_pass_on_any_device_and_an_unused_context_is_cache() {
        let mut demands = Demands::imagine(&deltafin_verifier::k3_config().unwrap(), &Options::default()).unwrap();
        // DSpark's taps and rows.
        demands.drafters.per_row = 5 * 4 * 7168;
        demands.drafters.per_token = 5 * 4 * 576;
        for card in [None, Some(7 * GIB), Some(11 * GIB), Some(22 * GIB), Some(76 * GIB)] {
            let demands = Demands { card, ..demands.clone() };
            let floor = Plan::new(&demands, 999 * GIB, &Options::default()).unwrap().floor;
            for (spare, rows) in [(32_000_000_000, 20_000), (64_000_000_000, 65_536)] {
                let plan = Plan::new(&demands, floor + spare, &Options::default()).unwrap();
                // The smallest card has no room for so long a context.
                assert!(plan.chunk_rows >= if card == Some(7 * GIB) { 20_000 } else { rows }, "{card:?}: {plan:?}");
            }
        }
        let cache = |context| {
            let options = Options { context: Some(context), ..Options::default() };
            Plan::new(&demands, 128 * GIB, &options).unwrap().expert_cache
        };
        assert_eq!(cache(2048), cache(65_536));
    }

    #[test]
    fn a_card_that_shares_the_hosts_memory_shares_its_budget() {
        let demands = Demands::imagine(&deltafin_verifier::k3_config().unwrap(), &Options::default()).unwrap();
        for (budget, card) in [(20 * GIB, 19 * GIB), (110 * GIB, 108 * GIB), (110 * GIB, 30 * GIB)] {
            let demands = Demands { card: Some(card), is_one_pool: true, takes_requests: true, ..demands.clone() };
            let plan = Plan::new(&demands, budget, &Options::default()).unwrap();
            let on_card = plan.card.unwrap().budget;
            assert!(plan.budget + on_card == budget && (card / 2..=card).contains(&on_card));
            assert!(budget < 110 * GIB || plan.trunk.streamed == 0);
        }
    }

    #[test]
    fn all_weights_stay_within_a_macs_limit_and_a_pass_within_the_largest_buffer() {
        let options = Options { context: Some(300_000), ..Options::default() };
        let mut demands = Demands::imagine(&deltafin_verifier::k3_config().unwrap(), &options).unwrap();
        for (limit, card) in
            [(50 * GIB, 50 * GIB), (107 * GIB, 107 * GIB), (107 * GIB, 40 * GIB), (400 * GIB, 400 * GIB)]
        {
            demands.run_on_a_mac(limit);
            demands.card = Some(card);
            demands.largest_buffer = Some(2 * GIB);
            let plan = Plan::new(&demands, limit / 9 * 10, &options).unwrap();
            let on_host =
                plan.trunk.resident + plan.trunk.ring + plan.expert_cache.memory + demands.footprint.in_flight;
            assert!(plan.card.unwrap().budget + on_host <= limit);
            assert!(
                plan.chunk_rows < 145_000 && (limit < 400 * GIB || plan.chunk_rows > 135_000),
                "{}",
                plan.chunk_rows
            );
        }
    }

    #[test]
    fn k3_fits_every_card_from_8_gb_up_and_its_whole_trunk_fits_96() {
        let demands = Demands::imagine(&deltafin_verifier::k3_config().unwrap(), &Options::default()).unwrap();
        let plan = |card, memory, options: &Options| {
            Plan::new(&Demands { card: Some(card), ..demands.clone() }, memory, options)
        };
        let asked = Options { expert_cache: Some(2 * GIB), state_memory: Some(GIB), ..Options::default() };
        let long_chunks = Options { prefill_chunk: Some(3000), ..asked.clone() };
        for options in [Options::default(), asked, long_chunks] {
            let floor = plan(99 * GIB, 99 * GIB, &options).unwrap().card.unwrap().floor;
            assert!(floor < 5 * GIB || options.prefill_chunk.is_some());
            let refusal = plan(floor - 1, 99 * GIB, &options).unwrap_err().to_string();
            assert!(refusal.contains(&format!("--gpu-memory {}M", floor.div_ceil(1 << 20))), "{refusal}");
            for (card, memory) in (0..400).map(|step| (floor + step * step * 1_234_567, (12 + step * 37 % 150) * GIB)) {
                let Plan { working, state_memory, trunk, expert_cache, card: on_card, .. } =
                    plan(card, memory, &options).unwrap();
                assert!(on_card.unwrap().working + trunk.on_card + expert_cache.card <= card);
                assert!(working + state_memory + trunk.resident + trunk.ring + expert_cache.memory <= memory);
                assert!(expert_cache.card < 20 * GIB || trunk.resident + trunk.streamed == 0, "the trunk comes first");
                assert!(options.expert_cache.is_none_or(|asked| expert_cache.total() == asked));
            }
        }
        let small = plan(7 * GIB, 64 * GIB, &Options::default()).unwrap();
        assert!(small.context > 32_768 && small.state_memory > 3 * GIB);
        let large = plan(90 * GIB, 64 * GIB, &Options::default()).unwrap();
        assert_eq!((large.trunk.resident, large.trunk.streamed, large.context), (0, 0, 65_536));
    }
}
