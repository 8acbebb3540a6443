//! A response's events.

use std::collections::HashMap;
use std::sync::Arc;

use deltafin_engine::Finish;
use deltafin_text::Delta;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::ResponseStore;
use super::items::{Item, Kind, Status};
use super::store::ItemText;
use crate::dialect::encoder::fresh_id;
use crate::dialect::{Encoder, Events, Head};
use crate::error::ApiError;
use crate::job::{ChoiceEnd, Usage};
use crate::request::{Body, items};

const ECHOED_FIELDS: [&str; 4] = ["instructions", "max_output_tokens", "metadata", "previous_response_id"];

pub struct ResponseEncoder {
    /// The response's members, but for those of its head and its output.
    members: Value,
    /// By the name that the model knows, a function's namespace and its own name.
    namespaced: HashMap<String, (String, String)>,
    /// Where it is to be stored, and its input.
    keeping: Option<(Arc<ResponseStore>, Vec<ItemText>)>,
    /// The last is open until the reply ends.
    output: Vec<Item>,
    sequence_number: usize,
}

fn merged(mut object: Value, more: Value) -> Value {
    if let (Some(members), Value::Object(more)) = (object.as_object_mut(), more) {
        members.extend(more);
    }
    object
}

fn namespaced_functions(tools: &Value) -> HashMap<String, (String, String)> {
    let names = items(tools).flat_map(|tool| items(&tool["tools"]).map(|inner| (&tool["name"], &inner["name"])));
    let names = names.filter_map(|(space, name)| space.as_str().zip(name.as_str()));
    names.map(|(space, name)| (format!("{space}__{name}"), (space.into(), name.into()))).collect()
}

impl ResponseEncoder {
    pub fn new(body: &Body, keeping: Option<(Arc<ResponseStore>, Vec<ItemText>)>) -> Self {
        let given_or =
            |name, default| Some(body.get(name)).filter(|value| !value.is_null()).cloned().unwrap_or(default);
        let mut members = json!({
            "status": Status::InProgress,
            "error": null,
            "incomplete_details": null,
            "usage": null,
            "store": keeping.is_some(),
            "tools": given_or("tools", json!([])),
            "tool_choice": given_or("tool_choice", "auto".into()),
            "parallel_tool_calls": given_or("parallel_tool_calls", true.into()),
        });
        for name in ECHOED_FIELDS {
            members[name] = body.get(name).clone();
        }
        let namespaced = namespaced_functions(body.get("tools"));
        Self { members, namespaced, keeping, output: Vec::new(), sequence_number: 0 }
    }

    fn response(&self, head: &Head, output: &[Item]) -> Value {
        let output = Vec::from_iter(output.iter().map(Item::to_json));
        let mut response = json!({"id": head.id, "object": "response", "created_at": head.created, "model": head.model, "output": output});
        if let Some(seed) = head.seed {
            response["seed"] = seed.into();
        }
        merged(response, self.members.clone())
    }

    fn send(&mut self, kind: &str, events: &mut Events, members: impl FnOnce(&Self, &Head) -> Value) {
        let number = json!({"sequence_number": self.sequence_number});
        events.send_named(&format!("response.{kind}"), |head| merged(number, members(self, head)));
        self.sequence_number += 1;
    }

    fn send_response(&mut self, kind: &str, events: &mut Events) {
        self.send(kind, events, |this, head| json!({"response": this.response(head, &this.output)}));
    }

    fn send_item(&mut self, kind: &str, events: &mut Events) {
        let index = self.output.len() - 1;
        self.send(kind, events, |this, _| json!({"output_index": index, "item": this.output[index].to_json()}));
    }

    /// An event inside the open item.
    fn send_inner(&mut self, kind: &str, events: &mut Events, members: impl FnOnce(&Item) -> Value) {
        let index = self.output.len() - 1;
        self.send(kind, events, |this, _| {
            let item = &this.output[index];
            let mut place = json!({"item_id": item.id, "output_index": index});
            match item.kind {
                Kind::Reasoning => place["summary_index"] = 0.into(),
                Kind::Message => place["content_index"] = 0.into(),
                Kind::Call { .. } => {}
            }
            merged(place, members(item))
        });
    }

    fn open_kind(&self) -> Option<&Kind> {
        self.output.last().map(|item| &item.kind)
    }

