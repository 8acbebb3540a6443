//! The memory that requests take as they use it: what it costs, and where it can be borrowed.

use std::iter::Sum;
use std::ops::Add;

use deltafin_kv::LayerShape;
use deltafin_verifier::TowerShape;

use super::working::{CHUNK_ROWS, recurrent_bytes};
use crate::Demands;

const MOST_PARALLEL: u64 = 256;
/// The request that the default parallelism is sized for: its tokens, its rows in a pass, and its recurrent states
/// with those at its landmarks.
const USUAL_REQUEST: (u64, usize, u64) = (1024, 64, 3);

/// In bytes.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// One copy of a sequence's recurrent state.
    pub recurrent: u64,
    pub per_token: u64,
    /// A prompt's row, all through its pass; and further, while an operation has its tile.
    pub carried: u64,
    pub scratch: u64,
    /// What an offloaded row takes on the card while the experts run.
    pub routed: u64,
    /// All of a verify block's row, with its records and logits.
    pub verify_row: u64,
    tower: Option<TowerShape>,
}

impl Sizes {
    pub fn new(demands: &Demands) -> Self {
        let Demands { shape, row_bytes, drafters, card, .. } = demands;
        let total = |bytes: fn(LayerShape) -> u64| shape.layers.iter().copied().map(bytes).sum::<u64>();
        let carried = row_bytes.carried + drafters.per_row;
        // A card keeps attention's sums apart from their means.
        let scratch = shape.bytes_per_row - row_bytes.carried + card.map_or(0, |_| shape.bytes_per_row / 3);
        Self {
            recurrent: recurrent_bytes(demands),
            per_token: total(LayerShape::bytes_per_token) + drafters.per_token,
            carried,
            scratch,
            routed: row_bytes.routed,
            verify_row: carried + scratch + total(LayerShape::bytes_per_undecided_row) + 8 * shape.vocab as u64,
            tower: demands.tower,
        }
    }
}

/// What some requests hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// State and verify blocks, which are on the card if there is one.
    pub bytes: u64,
    /// Images' pixels, which never are.
    pub host_bytes: u64,
    /// Of prompts, beside that state and in the host's memory.
    pub rows: usize,
    pub offloaded_rows: usize,
    pub prompts: usize,
}

impl Usage {
    pub fn bytes(bytes: u64) -> Self {
        Self { bytes, ..Self::default() }
    }

    pub fn prompt(rows: usize, offloads: bool) -> Self {
        let offloaded_rows = if offloads { rows } else { 0 };
        Self { rows: rows - offloaded_rows, offloaded_rows, prompts: 1, ..Self::default() }
    }
}

impl Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            bytes: self.bytes + other.bytes,
            host_bytes: self.host_bytes + other.host_bytes,
            rows: self.rows + other.rows,
            offloaded_rows: self.offloaded_rows + other.offloaded_rows,
            prompts: self.prompts + other.prompts,
        }
    }
}

impl Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), Add::add)
    }
}

/// Requests take memory that has no other use first, and then the expert cache's.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pool {
    pub own: u64,
    pub cache: u64,
}

/// The trunk's memory, which is lent last: rereading some of the trunk costs far less than a second pass.
#[derive(Clone, Copy, Debug)]
pub struct TrunkRoom {
    pub card: u64,
    pub memory: u64,
    pub lendable: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Pools {
    pub sizes: Sizes,
    /// The most rows that an operation takes at once.
    pub tile_rows: usize,
    /// The most rows of prompts in one pass, whose inputs to the experts are one buffer.
    pub most_rows: usize,
    /// For their bodies, and what is made of them before and while they wait.
    pub for_requests: u64,
    pub card: Option<Pool>,
    pub host: Pool,
    pub trunk: TrunkRoom,
}

impl Pools {
    /// On the card, and in the host's memory.
    pub fn need(&self, Usage { bytes, host_bytes, rows, offloaded_rows, prompts }: Usage) -> [u64; 2] {
        let Sizes { carried, scratch, routed, .. } = self.sizes;
        let tile = self.tile_rows.min(rows + offloaded_rows) as u64;
        let copied = if prompts > 1 || offloaded_rows > 0 { carried } else { 0 };
        let for_experts = offloaded_rows as u64 * routed + tile * scratch / 3;
        let on_device = bytes + rows as u64 * carried + for_experts.max(tile * (scratch + copied));
        match self.card {
            Some(_) => [on_device, host_bytes + offloaded_rows as u64 * carried],
            None => [0, host_bytes + on_device],
        }
    }

