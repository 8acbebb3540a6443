//! Taking the memory that requests use from the expert cache, and then from the trunk, and giving it back.

use std::time::{Duration, Instant};

use deltafin_storage::{CacheRoom, Footprint, Residency};
use deltafin_verifier::Model;

use crate::plan::{Pool, Pools, Usage};

/// The cache changes in steps of this share of itself, so that a growing context seldom touches it.
const CACHE_STEPS: u64 = 64;
/// After the trunk could not be read back.
const RETRY_AFTER: Duration = Duration::from_secs(60);

/// About what the bus can carry during a row's shared experts, and the most for all rows.
const UPLOAD_AHEAD: (u64, u64) = (640 << 10, 4 << 30);

/// What a prompt borrows, so that the drives go on while its attention and shared experts run.
pub struct ReadAhead {
    /// About what fast drives read in a row's time.
    bytes_a_row: u64,
    /// Fewer are not worth the cached experts that this costs.
    pub least_rows: usize,
}

impl ReadAhead {
    pub fn new(has_card: bool) -> Self {
        match has_card {
            true => Self { bytes_a_row: 4 << 20, least_rows: 128 },
            false => Self { bytes_a_row: 48 << 20, least_rows: 16 },
        }
    }
}

#[derive(Default)]
pub struct Loans {
    /// From the cache on the card and in memory.
    cache: [u64; 2],
    trunk: u64,
    failed: Option<Instant>,
}

/// What a pool's cache lends for a need, if it lends `lent` now.
fn from_cache(pool: Pool, need: u64, lent: u64) -> u64 {
    let step = pool.cache.div_ceil(CACHE_STEPS).max(1);
    let wanted = need.saturating_sub(pool.own).next_multiple_of(step).min(pool.cache);
    if wanted > 0 && lent == wanted + step { lent } else { wanted }
}

impl Loans {
    pub fn cover(&mut self, usage: Usage, gives_back: bool, pools: &Pools, footprint: &Footprint, model: &mut Model) {
        let [on_card, on_host] = pools.need(usage);
        let read_ahead = ReadAhead::new(pools.card.is_some());
        let rows = Some(usage.rows + usage.offloaded_rows).filter(|&rows| rows >= read_ahead.least_rows);
        let rows = rows.unwrap_or(0) as u64;
        let streams_experts = !footprint.fits_all_experts(pools.card.map_or(0, |card| card.cache));
        let uploads =
            (rows * UPLOAD_AHEAD.0).min(UPLOAD_AHEAD.1).min(footprint.experts_per_layer as u64 * footprint.slot);
        let on_card = on_card + if streams_experts { uploads } else { 0 };
        let card = pools.card.unwrap_or_default();
        let cache = [from_cache(card, on_card, self.cache[0]), from_cache(pools.host, on_host, self.cache[1])];
        let cache = if gives_back { cache } else { [0, 1].map(|side| cache[side].max(self.cache[side])) };
        if cache != self.cache {
            self.cache = cache;
            model.experts.resize(CacheRoom { card: card.cache - cache[0], memory: pools.host.cache - cache[1] });
        }
        model.experts.set_read_ahead(rows * read_ahead.bytes_a_row);

        // Each change restarts the ring, and giving back is a read, so both are done in large steps.
        let need = on_host.saturating_sub(pools.host.own + pools.host.cache).min(pools.trunk.lendable);
        let may_return =
            gives_back && need < self.trunk / 2 && self.failed.is_none_or(|when| when.elapsed() > RETRY_AFTER);
        if need <= self.trunk && !may_return {
            return;
        }
        let loan = (need + need / 8).min(pools.trunk.lendable);
        match model.rearrange_trunk(&Residency::within(footprint, pools.trunk.card, pools.trunk.memory - loan)) {
            Ok(()) => self.trunk = loan,
            Err(error) => {
                tracing::warn!("part of the trunk stays on the drives for now: {error}");
                self.trunk = self.trunk.max(loan);
                self.failed = Some(Instant::now());
            }
        }
    }
}