    fn send_part(&mut self, stage: &str, events: &mut Events) {
        let part = match self.open_kind() {
            Some(Kind::Reasoning) => "reasoning_summary_part",
            Some(Kind::Message) => "content_part",
            _ => return,
        };
        self.send_inner(&format!("{part}.{stage}"), events, |item| json!({"part": item.part()}));
    }

    fn open(&mut self, kind: Kind, events: &mut Events) {
        self.close(Status::Completed, events);
        self.output.push(Item::new(kind));
        self.send_item("output_item.added", events);
        self.send_part("added", events);
    }

    fn append(&mut self, text: &str, events: &mut Events) {
        let Some(item) = self.output.last_mut() else { return };
        item.text.push_str(text);
        match item.kind {
            Kind::Reasoning => self.send_inner("reasoning_summary_text.delta", events, |_| json!({"delta": text})),
            Kind::Message => self.send_inner("output_text.delta", events, |_| json!({"delta": text, "logprobs": []})),
            Kind::Call { .. } => self.send_inner("function_call_arguments.delta", events, |_| json!({"delta": text})),
        }
    }

    fn close(&mut self, status: Status, events: &mut Events) {
        let Some(item) = self.output.last_mut() else { return };
        let is_whole_call =
            matches!(item.kind, Kind::Call { .. }) && serde_json::from_str::<IgnoredAny>(&item.text).is_ok();
        item.status = if is_whole_call { Status::Completed } else { status };
        let (kind, members) = match &item.kind {
            Kind::Reasoning => ("reasoning_summary_text.done", json!({"text": item.text})),
            Kind::Message => ("output_text.done", json!({"text": item.text, "logprobs": []})),
            // Codex runs a call when it is done, so one that was cut off never is.
            Kind::Call { .. } if item.status != Status::Completed => return,
            Kind::Call { name, .. } => ("function_call_arguments.done", json!({"name": name, "arguments": item.text})),
        };
        self.send_inner(kind, events, |_| members);
        self.send_part("done", events);
        self.send_item("output_item.done", events);
    }
}

impl Encoder for ResponseEncoder {
    fn begin(&mut self, _: &Usage, events: &mut Events) {
        self.send_response("created", events);
        self.keep_alive(events);
    }

    fn delta(&mut self, delta: Delta, _: bool, events: &mut Events) {
        let (kind, text) = match delta {
            Delta::Reasoning(text) => (Kind::Reasoning, text),
            Delta::Content(text) => (Kind::Message, text),
            Delta::CallStart { name, .. } => {
                let own = self.namespaced.get(&name).cloned();
                let (namespace, name) = own.map_or((None, name), |(space, name)| (Some(space), name));
                return self.open(Kind::Call { call_id: fresh_id("call_"), namespace, name }, events);
            }
            Delta::CallArguments { text, .. } => return self.append(&text, events),
        };
        if self.open_kind() != Some(&kind) {
            self.open(kind, events);
        }
        self.append(&text, events);
    }

    fn end_choice(&mut self, end: &ChoiceEnd, events: &mut Events) {
        let is_complete = matches!(end.finish, Finish::Stop | Finish::ToolCalls);
        let status = if is_complete { Status::Completed } else { Status::Incomplete };
        self.close(status, events);
        self.members["status"] = json!(status);
        self.members["incomplete_details"] = json!((!is_complete).then(|| json!({"reason": "max_output_tokens"})));
        if let Some(detail) = end.detail {
            self.members["finish_detail"] = detail.into();
        }
    }

    fn end(&mut self, usage: &Usage, events: &mut Events) {
        self.members["usage"] = json!({
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.completion,
        });
        if let Some((store, input)) = self.keeping.take() {
            let output = self.output.iter().map(|item| (item.id.clone(), item.to_json().to_string().into()));
            self.members["store"] = store.keep(&events.head.id, input, output.collect()).into();
        }
        self.send_response(if self.members["status"] == "completed" { "completed" } else { "incomplete" }, events);
    }

    /// Codex counts parsed events, and not bytes. The Node SDK takes this one's output in place of what it has gathered.
    fn keep_alive(&mut self, events: &mut Events) {
        self.send_response("in_progress", events);
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        let code = if error.status().is_server_error() { Some("server_error") } else { error.code };
        self.members["status"] = json!(Status::Failed);
        self.members["error"] = json!({"code": code, "message": error.message});
        self.send_response("failed", events);
    }

    fn whole(self: Box<Self>, head: &Head) -> Value {
        self.response(head, &self.output)
    }
}
