//! `deltafin doctor`. It changes no model, and never goes online.

use std::fmt::Display;

use deltafin_engine::{Card, Engine, Extras, Options, PortableCard, Source, Spine, Survey, budget, known_models};
use deltafin_kernels::{Cpu, Isa, Subnormals, check_operations};
use deltafin_storage::{Catalog, Size, free_space};
use deltafin_text::Codec;

use crate::console::line;
use crate::known_answer::Verdict;
use crate::machine::{self, Gpu, gigabytes};
use crate::meter::with_meter;
use crate::model::ModelArgs;
use crate::{Result, known_answer};

const FAULTS_SHOWN: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// Also read every copy of every weight, and hold it to its recorded hash or checksum. The real Kimi K3 is
    /// first given a prompt whose answer is known
    #[arg(long)]
    deep: bool,
    /// Only describe the machine and check each of its GPUs, for a fault report. It shows no name, path or prompt
    #[arg(long, conflicts_with = "deep")]
    report: bool,
    #[command(flatten)]
    model: ModelArgs,
}

#[derive(Default)]
struct Report {
    problems: Vec<String>,
}

impl Report {
    fn note(&self, topic: &str, text: impl Display) -> Result<()> {
        line(format_args!("note     {topic}: {text}"))
    }

    /// Gives what was found, if all is well.
    fn check<T>(&mut self, topic: &str, found: Result<(T, String)>) -> Result<Option<T>> {
        match found {
            Ok((value, text)) => line(format_args!("ok       {topic}: {text}")).map(|()| Some(value)),
            Err(error) => {
                self.problems.push(error.to_string());
                line(format_args!("PROBLEM  {topic}: {error}")).map(|()| None)
            }
        }
    }
}

pub fn doctor(args: &Args) -> Result<()> {
    let (options, mut report) = (args.model.options(), Report::default());
    if args.report {
        return crate::report::report(&options);
    }
    report.check("kernels", kernels(&options))?;
    let card = gpu(&mut report, &options, &args.model.extras(Extras::default()))?;
    let memory = report.check(
        "memory",
        budget(options.memory).map(|bytes| (bytes, format!("{} may be used", Size(bytes)))).map_err(Into::into),
    )?;
    models(&mut report, args, (memory, card))?;
    match report.problems.as_slice() {
        [] => Ok(()),
        [only] => Err(only.clone().into()),
        [first, others @ ..] => Err(format!("{first}; and {} more problems", others.len()).into()),
    }
}

/// The one that is asked for or is the default, or else all that are installed.
fn models(report: &mut Report, args: &Args, machine: (Option<u64>, Option<Gpu>)) -> Result<()> {
    let options = args.model.options();
    let mut others = known_models(&options);
    others.retain(|known| options.model.is_none() && known.is_model());
    let sources = match Source::on_disk(&options).transpose() {
        Some(source) => vec![source],
        None => {
            let named =
                |name: &str| Source::on_disk(&Options { model: Some(name.into()), ..options.clone() }).transpose();
            others.iter().filter(|known| known.is_installed).filter_map(|known| named(&known.name)).collect()
        }
    };
    others.retain(|known| sources.iter().flatten().all(|source| source.folder != known.folder));
    if sources.is_empty() && others.is_empty() {
        let text =
            "only k3-mini, a tiny stand-in, not Kimi K3; `deltafin plan` and `deltafin setup` are the next steps";
        report.note("model", text)?;
    }
    for source in sources {
        match source {
            Ok(source) => model(report, source, args, &machine)?,
            Err(error) => report.check::<()>("model", Err(error.into())).map(drop)?,
        }
    }
    others
        .iter()
        .try_for_each(|other| report.note("model", format_args!("{} is here too; --model checks it", other.name)))
}

/// The first of CUDA and Metal or Vulkan that can be used. One that is there and can't be is a problem.
fn gpu(report: &mut Report, options: &Options, extras: &Extras) -> Result<Option<Gpu>> {
    let problems = report.problems.len();
    if let Some(found) = machine::find_cuda(options, extras).transpose()
        && let Some(card) = report.check("GPU", found.and_then(|card| cuda(card, options)))?
    {
        return Ok(Some(Gpu::Cuda(card)));
    }
    let opened = |card: PortableCard| card.open(options).map(|device| (card.measure(&device), card));
    match PortableCard::find(options, extras, None).and_then(|found| found.map(opened).transpose()) {
        Ok(Some((Ok(speeds), card))) => {
            let (name, speeds, budget) = (&card.adapter.name, machine::describe_card(speeds), Size(card.budget));
            let text =
                format!("{name} gives the same bits with subnormals flushed, and {budget} may be used; {speeds}");
            report.check("GPU", Ok((Gpu::Portable(card), text)))
        }
        Ok(Some((Err(cause), _))) => report.note("GPU", format_args!("none is used: {cause}")).map(|()| None),
        Ok(None) if report.problems.len() > problems => Ok(None),
        Ok(None) => report.note("GPU", "none is used").map(|()| None),
        Err(cause) => report.check("GPU", Err(cause.into())),
    }
}

/// The card, if it gives the bits of the scalar code.
fn cuda(card: Card, options: &Options) -> Result<(Card, String)> {
    let speeds = machine::card(&card, options).map_err(|cause| format!("{} can't be used: {cause}", card.gpu.name))?;
    if let Some(how) = check_operations(&card.open(options, false)?, Subnormals::Keep)? {
        let name = &card.gpu.name;
        return Err(
            format!("{name} gives other bits than scalar code ({how}); use --device cpu, and test the card").into()
        );
    }
    let (name, speeds) = (&card.gpu.name, machine::describe_card(speeds));
    let text = format!("{name} gives the same bits, and {} may be used; {speeds}", Size(card.budget));
    Ok((card, text))
}

