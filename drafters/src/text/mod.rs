//! Drafting with a small language model that has a tokenizer of its own. The two models meet only in bytes.

mod healing;
mod spelling;
mod transcript;

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Instant;

use deltafin_kernels::{Device, Sampling};
use deltafin_kv::{Keep, LayerShape, Sequence};
use deltafin_storage::Store;
use deltafin_text::{Codec, Tokenizer};
use deltafin_verifier::{Blueprint, Model, Watch};

use crate::{Ask, Draft, DraftError, Drafter, Needs, Result};
use healing::Healer;
use spelling::{Speller, Written};
use transcript::Transcript;

/// The most of its own tokens that it looks back at: Qwen's cache takes 229 KB for each.
const WINDOW: usize = 2048;
/// The most of its own tokens that it writes in a round.
const MAX_STEPS: usize = 256;
/// Rows in a pass that catches up.
const CHUNK_ROWS: usize = 256;
/// A pass of more rows than this is catching up, and its time goes by its rows.
const STEP_ROWS: usize = 16;

/// A draft model whose weights are still on disk.
pub struct TextBlueprint {
    model: Blueprint,
    tokenizer: Tokenizer,
}

impl TextBlueprint {
    pub fn open(folder: &Path) -> Result<Self> {
        let (model, tokenizer) = (Blueprint::open(&Store::alone(folder)?, false)?, Tokenizer::open_verbatim(folder)?);
        let shape = model.shape();
        let problem =
            if shape.layers.iter().any(|layer| layer.fixed_bytes() > 0) || model.weights.footprint.experts() > 0 {
                "only a dense decoder, such as Qwen3 or Llama, can draft text"
            } else if tokenizer.vocab_size() > shape.vocab {
                "its tokenizer has more ids than config.json's `vocab_size`; use files of one model"
            } else if shape.max_context < 8 * STEP_ROWS {
                "config.json's `max_position_embeddings` is too small to draft with"
            } else {
                return Ok(Self { model, tokenizer });
            };
        Err(DraftError::Unusable(format!("{}: {problem}", folder.display())))
    }

    pub fn needs(&self) -> Needs {
        let shape = self.model.shape();
        let cache =
            (WINDOW + MAX_STEPS) as u64 * shape.layers.iter().copied().map(LayerShape::bytes_per_token).sum::<u64>();
        Needs {
            weights: self.model.weights.footprint.trunk(),
            fixed: cache + CHUNK_ROWS as u64 * shape.bytes_per_row,
            ..Needs::default()
        }
    }

    /// `target` is the text side of the model that it drafts for.
    pub fn load(self, device: Arc<dyn Device>, on_card: bool, target: Codec) -> Result<TextDrafter> {
        let model = self.model.load_whole(device, on_card)?;
        let max_steps = MAX_STEPS.min(model.shape().max_context / 4);
        let window = WINDOW.min(model.shape().max_context - max_steps);
        let mut drafter = TextDrafter {
            transcript: Transcript::new(window),
            sequence: model.new_sequence()?,
            vocab: model.shape().vocab,
            model: Arc::new(Mutex::new(model)),
            window,
            max_steps,
            healer: Arc::new(Healer::new(&self.tokenizer)),
            tokenizer: Arc::new(self.tokenizer),
            speller: Arc::new(Speller::new(target)),
            sampling: None,
            noise_ids: Arc::default(),
            step_seconds: f64::NAN,
            row_seconds: f64::NAN,
            caught_up_in: 0.0,
        };
        // Whether it is worth asking depends on its speed, which has to be known before it is first asked.
        for len in [2 * STEP_ROWS, 2 * STEP_ROWS + 1] {
            drafter.logits_after(&vec![0; len], 1, &mut |_| ControlFlow::Continue(()))?;
        }
        Ok(drafter)
    }
}

pub struct TextDrafter {
    model: Arc<Mutex<Model>>,
    sequence: Sequence,
    vocab: usize,
    window: usize,
    max_steps: usize,
    tokenizer: Arc<Tokenizer>,
    healer: Arc<Healer>,
    speller: Arc<Speller>,
    transcript: Transcript,
    sampling: Option<Sampling>,
    /// For each of its tokens, the model's of the same bytes. Made when first needed.
    noise_ids: Arc<OnceLock<Vec<u32>>>,
    step_seconds: f64,
    row_seconds: f64,
    caught_up_in: f64,
}

