//! Reads a request of OpenAI's Responses API.

use super::body::Body;
use super::content::Parts;
use super::field::Field;
use super::thinking::Controls;
use super::{Chat, Dialect, Message, PastCall, Role, ToolChoice, content};
use crate::ChatError;
use crate::json::Json;

pub fn read(body: &Body) -> Result<Chat, ChatError> {
    let instructions = body.read("instructions", |field| field.non_empty_text())?;
    let system = instructions.map(|text| Message::new(Role::System { tools: None }, vec![text], "instructions"));
    let mut messages = Vec::from_iter(system);
    body.read("input", |field| input(body, field, &mut messages))?;
    if messages.is_empty() {
        return Err(ChatError::new("input", "must hold at least one item"));
    }
    let mut chat = Chat::of(Dialect::Responses, messages);
    body.read("tools", |field| tools(&mut chat, field))?;
    body.read("tool_choice", |field| tool_choice(&mut chat, field))?;
    body.read("text", |field| content::flat_format(&mut chat, &field.optional_member("format")?))?;
    let mut controls = Controls::default();
    body.read("reasoning", |field| controls.reasoning(field))?;
    body.read("chat_template_kwargs", |field| controls.template_arguments(field))?;
    controls.apply(&mut chat)?;
    Ok(chat)
}

fn input(body: &Body, field: &Field, messages: &mut Vec<Message>) -> Result<(), ChatError> {
    if let Json::String(text) = field.value {
        messages.push(Message::new(Role::User, vec![text.clone()], &field.path));
        return Ok(());
    }
    for item in body.parts(field)? {
        let next = message(body, &item)?;
        // Apart, the items of one turn would give other ids than the model wrote.
        match (messages.last_mut(), next) {
            (
                Some(Message { role: Role::Assistant { reasoning, calls }, content, .. }),
                Message { role: Role::Assistant { reasoning: more, calls: further }, content: parts, .. },
            ) => {
                reasoning.push_str(&more);
                calls.extend(further);
                content.extend(parts);
            }
            (_, next) => messages.push(next),
        }
    }
    Ok(())
}

fn message(body: &Body, item: &Field) -> Result<Message, ChatError> {
    let texts = |key| content::texts(body, &item.member(key)?);
    let parts = |key| Parts::read(body, &item.member(key)?);
    let assistant = |reasoning, calls| Role::Assistant { reasoning, calls };
    let kind = item.member("type")?;
    let (role, parts) = match kind.optional_text()? {
        None | Some("message") => {
            let role = match item.member("role")?.text()? {
                "system" | "developer" => Role::System { tools: None },
                "user" => Role::User,
                "assistant" => assistant(String::new(), Vec::new()),
                _ => return Err(item.member("role")?.refuse("must be system, developer, user or assistant")),
            };
            (role, parts("content")?)
        }
        Some("reasoning") => {
            let whole = texts("content")?.concat();
            let reasoning = if whole.is_empty() { texts("summary")?.join("\n\n") } else { whole };
            (assistant(reasoning, Vec::new()), Parts::default())
        }
        Some("function_call") => {
            let call = content::call(&item.member("call_id")?, &item.member("name")?, &item.member("arguments")?)?;
            (assistant(String::new(), vec![PastCall { name: full_name(item)?, ..call }]), Parts::default())
        }
        Some("function_call_output") => {
            let call_id = Some(item.member("call_id")?.text()?.into());
            let tool = item.member("name")?.non_empty_text()?.map(|_| full_name(item)).transpose()?;
            (Role::Tool { call_id, tool, fallback_name: None }, parts("output")?)
        }
        Some(_) => return Err(kind.refuse("must be message, reasoning, function_call or function_call_output")),
    };
    Message::of_parts(role, parts, &item.path)
}

/// What the model calls a function that may be in a namespace.
fn full_name(field: &Field) -> Result<String, ChatError> {
    let name = field.member("name")?.text()?;
    Ok(field.member("namespace")?.non_empty_text()?.map_or_else(|| name.into(), |space| format!("{space}__{name}")))
}

fn tools(chat: &mut Chat, field: &Field) -> Result<(), ChatError> {
    let mut declared = Vec::new();
    for tool in field.items()? {
        let kind = tool.member("type")?;
        match kind.text()? {
            "function" => declared.push((content::function(&tool, full_name(&tool)?, "parameters"), tool.path.clone())),
            "namespace" => {
                let space = tool.member("name")?.text()?;
                for inner in tool.member("tools")?.items()? {
                    let name = format!("{space}__{}", inner.member("name")?.text()?);
                    declared.push((content::function(&inner, name, "parameters"), inner.path));
                }
            }
            // Codex sends it by default.
            search if search.starts_with("web_search") => chat.dropped.push("web_search".into()),
            _ => return Err(kind.refuse("must be function, namespace or web_search")),
        }
    }
    chat.declare(declared);
    Ok(())
}

fn tool_choice(chat: &mut Chat, field: &Field) -> Result<(), ChatError> {
    chat.tool_choice = match field.value {
        Json::Object(_) if field.has("tools") => {
            let tools = field.member("tools")?;
            let names = tools.items()?.map(|tool| full_name(&tool));
            chat.allowed_tools = Some(names.collect::<Result<_, _>>()?);
            content::tool_mode(&field.member("mode")?)?
        }
        Json::Object(_) => ToolChoice::Named(full_name(field)?),
        _ => content::tool_mode(field)?,
    };
    Ok(())
}
