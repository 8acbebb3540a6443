//! The many ways in which clients switch thinking, choose an effort and set a budget.

use super::field::Field;
use super::{Chat, Effort};
use crate::ChatError;

/// Of efforts and of switches the first that is read counts, and of budgets the lowest.
#[derive(Default)]
pub struct Controls {
    effort: Option<(Effort, String)>,
    switch: Option<(bool, String)>,
    budget: Option<(usize, String)>,
}

impl Controls {
    pub fn effort(&mut self, field: &Field) -> Result<(), ChatError> {
        let refuse = |_| field.refuse("must be none, minimal, low, medium, high, xhigh or max");
        if let Some(effort) = field.optional_text()?.map(str::parse).transpose().map_err(refuse)? {
            self.effort.get_or_insert((effort, field.path.clone()));
        }
        Ok(())
    }

    pub fn switch(&mut self, field: &Field) -> Result<(), ChatError> {
        if let Some(is_on) = field.switch()? {
            self.switch.get_or_insert((is_on, field.path.clone()));
        }
        Ok(())
    }

    pub fn budget(&mut self, field: &Field) -> Result<(), ChatError> {
        let budget = field.limit()?.map(|tokens| (tokens, field.path.clone()));
        self.budget = self.budget.take().into_iter().chain(budget).min();
        Ok(())
    }

    /// Moonshot's and Anthropic's `thinking`.
    pub fn thinking(&mut self, field: &Field) -> Result<(), ChatError> {
        let keep = field.optional_member("keep")?;
        if keep.optional_text()?.is_some_and(|turns| turns != "all") {
            return Err(keep.refuse("must be all; to forget past reasoning, leave it out of `messages`"));
        }
        let kind = field.optional_member("type")?;
        self.switch = match kind.optional_text()? {
            None => None,
            Some("enabled" | "adaptive") => Some((true, field.path.clone())),
            Some("disabled") => Some((false, field.path.clone())),
            Some(_) => return Err(kind.refuse("must be enabled or disabled")),
        };
        self.effort(&field.optional_member("effort")?)?;
        self.budget(&field.optional_member("budget_tokens")?)
    }

    /// OpenAI's and OpenRouter's `reasoning`.
    pub fn reasoning(&mut self, field: &Field) -> Result<(), ChatError> {
        self.effort(&field.optional_member("effort")?)?;
        self.switch(&field.optional_member("enabled")?)?;
        self.budget(&field.optional_member("max_tokens")?)
    }

    /// vLLM's and llama.cpp's `chat_template_kwargs`.
    pub fn template_arguments(&mut self, field: &Field) -> Result<(), ChatError> {
        self.switch(&field.optional_member("thinking")?)?;
        self.switch(&field.optional_member("enable_thinking")?)?;
        self.effort(&field.optional_member("thinking_effort")?)?;
        self.effort(&field.optional_member("reasoning_effort")?)?;
        self.budget(&field.optional_member("thinking_budget")?)
    }

    pub fn is_off(&self) -> bool {
        matches!(self.switch, Some((false, _)))
    }

    pub fn apply(self, chat: &mut Chat) -> Result<(), ChatError> {
        if let (Some((is_on, switch)), Some((effort, other))) = (&self.switch, &self.effort)
            && *is_on == (*effort == Effort::None)
        {
            return Err(ChatError::new(switch, format!("contradicts `{other}`; send only one of them")));
        }
        let effort = self.effort.as_ref().map(|&(effort, _)| effort);
        chat.requested_effort = if self.is_off() { Some(Effort::None) } else { effort };
        chat.thinking_enabled = matches!(self.switch, Some((true, _)));
        chat.reasoning_budget = self.budget.as_ref().map(|&(tokens, _)| tokens);
        chat.thinking_fields.extend(self.switch.filter(|&(is_on, _)| is_on).map(|(_, path)| path));
        chat.thinking_fields.extend(self.effort.filter(|&(effort, _)| effort != Effort::None).map(|(_, path)| path));
        chat.thinking_fields.extend(self.budget.map(|(_, path)| path));
        Ok(())
    }
}
