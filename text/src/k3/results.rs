//! Pairs tool results with calls. Call ids never reach the model: it goes by a result's name and position.

use std::collections::HashMap;

use crate::ChatError;
use crate::chat::{Message, PastCall, Role};

pub struct ToolResult<'a> {
    pub tool: &'a str,
    /// Counts from 1 since the last assistant message.
    pub index: usize,
    pub message: &'a Message,
}

/// The calls of the latest assistant message, and how many results have followed it.
#[derive(Default)]
pub struct OpenCalls<'a> {
    calls: &'a [PastCall],
    positions: HashMap<&'a str, usize>,
    answered: usize,
}

impl<'a> OpenCalls<'a> {
    pub fn new(calls: &'a [PastCall]) -> Self {
        // Reversed, so that the first of two equal ids wins.
        let positions = calls.iter().enumerate().rev().filter_map(|(at, call)| Some((call.id.as_deref()?, at)));
        Self { calls, positions: positions.collect(), answered: 0 }
    }

    /// Orders and names a run of adjacent tool messages.
    pub fn answer(&mut self, run: &'a [Message]) -> Result<Vec<ToolResult<'a>>, ChatError> {
        let named = match self.in_call_order(run) {
            Some(named) => named,
            None => self.as_sent(run)?,
        };
        let indices = self.answered + 1..;
        self.answered += run.len();
        Ok(indices.zip(named).map(|(index, (tool, message))| ToolResult { tool, index, message }).collect())
    }

    /// `None` unless every result matches a call.
    fn in_call_order(&self, run: &'a [Message]) -> Option<Vec<(&'a str, &'a Message)>> {
        let position = |message: &'a Message| match &message.role {
            Role::Tool { call_id: Some(id), .. } => Some((*self.positions.get(id.as_str())?, message)),
            _ => None,
        };
        let mut matched = run.iter().map(position).collect::<Option<Vec<_>>>()?;
        matched.sort_by_key(|&(position, _)| position);
        Some(matched.into_iter().map(|(position, message)| (self.calls[position].name.as_str(), message)).collect())
    }

    fn as_sent(&self, run: &'a [Message]) -> Result<Vec<(&'a str, &'a Message)>, ChatError> {
        let name = |(offset, message): (usize, &'a Message)| {
            let Role::Tool { tool, fallback_name, .. } = &message.role else { unreachable!("a run of results") };
            // Positions mean nothing among more results than calls.
            let is_by_id = fallback_name.is_some() && self.answered + run.len() > self.calls.len();
            let called = self.calls.get(self.answered + offset).filter(|_| !is_by_id).map(|call| &call.name);
            match tool.as_ref().or(message.name.as_ref()).or(called).or(fallback_name.as_ref()) {
                Some(name) => Ok((name.as_str(), message)),
                None => Err(ChatError::new(
                    format!("{}.tool_call_id", message.path),
                    "cannot be paired with a call of the last assistant message. \
                     Give every result the id of one of those calls, or the tool's `name`",
                )),
            }
        };
        run.iter().enumerate().map(name).collect()
    }
}
