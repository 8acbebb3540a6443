//! What a template is given. All of a client's text is shielded on the way.

use minijinja::{Value, context};

use super::calls::{self, Family};
use super::shield;
use crate::chat::{Message, PastCall, Role, ToolChoice};
use crate::json::Json;
use crate::{Chat, ChatError, Effort, Tokenizer};

const NO_TOOLS: &str = "cannot be used: tools are not supported with this model's chat format";

pub struct Variables {
    messages: Vec<Value>,
    tools: Value,
    /// Undefined, so that the template's default holds, unless it was chosen.
    enable_thinking: Value,
}

impl Variables {
    pub fn without_tools(chat: &Chat, messages: Vec<Value>) -> Self {
        let enable_thinking = match chat.effort() {
            Effort::None => Value::from(false),
            _ if chat.thinking_enabled || chat.requested_effort.is_some() => Value::from(true),
            _ => Value::UNDEFINED,
        };
        Self { messages, tools: Value::from(()), enable_thinking }
    }

    pub fn of(chat: &Chat, tokenizer: &Tokenizer, family: Option<Family>) -> Result<Self, ChatError> {
        if family.is_none() {
            refuse_tools(chat)?;
        }
        let messages = chat.history().iter().map(|past| message(past, tokenizer, family)).collect();
        let mut variables = Self::without_tools(chat, messages);
        // A small model that is shown tools begins a call, whatever it is told.
        if chat.declares_tools() && chat.tool_choice != ToolChoice::None {
            variables.tools = Vec::from_iter(chat.declared_tools().map(|tool| value(tool, tokenizer))).into();
        }
        Ok(variables)
    }

    /// With the first `count` messages.
    pub fn context(&self, count: usize, add_generation_prompt: bool) -> Value {
        context! {
            messages => self.messages[..count].to_vec(),
            add_generation_prompt,
            tools => self.tools.clone(),
            documents => (),
            enable_thinking => self.enable_thinking.clone(),
            // DeepSeek's and Granite's name for it.
            thinking => self.enable_thinking.clone(),
        }
    }
}

fn refuse_tools(chat: &Chat) -> Result<(), ChatError> {
    let at_fault = |message: &Message| match &message.role {
        Role::System { tools: Some(_) } => Some(format!("{}.tools", message.path)),
        Role::Assistant { calls, .. } if !calls.is_empty() => Some(format!("{}.tool_calls", message.path)),
        Role::Tool { .. } => Some(message.path.clone()),
        _ => None,
    };
    let param = match chat.tool_choice {
        _ if chat.tools.is_some() => Some("tools".into()),
        ToolChoice::Required | ToolChoice::Named(_) => Some("tool_choice".into()),
        _ => chat.messages.iter().find_map(at_fault),
    };
    param.map_or(Ok(()), |param| Err(ChatError::new(param, NO_TOOLS)))
}

fn message(message: &Message, tokenizer: &Tokenizer, family: Option<Family>) -> Value {
    let text = |text: &str| Value::from(shield::hide(text, tokenizer));
    let mut content = message.content.concat();
    let mut members = Vec::from_iter(message.name.as_deref().map(|name| ("name", text(name))));
    let role = match &message.role {
        Role::System { .. } => "system",
        Role::User => "user",
        Role::Assistant { reasoning, calls } => {
            members.extend((!reasoning.is_empty()).then(|| ("reasoning_content", text(reasoning))));
            match family {
                _ if calls.is_empty() => {}
                // Its template ignores `tool_calls`.
                Some(Family::Granite) => content += &calls::as_granite_writes(calls),
                _ => {
                    members.push(("tool_calls", Vec::from_iter(calls.iter().map(|past| call(past, tokenizer))).into()))
                }
            }
            "assistant"
        }
        Role::Tool { call_id, .. } => {
            members.extend(call_id.as_deref().map(|id| ("tool_call_id", text(id))));
            "tool"
        }
    };
    Value::from_pairs([("role", Value::from(role)), ("content", text(&content))].into_iter().chain(members))
}

fn call(call: &PastCall, tokenizer: &Tokenizer) -> Value {
    let function = Json::object([("name", Json::String(call.name.clone())), ("arguments", calls::arguments(call))]);
    let id = call.id.clone().map_or(Json::Null, Json::String);
    value(&Json::object([("id", id), ("type", Json::String("function".into())), ("function", function)]), tokenizer)
}

fn value(json: &Json, tokenizer: &Tokenizer) -> Value {
    match json {
        Json::Null => Value::from(()),
        Json::Bool(value) => Value::from(*value),
        Json::Integer(digits) => digits.parse::<i128>().map_or_else(|_| Value::from(digits.clone()), Value::from),
        Json::Float(number) => Value::from(*number),
        Json::String(text) => Value::from(shield::hide(text, tokenizer)),
        Json::Array(items) => Vec::from_iter(items.iter().map(|item| value(item, tokenizer))).into(),
        Json::Object(members) => Value::from_pairs(
            members.iter().map(|(key, member)| (shield::hide(key, tokenizer), value(member, tokenizer))),
        ),
    }
}
