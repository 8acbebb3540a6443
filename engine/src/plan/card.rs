//! Dividing a card's memory: state and buffers, the drafters, the trunk, and then experts.

use deltafin_kernels::cuda;
use deltafin_storage::Size;

use super::working::{Spare, Working, recurrent_bytes};
use crate::{Demands, EngineError, Options, Result};

/// For the small tensors that are widened.
const SLACK: u64 = 32 << 20;
/// The fewest and the most. Of a chat's landmarks two matter most, and few chats have more than four.
const MARKS: (u64, u64) = (2, 4);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CardPlan {
    pub budget: u64,
    pub floor: u64,
    /// Buffers, one short request's state and any drafters.
    pub working: u64,
    pub holds_drafters: bool,
    /// How many prefixes a prompt's pass may hand out.
    pub marks: usize,
}

/// What a card's plan means for the requests.
#[derive(Clone, Copy)]
pub(super) struct ForRequests {
    pub working: Working,
    /// The part of [`CardPlan::working`] that is theirs, and what is kept from the trunk for them beyond it.
    pub least: u64,
    pub set_aside: u64,
}

/// What a further card needs besides its experts: the operations' own, and the rows of a tile's choices.
pub fn helper_bytes(Demands { footprint, row_bytes, .. }: &Demands) -> u64 {
    let choices = (super::MOST_TILE_ROWS * footprint.experts_per_row) as u64;
    SLACK + cuda::scratch_bytes(footprint.experts(), 16 * footprint.slot) + choices * row_bytes.routed
}

impl CardPlan {
    pub(super) fn new(demands: &Demands, budget: u64, host: u64, options: &Options) -> Result<(Self, ForRequests)> {
        let Demands { footprint, drafters, .. } = demands;
        let largest = footprint.least_trunk().max(footprint.slot).max(drafters.weights / 4);
        let weights = footprint.trunk() + footprint.experts() + drafters.weights;
        let recurrent = recurrent_bytes(demands);
        let reserve = SLACK + cuda::scratch_bytes(weights, largest) + MARKS.0 * recurrent;
        let sized = |spare| Working::new(demands, budget.saturating_add(host), spare, options);
        let floor = reserve + sized(Spare::default()).bytes;
        let spare = budget.checked_sub(floor).ok_or_else(|| {
            EngineError::Setup(format!(
                "this model needs at least {} of GPU memory, and may use {}; give it --gpu-memory {}M{}, or use --device cpu",
                Size(floor),
                Size(budget),
                floor.div_ceil(1 << 20),
                super::what_to_lower(&Options { expert_cache: None, state_memory: None, ..options.clone() })
            ))
        })?;

        // The context comes first. Chunks and marks give way to a trunk that would then fit whole.
        let context = spare / 4 * 3;
        let rest = budget - reserve - sized(Spare { context, ..Spare::default() }).bytes;
        let left = rest.checked_sub(footprint.staying.iter().sum::<u64>() + drafters.weights).unwrap_or(rest);
        let more_marks = (left / 4 / recurrent.max(1)).min(MARKS.1 - MARKS.0);
        let working = sized(Spare { context, chunk: (left / 4).min(budget / 10) });
        let bytes = reserve + working.bytes + more_marks * recurrent;
        let holds_drafters = drafters.weights <= (budget - bytes) / 2;
        let least = Working::least(demands, options).bytes.min(working.bytes);
        let plan = Self {
            budget,
            floor,
            working: reserve + least + if holds_drafters { drafters.weights } else { 0 },
            holds_drafters,
            marks: (MARKS.0 + more_marks) as usize,
        };
        Ok((plan, ForRequests { working, least: least + MARKS.0 * recurrent, set_aside: bytes - reserve - least }))
    }
}
