//! What a chat asks of its reply, whatever the model's format.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::{JsonMatcher, Schemas};
use crate::chat::{ResponseFormat, ToolChoice};
use crate::json::{Json, Style};
use crate::{Chat, ChatError, Effort};

#[derive(Debug)]
pub struct Function {
    pub name: String,
    /// The schema of its arguments, if they are to be held to it.
    pub held_to: Option<Value>,
}

pub struct Demands {
    schema: Option<Value>,
    is_strict: bool,
    /// That schema, once it is compiled.
    pub answer: Option<JsonMatcher>,
    /// Those that may be called.
    pub functions: Vec<Function>,
    /// Whether some declared ones may not.
    pub bars_functions: bool,
    pub call_required: bool,
    pub reasoning_budget: Option<usize>,
}

fn value(json: &Json) -> Value {
    serde_json::from_str(&json.print(Style::SPACED)).unwrap_or_default()
}

impl Demands {
    pub fn of(chat: &Chat, thinks: bool, opens_reasoning: bool) -> Result<Self, ChatError> {
        let named = |tool| Some((Json::get(tool, "function").get("name").as_str()?, tool.get("function")));
        let mut names = HashSet::new();
        let declared = Vec::from_iter(chat.declared_tools().filter_map(named).filter(|&(name, _)| names.insert(name)));
        let chosen = match &chat.tool_choice {
            ToolChoice::None => Some(&[][..]),
            ToolChoice::Named(name) => Some(std::slice::from_ref(name)),
            ToolChoice::Auto | ToolChoice::Required => chat.allowed_tools.as_deref(),
        };
        let chosen = chosen.map(|chosen| HashSet::<&str>::from_iter(chosen.iter().map(String::as_str)));
        if chosen.as_ref().is_some_and(|chosen| !chosen.is_subset(&names)) {
            return Err(ChatError::new("tool_choice", "names a function that is not declared in `tools`"));
        }
        let call_required = matches!(chat.tool_choice, ToolChoice::Required | ToolChoice::Named(_));
        let function = |&(name, function): &(&str, &Json)| {
            let is_held = call_required || matches!(function.get("strict"), Json::Bool(true));
            let schema = || match function.get("parameters") {
                Json::Null => json!({"type": "object", "additionalProperties": false}),
                parameters => value(parameters),
            };
            Function { name: name.into(), held_to: is_held.then(schema) }
        };
        let callable = declared.iter().filter(|(name, _)| chosen.as_ref().is_none_or(|chosen| chosen.contains(name)));
        let functions = Vec::from_iter(callable.map(function));
        if call_required && functions.is_empty() {
            return Err(ChatError::new("tool_choice", "requires a call, but no tool is declared in `tools`"));
        }
        Ok(Self {
            schema: match &chat.response_format {
                ResponseFormat::Text => None,
                ResponseFormat::JsonObject => Some(json!({"type": "object"})),
                ResponseFormat::JsonSchema(schema) => Some(value(schema)),
            },
            is_strict: chat.is_format_strict,
            answer: None,
            bars_functions: functions.len() < declared.len(),
            functions,
            call_required,
            reasoning_budget: match chat.effort() {
                // Some templates can't be told not to.
                Effort::None => opens_reasoning.then_some(0),
                _ => chat.reasoning_budget.filter(|_| thinks),
            },
        })
    }

    pub fn holds_calls(&self) -> bool {
        self.bars_functions || self.functions.iter().any(|function| function.held_to.is_some())
    }

    /// Whether the model is free once it has reasoned.
    pub fn only_limit_reasoning(&self) -> bool {
        self.schema.is_none() && !self.holds_calls()
    }

    pub fn description(&self) -> String {
        let function = |function: &Function| json!([function.name, function.held_to]);
        let functions = Vec::from_iter(self.functions.iter().map(function));
        json!([self.schema, functions, self.bars_functions, self.call_required, self.reasoning_budget]).to_string()
    }

    /// An error says why the answer's schema can't be enforced.
    pub fn compile(mut self, schemas: &mut Schemas) -> Result<Self, String> {
        if let Some(schema) = &self.schema {
            self.answer =
                Some(if self.is_strict { schemas.compile_strictly(schema) } else { schemas.compile(schema) }?);
        }
        Ok(self)
    }
}
