//! A chat request, checked, and independent of its API and of any model's format.

mod body;
mod completions;
mod content;
mod effort;
mod field;
mod images;
mod messages;
mod responses;
mod thinking;

use std::collections::HashMap;

pub use effort::Effort;

use crate::ChatError;
use crate::image::ImageFile;
use crate::json::Json;
use body::Body;
use content::Parts;

/// The name of a result whose call is no longer in the conversation.
const UNKNOWN_TOOL: &str = "unknown";
/// Anthropic's limit.
const MOST_CACHE_MARKS: usize = 4;

/// An API in which chats are asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dialect {
    ChatCompletions,
    Responses,
    Messages,
}

#[derive(Clone, Debug)]
pub struct Chat {
    pub(crate) dialect: Dialect,
    pub(crate) messages: Vec<Message>,
    /// Whether the last message is the start of the reply.
    pub(crate) continues: bool,
    /// A non-empty array, in the form of chat completions.
    pub(crate) tools: Option<Json>,
    /// Where each of them stands in the request.
    pub(crate) tool_paths: Vec<String>,
    pub(crate) tool_choice: ToolChoice,
    /// If only some of the tools may be called.
    pub(crate) allowed_tools: Option<Vec<String>>,
    pub(crate) response_format: ResponseFormat,
    /// Whether a format that can't be enforced in full is refused.
    pub(crate) is_format_strict: bool,
    pub(crate) requested_effort: Option<Effort>,
    /// The request switched thinking on, whether or not it named an effort.
    pub(crate) thinking_enabled: bool,
    pub(crate) reasoning_budget: Option<usize>,
    /// The fields that ask for thinking, or limit it.
    pub(crate) thinking_fields: Vec<String>,
    /// What was left out of the request.
    pub(crate) dropped: Vec<String>,
    default_effort: Effort,
}

#[derive(Clone, Debug)]
pub(crate) struct Message {
    pub role: Role,
    pub name: Option<String>,
    /// The text parts; a plain string is one.
    pub content: Vec<String>,
    /// Each with the index of the empty part that stands for it.
    pub images: Vec<(usize, ImageFile)>,
    /// Where it stands in the request.
    pub path: String,
    /// Whether the client expects later requests to share all up to its end.
    pub has_cache_mark: bool,
    /// So many of its last parts follow such a mark, if one stands among them.
    pub parts_after_mark: Option<usize>,
}

#[derive(Clone, Debug)]
pub(crate) enum Role {
    System {
        tools: Option<Json>,
    },
    User,
    Assistant {
        reasoning: String,
        calls: Vec<PastCall>,
    },
    Tool {
        call_id: Option<String>,
        tool: Option<String>,
        /// For a result that answers no call of the last assistant message.
        fallback_name: Option<String>,
    },
}

#[derive(Clone, Debug)]
pub(crate) struct PastCall {
    pub id: Option<String>,
    pub name: String,
    /// As sent, so not always valid JSON; empty for none.
    pub arguments: String,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ToolChoice {
    Auto,
    None,
    Required,
    Named(String),
}

#[derive(Clone, Debug)]
pub(crate) enum ResponseFormat {
    Text,
    JsonObject,
    JsonSchema(Json),
}

/// The start of a reply, as the client wrote it.
#[derive(Clone, Copy)]
pub(crate) struct Begun<'a> {
    pub reasoning: &'a str,
    pub content: &'a [String],
    pub name: Option<&'a str>,
}

impl Begun<'_> {
    pub fn has_content(&self) -> bool {
        self.content.iter().any(|part| !part.is_empty())
    }
}

impl Message {
    fn new(role: Role, content: Vec<String>, path: &str) -> Self {
        let (images, path) = (Vec::new(), path.into());
        Self { role, name: None, content, images, path, has_cache_mark: false, parts_after_mark: None }
    }

    fn of_parts(role: Role, parts: Parts, path: &str) -> Result<Self, ChatError> {
        match role {
            Role::User | Role::Tool { .. } => Ok(Self { images: parts.images, ..Self::new(role, parts.texts, path) }),
            _ => Ok(Self::new(role, parts.only_texts()?, path)),
        }
    }
}

impl Role {
    fn result(call_id: Option<&str>) -> Self {
        Self::Tool { call_id: call_id.map(String::from), tool: None, fallback_name: None }
    }
}

impl Dialect {
    /// The field that holds the conversation.
    pub fn conversation_field(self) -> &'static str {
        if self == Self::Responses { "input" } else { "messages" }
    }

    pub(crate) fn format_field(self) -> &'static str {
        match self {
            Self::ChatCompletions => "response_format",
            Self::Responses => "text.format",
            Self::Messages => "output_config.format",
        }
    }
}

impl Chat {
    /// A conversation of one user message.
    pub fn user(text: impl Into<String>) -> Self {
        Self::of(Dialect::ChatCompletions, vec![Message::new(Role::User, vec![text.into()], "messages[0]")])
    }

    /// The same, with images before the text. Each is a file's name and its bytes.
    pub fn user_with_images(text: impl Into<String>, images: Vec<(String, Vec<u8>)>) -> Self {
        let mut chat = Self::user(text);
        let message = &mut chat.messages[0];
        for (index, (path, bytes)) in images.into_iter().enumerate() {
            message.content.insert(index, String::new());
            message.images.push((index, ImageFile { path, bytes: bytes.into() }));
        }
        chat
    }

