//! `deltafin setup` and `deltafin setup-qwen`.

use std::path::{Path, PathBuf};

use clap::ArgGroup;
use deltafin_engine::{
    Options, Source, Survey, earlier_drafter, earlier_install, install_folder, known_models, matching,
};
use deltafin_storage::{
    Config, DSPARK_REPO, EarlierTower, K3_REPO, Manifest, QWEN_REPOS, Repo, Setup, Size, Store, Usage, Warming,
    Weights, cached_models,
};
use deltafin_verifier::Blueprint;

use crate::Result;
use crate::console::{line, note};
use crate::meter::with_meter;
use crate::model::Root;

#[derive(clap::Args)]
#[command(group = ArgGroup::new("mode").args(["full", "stream", "check", "model"]).required(true).multiple(true))]
pub struct Args {
    /// Fetch all the weights, and for Kimi K3, DSpark too. Run it again to resume, to add the vision tower to an
    /// install without one, or else to mend an install
    #[arg(long, conflicts_with = "stream")]
    full: bool,
    /// Fetch only the trunk, and DSpark; each expert is fetched when it is first needed, and kept
    #[arg(long)]
    stream: bool,
    /// The model's hub id. Alone, it fetches all the weights, unless the model was installed with --stream
    /// [default: moonshotai/Kimi-K3]
    #[arg(long, value_name = "REPO")]
    model: Option<String>,
    /// Also fetch what `setup-qwen` does
    #[arg(long)]
    include_qwen: bool,
    /// A further folder to spread the model over; may be repeated
    #[arg(long, value_name = "DIR")]
    drive: Vec<PathBuf>,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
#[command(
    after_help = "HF_ENDPOINT, HF_TOKEN, HF_TOKEN_PATH, HTTPS_PROXY, ALL_PROXY and the system's certificates are obeyed."
)]
pub struct Common {
    /// Say what would be fetched and where to, and write nothing
    #[arg(long, conflicts_with = "check")]
    dry_run: bool,
    /// Check every installed file against its hash, offline, and write nothing
    #[arg(long)]
    check: bool,
    /// Transfers at once
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u8).range(1..=64))]
    workers: u8,
    #[command(flatten)]
    root: Root,
}

struct Wanted<'a> {
    repo: &'a str,
    streams: bool,
    drives: &'a [PathBuf],
}

fn whole(repo: &str) -> Wanted<'_> {
    Wanted { repo, streams: false, drives: &[] }
}

pub fn setup(args: &Args) -> Result<()> {
    let known = known_models(&args.common.options());
    let asked = args.model.as_deref().unwrap_or(K3_REPO);
    let model = match matching(asked, known.iter().filter(|known| known.is_installed).map(|known| &*known.name))[..] {
        [installed] if !Repo::is_id(asked) => installed,
        _ => asked,
    };
    if !args.common.folder(model)?.exists() && cached_models().iter().any(|(name, _)| name == model) {
        note(&format!("{model} is in the Hugging Face cache too, where --model opens it without any setup\n"));
    }
    let streams = args.stream || !args.full && Store::is_streaming_install(&args.common.folder(model)?);
    let mut wanted = vec![Wanted { repo: model, streams, drives: &args.drive }];
    let has_dspark = !args.common.check || args.common.folder(DSPARK_REPO)?.exists();
    wanted.extend((has_dspark && model == K3_REPO).then(|| whole(DSPARK_REPO)));
    wanted.extend(QWEN_REPOS.into_iter().filter(|&repo| args.include_qwen && repo != model).map(whole));
    args.common.provide(wanted)
}

pub fn setup_qwen(args: &Common) -> Result<()> {
    args.provide(QWEN_REPOS.map(whole).into())
}

fn is_dspark(config: &Config) -> bool {
    config.text("model_type").is_ok_and(|kind| kind == "k3_dspark")
}

/// The bytes that a streaming install has from the start.
fn all_but_experts(config: &Config) -> Result<u64> {
    if is_dspark(config) {
        return Ok(0);
    }
    let model = Blueprint::imagine(config, false)?;
    let tower = model.tower().and_then(|tower| tower.ok()).map_or(0, |tower| tower.weights);
    Ok(model.weights.footprint.trunk() + model.weights.footprint.table + tower)
}

fn weights(store: &Store) -> Result<Weights> {
    Ok(if is_dspark(&store.config) { Manifest::of_everything(store)? } else { Blueprint::open(store, false)?.weights })
}

impl Common {
    fn folder(&self, repo: &str) -> Result<PathBuf> {
        if !Repo::is_id(repo) {
            return Err(format!("--model {repo:?} is not a hub id such as {K3_REPO}").into());
        }
        Ok(install_folder(&self.options(), repo)?)
    }

    fn options(&self) -> Options {
        self.root.options()
    }

