//! The config file: TOML whose keys are the flags' names. Its settings become flags that were not typed.

mod file;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command, Parser};
use deltafin_engine::matching;
use deltafin_storage::{K3_REPO, K31_REPO};

use crate::console::note;
use file::{File, Setting};

const FLAG: &str = "config";
const VARIABLE: &str = "DELTAFIN_CONFIG";
/// These go with the file's own model. So do its drives, which are Kimi's if it names none.
const OF_ONE_MODEL: [&str; 3] = ["dspark", "draft-model", "served-model-name"];
/// `run` refuses these as flags unless it has a chat.
const OF_CHATS: [&str; 2] = ["reasoning-effort", "reasoning-budget"];
/// These are refused unless tokens are drawn.
const OF_SAMPLING: [&str; 3] = ["temperature", "top-p", "seed"];

pub struct Parsed<T> {
    pub command: T,
    /// Whether --model was typed.
    pub names_model: bool,
}

pub fn with_flag(command: Command) -> Command {
    let help = "Settings in TOML, such as `memory = \"64G\"`. A flag beats them [default: deltafin/config.toml in the \
                platform's config folder]";
    let flag = Arg::new(FLAG).long(FLAG).value_name("FILE").env(VARIABLE).global(true).help(help);
    command.arg(flag.value_parser(clap::value_parser!(OsString)).help_heading("Settings"))
}

/// With a leading `~` for the user's home.
pub fn at_home(path: &Path) -> PathBuf {
    path.strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest))).unwrap_or_else(|| path.into())
}

/// Parses the process's arguments, or exits as for a wrong flag. `all` has every subcommand, and a `T` without any stands
/// for `serve`.
pub fn parse<T: Parser>(all: &Command) -> Parsed<T> {
    let program = with_flag(T::command());
    let mut arguments = Vec::from_iter(std::env::args_os());
    let mut names_model = false;
    // What is wrong with the typed flags is left for the second reading to say.
    if let Ok(matches) = program.clone().ignore_errors(true).try_get_matches_from(&arguments)
        && let Some((name, typed)) =
            matches.subcommand().or((!program.has_subcommands()).then_some(("serve", &matches)))
        && let Some(command) = all.find_subcommand(name).filter(|command| file::takes_settings(command))
    {
        names_model = is_typed(command, typed, "model");
        let flags = flags(all, command, typed).unwrap_or_else(|problem| crate::console::misuse(&problem));
        let is_name = |pair: &[OsString]| program.has_subcommands() && pair[1] == name && pair[0] != "--config";
        let after_name = arguments.windows(2).position(is_name).map_or(1, |before| before + 2);
        arguments.splice(after_name..after_name, flags);
    }
    let command = T::from_arg_matches(&program.get_matches_from(arguments)).unwrap_or_else(|error| error.exit());
    Parsed { command, names_model }
}

fn flag_named<'a>(command: &'a Command, key: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|flag| flag.get_long() == Some(key))
}

/// Or set by its variable.
fn is_typed(command: &Command, typed: &ArgMatches, key: &str) -> bool {
    let source = flag_named(command, key).and_then(|flag| typed.value_source(flag.get_id().as_str()));
    let has_root = key == "model-root" && std::env::var_os("DELTAFIN_ROOT").is_some_and(|root| !root.is_empty());
    has_root || source.is_some_and(|source| source != ValueSource::DefaultValue)
}

/// The file's settings for this command.
fn flags(all: &Command, command: &Command, typed: &ArgMatches) -> Result<Vec<OsString>, String> {
    let path = match typed.get_one::<OsString>(FLAG).filter(|path| !path.is_empty()) {
        Some(path) => Some(at_home(path.as_ref())),
        None => dirs::config_dir().map(|folder| folder.join("deltafin/config.toml")).filter(|path| path.exists()),
    };
    let Some(path) = path else { return Ok(Vec::new()) };
    let settings = File::read(&path, all)?.settings_for(command);

    let is_setup = command.get_name() == "setup";
    let typed_model = is_typed(command, typed, "model").then(|| typed.get_one::<String>("model")).flatten();
    let model = typed_model.map(String::as_str).or(is_setup.then_some(K3_REPO));
    let own_model = settings.iter().find(|setting| setting.key == "model").and_then(|setting| setting.values.first());
    let own_model = own_model.and_then(|own| own.to_str());
    let is_one_of = |own: &[&str]| model.is_none_or(|model| own.iter().any(|own| are_one_model(model, own)));
    let is_own_model = own_model.is_none_or(|own| is_one_of(&[own]));
    let has_drives = own_model.map_or_else(|| is_one_of(&[K3_REPO, K31_REPO]), |_| is_own_model);
    let is_raw = command.get_name() == "run" && !["chat", "image"].iter().any(|key| is_typed(command, typed, key));
    let is_set = |key: &str| {
        is_typed(command, typed, key)
            || settings.iter().any(|setting| setting.key == key && !setting.flags().is_empty())
    };
    let draws = is_set(if flag_named(command, "sampling").is_some() { "sampling" } else { "temperature" });
    let applies = |Setting { key, .. }: &&Setting| match &**key {
        key if is_typed(command, typed, key) => false,
        // A download is asked for by name.
        "model" => !is_setup,
        "drive" => has_drives,
        key if OF_ONE_MODEL.contains(&key) => is_own_model,
        key if OF_SAMPLING.contains(&key) => draws,
        key => !(is_raw && OF_CHATS.contains(&key)),
    };
    let writes_to_drives = is_setup || command.get_name() == "place";
    if writes_to_drives && !has_drives && is_set("drive") && !is_typed(command, typed, "drive") {
        note(&format!(
            "the drives in {} are for {}, so they are left out\n",
            path.display(),
            own_model.unwrap_or("Kimi")
        ));
    }
    let mut settings = Vec::from_iter(settings.iter().filter(applies).cloned());
    // Those that hold anything are remembered, and the model's store then says which is absent.
    for drives in settings.iter_mut().filter(|setting| setting.key == "drive" && !writes_to_drives) {
        drives.values.retain(|drive| Path::new(drive).is_dir());
    }
    Ok(settings.iter().flat_map(Setting::flags).collect())
}

/// Either may be a part of the other's name.
fn are_one_model(one: &str, other: &str) -> bool {
    one == other || !matching(one, [other]).is_empty() || !matching(other, [one]).is_empty()
}
