//! The chat format of a model that ships a Jinja template.

mod calls;
mod config;
mod jinja;
mod layout;
mod markup;
mod render;
mod shield;
mod variables;

use std::path::Path;
use std::sync::Arc;

pub use config::TemplateConfig;
pub use markup::Markup;

use crate::format::ChatFormat;
use crate::guide::{Demands, Layout, Schemas};
use crate::json::Json;
use crate::output::Syntax;
use crate::{Chat, ChatError, Grammar, Image, Outline, Prompt, TextError, Tokenizer, files};
use calls::Family;
use jinja::Jinja;

const OPEN_THINK: &str = "<think>";
const CLOSE_THINK: &str = "</think>";
/// As models write it, with its line feeds.
const END_OF_REASONING: &str = "\n</think>\n\n";

#[derive(Debug)]
pub struct ChatTemplate {
    jinja: Jinja,
    /// How the model writes calls, if we can read them.
    family: Option<Family>,
    thinks: bool,
}

impl ChatTemplate {
    /// `chat_template.jinja` comes before the config's template.
    pub fn open(folder: &Path, config: &TemplateConfig) -> Result<Option<Self>, TextError> {
        let own_file = folder.join("chat_template.jinja");
        let (path, source) = match files::read_optional(&own_file)? {
            Some(source) => (own_file.as_path(), Some(source)),
            None => (config.path(), config.chat_template()?.map(String::from)),
        };
        let Some(source) = source else { return Ok(None) };
        Ok(Some(Self {
            jinja: Jinja::compile(&source, config).map_err(|error| TextError::file(path, error))?,
            family: Family::of(&source),
            thinks: source.contains(OPEN_THINK) || source.contains(CLOSE_THINK),
        }))
    }
}

impl ChatFormat for ChatTemplate {
    fn render(
        &self,
        chat: &Chat,
        _: Vec<Image>,
        tokenizer: &Tokenizer,
        limit: usize,
    ) -> Result<(Prompt, Outline), ChatError> {
        render::render(chat, tokenizer, self, limit)
    }

    fn thinks(&self) -> bool {
        self.thinks
    }

    fn opening(&self, chat: &Chat) -> Grammar {
        render::opening(chat, self)
    }

    fn syntax(&self, grammar: Grammar, functions: &Arc<[Json]>) -> Syntax {
        let calls = self.family.filter(|_| !functions.is_empty());
        match calls.is_some() || self.thinks {
            true => Syntax::Markup(Markup::new(grammar == Grammar::K3Think, self.thinks, calls, functions.clone())),
            false => Syntax::Plain,
        }
    }

    fn reads_by_functions(&self) -> bool {
        true
    }

    fn layout(&self, demands: Demands, schemas: &mut Schemas) -> Arc<dyn Layout> {
        Arc::new(layout::MarkupLayout::new(self.family, self.thinks, demands, schemas))
    }
}
