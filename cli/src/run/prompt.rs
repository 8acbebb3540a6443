use std::fs::File;
use std::path::PathBuf;

use clap::ArgGroup;
use deltafin_engine::Served;
use deltafin_text::{Chat, Effort, Grammar, Guide, Prompt, Specials};

use crate::{Result, input};

#[derive(clap::Args)]
#[command(group = ArgGroup::new("source").required(true))]
pub struct PromptArgs {
    /// The prompt. Without --chat, a special token's name means that token
    #[arg(long, value_name = "TEXT", group = "source", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Read the prompt from a UTF-8 file of at most 128 MiB, in which CRLF counts as a line feed
    #[arg(long, value_name = "FILE", group = "source")]
    prompt_file: Option<PathBuf>,
    /// The prompt as token ids, such as 1,2,3
    #[arg(long, value_name = "IDS", group = "source", value_delimiter = ',', conflicts_with = "chat")]
    #[arg(value_parser = |id: &str| id.trim().parse::<u32>())]
    prompt_ids: Vec<u32>,
    /// Send the prompt as a user's message. Reasoning goes to stderr and the answer to stdout
    #[arg(long)]
    pub chat: bool,
    /// How much to think: none, minimal, low, medium, high, xhigh or max [default: max]
    #[arg(long, value_name = "E", requires = "chat")]
    reasoning_effort: Option<Effort>,
    /// Close the reasoning after this many tokens, so that the model answers
    #[arg(long, value_name = "N", requires = "chat")]
    reasoning_budget: Option<usize>,
}

/// A prompt that has been read and awaits the model's tokenizer.
pub enum Input {
    Ids(Vec<u32>),
    Text(String),
    Chat(Box<Chat>),
}

impl PromptArgs {
    pub fn read(&self) -> Result<Input> {
        let text = match (&self.prompt, &self.prompt_file) {
            (Some(text), _) => text.clone(),
            (None, Some(path)) => {
                let name = path.display().to_string();
                input::read_text(File::open(path).map_err(|error| format!("cannot read {name}: {error}"))?, &name)?
                    .replace("\r\n", "\n")
            }
            (None, None) => return Ok(Input::Ids(self.prompt_ids.clone())),
        };
        if !self.chat {
            return Ok(Input::Text(text));
        }
        let mut chat = Chat::user(text);
        chat.set_default_effort(self.reasoning_effort.unwrap_or_default());
        if let Some(tokens) = self.reasoning_budget {
            chat.limit_reasoning(tokens);
        }
        Ok(Input::Chat(Box::new(chat)))
    }
}

impl Input {
    pub fn encode(self, served: &Served) -> Result<(Prompt, Option<Guide>)> {
        let (codec, limit) = (&served.codec, served.token_limit());
        let ids = match self {
            Self::Chat(chat) => return Ok((codec.render_up_to(&chat, limit)?, codec.guide(&chat)?)),
            Self::Text(text) => codec.tokenizer().encode_up_to(&text, Specials::Allowed, limit)?,
            Self::Ids(ids) => ids,
        };
        Ok((Prompt { ids, grammar: Grammar::Raw, landmarks: Vec::new() }, None))
    }
}
