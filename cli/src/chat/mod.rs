//! `deltafin chat`: a conversation in the terminal, with a running server or else a model of its own.

mod conversation;
mod local;
mod remote;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use deltafin_engine::model_root;
use deltafin_text::Effort;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use serde_json::{Value, json};

use crate::client::{Health, ServerArgs};
use crate::console::{note, print};
use crate::model::ModelArgs;
use crate::run::Printer;
use crate::sampling::SamplingArgs;
use crate::{Result, signals};
use conversation::Conversation;

const QUOTES: &str = r#"""""#;
const HISTORY_LINES: usize = 1000;
const HELP: &str = r#"  /retry        ask again; a reply that was stopped goes on
  /new          start another conversation
  /system TEXT  set the system prompt
  /image FILE   send an image with the next message
  /exit         leave, as Ctrl-D does
  """           begin and end a message of several lines
  Ctrl-C        stop a reply
"#;

#[derive(clap::Args)]
pub struct Args {
    /// Go on with the last conversation
    #[arg(long)]
    resume: bool,
    /// The system prompt of a new conversation
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// How much to think: none, minimal, low, medium, high, xhigh or max [default: the server's, or max]
    #[arg(long, value_name = "E")]
    reasoning_effort: Option<Effort>,
    /// Close each reply's reasoning after this many tokens, so that the model answers
    #[arg(long, value_name = "N")]
    reasoning_budget: Option<usize>,
    /// The most tokens in a reply, reasoning included
    #[arg(long, value_name = "N")]
    max_new: Option<usize>,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    model: ModelArgs,
}

trait Speaker {
    /// Answers a request of chat completions into the printer. Gives the finish reason.
    fn reply(&mut self, request: &Value, printer: &mut Printer) -> Result<String>;
}

struct Session<'a> {
    args: &'a Args,
    speaker: Box<dyn Speaker>,
    conversation: Conversation,
    /// For the next message.
    images: Vec<Value>,
    interrupted: Arc<AtomicBool>,
}

/// `names_model` says whether --model was typed, and is not the config's.
pub fn chat(args: &Args, names_model: bool) -> Result<()> {
    let folder = model_root(&args.model.options())?.join("chats");
    let conversation = match args.resume {
        true => Conversation::last(&folder)?,
        false => Conversation::new(&folder, args.system.clone()),
    };
    let speaker = speaker(args, names_model)?;
    note(&format!("{}Type a message, or /help.\n", conversation.recap()));
    let mut session =
        Session { args, speaker, conversation, images: Vec::new(), interrupted: signals::interrupt_flag()? };

    let config = rustyline::Config::builder().max_history_size(HISTORY_LINES)?.build();
    let (mut editor, history) = (DefaultEditor::with_config(config)?, folder.join("history"));
    editor.load_history(&history).ok();
    while let Some(text) = read_message(&mut editor)? {
        editor.add_history_entry(&text)?;
        conversation::make_folder(&folder).map(|()| editor.append_history(&history)).ok();
        match session.take(&text) {
            Ok(true) => {}
            Ok(false) => break,
            Err(error) => note(&format!("error: {error}\n")),
        }
    }
    Ok(())
}

/// A second copy of a large model would not fit beside the server's.
fn speaker(args: &Args, names_model: bool) -> Result<Box<dyn Speaker>> {
    let client = args.server.client();
    let asked = args.model.options().model.filter(|_| names_model);
    match client.health() {
        Health::Serving(name) if asked.as_ref().is_none_or(|asked| *asked == name) => {
            client.get("/v1/models")?;
            tracing::info!("chatting with {} at {}", name.escape_debug(), client.url);
        }
        Health::Loading if asked.is_none() => {
            tracing::info!("chatting with {}, which is loading its model", client.url)
        }
        Health::Absent(_) | Health::Loading | Health::Serving(_) => {
            return Ok(Box::new(local::Local::open(&args.model)?));
        }
    }
    Ok(Box::new(remote::Remote(client)))
}

/// `None` at the end of the input.
fn read_message(editor: &mut DefaultEditor) -> Result<Option<String>> {
    let mut text = String::new();
    loop {
        match editor.readline(if text.is_empty() { "> " } else { ". " }) {
            Ok(line) => text += line.trim_start_matches('\u{feff}'),
            Err(ReadlineError::Interrupted) => text.clear(),
            Err(ReadlineError::Eof) if text.is_empty() => return Ok(None),
            Err(ReadlineError::Eof) => return Ok(Some(text + QUOTES)),
            Err(error) => return Err(format!("cannot read the message: {error}").into()),
        }
        match text.trim().strip_prefix(QUOTES) {
            Some(rest) if !rest.ends_with(QUOTES) => text.push('\n'),
            _ if text.trim().is_empty() => text.clear(),
            _ => return Ok(Some(text)),
        }
    }
}

impl Session<'_> {
    /// A message or a command. False means the end.
    fn take(&mut self, text: &str) -> Result<bool> {
        let text = text.trim();
        let (word, rest) = text.split_once(char::is_whitespace).map_or((text, ""), |(word, rest)| (word, rest.trim()));
        match word {
            "/exit" | "/quit" | "/bye" => return Ok(false),
            "/help" | "/?" => note(HELP),
            "/new" => self.conversation = self.conversation.next(),
            "/system" => self.conversation.set_system(rest),
            "/image" => self.images.push(conversation::image_part(&typed_path(rest))?),
            "/retry" => {
                self.conversation.check_has_question()?;
                self.answer()?;
            }
            // A path may begin a message.
            _ if word.strip_prefix('/').is_some_and(|name| name.chars().all(char::is_alphabetic)) => {
                return Err(format!("there is no command {word}; /help lists them").into());
            }
            _ => {
                let quoted = text.strip_prefix(QUOTES).and_then(|rest| rest.strip_suffix(QUOTES));
                let text = quoted.map_or(text, |inner| inner.trim_matches('\n'));
                self.conversation.ask(text, std::mem::take(&mut self.images), self.args.sampling.fields());
                self.answer()?;
            }
        }
        Ok(true)
    }

    fn answer(&mut self) -> Result<()> {
        let Args { reasoning_effort, reasoning_budget, max_new, .. } = self.args;
        let mut request = self.conversation.request();
        request["reasoning_effort"] = json!(reasoning_effort.map(|effort| effort.to_string()));
        request["reasoning_budget"] = json!(reasoning_budget);
        request["max_tokens"] = json!(max_new);

        self.interrupted.store(false, Relaxed);
        let mut printer = Printer::new(true, &self.interrupted);
        let finish = self.speaker.reply(&request, &mut printer);
        let reply = printer.finish_line()?;
        self.interrupted.store(false, Relaxed);
        self.conversation.answer(reply);
        match finish.as_deref() {
            Ok("cancelled") => note("Stopped. /retry goes on.\n"),
            Ok("length") => note("The reply was cut short.\n"),
            Ok(_) => {}
            Err(error) if error.to_string().contains("maximum context length") => {
                return Err("this does not fit the model's context; shorten it, or start anew with /new".into());
            }
            Err(error) => return Err(format!("{error}. /retry sends it again").into()),
        }
        print("\n").map(drop)
    }
}

/// As it is typed, or as a terminal quotes a file that is dropped on it.
fn typed_path(text: &str) -> PathBuf {
    let unquoted = match shlex::split(text).as_deref() {
        Some([only]) if !Path::new(text).exists() => only.clone(),
        _ => text.into(),
    };
    crate::config::at_home(Path::new(&unquoted))
}
