use std::io::{IsTerminal, stdin};
use std::path::PathBuf;

use clap::ArgGroup;
use deltafin_engine::Served;
use deltafin_text::{Chat, Effort, Grammar, Guide, Outline, Prompt, Specials};

use crate::{Result, console, input};

#[derive(clap::Args)]
#[command(group = ArgGroup::new("source"), group = ArgGroup::new("message").multiple(true))]
pub struct PromptArgs {
    /// The prompt. Without --chat, a special token's name means that token
    #[arg(long, value_name = "TEXT", group = "source", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Read the prompt from a UTF-8 file of at most 128 MiB, in which CRLF counts as a line feed; - is stdin
    /// [default: stdin, unless that is a terminal]
    #[arg(long, value_name = "FILE", group = "source")]
    prompt_file: Option<PathBuf>,
    /// The prompt as token ids, such as 1,2,3
    #[arg(long, value_name = "IDS", group = "source", value_delimiter = ',', conflicts_with = "message")]
    #[arg(value_parser = |id: &str| id.trim().parse::<u32>())]
    prompt_ids: Vec<u32>,
    /// Send the prompt as a user's message. Reasoning goes to stderr and the answer to stdout
    #[arg(long, group = "message")]
    chat: bool,
    /// Show the model a PNG, JPEG, WebP or GIF file before the prompt, which is then sent as with --chat; may be repeated
    #[arg(long, value_name = "FILE", group = "message")]
    image: Vec<PathBuf>,
    /// How much to think: none, minimal, low, medium, high, xhigh or max [default: max]
    #[arg(long, value_name = "E", requires = "message")]
    reasoning_effort: Option<Effort>,
    /// Close the reasoning after this many tokens, so that the model answers
    #[arg(long, value_name = "N", requires = "message")]
    reasoning_budget: Option<usize>,
}

/// A prompt that has been read and awaits the model's tokenizer.
pub enum Input {
    Ids(Vec<u32>),
    Text(String),
    Chat(Box<Chat>),
}

impl PromptArgs {
    pub fn is_chat(&self) -> bool {
        self.chat || !self.image.is_empty()
    }

    /// It is left unread, as it may be a script's own input.
    pub fn warn_of_piped_text(&self) {
        if self.prompt.is_some()
            && !stdin().is_terminal()
            && rustix::io::ioctl_fionread(stdin()).is_ok_and(|len| len > 0)
        {
            tracing::warn!(
                "stdin is not read, since there is a --prompt; to send both, pipe both and leave the flag out"
            );
        }
    }

    fn read_file(&self) -> Result<String> {
        match &self.prompt_file {
            Some(path) if path.as_os_str() == "-" => input::read_text(stdin().lock(), "stdin"),
            Some(path) => input::read_text(input::open(path)?, &path.display().to_string()),
            None => match (!stdin().is_terminal()).then(|| input::read_text(stdin().lock(), "stdin")).transpose()? {
                Some(text) if !text.is_empty() => Ok(text),
                _ => console::misuse(
                    "a prompt is required: give --prompt, --prompt-file or --prompt-ids, or send it to stdin",
                ),
            },
        }
    }

    pub fn read(&self) -> Result<Input> {
        if !self.prompt_ids.is_empty() {
            return Ok(Input::Ids(self.prompt_ids.clone()));
        }
        let text = match &self.prompt {
            Some(text) => text.clone(),
            None => self.read_file()?.replace("\r\n", "\n"),
        };
        if !self.is_chat() {
            return Ok(Input::Text(text));
        }
        let mut images = Vec::new();
        for (path, name) in self.image.iter().map(|path| (path, path.display().to_string())) {
            images.push((name.clone(), input::read_bytes(input::open(path)?, &name)?));
        }
        let mut chat = Chat::user_with_images(text, images);
        chat.set_default_effort(self.reasoning_effort.unwrap_or_default());
        if let Some(tokens) = self.reasoning_budget {
            chat.limit_reasoning(tokens);
        }
        Ok(Input::Chat(Box::new(chat)))
    }
}

impl Input {
    pub fn encode(self, served: &Served) -> Result<(Prompt, Outline, Option<Guide>)> {
        let (codec, limit) = (&served.codec, served.token_limit());
        let ids = match self {
            Self::Chat(chat) => {
                let (prompt, outline) = codec.render_with_outline(&chat, limit)?;
                return Ok((prompt, outline, codec.guide(&chat)?));
            }
            Self::Text(text) => codec.tokenizer().encode_up_to(&text, Specials::Allowed, limit)?,
            Self::Ids(ids) => ids,
        };
        Ok((Prompt { ids, grammar: Grammar::Raw, landmarks: Vec::new() }, Outline::default(), None))
    }
}
