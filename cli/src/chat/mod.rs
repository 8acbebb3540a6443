//! `deltafin chat`: a conversation in the terminal, with a running server or else a model of its own.

mod conversation;
mod local;
mod remote;
mod speaker;

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use deltafin_engine::{Event, Listener, model_root};
use deltafin_text::Effort;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use serde_json::{Value, json};

use crate::Result;
use crate::client::ServerArgs;
use crate::console::{note, print};
use crate::model::ModelArgs;
use crate::run::Printer;
use crate::sampling::SamplingArgs;
use crate::signals::Interruptions;
use conversation::{Conversation, Setting};
use speaker::Speaker;

const QUOTES: &str = r#"""""#;
const SAVE_EVERY: Duration = Duration::from_secs(5);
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
    /// The system prompt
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

/// Shows a reply, and saves it as it grows.
struct Keeper<'a> {
    printer: Printer<'a>,
    conversation: &'a mut Conversation,
    saved: Instant,
}

impl Listener for Keeper<'_> {
    fn event(&mut self, event: Event) {
        self.printer.event(event);
        if self.saved.elapsed() > SAVE_EVERY {
            self.conversation.answer(self.printer.reply(), false);
            self.saved = Instant::now();
        }
    }

    fn cancelled(&self) -> bool {
        self.printer.cancelled()
    }
}

struct Session<'a> {
    args: &'a Args,
    speaker: Box<dyn Speaker>,
    conversation: Conversation,
    /// For the next message.
    images: Vec<Value>,
    signals: Interruptions,
}

/// `names_model` says whether --model was typed, and is not the config's.
pub fn chat(args: &Args, names_model: bool) -> Result<()> {
    let folder = model_root(&args.model.options())?.join("chats");
    let mut conversation = if args.resume { Conversation::last(&folder)? } else { Conversation::new(&folder) };
    // It may be resumed from another folder.
    let resolved = |name: String| Path::new(&name).canonicalize().map_or(name, |folder| folder.display().to_string());
    let model = args.model.options().model.filter(|_| names_model).map(resolved);
    let speaker = speaker::find(&args.server, &args.model, model.as_deref().or(conversation.model()))?;
    let reasoning_effort = args.reasoning_effort.map(|effort| effort.to_string());
    conversation.change(Setting { model, system: args.system.clone(), reasoning_effort });
    note(&format!("{}Type a message, or /help.\n", conversation.recap()));
    let mut session = Session { args, speaker, conversation, images: Vec::new(), signals: Interruptions::catch()? };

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
        if session.signals.is_leaving.load(Relaxed) {
            break;
        }
    }
    Ok(())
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
            "/system" => self.conversation.change(Setting { system: Some(rest.into()), ..Setting::default() }),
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
        let mut request = self.conversation.request();
        request["reasoning_budget"] = json!(self.args.reasoning_budget);
        request["max_tokens"] = json!(self.args.max_new);

        let Interruptions { is_stopping, is_idle, .. } = &self.signals;
        is_stopping.store(false, Relaxed);
        is_idle.store(false, Relaxed);
        let printer = Printer::new(true, is_stopping);
        let mut keeper = Keeper { printer, conversation: &mut self.conversation, saved: Instant::now() };
        let finish = self.speaker.reply(&request, &mut keeper);
        let is_kept = keeper.conversation.answer(keeper.printer.reply(), matches!(finish.as_deref(), Ok("stop")));
        is_idle.store(true, Relaxed);
        is_stopping.store(false, Relaxed);
        keeper.printer.finish_line()?;
        if !is_kept {
            note("This is unfinished, so the earlier answer stands.\n");
        }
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
