//! From a template's text to ids and landmarks.

use minijinja::context;

use super::variables::Variables;
use super::{ChatTemplate, END_OF_REASONING, OPEN_THINK, shield};
use crate::json::quote;
use crate::{Chat, ChatError, Grammar, Outline, Prompt, Specials, Tokenizer};

pub fn render(
    chat: &Chat,
    tokenizer: &Tokenizer,
    template: &ChatTemplate,
    limit: usize,
) -> Result<(Prompt, Outline), ChatError> {
    let field = chat.dialect.conversation_field();
    let variables = Variables::of(chat, tokenizer, template.family)?;
    let apply = |count: usize, opens_reply| template.jinja.apply(variables.context(count, opens_reply));
    let refused = |cause| ChatError::new(field, format!("was refused by this model's chat template: {cause}"));
    let mut text = apply(chat.history().len(), true).map_err(refused)?;
    if let Some(begun) = chat.begun() {
        let is_open = opens_reasoning(&text);
        if is_open || template.thinks && !begun.reasoning.is_empty() && !begun.has_content() {
            text += if is_open { "" } else { "<think>\n" };
            text += &shield::hide(begun.reasoning, tokenizer);
            text += if begun.has_content() { END_OF_REASONING } else { "" };
        }
        text += &shield::hide(&begun.content.concat(), tokenizer);
    }

    // Text never merges across a special, so at both ends of one an offset in the text has a count of tokens.
    let mut ids = Vec::new();
    let mut boundaries = Vec::new();
    let mut offset = 0;
    for stretch in tokenizer.stretches(&text) {
        tokenizer.encode_onto(&shield::reveal(stretch.text), Specials::AsText, limit, &mut ids)?;
        offset += stretch.text.len();
        if let Some(special) = stretch.special {
            boundaries.push((offset, ids.len()));
            ids.push(special);
            offset += tokenizer.token_bytes(special).len();
            boundaries.push((offset, ids.len()));
        }
    }
    if ids.is_empty() {
        return Err(ChatError::new(field, "came out of this model's chat template as an empty prompt"));
    }

    // A template may refuse part of a conversation, and then that part has no landmark.
    let landmark = |count: usize| {
        let opening = apply(count, false).ok()?;
        let shared = opening.bytes().zip(text.bytes()).take_while(|(a, b)| a == b).count();
        boundaries.iter().rfind(|&&(offset, _)| offset <= shared).map(|&(_, tokens)| tokens)
    };
    let landmarks = chat.landmarks().into_iter().filter(|&count| count > 0).filter_map(landmark).collect();
    let outline = outline(chat, &ids, tokenizer);
    Ok((Prompt::new(ids, opening(chat, template), landmarks), outline))
}

fn opens_reasoning(prompt: &str) -> bool {
    prompt.trim_end().ends_with(OPEN_THINK)
}

/// Some templates open the reasoning for the model, whatever the conversation.
pub fn opening(chat: &Chat, template: &ChatTemplate) -> Grammar {
    let is_opened = || {
        let greeting = Variables::without_tools(chat, vec![context! { role => "user", content => "Hi" }]);
        template.jinja.apply(greeting.context(1, true)).is_ok_and(|prompt| opens_reasoning(&prompt))
    };
    let in_reasoning = match chat.begun() {
        Some(begun) if begun.has_content() => false,
        begun => template.thinks && (begun.is_some_and(|begun| !begun.reasoning.is_empty()) || is_opened()),
    };
    if in_reasoning { Grammar::K3Think } else { Grammar::Plain }
}

fn outline(chat: &Chat, ids: &[u32], tokenizer: &Tokenizer) -> Outline {
    let mut outline = Outline::default();
    outline.begin(0, "the template's opening");
    let messages = chat.messages.iter().map(|message| (message.content.concat(), message.path.as_str()));
    outline.find(ids, tokenizer, messages);
    let names = chat.declared_tools().map(|tool| quote(tool.get("function").get("name").as_str().unwrap_or_default()));
    outline.find(ids, tokenizer, names.zip(chat.tool_paths.iter().map(String::as_str)));
    outline
}
