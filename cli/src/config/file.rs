//! Reading the config file, all of which is checked whichever command is run.

use std::any::TypeId;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use clap::{Arg, ArgAction, Command};
use toml::{Table, Value};

use super::{at_home, flag_named};
use crate::input;

const MAX_BYTES: usize = 1 << 20;
/// These say what one command is to do this time.
const NOT_SETTINGS: [&str; 16] = [
    "arm",
    "chat",
    "check",
    "deep",
    "dry-run",
    "full",
    "image",
    "one-sample",
    "output",
    "prompt",
    "prompt-file",
    "prompt-ids",
    "report",
    "resume",
    "stream",
    "yes",
];
/// `chat` and `status` find the server by these.
const OF_THE_SERVER: [&str; 3] = ["host", "port", "api-key"];
/// How alike a key must be to a flag for that to be suggested.
const LEAST_LIKENESS: f64 = 0.8;

#[derive(Clone)]
pub struct Setting {
    pub key: String,
    pub values: Vec<OsString>,
    is_switch: bool,
}

pub struct File {
    /// For every command that has the flag.
    general: Vec<Setting>,
    /// From each command's own table.
    own: Vec<(String, Setting)>,
}

pub fn takes_settings(command: &Command) -> bool {
    command.get_arguments().any(|flag| flag.get_long().is_some())
}

impl Setting {
    pub fn flags(&self) -> Vec<OsString> {
        let flag = |value: &OsString| match self.is_switch {
            true => (value == "true").then(|| format!("--{}", self.key).into()),
            false => Some([format!("--{}=", self.key).as_ref(), value.as_os_str()].join(OsStr::new(""))),
        };
        self.values.iter().filter_map(flag).collect()
    }

    /// Paths start at the file's `folder`.
    fn read(key: &str, value: &Value, commands: &[&Command], folder: &Path) -> Result<Self, String> {
        if NOT_SETTINGS.contains(&key) {
            return Err("is no setting; give it as a flag".into());
        }
        let flag = commands.iter().find_map(|command| flag_named(command, key));
        let flag = flag.ok_or_else(|| format!("is no flag{}", suggestion(key, commands)))?;
        let is_switch = matches!(flag.get_action(), ArgAction::SetTrue);
        let items = match value {
            Value::Array(items) if matches!(flag.get_action(), ArgAction::Append) => &items[..],
            value => std::slice::from_ref(value),
        };
        let mut values = Vec::new();
        for item in items {
            let text = match item {
                Value::Boolean(is_on) if is_switch => is_on.to_string(),
                _ if is_switch => return Err("must be true or false".into()),
                Value::String(text) => text.clone(),
                Value::Integer(number) => number.to_string(),
                Value::Float(number) => number.to_string(),
                _ => return Err(format!("must be a text or a number, not {}", with_article(item.type_str()))),
            };
            check(flag, &text)?;
            values.push(resolved(flag, text, folder));
        }
        Ok(Self { key: key.into(), values, is_switch })
    }
}

fn with_article(kind: &str) -> String {
    format!("{} {kind}", if kind == "array" { "an" } else { "a" })
}

fn suggestion(key: &str, commands: &[&Command]) -> String {
    let names = commands.iter().flat_map(|command| command.get_arguments()).filter_map(Arg::get_long);
    let scored = names.map(|name| (strsim::jaro(&key.to_lowercase(), name), name));
    let best = scored.filter(|(likeness, _)| *likeness > LEAST_LIKENESS).max_by(|a, b| a.0.total_cmp(&b.0));
    best.map_or(String::new(), |(_, name)| format!("; did you mean `{name}`?"))
}

/// Holds a value to its flag's own parser.
fn check(flag: &Arg, text: &str) -> Result<(), String> {
    let alone = Command::new("").arg(Arg::new("value").long("value").value_parser(flag.get_value_parser().clone()));
    let Err(error) = alone.try_get_matches_from(["".into(), format!("--value={text}")]) else { return Ok(()) };
    let cause = std::error::Error::source(&error).map_or(String::new(), |cause| format!(": {cause}"));
    Err(format!("can't be {text:?}{cause}"))
}

fn resolved(flag: &Arg, text: String, folder: &Path) -> OsString {
    let path = folder.join(at_home(text.as_ref()));
    let is_model_folder = flag.get_long() == Some("model") && (text.starts_with(['~', '.']) || path.is_dir());
    let is_path = flag.get_value_parser().type_id() == TypeId::of::<PathBuf>();
    if is_path || is_model_folder { path.into() } else { text.into() }
}

impl File {
    pub fn read(path: &Path, all: &Command) -> Result<Self, String> {
        let name = path.display().to_string();
        let text =
            input::open(path).and_then(|file| input::read_text(file, &name)).map_err(|error| error.to_string())?;
        if text.len() > MAX_BYTES {
            return Err(format!("{name} is larger than the limit of {MAX_BYTES} bytes"));
        }
        // The parser's own message would quote the line, which may hold a key.
        let table: Table = text.parse().map_err(|error: toml::de::Error| {
            let line = 1 + text[..error.span().map_or(0, |span| span.start)].matches('\n').count();
            format!("{name}, line {line}, is not TOML: {}", error.message())
        })?;

        let folder = path.parent().unwrap_or(path);
        let read = |table: &str, key: &str, value: &Value, commands: &[&Command]| {
            let complain = |problem| format!("{name}: `{table}{}` {problem}", key.escape_debug());
            Setting::read(key, value, commands, folder).map_err(complain)
        };
        let commands = Vec::from_iter(all.get_subcommands());
        let mut file = Self { general: Vec::new(), own: Vec::new() };
        for (key, value) in &table {
            match (value, all.find_subcommand(key)) {
                (Value::Table(table), Some(command)) => {
                    for (own, value) in table {
                        file.own.push((key.clone(), read(&format!("{key}."), own, value, &[command])?));
                    }
                }
                (Value::Table(_), None) => return Err(format!("{name}: `[{}]` is no command", key.escape_debug())),
                _ => file.general.push(read("", key, value, &commands)?),
            }
        }
        Ok(file)
    }

    /// Those that it has a flag for. Its own table beats the rest, and for a client so does the server's address.
    pub fn settings_for(self, command: &Command) -> Vec<Setting> {
        let (own, others): (Vec<_>, Vec<_>) = self.own.into_iter().partition(|(name, _)| name == command.get_name());
        let mut settings = Vec::from_iter(own.into_iter().map(|(_, setting)| setting));
        let is_client = ["chat", "status"].contains(&command.get_name());
        let of_the_server = others.into_iter().filter_map(|(name, setting)| {
            (is_client && name == "serve" && OF_THE_SERVER.contains(&&*setting.key)).then_some(setting)
        });
        for general in of_the_server.chain(self.general).filter(|general| flag_named(command, &general.key).is_some()) {
            if settings.iter().all(|own| own.key != general.key) {
                settings.push(general);
            }
        }
        settings
    }
}
