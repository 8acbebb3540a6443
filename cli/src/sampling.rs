//! The flags of sampling.

use deltafin_engine::Sampling;
use deltafin_server::Decoding;
use serde_json::{Value, json};

#[derive(clap::Args)]
pub struct SamplingArgs {
    /// Draw tokens at this temperature, from 0 to 2 [default: 0, which takes the best]
    #[arg(long, value_name = "T", value_parser = temperature)]
    temperature: Option<f32>,
    /// Draw only from the best tokens whose probabilities add up to this
    #[arg(long, value_name = "P", requires = "temperature", value_parser = share)]
    #[arg(default_value_t = Decoding::default().top_p)]
    top_p: f32,
    /// The same seed gives the same text [default: a fresh one, which is shown]
    #[arg(long, value_name = "N", requires = "temperature")]
    seed: Option<u64>,
}

impl SamplingArgs {
    pub fn sampling(&self) -> Option<Sampling> {
        Some(Sampling::new(self.drawing()?, self.seed())?.with_top_p(self.top_p))
    }

    fn drawing(&self) -> Option<f32> {
        self.temperature.filter(|&temperature| Sampling::new(temperature, 0).is_some())
    }

    fn seed(&self) -> u64 {
        self.seed.unwrap_or_else(|| {
            let seed = fastrand::u32(..).into();
            tracing::info!("sampling with --seed {seed}");
            seed
        })
    }

    /// The same as the fields of a request.
    pub fn fields(&self) -> Value {
        let seed = self.drawing().map(|_| self.seed());
        self.temperature
            .map_or(json!({}), |temperature| json!({"temperature": temperature, "top_p": self.top_p, "seed": seed}))
    }
}

pub fn temperature(text: &str) -> Result<f32, String> {
    up_to(2.0, text)
}

pub fn share(text: &str) -> Result<f32, String> {
    up_to(1.0, text)
}

fn up_to(most: f32, text: &str) -> Result<f32, String> {
    let number = text.parse().ok().filter(|number| (0.0..=most).contains(number));
    number.ok_or_else(|| format!("must be a number from 0 to {most}"))
}
