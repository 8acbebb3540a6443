//! `deltafin tokenize`: the ids that the model would be given.

use std::collections::HashMap;
use std::io;

use deltafin_text::{Chat, Codec, Effort, Specials};
use serde_json::json;
use serde_json::value::RawValue;

use crate::model::Location;
use crate::{Result, console, input};

const EXPECTED: &str = r#"stdin must hold either {"prompt": TEXT} or a chat request with "messages""#;

#[derive(clap::Args)]
pub struct Args {
    /// For a chat that names no effort: none, minimal, low, medium, high, xhigh or max
    #[arg(long, value_name = "E", default_value_t)]
    reasoning_effort: Effort,
    #[command(flatten)]
    location: Location,
}

pub fn tokenize(args: &Args) -> Result<()> {
    let codec = Codec::open(args.location.find()?.meta())?;
    let request = input::read_text(io::stdin().lock(), "stdin")?;
    let tokens = encode(&codec, &request, args.reasoning_effort)?;
    console::print(&format!("{}\n", json!({"tokens": tokens})))?;
    Ok(())
}

fn encode(codec: &Codec, request: &str, effort: Effort) -> Result<Vec<u32>> {
    let fields: HashMap<String, Option<&RawValue>> =
        serde_json::from_str(request).map_err(|error| format!("{EXPECTED}: {error}"))?;
    let field = |name| fields.get(name).copied().flatten();
    match (field("prompt"), field("messages")) {
        (Some(prompt), None) => {
            let text: String =
                serde_json::from_str(prompt.get()).map_err(|_| "`prompt` must be a string of valid Unicode")?;
            Ok(codec.tokenizer().encode(&text, Specials::Allowed)?)
        }
        (None, Some(_)) => {
            let mut chat = Chat::from_json(request)?;
            chat.set_default_effort(effort);
            Ok(codec.render_with_outline(&chat, usize::MAX)?.0.ids)
        }
        _ => Err(EXPECTED.into()),
    }
}