impl TextDrafter {
    /// Its next token and the chance of that, if the model's next is at `position`. `None` where the text ends.
    fn choose(&self, logits: &[f32], debt: &[u8], position: usize) -> Result<Option<(u32, f32)>> {
        let Some(sampling) = self.sampling.filter(|_| debt.is_empty()) else {
            return self.healer.choose(&self.tokenizer, logits, debt);
        };
        let ids = self.noise_ids.get_or_init(|| self.speller.equivalents(&self.tokenizer, self.vocab));
        let choice = sampling.guess(logits, position, |id| ids[id as usize]).ok_or(DraftError::NotANumber)?;
        Ok(healing::is_ordinary(&self.tokenizer, choice.0).then_some(choice))
    }

    /// The logits after each of the last `rows` ids. Re-encoding can change earlier ids, so the cache is kept as far as
    /// its ids are equal, whatever the lengths.
    fn logits_after(&mut self, ids: &[u32], rows: usize, watch: Watch) -> Result<Vec<f32>> {
        let shared = transcript::shared_len(self.sequence.tokens(), ids).min(ids.len() - rows);
        self.sequence.truncate(shared);
        let mut model = self.model.lock().unwrap_or_else(PoisonError::into_inner);
        let start = Instant::now();
        let mut logits = Vec::new();
        for chunk in ids[shared..].rchunks(CHUNK_ROWS).rev() {
            let pass = model.pass(&mut self.sequence, chunk, Keep::All, watch)?;
            if self.sequence.tokens().len() + chunk.len() == ids.len() {
                logits = model.logits(&pass, chunk.len() - rows..chunk.len())?;
            }
            model.commit(&mut self.sequence, pass, chunk.len())?;
        }
        let blend = |mean: f64, seconds: f64| if mean.is_nan() { seconds } else { 0.8 * mean + 0.2 * seconds };
        let seconds = start.elapsed().as_secs_f64();
        match ids.len() - shared {
            1 => self.step_seconds = blend(self.step_seconds, seconds),
            read if read > STEP_ROWS => {
                self.row_seconds = blend(self.row_seconds, seconds / read as f64);
                self.caught_up_in += seconds;
            }
            _ => {}
        }
        Ok(logits)
    }
}

impl Drafter for TextDrafter {
    fn fork(&self) -> Option<Box<dyn Drafter>> {
        let mut sequence = self.sequence.clone();
        sequence.truncate(0);
        Some(Box::new(Self {
            model: self.model.clone(),
            sequence,
            tokenizer: self.tokenizer.clone(),
            healer: self.healer.clone(),
            speller: self.speller.clone(),
            transcript: Transcript::new(self.window),
            noise_ids: self.noise_ids.clone(),
            ..*self
        }))
    }

    fn sample_with(&mut self, sampling: Option<Sampling>) {
        self.sampling = sampling;
    }

    fn propose(&mut self, ask: Ask) -> Result<Draft> {
        self.caught_up_in = 0.0;
        self.transcript.follow(ask.history, self.speller.tokenizer(), &self.tokenizer)?;
        // The text may end inside what this model would write as one token, so its last token is chosen again.
        let (mut ids, mut debt) = (self.transcript.ids().to_vec(), self.transcript.incomplete().to_vec());
        let known = ids.clone();
        let vocab = self.vocab;
        let mut written = Written::default();
        if let [_, .., last] = known[..] {
            ids.pop();
            debt.splice(0..0, self.tokenizer.token_bytes(last).iter().copied());
        }
        if ids.is_empty() {
            return Ok(Draft::default());
        }
        // It is mostly chosen as it was, so the same pass also reads it.
        let ahead = self.logits_after(&known, known.len() + 1 - ids.len(), ask.watch)?;
        let (mut logits, mut draft) = (ahead[..vocab].to_vec(), Draft::default());
        for _ in 0..self.max_steps {
            let position = ask.history.len() + draft.tokens.len();
            let Some((id, chance)) = self.choose(&logits, &debt, position)? else { break };
            let bytes = self.tokenizer.token_bytes(id);
            let owed = debt.drain(..debt.len().min(bytes.len())).len();
            written.push(&bytes[owed..], chance);
            ids.push(id);
            draft = self.speller.spell(&written)?;
            let goes_on = draft.tokens.is_empty() || (ask.pays)(&draft.confidence, self.step_seconds);
            if draft.tokens.len() > ask.limit || !goes_on {
                break;
            }
            logits = if ids == known { ahead[vocab..].to_vec() } else { self.logits_after(&ids, 1, ask.watch)? };
        }
        // More text might have made another token of the last one.
        let whole = draft.tokens.len().saturating_sub(1).min(ask.limit);
        draft.tokens.truncate(whole);
        draft.confidence.truncate(whole);
        Ok(draft)
    }

    fn backlog(&self, history: &[u32]) -> f64 {
        match self.transcript.unread(history) {
            0..=STEP_ROWS => 0.0,
            rows => rows as f64 * self.row_seconds,
        }
    }

    fn caught_up_in(&self) -> f64 {
        self.caught_up_in
    }
}
