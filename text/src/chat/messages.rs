//! Reads a request of Anthropic's Messages API.

use super::body::Body;
use super::content::Parts;
use super::field::Field;
use super::thinking::Controls;
use super::{Chat, Dialect, Message, Role, ToolChoice, content};
use crate::ChatError;
use crate::json::Json;

/// Starts a block that holds a new hash each time, so no prompt that had it could be reused.
const BILLING_HEADER: &str = "x-anthropic-billing-header";

pub fn read(body: &Body) -> Result<Chat, ChatError> {
    let mut chat = Chat::of(Dialect::Messages, Vec::new());
    body.read("system", |field| system(body, &mut chat, field))?;
    body.read("messages", |field| conversation(body, &mut chat, field))?;
    chat.declare(body.read("tools", |field| field.items()?.map(tool).collect())?);
    chat.tool_choice = body.read("tool_choice", tool_choice)?;

    let mut controls = Controls::default();
    body.read("thinking", |field| controls.thinking(field))?;
    body.read("chat_template_kwargs", |field| controls.template_arguments(field))?;
    body.read("output_config", |field| {
        // Here an effort is about the whole reply, so it may stand beside disabled thinking.
        match field.optional_member("effort")? {
            effort if effort.is_absent() => {}
            effort if controls.is_off() => chat.dropped.push(effort.path),
            effort => controls.effort(&effort)?,
        }
        content::flat_format(&mut chat, &field.optional_member("format")?)
    })?;
    controls.apply(&mut chat)?;
    Ok(chat)
}

fn system(body: &Body, chat: &mut Chat, field: &Field) -> Result<(), ChatError> {
    let mut parts = content::texts(body, field)?;
    let is_billing = |text: &String| text.strip_prefix(BILLING_HEADER).is_some_and(|rest| rest.starts_with(':'));
    if matches!(field.value, Json::Array(_)) && parts.first().is_some_and(is_billing) {
        parts.remove(0);
        chat.dropped.push(BILLING_HEADER.into());
    }
    if parts.iter().any(|part| !part.is_empty()) {
        let mut message = Message::new(Role::System { tools: None }, parts, &field.path);
        content::mark(&mut message, field.value, field.value);
        chat.messages.push(message);
    }
    Ok(())
}

fn conversation(body: &Body, chat: &mut Chat, field: &Field) -> Result<(), ChatError> {
    for item in field.items()? {
        let role = item.member("role")?;
        let blocks = item.member("content")?;
        let turn = match role.text()? {
            "system" => vec![Message::new(Role::System { tools: None }, content::texts(body, &blocks)?, &item.path)],
            "user" => user_turn(body, &blocks, &item.path)?,
            "assistant" => vec![assistant_turn(body, &blocks, &item.path)?],
            _ => return Err(role.refuse("must be user, assistant or system")),
        };
        chat.messages.extend(turn);
        chat.messages.last_mut().into_iter().for_each(|last| content::mark(last, item.value, blocks.value));
    }
    let last = field.items()?.last().ok_or_else(|| field.refuse("must hold at least one message"))?;
    if last.member("role")?.text()? == "assistant" { chat.continue_last_message(&last.path) } else { Ok(()) }
}

/// Its results, and then its text and images.
fn user_turn(body: &Body, blocks: &Field, path: &str) -> Result<Vec<Message>, ChatError> {
    let mut turn = Vec::new();
    let mut parts = Parts::default();
    match blocks.value {
        Json::String(text) => parts.texts.push(text.clone()),
        _ => {
            for block in body.parts(blocks)? {
                if block.member("type")?.text()? == "tool_result" {
                    let role = Role::result(Some(block.member("tool_use_id")?.text()?));
                    turn.push(Message::of_parts(role, Parts::read(body, &block.member("content")?)?, &block.path)?);
                } else {
                    parts.push(&block)?;
                }
            }
        }
    }
    if turn.is_empty() || !parts.texts.is_empty() {
        turn.push(Message::of_parts(Role::User, parts, path)?);
    }
    Ok(turn)
}

fn assistant_turn(body: &Body, blocks: &Field, path: &str) -> Result<Message, ChatError> {
    let mut reasoning = String::new();
    let mut parts = Parts::default();
    let mut calls = Vec::new();
    match blocks.value {
        Json::String(text) => parts.texts.push(text.clone()),
        _ => {
            for block in body.parts(blocks)? {
                match block.member("type")?.text()? {
                    "thinking" => reasoning.push_str(block.member("thinking")?.text()?),
                    "redacted_thinking" => {}
                    "tool_use" => {
                        calls.push(content::call(
                            &block.member("id")?,
                            &block.member("name")?,
                            &block.member("input")?,
                        )?);
                    }
                    _ => parts.push(&block)?,
                }
            }
        }
    }
    Message::of_parts(Role::Assistant { reasoning, calls }, parts, path)
}

fn tool(tool: Field) -> Result<(Json, String), ChatError> {
    let name = tool.member("name")?.text()?.into();
    Ok((content::function(&tool, name, "input_schema"), tool.path))
}

fn tool_choice(field: &Field) -> Result<ToolChoice, ChatError> {
    let kind = field.optional_member("type")?;
    match kind.optional_text()? {
        None | Some("auto") => Ok(ToolChoice::Auto),
        Some("none") => Ok(ToolChoice::None),
        Some("any") => Ok(ToolChoice::Required),
        Some("tool") => Ok(ToolChoice::Named(field.member("name")?.text()?.into())),
        Some(_) => Err(kind.refuse("must be auto, any, tool or none")),
    }
}