    /// Reads the fields of a chat completions request that shape the prompt, as Moonshot's encoder does, and ignores the
    /// others. Null means absent, except inside tools and schemas.
    pub fn from_json(body: &str) -> Result<Self, ChatError> {
        completions::read(&Body::parse(body, &[])?)
    }

    /// Like [`from_json`](Self::from_json) for any API, and for a server: it refuses what the prompt would silently
    /// lack, and takes a result whose call is gone. Content parts of the `dropped_types` are left out.
    pub fn read(dialect: Dialect, body: &str, dropped_types: &[String]) -> Result<Self, ChatError> {
        let body = Body::parse(body, dropped_types)?;
        let mut chat = match dialect {
            Dialect::ChatCompletions => completions::read(&body).and_then(|chat| completions::check(&body, chat))?,
            Dialect::Responses => responses::read(&body)?,
            Dialect::Messages => messages::read(&body)?,
        };
        chat.name_stray_results();
        Ok(chat)
    }

    /// Sets the effort for a request that names none. A model that cannot think ignores it.
    pub fn set_default_effort(&mut self, effort: Effort) {
        self.default_effort = effort;
    }

    /// Has the reasoning closed after this many tokens, unless the request asks for fewer.
    pub fn limit_reasoning(&mut self, tokens: usize) {
        self.reasoning_budget = Some(self.reasoning_budget.map_or(tokens, |own| own.min(tokens)));
    }

    pub fn declares_tools(&self) -> bool {
        self.declared_tools().next().is_some()
    }

    /// Whether `tool_choice` names one function.
    pub fn names_a_tool(&self) -> bool {
        matches!(self.tool_choice, ToolChoice::Named(_))
    }

    fn of(dialect: Dialect, messages: Vec<Message>) -> Self {
        Self {
            dialect,
            messages,
            continues: false,
            tools: None,
            tool_paths: Vec::new(),
            tool_choice: ToolChoice::Auto,
            allowed_tools: None,
            response_format: ResponseFormat::Text,
            is_format_strict: false,
            requested_effort: None,
            thinking_enabled: false,
            reasoning_budget: None,
            thinking_fields: Vec::new(),
            dropped: Vec::new(),
            default_effort: Effort::default(),
        }
    }

    /// Each with its place in the request.
    fn declare(&mut self, tools: Vec<(Json, String)>) {
        let (tools, paths): (Vec<_>, _) = tools.into_iter().unzip();
        self.tools = (!tools.is_empty()).then_some(Json::Array(tools));
        self.tool_paths = paths;
    }

    fn continue_last_message(&mut self, param: &str) -> Result<(), ChatError> {
        self.continues = true;
        match self.messages.last().map(|message| &message.role) {
            Some(Role::Assistant { calls, .. }) if calls.is_empty() => Ok(()),
            _ => Err(ChatError::new(param, "can be continued only as a last assistant message without tool calls")),
        }
    }

    fn name_stray_results(&mut self) {
        let mut names = HashMap::new();
        for message in &mut self.messages {
            match &mut message.role {
                Role::Assistant { calls, .. } => {
                    names.extend(calls.iter().filter_map(|call| Some((call.id.as_deref()?, call.name.as_str()))));
                }
                Role::Tool { call_id: Some(id), fallback_name, .. } => {
                    *fallback_name = Some(names.get(id.as_str()).copied().unwrap_or(UNKNOWN_TOOL).into());
                }
                _ => {}
            }
        }
    }

    pub(crate) fn effort(&self) -> Effort {
        match (self.requested_effort, self.default_effort) {
            (Some(effort), _) => effort,
            (None, Effort::None) if self.thinking_enabled => Effort::default(),
            (None, effort) => effort,
        }
    }

    /// The messages that are complete.
    pub(crate) fn history(&self) -> &[Message] {
        &self.messages[..self.messages.len() - usize::from(self.continues)]
    }

    pub(crate) fn begun(&self) -> Option<Begun<'_>> {
        match self.messages.last().filter(|_| self.continues)? {
            Message { role: Role::Assistant { reasoning, .. }, content, name, .. } => {
                Some(Begun { reasoning, content, name: name.as_deref() })
            }
            _ => None,
        }
    }

    pub(crate) fn images(&self) -> impl Iterator<Item = &ImageFile> {
        self.messages.iter().flat_map(|message| &message.images).map(|(_, file)| file)
    }

    /// Anywhere in the chat.
    pub(crate) fn declared_tools(&self) -> impl Iterator<Item = &Json> {
        let later = self.messages.iter().filter_map(|message| match &message.role {
            Role::System { tools } => tools.as_ref(),
            _ => None,
        });
        self.tools.iter().chain(later).flat_map(Json::items)
    }

    /// The counts of messages after which later requests are likely to part from this one.
    pub(crate) fn landmarks(&self) -> Vec<usize> {
        let history = self.history();
        let leading = history.iter().take_while(|message| matches!(message.role, Role::System { .. })).count();
        // Clients edit the last question, and some rewrite all of a tool loop once the user speaks again.
        let last_user = history.iter().rposition(|message| matches!(message.role, Role::User));
        let marked = (1..=history.len()).rev().filter(|&count| history[count - 1].has_cache_mark);
        let mut counts = vec![leading, history.len()];
        counts.extend(last_user.into_iter().flat_map(|user| [user, user + 1]));
        counts.extend(marked.take(MOST_CACHE_MARKS));
        counts.sort_unstable();
        counts.dedup();
        counts
    }
}
