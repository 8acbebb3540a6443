//! Lays a chat out as K3's messages.

use super::instructions::{self, Instruction};
use super::results::{OpenCalls, ToolResult};
use super::writer::{Writer, Written};
use super::{Markers, arguments};
use crate::chat::{Begun, Message, PastCall, Role};
use crate::json::Style;
use crate::{Chat, ChatError, Effort, Grammar, Image, Outline, Prompt, Tokenizer};

pub fn render(
    chat: &Chat,
    images: Vec<Image>,
    tokenizer: &Tokenizer,
    markers: Markers,
    limit: usize,
) -> Result<(Prompt, Outline), ChatError> {
    let mut out = Writer::new(tokenizer, markers);
    out.limit = limit;
    out.expect(images);
    let thinking = chat.effort() != Effort::None;
    let mut outline = Outline::default();

    outline.begin(0, "tools");
    instruct(&mut out, chat.tools.as_ref().map(instructions::tools))?;
    let tools = chat.tools.iter().flat_map(|tools| tools.items()).map(|tool| tool.print(Style::SORTED_COMPACT));
    outline.find(&out.ids, tokenizer, tools.zip(chat.tool_paths.iter().map(String::as_str)));
    let after_tools = out.ids.len();
    outline.begin(after_tools, "tools or effort");
    instruct(&mut out, instructions::effort(chat.effort()))?;
    let Ends { messages, marked_parts } = conversation(&mut out, &mut outline, chat.history(), thinking)?;
    outline.begin(out.ids.len(), "the reply's opening");
    instruct(&mut out, instructions::tool_choice(&chat.tool_choice))?;
    instruct(&mut out, instructions::response_format(&chat.response_format))?;

    let begun = chat.begun().unwrap_or(Begun { reasoning: "", content: &[], name: None });
    begin_reply(&mut out, begun, thinking)?;
    let between_messages = chat.landmarks().into_iter().map(|count| messages[count]).chain([after_tools]);
    let landmarks = between_messages.chain(marked_parts).chain(before_a_question(chat, &out.images)).collect();
    outline.images = out.images;
    Ok((Prompt::new(out.ids, opening(chat), landmarks), outline))
}

/// The end of the last image of the last user message, if text follows it. The next question may be about the same image.
fn before_a_question(chat: &Chat, images: &[Image]) -> Option<usize> {
    let message = chat.history().iter().rfind(|message| matches!(message.role, Role::User))?;
    let (index, file) = message.images.last()?;
    let image = images.iter().rfind(|image| image.path() == file.path)?;
    message.content[*index..].iter().any(|part| !part.is_empty()).then_some(image.span.end)
}

pub fn opening(chat: &Chat) -> Grammar {
    let is_answering = chat.effort() == Effort::None || chat.begun().is_some_and(|begun| begun.has_content());
    if is_answering { Grammar::K3Response } else { Grammar::K3Think }
}

fn begin_reply(out: &mut Writer, begun: Begun, thinking: bool) -> Written {
    out.open("message", &speaker("assistant", begun.name))?;
    if thinking {
        out.open("think", &[])?;
        out.text(begun.reasoning)?;
        if !begun.has_content() {
            return Ok(());
        }
        out.close("think")?;
    }
    out.open("response", &[])?;
    out.parts(begun.content)
}

fn instruct(out: &mut Writer, instruction: Option<Instruction>) -> Written {
    let Some(Instruction { kind, text }) = instruction else { return Ok(()) };
    out.message(&[("role", "system"), ("type", kind)], |out| out.text(&text))
}

/// Numbers of ids.
struct Ends {
    /// After each count of messages, from none to all.
    messages: Vec<usize>,
    /// After the last two marks that stand inside messages.
    marked_parts: Vec<usize>,
}

/// A system or user message. Notes where a mark inside it stands.
fn spoken(out: &mut Writer, role: &str, message: &Message, marks: &mut Vec<usize>) -> Written {
    let marked = message.parts_after_mark.and_then(|after| message.content.len().checked_sub(after));
    let split = marked.unwrap_or(0);
    out.message(&speaker(role, message.name.as_deref()), |out| {
        out.content(message, 0..split)?;
        marks.extend(marked.map(|_| out.ids.len()));
        out.content(message, split..message.content.len())
    })
}

fn conversation(
    out: &mut Writer,
    outline: &mut Outline,
    messages: &[Message],
    thinking: bool,
) -> Result<Ends, ChatError> {
    let is_result = |message: &Message| matches!(message.role, Role::Tool { .. });
    let mut ends = vec![out.ids.len()];
    let mut marks = Vec::new();
    let mut open_calls = OpenCalls::default();
    for run in messages.chunk_by(|a, b| is_result(a) && is_result(b)) {
        let message = &run[0];
        outline.begin(out.ids.len(), &message.path);
        match &message.role {
            Role::System { tools: Some(tools) } => instruct(out, Some(instructions::further_tools(tools)))?,
            Role::System { tools: None } => spoken(out, "system", message, &mut marks)?,
            Role::User => spoken(out, "user", message, &mut marks)?,
            Role::Assistant { reasoning, calls } => {
                assistant_turn(out, message, thinking.then_some(reasoning), calls)?;
                open_calls = OpenCalls::new(calls);
            }
            Role::Tool { .. } => {
                for ToolResult { tool, index, message } in open_calls.answer(run)? {
                    outline.begin(out.ids.len(), &message.path);
                    let attributes = [("role", "tool"), ("tool", tool), ("index", &index.to_string())];
                    out.message(&attributes, |out| out.content(message, 0..message.content.len()))?;
                }
            }
        }
        ends.resize(ends.len() + run.len(), out.ids.len());
    }
    Ok(Ends { messages: ends, marked_parts: marks.split_off(marks.len().saturating_sub(2)) })
}

fn speaker<'a>(role: &'a str, name: Option<&'a str>) -> Vec<(&'a str, &'a str)> {
    std::iter::once(("role", role)).chain(name.map(|name| ("name", name))).collect()
}

fn assistant_turn(out: &mut Writer, message: &Message, reasoning: Option<&str>, calls: &[PastCall]) -> Written {
    out.message(&speaker("assistant", message.name.as_deref()), |out| {
        if let Some(reasoning) = reasoning {
            out.element("think", &[], |out| out.text(reasoning))?;
        }
        out.element("response", &[], |out| out.parts(&message.content))?;
        if !calls.is_empty() {
            out.element("tools", &[], |out| {
                (1..).zip(calls).try_for_each(|(index, call)| past_call(out, index, call))
            })?;
        }
        Ok(())
    })
}

fn past_call(out: &mut Writer, index: usize, call: &PastCall) -> Written {
    let attributes = [("tool", call.name.as_str()), ("index", &index.to_string())];
    out.element("call", &attributes, |out| match arguments::split(&call.arguments) {
        Some(arguments) => arguments.iter().try_for_each(|argument| {
            out.element("argument", &[("key", &argument.key), ("type", argument.kind)], |out| out.text(&argument.value))
        }),
        None => out.element("json", &[("type", "object")], |out| out.text(&call.arguments)),
    })
}
