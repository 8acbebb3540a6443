//! `deltafin remove`.

use std::io::{BufRead, Read};

use deltafin_engine::{Known, known_models, matching};
use deltafin_storage::{Holding, Installed, Size};

use crate::Result;
use crate::console::{line, note};
use crate::model::Root;

const MAX_ANSWER_BYTES: u64 = 256;

#[derive(clap::Args)]
pub struct Args {
    /// An installed model's hub id, or a part of it that no other has
    #[arg(value_name = "MODEL")]
    name: String,
    /// Don't ask. It takes the whole hub id
    #[arg(long, short)]
    yes: bool,
    /// Say what would go, and remove nothing
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
    #[command(flatten)]
    root: Root,
}

pub fn remove(args: &Args) -> Result<()> {
    let known = known_models(&args.root.options());
    let Known { name, folder, .. } = find(&known, args)?;
    let not_ours =
        || format!("{name} in {} was not installed by `deltafin setup`, so it is left alone", folder.display());
    let mut installed = Installed::open(folder)?.ok_or_else(not_ours)?;
    let others = known.iter().filter(|other| other.folder != *folder);
    others
        .filter_map(|other| Installed::open(&other.folder).ok()?)
        .for_each(|other| installed.share_drives_with(&other));
    installed.check_unused()?;
    let holdings = installed.holdings()?;
    let bytes = Size(holdings.iter().map(|holding| holding.bytes).sum());
    line(format_args!("This removes {name}, {bytes}:"))?;
    for Holding { folder, files, bytes, .. } in &holdings {
        let folder = folder.canonicalize()?;
        line(format_args!("  {} files, {}, in {}", files.len(), Size(*bytes), folder.display()))?;
    }
    for drive in installed.absent_drives() {
        line(format_args!(
            "  but nothing in {}, which is not there; connect it first to clear it too",
            drive.display()
        ))?;
    }
    if args.dry_run {
        return Ok(());
    }
    if !args.yes && !is_confirmed()? {
        return Err("nothing was removed; answer y, or give --yes".into());
    }
    installed.remove()?;
    line(format_args!("{name} is removed"))?;
    if folder.exists() {
        line(format_args!("{} holds other files, which are left", folder.display()))?;
    }
    Ok(())
}

fn find<'a>(known: &'a [Known], args: &Args) -> Result<&'a Known> {
    let asked = &args.name;
    let names = |is_installed| known.iter().filter(move |one| one.is_installed == is_installed).map(|one| &*one.name);
    let name = match (&matching(asked, names(true))[..], &matching(asked, names(false))[..]) {
        ([name], _) if args.yes && name != asked => return Err(format!("--yes takes the whole hub id: {name}").into()),
        ([name], _) | ([], [name]) => *name,
        ([], _) => {
            let installed = Some(Vec::from_iter(names(true)).join(", ")).filter(|names| !names.is_empty());
            return Err(format!(
                "no model {asked:?} is installed; there are: {}",
                installed.as_deref().unwrap_or("none")
            )
            .into());
        }
        (several, _) => return Err(format!("{asked:?} could be {}; name one", several.join(" or ")).into()),
    };
    Ok(known.iter().find(|one| one.name == name).expect("a name from the list"))
}

fn is_confirmed() -> Result<bool> {
    note("Remove it? [y/N] ");
    let mut answer = String::new();
    std::io::stdin().lock().take(MAX_ANSWER_BYTES).read_line(&mut answer)?;
    if !answer.ends_with('\n') || !std::io::IsTerminal::is_terminal(&std::io::stdin()) {
        note("\n");
    }
    Ok(["y", "yes"].contains(&&*answer.trim().to_lowercase()))
}
