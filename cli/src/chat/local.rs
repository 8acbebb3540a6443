//! A model that the chat has loaded itself.

use deltafin_engine::{Engine, Extras, Listener, Options, Request, Sampling};
use deltafin_text::Chat;
use serde_json::Value;

use super::speaker::Speaker;
use crate::Result;
use crate::model::ModelArgs;

pub struct Local(Engine);

impl Local {
    pub fn open(model: &ModelArgs, options: Options) -> Result<Self> {
        // So that /retry writes nothing twice.
        let options = Options { response_memo_entries: 16, response_memo_bytes: 16 << 20, ..options };
        model.open(&options, Extras::default()).map(Self)
    }
}

impl Speaker for Local {
    fn reply(&mut self, body: &Value, listener: &mut dyn Listener) -> Result<String> {
        let (served, chat) = (self.0.served(), Chat::from_json(&body.to_string())?);
        let (prompt, outline) = served.codec.render_with_outline(&chat, served.token_limit())?;
        let mut request =
            Request::new(prompt, body["max_tokens"].as_u64().map_or(served.context, |most| most as usize));
        request.guide = served.codec.guide(&chat)?;
        let mut admitted = served.admit(request)?.with_images(outline.images())?.without_calls().ending_loops();
        let share = |name: &str| body[name].as_f64().map(|share| share as f32);
        let drawing =
            || Some(Sampling::new(share("temperature")?, body["seed"].as_u64()?)?.with_top_p(share("top_p")?));
        if let Some(sampling) = drawing() {
            admitted = admitted.sampled(sampling);
        }
        Ok(self.0.generate(&admitted, listener)?.finish.name().into())
    }
}
