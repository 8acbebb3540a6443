//! Which drafters there are for a model, and loading them.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use deltafin_drafters::{DSparkBlueprint, DraftError, Drafter, Lookup, Needs, Prediction, TextBlueprint};
use deltafin_text::Codec;
use deltafin_verifier::Model;

use crate::drafting::Slot;
use crate::source::folder_name;
use crate::stats::PREDICTION;
use crate::{Demands, DrafterChoice, EngineError, Options, Result, Source};

enum Blueprint {
    DSpark(Box<DSparkBlueprint>),
    Text(Box<TextBlueprint>),
}

struct Candidate {
    name: String,
    blueprint: Blueprint,
    needs: Needs,
}

/// The drafters that fit the model and the memory, with their weights still on disk.
pub struct DrafterSet {
    choice: DrafterChoice,
    candidates: Vec<Candidate>,
}

impl DrafterSet {
    /// `fits` says whether there is room for drafters with these needs in all.
    pub fn find(
        options: &Options,
        source: &Source,
        demands: &Demands,
        fits: impl Fn(Needs) -> Result<()>,
    ) -> Result<Self> {
        let mut drafter_set = Self { choice: options.drafter, candidates: Vec::new() };
        let installed = source.drafters(options, demands)?;
        let dspark = options.dspark.clone().or(installed.dspark);
        let text = if options.draft_models.is_empty() { installed.text } else { options.draft_models.clone() };
        let (dspark, text): (Option<PathBuf>, Vec<PathBuf>) = match options.drafter {
            DrafterChoice::Off | DrafterChoice::Lookup => (None, Vec::new()),
            DrafterChoice::Auto => (dspark, text),
            DrafterChoice::Dspark if dspark.is_some() => (dspark, Vec::new()),
            DrafterChoice::Text if !text.is_empty() => (None, text),
            DrafterChoice::Dspark => return Err(none_installed("dspark", "--dspark")),
            DrafterChoice::Text => return Err(none_installed("text", "--draft-model")),
        };
        if let Some(folder) = dspark {
            let opened = DSparkBlueprint::open(&folder, &demands.shape)
                .map(|open| (open.needs(), Blueprint::DSpark(open.into())));
            drafter_set.consider("dspark".into(), opened, &fits)?;
        }
        let mut text: Vec<_> = text.iter().map(|folder| (text_name(folder), TextBlueprint::open(folder))).collect();
        text.sort_by_key(|(_, opened)| opened.as_ref().map_or(0, |open| open.needs().weights));
        for (name, opened) in text {
            drafter_set.consider(name, opened.map(|open| (open.needs(), Blueprint::Text(open.into()))), &fits)?;
        }
        Ok(drafter_set)
    }

    fn consider(
        &mut self,
        name: String,
        opened: std::result::Result<(Needs, Blueprint), DraftError>,
        fits: impl Fn(Needs) -> Result<()>,
    ) -> Result<()> {
        let (needs, blueprint) = match opened {
            Ok(opened) => opened,
            Err(cause) => return do_without(self.choice, &name, cause),
        };
        if let Err(cause) = fits(self.needs() + needs) {
            return do_without(self.choice, &name, format_args!("with it, {cause}"));
        }
        self.candidates.push(Candidate { name, blueprint, needs });
        Ok(())
    }

    pub fn needs(&self) -> Needs {
        self.candidates.iter().fold(Needs::default(), |all, candidate| all + candidate.needs)
    }

    pub fn load(self, model: &Model, on_card: bool, codec: &Codec) -> Result<Vec<Slot>> {
        let mut slots = Vec::new();
        if self.choice != DrafterChoice::Off {
            slots.push(Slot::new(PREDICTION.into(), Box::new(Prediction::default()), true, 0));
        }
        if matches!(self.choice, DrafterChoice::Auto | DrafterChoice::Lookup) {
            slots.push(Slot::new("lookup".into(), Box::new(Lookup::default()), true, 0));
        }
        for Candidate { name, blueprint, needs } in self.candidates {
            let loaded: std::result::Result<Box<dyn Drafter>, _> = match blueprint {
                Blueprint::DSpark(dspark) => dspark.load(model.device(), on_card).map(|dspark| Box::new(dspark) as _),
                Blueprint::Text(text) => {
                    text.load(model.device().clone(), on_card, codec.clone()).map(|text| Box::new(text) as _)
                }
            };
            match loaded {
                Ok(drafter) => slots.push(Slot::new(name, drafter, false, needs.fixed)),
                Err(cause) => do_without(self.choice, &name, cause)?,
            }
        }
        Ok(slots)
    }
}

fn text_name(folder: &Path) -> String {
    // A folder in the Hugging Face cache is named after its commit.
    let repo = folder.ancestors().nth(2).map(folder_name).filter(|name| name.starts_with("models--"));
    let name = repo.and_then(|repo| repo.splitn(3, "--").last().map(String::from));
    format!("text:{}", name.unwrap_or_else(|| folder_name(folder)).escape_debug())
}

fn none_installed(kind: &str, flag: &str) -> EngineError {
    EngineError::Setup(format!("--drafter {kind}: none is installed for this model; give its folder with {flag}"))
}

fn do_without(choice: DrafterChoice, name: &str, cause: impl Display) -> Result<()> {
    if choice != DrafterChoice::Auto {
        return Err(EngineError::Setup(format!("the drafter {name} can't be used: {cause}")));
    }
    tracing::warn!("carrying on without the drafter {name}: {cause}");
    Ok(())
}
