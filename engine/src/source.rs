//! From `--model` to a folder.

use std::path::{Path, PathBuf};

use deltafin_storage::{DSPARK_REPO, K3_REPO, K31_REPO, QWEN_REPOS, Repo, Store, cached_models};
use deltafin_verifier::Shape;

use crate::{Demands, EngineError, Options, Result, known_models, matching};

const K3_NAME: &str = "deltafin-kimi-k3";
const K31_NAME: &str = "deltafin-kimi-k3.1-pro";

/// Where a model's files are, and what it is called.
#[derive(Clone, Debug)]
pub struct Source {
    pub folder: PathBuf,
    pub name: String,
    /// Whether this is the tiny built-in model.
    pub stand_in: bool,
    built_in: Option<deltafin_mini::Unpacked>,
}

/// The folders of the drafters that come with a model.
#[derive(Default)]
pub(crate) struct Installed {
    pub dspark: Option<PathBuf>,
    pub text: Vec<PathBuf>,
}

/// Or K3.1, which has the same sizes.
pub(crate) fn is_real_k3(shape: &Shape) -> bool {
    (shape.layers.len(), shape.vocab) == (93, 163_840)
}

impl Source {
    /// Unpacks the built-in model if that is the one meant.
    pub fn find(options: &Options) -> Result<Self> {
        if let Some(source) = Self::on_disk(options)? {
            return Ok(source);
        }
        let mini = deltafin_mini::unpack(&model_root(options)?)?;
        Ok(Self { folder: mini.k3.clone(), name: deltafin_mini::NAME.into(), stand_in: true, built_in: Some(mini) })
    }

    /// Writes nothing. `None` means the built-in model.
    pub fn on_disk(options: &Options) -> Result<Option<Self>> {
        let in_folder = |folder: PathBuf, name: &str| {
            Ok(Some(Self { folder, name: name.into(), stand_in: name == deltafin_mini::NAME, built_in: None }))
        };
        match (options.model.as_deref(), earlier_install(options)) {
            (None | Some(K3_REPO), Some(root)) => in_folder(root.clone(), &folder_name(&root)),
            (None, _) if Store::is_ready(&install_folder(options, K3_REPO)?) => {
                in_folder(install_folder(options, K3_REPO)?, K3_REPO)
            }
            (None, _) if Store::is_ready(&install_folder(options, K31_REPO)?) => {
                in_folder(install_folder(options, K31_REPO)?, K31_REPO)
            }
            (None | Some(deltafin_mini::NAME), _) => Ok(None),
            (Some(model), _) if Path::new(model).is_dir() => in_folder(model.into(), &folder_name(Path::new(model))),
            (Some(model), _) if Repo::is_id(model) && Store::is_ready(&install_folder(options, model)?) => {
                in_folder(install_folder(options, model)?, model)
            }
            (Some(model), _) => Self::by_name(model, options),
        }
    }

    /// A model in the Hugging Face cache, or any that a part of its name tells from the rest.
    fn by_name(asked: &str, options: &Options) -> Result<Option<Self>> {
        let mut known = known_models(options);
        // A whole hub id finds even an install that can't be run, which then says why.
        known.retain(|known| known.is_model() || known.name == asked);
        // An unfinished install must not hide a whole copy.
        known.sort_by_key(|known| !Store::is_ready(&known.folder));
        let names = Vec::from_iter(known.iter().map(|known| &*known.name).chain([deltafin_mini::NAME]));
        match matching(asked, names.iter().copied())[..] {
            [name] => {
                let source = |known: &crate::Known| Self {
                    folder: known.folder.clone(),
                    name: name.into(),
                    stand_in: false,
                    built_in: None,
                };
                Ok(known.iter().find(|known| known.name == name).map(source))
            }
            [] => Err(EngineError::Setup(format!(
                "no model {asked:?}: it is neither a folder, nor installed under {}, nor in the Hugging Face cache; \
                 give a model's folder or one of {}, or install it with `deltafin setup`",
                install_folder(options, "")?.display(),
                names.join(", "),
            ))),
            ref several => {
                Err(EngineError::Setup(format!("--model {asked:?} could be {}; name one", several.join(" or "))))
            }
        }
    }

    /// The folder of the tokenizer's files.
    pub fn meta(&self) -> PathBuf {
        Store::meta_of(&self.folder)
    }

    pub(crate) fn store(&self, options: &Options) -> Result<Store> {
        let store = Store::open(&self.folder, &options.drives, model_root(options).ok().as_deref())?;
        if let unused @ [_, ..] = &store.unused_variables()[..] {
            tracing::warn!(
                "these variables of the earlier engine are set and not used: {}",
                unused.join(", ").escape_debug()
            );
        }
        Ok(store)
    }

