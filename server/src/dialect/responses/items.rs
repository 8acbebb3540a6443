//! The items of a response's output.

use serde::Serialize;
use serde_json::{Value, json};

use crate::dialect::encoder::fresh_id;

/// Some agents send reasoning back only if it has this. The text itself travels as the summary.
const ENCRYPTED_CONTENT: &str = "deltafin";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    InProgress,
    Completed,
    Incomplete,
    Failed,
}

#[derive(PartialEq, Eq)]
pub enum Kind {
    Reasoning,
    Message,
    Call { call_id: String, namespace: Option<String>, name: String },
}

pub struct Item {
    pub id: String,
    pub kind: Kind,
    /// Its reasoning, content or arguments.
    pub text: String,
    pub status: Status,
}

impl Item {
    pub fn new(kind: Kind) -> Self {
        let prefix = match kind {
            Kind::Reasoning => "rs_",
            Kind::Message => "msg_",
            Kind::Call { .. } => "fc_",
        };
        Self { id: fresh_id(prefix), kind, text: String::new(), status: Status::InProgress }
    }

    /// The one part of a reasoning or a message.
    pub fn part(&self) -> Value {
        match self.kind {
            Kind::Reasoning => json!({"type": "summary_text", "text": self.text}),
            _ => json!({"type": "output_text", "text": self.text, "annotations": [], "logprobs": []}),
        }
    }

    /// Without its part until that has text.
    pub fn to_json(&self) -> Value {
        let Self { id, status, text, .. } = self;
        let parts = Vec::from_iter((!text.is_empty()).then(|| self.part()));
        match &self.kind {
            Kind::Reasoning => {
                json!({"type": "reasoning", "id": id, "summary": parts, "encrypted_content": ENCRYPTED_CONTENT})
            }
            Kind::Message => {
                json!({"type": "message", "id": id, "status": status, "role": "assistant", "content": parts})
            }
            Kind::Call { call_id, namespace, name } => {
                let mut call = json!({
                    "type": "function_call", "id": id, "status": status, "call_id": call_id, "name": name, "arguments": text,
                });
                if let Some(namespace) = namespace {
                    call["namespace"] = namespace.as_str().into();
                }
                call
            }
        }
    }
}
