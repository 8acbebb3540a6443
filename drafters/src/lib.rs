//! Guesses at the next tokens. The model verifies every one, so a wrong guess costs time and nothing else.

mod dspark;
mod lookup;
mod prediction;
mod text;

use deltafin_kernels::{Buffer, Sampling};
use deltafin_kv::Sequence;
use deltafin_verifier::{Model, Watch};

pub use dspark::{DSpark, DSparkBlueprint, Proposal};
pub use lookup::Lookup;
pub use prediction::Prediction;
pub use text::{TextBlueprint, TextDrafter};

#[derive(Debug, thiserror::Error)]
pub enum DraftError {
    #[error(transparent)]
    Model(#[from] deltafin_verifier::ModelError),
    #[error(transparent)]
    Storage(#[from] deltafin_storage::StorageError),
    #[error(transparent)]
    Device(#[from] deltafin_kernels::DeviceError),
    #[error(transparent)]
    Text(#[from] deltafin_text::TextError),
    #[error("{0}")]
    Unusable(String),
    #[error("its logits are not numbers, so its weights or its config.json are damaged")]
    NotANumber,
}

type Result<T> = std::result::Result<T, DraftError>;

/// Tokens that may follow, each with the drafter's estimate that it is right if those before it are.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Draft {
    pub tokens: Vec<u32>,
    pub confidence: Vec<f32>,
}

/// What a draft is wanted for.
pub struct Ask<'a> {
    /// The prompt and all that has been generated. The model has read all but the last token, the anchor.
    pub history: &'a [u32],
    /// The part of the history that is the answer, once any reasoning is over.
    pub answer: Option<&'a [u32]>,
    pub model: &'a Model,
    pub sequence: &'a mut Sequence,
    /// The most tokens that could be verified; at least one.
    pub limit: usize,
    /// For a drafter that pays by the token: whether to go on, at so many seconds a step, if the next step would add
    /// the last of these confidences to the draft.
    pub pays: &'a dyn Fn(&[f32], f64) -> bool,
    pub watch: Watch<'a>,
}

pub trait Drafter: Send {
    /// Another with the same weights, for a request that runs at the same time. Without one, requests take turns.
    fn fork(&self) -> Option<Box<dyn Drafter>> {
        None
    }

    /// A new request starts, with the answer that its client expects. Until the next call, each history continues the one before.
    fn begin(&mut self, _prediction: &[u32]) {}

    /// How the model chooses this request's tokens, if not greedily. It is told after each [`begin`](Self::begin).
    fn sample_with(&mut self, _sampling: Option<Sampling>) {}

    fn propose(&mut self, ask: Ask) -> Result<Draft>;

    /// Seconds that the next proposal would spend on catching up with `history`, besides its usual time.
    fn backlog(&self, _history: &[u32]) -> f64 {
        0.0
    }

    /// The seconds that the last proposal did spend on that.
    fn caught_up_in(&self) -> f64 {
        0.0
    }

    /// The model's layers whose running sums it reads.
    fn taps(&self) -> &[usize] {
        &[]
    }

    /// Its identity, if it keeps rows in a sequence.
    fn rows_owner(&self) -> Option<u64> {
        None
    }

    /// Hears of every pass, once its first `rows` rows have been committed.
    fn observe(&mut self, _model: &Model, _sequence: &mut Sequence, _taps: &[Buffer], _rows: usize) -> Result<()> {
        Ok(())
    }

    /// The same for a pass that it hears of tile by tile. `rows_after` more of its rows are still to come.
    fn observe_tile(
        &mut self,
        model: &Model,
        sequence: &mut Sequence,
        taps: &[Buffer],
        rows: usize,
        _rows_after: usize,
    ) -> Result<()> {
        self.observe(model, sequence, taps, rows)
    }

    /// Writes into the sequence whatever it has put off writing.
    fn settle(&mut self, _model: &Model, _sequence: &mut Sequence) -> Result<()> {
        Ok(())
    }
}

/// The memory that a drafter takes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Needs {
    pub weights: u64,
    pub fixed: u64,
    /// For each position of the model's context.
    pub per_token: u64,
    /// For each row of one of the model's passes.
    pub per_row: u64,
}

impl std::ops::Add for Needs {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            weights: self.weights + other.weights,
            fixed: self.fixed + other.fixed,
            per_token: self.per_token + other.per_token,
            per_row: self.per_row + other.per_row,
        }
    }
}
