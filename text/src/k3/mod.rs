//! Kimi K3's chat format: nested tags, built from four marker tokens and ordinary text.

mod arguments;
mod instructions;
mod layout;
mod parameters;
mod render;
mod results;
mod writer;

use std::path::Path;
use std::sync::Arc;

use crate::format::ChatFormat;
use crate::guide::{Demands, Layout, Schemas};
use crate::json::Json;
use crate::output::{Syntax, Tags};
use crate::{Chat, ChatError, Grammar, Image, Outline, Prompt, TextError, Tokenizer};

#[derive(Clone, Copy, Debug)]
pub struct Markers {
    pub open: u32,
    pub close: u32,
    pub separator: u32,
    pub end_of_message: u32,
}

impl Markers {
    /// By name, since the ids depend on the size of the vocabulary.
    pub fn find(tokenizer: &Tokenizer, folder: &Path) -> Result<Self, TextError> {
        let id = |name| {
            tokenizer.special_id(name).ok_or_else(|| {
                let cause = format!("added_tokens_decoder lacks {name}, which K3's chat format needs");
                TextError::file(&folder.join("tokenizer_config.json"), cause)
            })
        };
        Ok(Self {
            open: id("<|open|>")?,
            close: id("<|close|>")?,
            separator: id("<|sep|>")?,
            end_of_message: id("<|end_of_msg|>")?,
        })
    }
}

impl ChatFormat for Markers {
    fn render(
        &self,
        chat: &Chat,
        images: Vec<Image>,
        tokenizer: &Tokenizer,
        limit: usize,
    ) -> Result<(Prompt, Outline), ChatError> {
        render::render(chat, images, tokenizer, *self, limit)
    }

    fn thinks(&self) -> bool {
        true
    }

    fn opening(&self, chat: &Chat) -> Grammar {
        render::opening(chat)
    }

    fn syntax(&self, grammar: Grammar, _: &Arc<[Json]>) -> Syntax {
        match grammar {
            Grammar::Plain => Syntax::Plain,
            _ => Syntax::Tags(Tags::new(*self, grammar == Grammar::K3Think)),
        }
    }

    fn reads_by_functions(&self) -> bool {
        false
    }

    fn layout(&self, demands: Demands, schemas: &mut Schemas) -> Arc<dyn Layout> {
        Arc::new(layout::TagLayout::new(*self, demands, schemas))
    }
}
