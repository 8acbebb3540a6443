//! Holding a reply to its format, its tools and its reasoning budget. The model still chooses among what is allowed.
//!
//! A reply goes through [`Stage`]s, which its chat format's [`Layout`] makes from the chat's [`Demands`].

mod demands;
mod expansion;
mod json;
pub(crate) mod schema;
mod schemas;
mod stage;

use std::fmt;
use std::sync::Arc;

pub(crate) use demands::{Demands, Function};
pub(crate) use json::{Compiler, JsonMatcher};
pub(crate) use schemas::Schemas;
pub(crate) use stage::{Stage, Text, When};

use crate::json::Json;
use crate::{Chat, ChatError, Codec, Grammar, OutputParser, Specials, TextError};

/// The compiler of schemas recurses once for each linked type and each property. What isn't touched takes no memory.
const STACK_BYTES: usize = 512 << 20;

/// Where in a reply a stage is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Reasoning,
    OutOfBudget,
    AfterReasoning,
    Answer,
    AfterAnswer,
    Calls,
    /// The start of a call of this function.
    Call(usize),
    Arguments,
    ArgumentHeader,
    Value {
        property: usize,
        is_string: bool,
    },
    WholeArguments,
    AfterCall,
    Over,
}

/// What the reply holds so far.
#[derive(Clone, Default)]
pub(crate) struct Progress {
    pub has_reasoned: bool,
    pub calls: usize,
    /// The last call's function, and the properties that it has been given.
    pub tool: usize,
    pub given: Vec<usize>,
}

pub(crate) trait Layout: Send + Sync {
    fn stage(&self, place: Place, progress: &Progress, codec: &Codec) -> Result<Stage, TextError>;
}

/// What all copies of a guide share.
struct Rules {
    layout: Arc<dyn Layout>,
    functions: Arc<[Json]>,
    description: String,
    unenforced: Vec<String>,
}

/// Follows a reply token by token, and says what may come next.
#[derive(Clone)]
pub struct Guide {
    codec: Codec,
    rules: Arc<Rules>,
    stage: Stage,
    progress: Progress,
    is_over: bool,
}

impl fmt::Debug for Guide {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.description())
    }
}

impl Guide {
    /// `None` for a chat that asks for nothing to be enforced.
    pub(crate) fn new(codec: &Codec, chat: &Chat) -> Result<Option<Self>, ChatError> {
        let format = codec.format(chat)?;
        let opens_reasoning = format.opening(chat) == Grammar::K3Think;
        let demands = Demands::of(chat, format.thinks(), opens_reasoning)?;
        let needs_functions = format.reads_by_functions() && chat.declares_tools();
        if demands.only_limit_reasoning() && demands.reasoning_budget.is_none() && !needs_functions {
            return Ok(None);
        }
        let failed = |cause: &dyn fmt::Display| {
            ChatError::new(chat.dialect.format_field(), format!("has a schema that can't be enforced: {cause}"))
        };
        let compile = || {
            let description = demands.description();
            let mut schemas = Schemas::new(codec);
            let demands = demands.compile(&mut schemas).map_err(|cause| failed(&cause))?;
            let layout = format.layout(demands, &mut schemas);
            let functions = chat.declared_tools().filter(|_| needs_functions).map(|tool| tool.get("function").clone());
            Ok(Rules { layout, functions: functions.collect(), description, unenforced: schemas.into_unenforced() })
        };
        let rules = std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, compile);
            thread.map_err(|error| failed(&error))?.join().unwrap_or_else(|_| Err(failed(&"its compiler failed")))
        })?;

        let begun = chat.begun().filter(|begun| begun.has_content());
        let mut guide = Self {
            codec: codec.clone(),
            rules: Arc::new(rules),
            stage: Stage::new(Text::Nothing),
            progress: Progress { has_reasoned: begun.is_some(), ..Progress::default() },
            is_over: false,
        };
        guide.enter(if opens_reasoning { Place::Reasoning } else { Place::Answer })?;
        if let Some(begun) = begun.filter(|_| matches!(guide.stage.text, Text::Json(_))) {
            guide.take_up(&begun.content.concat(), chat)?;
        }
        Ok(Some(guide))
    }

    /// Follows the start of a formatted answer, which the client wrote.
    fn take_up(&mut self, answer: &str, chat: &Chat) -> Result<(), ChatError> {
        for id in self.codec.tokenizer().encode(answer, Specials::AsText)? {
            if !self.allows(id) {
                let complaint = "does not allow an answer that starts as the last message does";
                return Err(ChatError::new(chat.dialect.format_field(), complaint));
            }
            self.push(id)?;
        }
        Ok(())
    }

    /// Equal for guides that allow the same replies to one prompt.
    pub fn description(&self) -> &str {
        &self.rules.description
    }

    /// The keywords of the chat's schemas that the reply may still break.
    pub fn unenforced(&self) -> &[String] {
        &self.rules.unenforced
    }

    /// Like [`Codec::parser`], and knowing the chat's tools, as a template model's calls can't be read without them.
    pub fn parser(&self, grammar: Grammar) -> OutputParser {
        self.codec.parser_of_calls(grammar, &self.rules.functions)
    }

    /// Whether the reply has all that was asked for, and ends here.
    pub fn is_over(&self) -> bool {
        self.is_over
    }

    pub fn allows(&mut self, id: u32) -> bool {
        self.stage.allows(id, &self.codec)
    }

    /// Sets the logit of every token that is not allowed to minus infinity.
    pub fn mask(&mut self, logits: &mut [f32]) -> Result<(), TextError> {
        let mut allowed = vec![false; logits.len()];
        self.stage.mark_allowed(&mut allowed, &self.codec)?;
        for (logit, is_allowed) in logits.iter_mut().zip(allowed) {
            *logit = if is_allowed { *logit } else { f32::NEG_INFINITY };
        }
        match logits.iter().any(|logit| logit.is_finite()) {
            true => Ok(()),
            false => Err(TextError::Guide("no token of this model's vocabulary can come next".into())),
        }
    }

    /// The tokens that must come next, whatever the model thinks.
    pub fn forced(&self) -> &[u32] {
        self.stage.forced()
    }

    /// Takes a token that is allowed.
    pub fn push(&mut self, id: u32) -> Result<(), TextError> {
        self.stage.push(id, &self.codec)?.map_or(Ok(()), |place| self.enter(place))
    }

    fn enter(&mut self, place: Place) -> Result<(), TextError> {
        match place {
            Place::Reasoning => self.progress.has_reasoned = true,
            Place::Call(tool) => {
                self.progress.calls += 1;
                self.progress.tool = tool;
                self.progress.given.clear();
            }
            Place::Value { property, .. } => self.progress.given.push(property),
            _ => {}
        }
        self.is_over = place == Place::Over;
        self.stage = self.rules.layout.stage(place, &self.progress, &self.codec)?;
        if self.stage.budget == Some(0) { self.enter(Place::OutOfBudget) } else { Ok(()) }
    }
}
