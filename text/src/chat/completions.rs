//! Reads a request of OpenAI's chat completions.

use super::body::Body;
use super::content::Parts;
use super::field::Field;
use super::thinking::Controls;
use super::{Chat, Dialect, Message, PastCall, ResponseFormat, Role, ToolChoice, content};
use crate::ChatError;
use crate::json::Json;

const BUDGET_FIELDS: [&str; 4] =
    ["reasoning_budget", "thinking_budget", "thinking_budget_tokens", "thinking_token_budget"];

pub fn read(body: &Body) -> Result<Chat, ChatError> {
    let mut chat = body.read("messages", |field| conversation(body, field))?;
    chat.declare(body.read("tools", tools)?);
    body.read("tool_choice", |field| tool_choice(&mut chat, field))?;
    body.read("response_format", |field| response_format(&mut chat, field))?;
    thinking(body)?.apply(&mut chat)?;
    if body.read("continue_final_message", |field| field.switch())? == Some(true) {
        let last = chat.messages[chat.messages.len() - 1].path.clone();
        chat.continue_last_message(&last)?;
    }
    if body.read("add_generation_prompt", |field| field.switch())? == Some(false) && !chat.continues {
        return Err(ChatError::new("add_generation_prompt", "can be false only with `continue_final_message`"));
    }
    Ok(chat)
}

/// Refuses what Moonshot's encoder would drop or misread.
pub fn check(body: &Body, chat: Chat) -> Result<Chat, ChatError> {
    let has_text = |message: &&Message| message.content.iter().any(|part| !part.is_empty());
    let declares = |message: &&Message| matches!(message.role, Role::System { tools: Some(_) });
    if let Some(message) = chat.messages.iter().filter(declares).find(has_text) {
        let complaint = "has both `tools` and `content`, and the model would see only the tools; make it two messages";
        return Err(ChatError::new(&message.path, complaint));
    }
    body.read("response_format", |format| match format.value.get("json_schema").get("schema") {
        Json::Null if format.value.get("type").as_str() == Some("json_schema") => Err(ChatError::new(
            "response_format.json_schema.schema",
            "is required; for any object, ask for json_object",
        )),
        _ => Ok(chat),
    })
}

fn conversation(body: &Body, field: &Field) -> Result<Chat, ChatError> {
    let messages = field.items()?.map(|item| message(body, &item)).collect::<Result<_, _>>()?;
    let mut chat = Chat::of(Dialect::ChatCompletions, messages);
    let last = field.items()?.last().ok_or_else(|| field.refuse("must hold at least one message"))?;
    // Moonshot's word, and DeepSeek's.
    if last.member("partial")?.switch()?.or(last.member("prefix")?.switch()?) == Some(true) {
        chat.continue_last_message(&last.path)?;
    }
    Ok(chat)
}

fn message(body: &Body, field: &Field) -> Result<Message, ChatError> {
    let text = |key| field.member(key)?.non_empty_text();
    let role_name = field.member("role")?;
    let role = match role_name.text()? {
        "system" | "developer" => Role::System { tools: field.member("tools")?.tools()? },
        "user" => Role::User,
        "assistant" => Role::Assistant {
            reasoning: text("reasoning_content")?.or(text("reasoning")?).unwrap_or_default(),
            calls: field.member("tool_calls")?.items()?.map(|item| call(&item)).collect::<Result<_, _>>()?,
        },
        "tool" => {
            let id = |key| field.member(key)?.optional_text();
            let call_id = id("tool_call_id")?.or(id("id")?).map(String::from);
            Role::Tool { call_id, tool: text("tool")?, fallback_name: None }
        }
        _ => return Err(role_name.refuse("must be system, developer, user, assistant or tool")),
    };
    let mut parts = Parts::read(body, &field.member("content")?)?;
    parts.texts.extend(text("refusal")?);
    let mut message = Message { name: text("name")?, ..Message::of_parts(role, parts, &field.path)? };
    content::mark(&mut message, field.value, field.value.get("content"));
    Ok(message)
}

fn call(field: &Field) -> Result<PastCall, ChatError> {
    let function = field.member("function")?;
    content::call(&field.member("id")?, &function.member("name")?, &function.member("arguments")?)
}

fn tools(field: &Field) -> Result<Vec<(Json, String)>, ChatError> {
    let unmarked = |tool: Field| match tool.value.clone() {
        Json::Object(mut members) => {
            // It moves from turn to turn.
            members.shift_remove("cache_control");
            Ok((Json::Object(members), tool.path))
        }
        _ => Err(tool.refuse("must be an object")),
    };
    field.items()?.map(unmarked).collect()
}

fn tool_choice(chat: &mut Chat, field: &Field) -> Result<(), ChatError> {
    let name = |tool: &Field| tool.member("function")?.member("name")?.text().map(String::from);
    chat.tool_choice = match field.value {
        Json::Object(_) if field.has("allowed_tools") => {
            let allowed = field.member("allowed_tools")?;
            let tools = allowed.member("tools")?;
            let names = tools.items()?.map(|tool| name(&tool));
            chat.allowed_tools = Some(names.collect::<Result<_, _>>()?);
            content::tool_mode(&allowed.member("mode")?)?
        }
        Json::Object(_) => ToolChoice::Named(name(field)?),
        _ => content::tool_mode(field)?,
    };
    Ok(())
}

fn response_format(chat: &mut Chat, field: &Field) -> Result<(), ChatError> {
    if field.is_absent() {
        return Ok(());
    }
    let kind = field.member("type")?;
    if kind.text()? != "json_schema" && field.has("json_schema") {
        chat.dropped.push("response_format.json_schema".into());
    }
    chat.response_format = match kind.text()? {
        "text" if field.has("schema") => return Err(kind.refuse("must be json_object beside a `schema`")),
        "text" => ResponseFormat::Text,
        // llama.cpp's spelling.
        "json_object" if field.has("schema") => ResponseFormat::JsonSchema(field.value.get("schema").clone()),
        "json_object" => ResponseFormat::JsonObject,
        "json_schema" => {
            let wrapper = field.member("json_schema")?;
            let key = ["schema", "json_schema"].into_iter().find(|key| wrapper.has(key));
            chat.is_format_strict = matches!(wrapper.value.get("strict"), Json::Bool(true));
            ResponseFormat::JsonSchema(key.map_or(wrapper.value, |key| wrapper.value.get(key)).clone())
        }
        _ => return Err(kind.refuse("must be text, json_object or json_schema")),
    };
    Ok(())
}

fn thinking(body: &Body) -> Result<Controls, ChatError> {
    let mut controls = Controls::default();
    body.read("thinking", |field| controls.thinking(field))?;
    body.read("reasoning_effort", |field| controls.effort(field))?;
    body.read("reasoning", |field| controls.reasoning(field))?;
    body.read("enable_thinking", |field| controls.switch(field))?;
    body.read("chat_template_kwargs", |field| controls.template_arguments(field))?;
    for name in BUDGET_FIELDS {
        body.read(name, |field| controls.budget(field))?;
    }
    Ok(controls)
}
