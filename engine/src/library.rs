//! The models on this machine, and which of them a name means.

use std::path::{Path, PathBuf};

use deltafin_storage::{Config, Repo, cached_models};
use deltafin_verifier::Blueprint;

use crate::{Options, install_folder};

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Known {
    /// Its hub id.
    pub name: String,
    pub folder: PathBuf,
    /// Whether it is under the model root, and not in the Hugging Face cache.
    pub is_installed: bool,
}

impl Known {
    /// False for DSpark, which only drafts.
    pub fn is_model(&self) -> bool {
        // An install whose config is not there yet, or is damaged, should still be found and explained.
        Config::open(&self.folder).map_or(self.is_installed, |config| Blueprint::implements(&config))
    }
}

fn subfolders(folder: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let paths = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| path.is_dir()).filter_map(|path| Some((path.file_name()?.to_str()?.into(), path)))
}

/// All that is installed, and then the models in the Hugging Face cache that can be run; each by name.
pub fn known_models(options: &Options) -> Vec<Known> {
    let mut known = Vec::new();
    for (owner, folder) in install_folder(options, "").iter().flat_map(|root| subfolders(root)) {
        // On a Mac an install is a link to such a folder.
        for (name, folder) in subfolders(&folder).filter(|(name, _)| !name.ends_with(".noindex")) {
            known.push(Known { name: format!("{owner}/{name}"), folder, is_installed: true });
        }
    }
    known.retain(|known| Repo::is_id(&known.name));
    let cached = cached_models().into_iter().map(|(name, folder)| Known { name, folder, is_installed: false });
    known.extend(cached.filter(Known::is_model));
    known.sort_by_key(|known| (!known.is_installed, known.name.to_lowercase()));
    known
}

/// Those of the `names` that `asked` may mean, whatever its case. A whole name comes before a part of one. A hub id is never
/// taken for a part, or K3's would find K3.1.
pub fn matching<'a>(asked: &str, names: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
    let asked = asked.to_lowercase();
    let mut names = Vec::from_iter(names);
    names.sort_unstable();
    names.dedup();
    let those =
        |fits: &dyn Fn(&str) -> bool| Vec::from_iter(names.iter().copied().filter(|name| fits(&name.to_lowercase())));
    let whole = those(&|name| name == asked || name.split_once('/').is_some_and(|(_, own)| own == asked));
    let may_be_a_part = whole.is_empty() && !asked.is_empty() && !asked.contains('/');
    if may_be_a_part { those(&|name| name.contains(&asked)) } else { whole }
}
