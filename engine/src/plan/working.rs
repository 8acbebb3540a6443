//! The memory of one sequence and one pass, which is on the card if there is one.

use deltafin_kv::{LayerShape, Prefixes};

use super::pools::Sizes;
use crate::{Demands, Options};

/// Unless one is asked for, the context is as long as a tenth of the memory allows, within these bounds.
const CONTEXT: (usize, usize) = (2048, 65_536);
/// The same for the rows that are set aside for prompts. A longer one borrows more.
pub const CHUNK_ROWS: (usize, usize) = (512, 8192);
/// The most drafts in a pass, unless a width is asked for: as many as fit in a prompt pass's memory, within these bounds.
const WIDEST_DRAFT: (usize, usize) = (15, 255);

/// The bytes that the context and a chunk may take beyond their least.
#[derive(Clone, Copy, Default)]
pub struct Spare {
    pub context: u64,
    pub chunk: u64,
}

#[derive(Clone, Copy)]
pub struct Working {
    pub context: usize,
    pub chunk_rows: usize,
    pub widest_draft: usize,
    /// Of all, and of the sequence alone.
    pub bytes: u64,
    pub sequence: u64,
}

impl Working {
    /// What one short request needs. All else that is set aside is the expert cache's until it is used.
    pub fn least(demands: &Demands, options: &Options) -> Self {
        let options = Options {
            context: options.context.map(|context| context.min(CONTEXT.0)),
            prefill_chunk: options.prefill_chunk.map(|rows| rows.min(CHUNK_ROWS.0)),
            ..options.clone()
        };
        Self::new(demands, 0, Spare::default(), &options)
    }

    pub fn new(demands: &Demands, budget: u64, spare: Spare, options: &Options) -> Self {
        let Demands { shape, drafters, .. } = demands;
        let sizes = Sizes::new(demands);
        let Sizes { recurrent: fixed_state, per_token, verify_row, .. } = sizes;
        let per_row = sizes.carried + sizes.scratch;
        let within = |(least, most): (usize, usize), each: u64, spare: u64| {
            let fitting = (budget / 10 / each.max(1)).min(least as u64 + spare / each.max(1));
            (fitting as usize).clamp(least, most)
        };
        let context = options.context.unwrap_or(within(CONTEXT, per_token, spare.context).min(shape.max_context));
        let chunk_rows = match options.prefill_chunk {
            // Not cut to a context that is still to grow, or the floor would be too low.
            Some(rows) => rows.min(options.context.unwrap_or(CONTEXT.1.min(shape.max_context))),
            None => within(CHUNK_ROWS, per_row, spare.chunk).min(context),
        };
        // A prompt pass builds the next KDA state beside the last; a verify pass holds records and logits instead.
        let prompt_pass = fixed_state + chunk_rows as u64 * per_row;
        let widest_draft =
            ((prompt_pass / verify_row) as usize).saturating_sub(1).clamp(WIDEST_DRAFT.0, WIDEST_DRAFT.1);
        let verify_pass = (options.draft_width.unwrap_or(widest_draft) + 1) as u64 * verify_row;
        let sequence = fixed_state + context as u64 * per_token;
        Self {
            context,
            chunk_rows,
            widest_draft,
            bytes: drafters.fixed + sequence + prompt_pass.max(verify_pass),
            sequence,
        }
    }
}

pub fn recurrent_bytes(demands: &Demands) -> u64 {
    demands.shape.layers.iter().copied().map(LayerShape::fixed_bytes).sum()
}

/// The memory for saved prefixes, or for those on their way to the disk if that is more.
pub fn saved_bytes(demands: &Demands, state_memory: u64, options: &Options) -> u64 {
    let on_their_way = Prefixes::in_flight(&demands.shape.layers, state_memory, options.state_disk != Some(0));
    state_memory.max(on_their_way as u64 * recurrent_bytes(demands))
}