/// Every instruction set must give the bits of the scalar code.
fn kernels(options: &Options) -> Result<((), String)> {
    for isa in Isa::available().chain(options.isa) {
        if let Some(how) = check_operations(&Cpu::new(Some(isa), options.threads)?, Subnormals::Keep)? {
            return Err(format!(
                "{isa} gives other bits than scalar code ({how}); choose another with --isa, \
                 and test the processor and its memory"
            )
            .into());
        }
    }
    Ok(((), format!("the same bits from {}", Vec::from_iter(Isa::available().map(Isa::name)).join(", "))))
}

fn model(report: &mut Report, source: Source, args: &Args, (memory, card): &(Option<u64>, Option<Gpu>)) -> Result<()> {
    let (options, deep) = (&args.model.options(), args.deep);
    let (meta, found) = (source.meta(), format!("{} in {}", source.name.escape_debug(), source.folder.display()));
    let survey =
        report.check("model", Survey::open(source, options).map(|survey| (survey, found)).map_err(Into::into))?;
    let described = |codec: Codec| (codec.clone(), format!("{} ids", codec.tokenizer().vocab_size()));
    let codec = survey.as_ref().map_or_else(|| Ok(Codec::open(meta)?), Survey::codec);
    let codec = report.check("tokenizer", codec.map(described).map_err(Into::into))?;
    let Some(mut survey) = survey else { return Ok(()) };
    match codec.filter(|_| survey.blueprint.tower().is_some()).map(|codec| survey.lacks_sight(&codec)) {
        Some(Some(reason)) => report.note("images", reason)?,
        Some(None) => report.check("images", Ok(((), "the vision tower is there".into()))).map(drop)?,
        None => {}
    }
    if let Some(card) = card {
        card.add_to(&mut survey.demands);
    }
    if let Some(memory) = *memory {
        report.check("plan", survey.plan(memory, options).map(|plan| ((), plan.to_string())).map_err(Into::into))?;
    }
    let catalog = survey.blueprint.weights.catalog()?;
    for (drive, folder) in survey.store.folders().into_iter().enumerate() {
        let describe = || {
            let reads = match catalog.probe(drive)? {
                Some((speed, true)) => format!("reads at {}", gigabytes(speed)),
                Some((speed, false)) => format!(
                    "reads at {} through the page cache, as its file system refuses direct reads",
                    gigabytes(speed)
                ),
                None => "holds nothing of this model; `deltafin place` fills it".into(),
            };
            Ok(((), format!("{} has {} free, and {reads}", folder.display(), Size(free_space(folder)?.1))))
        };
        report.check("drive", describe())?;
    }
    if let (missing @ 1.., all) = catalog.missing_experts() {
        report.note(
            "experts",
            format_args!("{missing} of {all} are on no drive; `deltafin warm-expert-cache` fetches ahead of need"),
        )?;
    }
    if deep && survey.is_real_k3() {
        match catalog.missing_experts().0 {
            0 => confirm(report, args)?,
            _ => report.note("answer", "the known prompt is not run, as it would fetch experts")?,
        }
    }
    files(report, catalog, deep)
}

/// The answer is another engine's, whose norms differ slightly. So only the first token must agree.
fn confirm(report: &mut Report, args: &Args) -> Result<()> {
    let options = Options { spine: Spine::Bf16, state_disk: Some(0), records_no_use: true, ..args.model.options() };
    let engine = Engine::open_with(&options, &args.model.extras(Extras::default()));
    let found = match engine.map_err(Into::into).and_then(|mut engine| known_answer::K3.check(&mut engine)) {
        Ok(Verdict { differs_at: None, text }) => Ok(((), text)),
        Ok(Verdict { differs_at: Some(1), text }) => Err(format!("{text}; please report this").into()),
        Ok(Verdict { text, .. }) => {
            return report.note("answer", format_args!("{text}. That is another engine's text, so it may be no fault"));
        }
        Err(error) => Err(error),
    };
    report.check("answer", found).map(drop)
}

fn files(report: &mut Report, catalog: &Catalog, deep: bool) -> Result<()> {
    let (bytes, unrecorded) = catalog.bytes_to_check();
    let faults = with_meter("checking", bytes, |progress| catalog.check(deep, progress))?;
    for fault in faults.iter().take(FAULTS_SHOWN) {
        report.check::<()>("files", Err(fault.to_string().into()))?;
    }
    match (faults.len(), deep) {
        (0, false) => report.check("files", Ok(((), "all have their lengths; --deep reads them".into()))).map(drop),
        (0, true) if unrecorded == 0 => report.check("files", Ok(((), "all match their hashes".into()))).map(drop),
        (0, true) => report.note(
            "files",
            format_args!(
                "{} read; {} of it has no recorded hash, \
             and was only searched for zeros, NaN scales and copies that differ",
                Size(bytes),
                Size(unrecorded)
            ),
        ),
        (count, _) => report.note(
            "files",
            format_args!(
                "{count} are at fault. `deltafin setup` mends an install; \
             delete a damaged copy, and `deltafin place` makes it anew"
            ),
        ),
    }
}
