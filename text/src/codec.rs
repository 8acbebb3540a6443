use std::path::Path;
use std::sync::{Arc, OnceLock};

use serde::Deserialize;

use crate::format::ChatFormat;
use crate::guide::Compiler;
use crate::image::{self, Preprocessor, Room};
use crate::json::Json;
use crate::output::Syntax;
use crate::template::{ChatTemplate, TemplateConfig};
use crate::{
    Chat, ChatError, Grammar, Guide, Image, Outline, OutputParser, Prompt, Specials, TextError, Tokenizer, files, k3,
};

const FILL_IN_TOKENS: [[&str; 3]; 2] =
    [["<fim_prefix>", "<fim_suffix>", "<fim_middle>"], ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]];

/// A model's tokenizer, chat format and stop tokens. Cloning is cheap.
#[derive(Clone, Debug)]
pub struct Codec(Arc<Parts>, Sight);

/// How images are prepared and which there is room for, or else why none is taken.
type Sight = Result<(Arc<Preprocessor>, Room), Arc<str>>;

#[derive(Debug)]
struct Parts {
    tokenizer: Tokenizer,
    format: Option<Box<dyn ChatFormat>>,
    stop_tokens: Vec<u32>,
    /// Made when first needed, as it indexes the whole vocabulary.
    schema_compiler: OnceLock<Result<Compiler, String>>,
}