    /// What an install of the earlier engine has is not fetched again.
    fn provide(&self, wanted: Vec<Wanted>) -> Result<()> {
        let Some(earlier) = earlier_install(&self.options()) else { return self.install(&wanted) };
        let mut rest = Vec::new();
        for wanted in wanted {
            let is_drafter = wanted.repo == DSPARK_REPO || QWEN_REPOS.contains(&wanted.repo);
            let drafter = earlier_drafter(&earlier, wanted.repo).filter(|_| is_drafter);
            match drafter {
                _ if self.folder(wanted.repo)?.exists() => rest.push(wanted),
                Some(folder) => line(format_args!("{} is in {} already", wanted.repo, folder.display()))?,
                None if wanted.repo == K3_REPO => self.complete_earlier(&earlier, &wanted)?,
                None => rest.push(wanted),
            }
        }
        if rest.is_empty() { Ok(()) } else { self.install(&rest) }
    }

    fn complete_earlier(&self, folder: &Path, wanted: &Wanted) -> Result<()> {
        if self.check {
            return check(wanted, folder);
        }
        let options = Options { model: Some(K3_REPO.into()), drives: wanted.drives.into(), ..self.options() };
        let survey = Survey::open(Source::find(&options)?, &options)?;
        let catalog = survey.blueprint.weights.catalog()?;
        let warming =
            Warming::new(catalog, &Usage::open(catalog, &[])?, if wanted.streams { 0 } else { u64::MAX }, true);
        let (missing, all) = catalog.missing_experts();
        line(format_args!(
            "{K3_REPO} is in {} already, with {} of {all} experts; {} to fetch",
            folder.display(),
            all - missing,
            Size(warming.bytes)
        ))?;
        if !self.dry_run {
            with_meter("fetching experts", warming.bytes, |progress| warming.run(self.workers.into(), progress))?;
        }
        let Some(tower) = EarlierTower::lacking(&survey.store)? else { return Ok(()) };
        line(format_args!("it lacks the vision tower; {} to fetch", Size(tower.bytes())))?;
        if !self.dry_run {
            with_meter("fetching the tower", tower.bytes(), |progress| tower.fetch(self.workers.into(), progress))?;
        }
        Ok(())
    }

    fn install(&self, wanted: &[Wanted]) -> Result<()> {
        if self.check {
            return wanted.iter().try_for_each(|wanted| check(wanted, &self.folder(wanted.repo)?));
        }
        let (mut setups, mut needs) = (Vec::new(), Vec::new());
        for Wanted { repo, streams, drives } in wanted {
            if setups.first().is_some_and(Setup::is_top_up) && Store::is_ready(&self.folder(repo)?) {
                continue;
            }
            // A model that can't be run is refused before its weights are asked for.
            let mut trunk = 0;
            let accept = |config: &Config| all_but_experts(config).map(|bytes| trunk = bytes);
            let mut setup = Setup::survey(repo, &self.folder(repo)?, drives, *streams, accept)?;
            let part = match (setup.is_top_up(), setup.streams()) {
                (true, _) => ", the vision tower only",
                (false, true) => ", the trunk only",
                (false, false) => "",
            };
            line(format_args!("{repo} at {}{part}", setup.repo.revision))?;
            for (folder, need, free) in setup.share_out(trunk)? {
                line(format_args!(
                    "  {} to fetch into {}, where {} is free",
                    Size(need),
                    folder.display(),
                    Size(free)
                ))?;
                needs.push((folder, need, free));
            }
            setups.push(setup);
        }
        Setup::check_room(&needs)?;
        for mut setup in setups.into_iter().filter(|_| !self.dry_run) {
            let (repo, weights) = (setup.repo.name.clone(), weights(&setup.prepare()?)?);
            if setup.is_repair {
                note(&format!("{repo} is installed already; checking it, and mending what is damaged\n"));
            }
            let catalog = weights.catalog()?;
            with_meter(&repo, setup.total(catalog), |progress| setup.fill(catalog, self.workers.into(), progress))?;
            line(format_args!("{repo} is installed"))?;
        }
        if wanted[0].drives.is_empty() || self.dry_run {
            Ok(())
        } else {
            line("`deltafin place` lets the drives share each layer's reads")
        }
    }
}

fn check(Wanted { repo, drives, .. }: &Wanted, folder: &Path) -> Result<()> {
    if !folder.exists() {
        return Err(format!("{repo} is not installed in {}", folder.display()).into());
    }
    let remedy = format!("the `deltafin setup --model {repo}` that installed it mends it");
    let weights = Store::open(folder, drives, None)
        .map_err(Into::into)
        .and_then(|store| weights(&store))
        .map_err(|error| format!("{error}; {remedy}"))?;
    let catalog = weights.catalog()?;
    let faults = with_meter(repo, catalog.bytes_to_check().0, |progress| catalog.check(true, progress))?;
    faults.iter().try_for_each(line)?;
    match faults.first() {
        Some(first) => Err(format!("{repo} has {} damaged files, such as {first}; {remedy}", faults.len()).into()),
        None => line(format_args!("{repo} is sound")),
    }
}