    /// K3 without DSpark deserves a warning. Qwen is optional. DSpark would load for K3.1, but learned from K3's states.
    pub(crate) fn drafters(&self, options: &Options, demands: &Demands) -> Result<Installed> {
        if let Some(mini) = &self.built_in {
            return Ok(Installed { dspark: Some(mini.dspark.clone()), text: vec![mini.qwen.clone()] });
        }
        let is_k31 = demands.sparsity.is_some();
        let earlier = earlier_drafter(&self.folder, DSPARK_REPO).filter(|_| !is_k31);
        let earlier_text = QWEN_REPOS.map(|repo| earlier_drafter(&self.folder, repo));
        if !is_real_k3(&demands.shape) && self.name != K3_REPO && self.name != K31_REPO {
            return Ok(Installed { dspark: earlier, text: earlier_text.into_iter().flatten().collect() });
        }
        let cached = cached_models();
        let find = |repo: &str| {
            let in_cache = || cached.iter().find(|(name, _)| name == repo).map(|(_, folder)| folder.clone());
            install_folder(options, repo).map(|own| Some(own).filter(|own| own.exists()).or_else(in_cache))
        };
        let mut text = Vec::new();
        for (repo, earlier) in QWEN_REPOS.iter().zip(earlier_text) {
            text.extend(earlier.or(find(repo)?));
        }
        let dspark = find(DSPARK_REPO)?.filter(|_| !is_k31);
        if !is_k31
            && earlier.is_none()
            && dspark.is_none()
            && options.dspark.is_none()
            && options.drafter == crate::DrafterChoice::Auto
        {
            tracing::warn!(
                "carrying on without the drafter dspark: `deltafin setup --full --model {DSPARK_REPO}` installs it"
            );
        }
        Ok(Installed { dspark: earlier.or(dspark), text })
    }

    /// Only a model with K3's own dimensions is served under K3's name or K3.1's, whatever its folder is called.
    pub(crate) fn served_name(&self, demands: &Demands) -> String {
        match is_real_k3(&demands.shape) {
            true if demands.sparsity.is_some() => K31_NAME.into(),
            true => K3_NAME.into(),
            false if [K3_NAME, K31_NAME].contains(&&*self.name) => format!("not-{}", self.name),
            false => self.name.clone(),
        }
    }
}

pub(crate) fn folder_name(folder: &Path) -> String {
    // `.` and `..` have no name until they are resolved.
    let resolved = if folder.file_name().is_some() { folder.into() } else { folder.canonicalize().unwrap_or_default() };
    resolved.file_name().map_or("model".into(), |name| name.to_string_lossy().into())
}

fn given_root(options: &Options) -> Option<PathBuf> {
    options
        .model_root
        .clone()
        .or_else(|| std::env::var_os("DELTAFIN_ROOT").filter(|root| !root.is_empty()).map(PathBuf::from))
}

/// An install of the earlier engine that stands for K3: the one that is named as the root, or else one in the current
/// folder, where that engine looked, unless we have K3 ourselves.
pub fn earlier_install(options: &Options) -> Option<PathBuf> {
    let has_own = install_folder(options, K3_REPO).is_ok_and(|folder| Store::is_ready(&folder));
    let here = std::env::current_dir().ok().filter(|_| !has_own);
    given_root(options).into_iter().chain(here).find(|folder| Store::is_earlier_install(folder))
}

/// Where such an install has one of K3's drafters.
pub fn earlier_drafter(install: &Path, repo: &str) -> Option<PathBuf> {
    let size = repo.split('-').nth(1)?.to_lowercase();
    let start = if repo == DSPARK_REPO { "k3-draft-dspark".into() } else { format!("k3-draft-qwen3-{size}") };
    let folders = install.read_dir().ok()?.flatten().map(|entry| entry.path());
    folders
        .filter(|folder| folder_name(folder).to_lowercase().starts_with(&start) && folder.join("config.json").exists())
        .min()
}

/// Where we write. That is never an install of the earlier engine, which users name by the same variable.
pub fn model_root(options: &Options) -> Result<PathBuf> {
    let root = given_root(options)
        .filter(|root| !Store::is_earlier_install(root))
        .or_else(|| Some(dirs::data_dir()?.join("deltafin")));
    root.ok_or_else(|| EngineError::Setup("there is no home folder to keep models in: give --model-root".into()))
}

/// Where `setup` puts a hub model.
pub fn install_folder(options: &Options, repo: &str) -> Result<PathBuf> {
    Ok(model_root(options)?.join("models").join(repo))
}