impl Codec {
    /// Needs only the tokenizer's files; `generation_config.json` and `config.json` add stop tokens if present.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self, TextError> {
        let folder = folder.as_ref();
        let tokenizer = Tokenizer::open(folder)?;
        let (format, mut stop_tokens) = if tokenizer.is_k3() {
            let markers = k3::Markers::find(&tokenizer, folder)?;
            let stops = [Some(markers.end_of_message), tokenizer.special_id("[EOS]")];
            (Some(Box::new(markers) as Box<dyn ChatFormat>), stops.into_iter().flatten().collect())
        } else {
            let config = TemplateConfig::read(folder)?;
            let stops = Vec::from_iter(config.eos_token().and_then(|name| tokenizer.special_id(name)));
            let template = ChatTemplate::open(folder, &config)?;
            (template.map(|template| Box::new(template) as _), stops)
        };
        for name in ["generation_config.json", "config.json"] {
            for id in configured_stop_tokens(&folder.join(name))? {
                if !stop_tokens.contains(&id) {
                    stop_tokens.push(id);
                }
            }
        }
        let parts = Parts { tokenizer, format, stop_tokens, schema_compiler: OnceLock::new() };
        Ok(Self(Arc::new(parts), Err("this model reads only text".into())).with_preprocessor_in(folder))
    }

    /// For a model whose `preprocessor_config.json` is not beside its tokenizer.
    pub fn with_preprocessor_in(self, folder: &Path) -> Self {
        let sight = match self.tokenizer().is_k3().then(|| Preprocessor::open(folder, self.tokenizer())) {
            Some(Ok(preprocessor)) => Ok((preprocessor.into(), Room { tokens: usize::MAX, bytes: u64::MAX })),
            Some(Err(cause)) => Err(cause.to_string().into()),
            None => self.1,
        };
        Self(self.0, sight)
    }

    /// It refuses every image, for this reason.
    pub fn without_images(self, reason: String) -> Self {
        Self(self.0, Err(reason.into()))
    }

    /// It refuses an image that has more tokens, or takes more [bytes](Image::preparing_bytes).
    pub fn with_room_for_images(self, tokens: usize, bytes: u64) -> Self {
        Self(self.0, self.1.map(|(preprocessor, _)| (preprocessor, Room { tokens, bytes })))
    }

    /// The pixels on a side of an image's patch, or else why no image is taken.
    pub fn patch_size(&self) -> Result<usize, &str> {
        self.1.as_ref().map(|(preprocessor, _)| preprocessor.patch()).map_err(|reason| &**reason)
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.0.tokenizer
    }

    pub fn stop_tokens(&self) -> &[u32] {
        &self.0.stop_tokens
    }

    pub fn render(&self, chat: &Chat) -> Result<Prompt, ChatError> {
        self.render_up_to(chat, usize::MAX)
    }

    /// Gives up as [`Tokenizer::encode_up_to`] does. It refuses images, of which a prompt's ids say too little.
    pub fn render_up_to(&self, chat: &Chat, limit: usize) -> Result<Prompt, ChatError> {
        if let Some(file) = chat.images().next() {
            return Err(ChatError::new(&file.path, "is an image, and only text is supported here; remove it"));
        }
        self.render_with_outline(chat, limit).map(|(prompt, _)| prompt)
    }

    /// The model must be given the outline's [images](Outline::images) with the prompt.
    pub fn render_with_outline(&self, chat: &Chat, limit: usize) -> Result<(Prompt, Outline), ChatError> {
        self.format(chat)?.render(chat, self.images(chat)?, self.tokenizer(), limit)
    }

    fn images(&self, chat: &Chat) -> Result<Vec<Image>, ChatError> {
        match (&self.1, chat.images().next()) {
            (Ok((preprocessor, room)), _) => image::measure(chat.images(), preprocessor, *room),
            (Err(reason), Some(file)) => Err(ChatError::new(&file.path, format_args!("is an image, but {reason}"))),
            (Err(_), None) => Ok(Vec::new()),
        }
    }

    /// What holds the reply to the chat's format, tools and reasoning budget, if they ask for anything.
    pub fn guide(&self, chat: &Chat) -> Result<Option<Guide>, ChatError> {
        Guide::new(self, chat)
    }

    /// Whether the model can reason before it answers.
    pub fn thinks(&self) -> bool {
        self.0.format.as_ref().is_some_and(|format| format.thinks())
    }

    /// What the chat's request holds that changes nothing with this model.
    pub fn without_effect(&self, chat: &Chat) -> Vec<String> {
        let thinks = self.thinks();
        chat.dropped.iter().chain(chat.thinking_fields.iter().filter(|_| !thinks)).cloned().collect()
    }

    /// The tokens before a prefix, before a suffix and before the text between them, if the model has such.
    pub fn fill_in_tokens(&self) -> Option<[u32; 3]> {
        // Qwen's are tokens of their own without being specials.
        let id = |name| Some(<[u32; 1]>::try_from(self.tokenizer().encode(name, Specials::Allowed).ok()?).ok()?[0]);
        FILL_IN_TOKENS.iter().find_map(|[prefix, suffix, middle]| Some([id(prefix)?, id(suffix)?, id(middle)?]))
    }

    pub fn parser(&self, grammar: Grammar) -> OutputParser {
        self.parser_of_calls(grammar, &Arc::default())
    }

    pub(crate) fn parser_of_calls(&self, grammar: Grammar, functions: &Arc<[Json]>) -> OutputParser {
        let syntax = match &self.0.format {
            _ if grammar == Grammar::Raw => Syntax::Raw,
            Some(format) => format.syntax(grammar, functions),
            None => Syntax::Plain,
        };
        OutputParser::new(self.clone(), syntax)
    }

    pub(crate) fn format(&self, chat: &Chat) -> Result<&dyn ChatFormat, ChatError> {
        let complaint = "cannot be used: this model has no chat template. Send a raw prompt, or use an instruct model";
        self.0.format.as_deref().ok_or_else(|| ChatError::new(chat.dialect.conversation_field(), complaint))
    }

    pub(crate) fn schema_compiler(&self) -> Result<&Compiler, String> {
        let compiler = self.0.schema_compiler.get_or_init(|| Compiler::new(self.tokenizer())).as_ref();
        compiler.map_err(|cause| format!("this tokenizer is of no use for it: {cause}"))
    }

    /// Whether the token stands for text, and not for a marker or the end.
    pub(crate) fn is_text(&self, id: u32) -> bool {
        let tokenizer = self.tokenizer();
        !tokenizer.is_special(id) && !tokenizer.token_bytes(id).is_empty() && !self.stop_tokens().contains(&id)
    }
}

fn configured_stop_tokens(path: &Path) -> Result<Vec<u32>, TextError> {
    #[derive(Default, Deserialize)]
    struct Config {
        eos_token_id: Option<Ids>,
    }

    #[derive(Deserialize)]
    #[serde(untagged, expecting = "`eos_token_id` must be a token id or a list of them")]
    enum Ids {
        One(u32),
        Many(Vec<u32>),
    }

    Ok(match files::read_optional_json::<Config>(path)?.eos_token_id {
        None => Vec::new(),
        Some(Ids::One(id)) => vec![id],
        Some(Ids::Many(ids)) => ids,
    })
}
