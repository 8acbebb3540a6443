//! The flags that `serve` and `batch` share: how requests are read, and how many run at once.

use std::num::NonZeroUsize;

use clap::builder::{NonEmptyStringValueParser, RangedU64ValueParser};
use deltafin_engine::{Engine, Extras, Options};
use deltafin_server::{Decoding, Settings};
use deltafin_text::Effort;

use crate::model::ModelArgs;
use crate::{Result, sampling, size};

const MAX_PARALLEL: u64 = 1024;

#[derive(clap::Args)]
pub struct RequestArgs {
    /// The most requests that share the model's passes [default: as many as there is memory for, up to 256]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_PARALLEL))]
    parallel: Option<usize>,
    /// The most tokens in one answer, and the limit of a request that sets none
    #[arg(long, value_name = "N", default_value_t = Settings::default().max_tokens)]
    max_tokens: usize,
    /// The model's name in the API [default: its own]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    served_model_name: Option<String>,
    /// For chats that name no effort: none, minimal, low, medium, high, xhigh or max
    #[arg(long, value_name = "E", default_value_t)]
    reasoning_effort: Effort,
    /// Close a reply's reasoning after this many tokens, so that it answers. A request may ask for fewer
    #[arg(long, value_name = "N")]
    reasoning_budget: Option<usize>,
    /// Honour requests' temperature, top_p, top_k, min_p, seed and n. Without this, output is greedy
    #[arg(long)]
    sampling: bool,
    /// The temperature of a request that names none, from 0 to 2
    #[arg(long, value_name = "T", requires = "sampling", value_parser = sampling::temperature)]
    #[arg(default_value_t = Decoding::default().temperature)]
    temperature: f32,
    /// The top_p of a request that names none, from 0 to 1
    #[arg(long, value_name = "P", requires = "sampling", value_parser = sampling::share)]
    #[arg(default_value_t = Decoding::default().top_p)]
    top_p: f32,
    /// Drop this request field, key of a message or type of a part instead of refusing it; may be repeated
    #[arg(long, value_name = "NAME")]
    ignore_field: Vec<String>,
    /// The most replies that are remembered, to answer identical requests without the model; 0 remembers none
    #[arg(long, value_name = "N", default_value_t = 4096)]
    response_memo_entries: u64,
    /// The most memory for those replies; 0 remembers none
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = size::parse)]
    response_memo_bytes: u64,
}

impl RequestArgs {
    pub fn open(&self, model: &ModelArgs) -> Result<Engine> {
        let options = Options {
            response_memo_entries: self.response_memo_entries,
            response_memo_bytes: self.response_memo_bytes,
            ..model.options()
        };
        let mut engine = model.open(&options, Extras::default().taking_requests())?;
        if let Some(parallel) = self.parallel.and_then(NonZeroUsize::new) {
            engine.set_parallel(parallel);
        }
        tracing::info!("requests at once: up to {}", engine.parallel());
        Ok(engine)
    }

    pub fn decoding(&self) -> Decoding {
        let mut decoding = Decoding::default();
        decoding.samples = self.sampling;
        decoding.temperature = self.temperature;
        decoding.top_p = self.top_p;
        decoding.reasoning_budget = self.reasoning_budget;
        decoding
    }

    pub fn settings(&self) -> Settings {
        Settings {
            model_name: self.served_model_name.clone(),
            max_tokens: self.max_tokens,
            reasoning_effort: self.reasoning_effort,
            ignored_fields: self.ignore_field.clone(),
            ..Settings::default()
        }
    }
}
