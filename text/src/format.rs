//! What differs between K3's chat format and a template's.

use std::fmt::Debug;
use std::sync::Arc;

use crate::guide::{Demands, Layout, Schemas};
use crate::json::Json;
use crate::output::Syntax;
use crate::{Chat, ChatError, Grammar, Image, Outline, Prompt, Tokenizer};

pub trait ChatFormat: Debug + Send + Sync {
    /// Text is left out once there are `limit` ids. `images` are the chat's, of which only K3's format is given any.
    fn render(
        &self,
        chat: &Chat,
        images: Vec<Image>,
        tokenizer: &Tokenizer,
        limit: usize,
    ) -> Result<(Prompt, Outline), ChatError>;

    fn thinks(&self) -> bool;

    /// Where the reply to this chat starts.
    fn opening(&self, chat: &Chat) -> Grammar;

    /// What reads a reply that may call these functions.
    fn syntax(&self, grammar: Grammar, functions: &Arc<[Json]>) -> Syntax;

    /// Whether that reader needs to know them.
    fn reads_by_functions(&self) -> bool;

    /// What holds a reply to the demands.
    fn layout(&self, demands: Demands, schemas: &mut Schemas) -> Arc<dyn Layout>;
}
