//! The memory that weights take.

use std::fmt;

#[derive(Clone, Debug, Default)]
pub struct Footprint {
    /// The trunk's groups, in the order of their use.
    pub groups: Vec<u64>,
    /// The same when they stay in memory, where they may be packed.
    pub staying: Vec<u64>,
    /// The embedding table on disk, if it is read by row.
    pub table: u64,
    /// The most that is on its way from the drives to the kernels, outside the cache and the ring.
    pub in_flight: u64,
    pub expert_layers: usize,
    pub experts_per_layer: usize,
    pub experts_per_row: usize,
    /// Of one expert, in memory and on disk.
    pub slot: u64,
    pub expert_bytes: u64,
    /// The weights of the trunk, and of one expert.
    pub trunk_weights: u64,
    pub expert_weights: u64,
}

impl Footprint {
    /// A cache's room is rounded down to whole slots.
    pub fn fits_all_experts(&self, cache: u64) -> bool {
        cache + self.slot > self.experts()
    }

    pub fn trunk(&self) -> u64 {
        self.groups.iter().sum()
    }

    /// Every expert at once.
    pub fn experts(&self) -> u64 {
        (self.expert_layers * self.experts_per_layer) as u64 * self.slot
    }

    /// The least memory that the trunk can be streamed through.
    pub fn least_trunk(&self) -> u64 {
        self.groups.iter().copied().max().unwrap_or(0)
    }
}

/// Bytes, for people.
pub struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let power = (self.0.max(1).ilog2() / 10).clamp(1, 4);
        write!(
            formatter,
            "{:.1} {}iB",
            self.0 as f64 / (1u64 << (10 * power)) as f64,
            ["K", "M", "G", "T"][power as usize - 1]
        )
    }
}