    /// What an image of so many tokens and bytes of `pixels` takes, beyond the `rows` of its pass. Those hold only their
    /// embeddings meanwhile, and on a card they may hold nothing.
    pub fn viewing(&self, tokens: usize, pixels: u64, rows: usize) -> Usage {
        let tower = self.sizes.tower.map_or(0, |tower| tower.bytes(tokens));
        match self.card {
            Some(_) => Usage { host_bytes: pixels, ..Usage::bytes(tower) },
            None => Usage::bytes((tower + pixels).saturating_sub(rows as u64 * self.sizes.carried / 4 * 3)),
        }
    }

    fn fits_with(&self, usage: Usage, trunk: u64) -> bool {
        let [on_card, on_host] = self.need(usage);
        usage.rows + usage.offloaded_rows <= self.most_rows
            && on_card <= self.card.map_or(0, |card| card.own + card.cache)
            && on_host <= self.host.own + self.host.cache + trunk
    }

    pub fn fits(&self, usage: Usage) -> bool {
        self.fits_with(usage, self.trunk.lendable)
    }

    pub fn borrows_trunk(&self, usage: Usage) -> bool {
        self.trunk.lendable > 0 && self.need(usage)[1] > self.host.own + self.host.cache
    }

    /// For `more` that is not worth starting to stream the trunk for.
    pub fn fits_easily(&self, needed: Usage, more: Usage) -> bool {
        if self.fits_with(needed, 0) { self.fits_with(needed + more, 0) } else { self.fits(needed + more) }
    }

    /// The most rows of a prompt, up to `wanted`, that fit beside `others(rows)`, and whether they must be offloaded.
    pub fn fitting_rows(&self, wanted: usize, others: impl Fn(usize) -> Usage) -> (usize, bool) {
        let most = |offloads| largest(wanted, |rows| self.fits(others(rows) + Usage::prompt(rows, offloads)));
        let in_place = most(false);
        let offloaded = if self.card.is_some() && in_place < wanted { most(true) } else { 0 };
        (in_place.max(offloaded), offloaded > in_place)
    }

    /// The most rows of a prompt that has the model to itself, and two landmarks.
    pub fn chunk_rows(&self, context: usize, drafters: u64) -> usize {
        let state =
            |rows: usize| Usage::bytes(drafters + 3 * self.sizes.recurrent + rows as u64 * self.sizes.per_token);
        self.fitting_rows(context, state).0.max(CHUNK_ROWS.0.min(context))
    }

    /// One usual request, while its prompt is read.
    pub fn usual_request(&self) -> Usage {
        let (tokens, rows, states) = USUAL_REQUEST;
        Usage::bytes(states * self.sizes.recurrent + tokens * self.sizes.per_token) + Usage::prompt(rows, false)
    }

    /// How many usual requests fit. Each saves far more reads than the trunk that it may push out.
    pub fn parallel(&self) -> usize {
        let usual = self.usual_request();
        largest(MOST_PARALLEL as usize, |count| self.fits(std::iter::repeat_n(usual, count).sum())).max(1)
    }
}

/// The largest number up to `most` for which something holds that stops holding at some point; else zero.
pub fn largest(most: usize, holds: impl Fn(usize) -> bool) -> usize {
    let mut low = 0;
    let mut high = most;
    if holds(most) {
        return most;
    }
    while low + 1 < high {
        let middle = low.midpoint(high);
        if holds(middle) { low = middle } else { high = middle }
    }
    low
}
