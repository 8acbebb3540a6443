//! A running server's model.

use std::io::{BufRead, BufReader};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;

use deltafin_engine::{Event, Listener, Progress};
use deltafin_text::Delta;
use serde_json::{Value, json};

use super::speaker::Speaker;
use crate::Result;
use crate::client::Client;

/// How soon Ctrl-C is noticed, and how often the prompt's progress is asked for.
const POLL: Duration = Duration::from_millis(250);
const PROGRESS_STEPS: u64 = 10_000;

pub struct Remote(pub Client);

/// Hands on the stream's chunks. The last is an error, or null.
fn stream(client: &Client, name: &str, request: &Value, chunks: &Sender<Value>) -> Result<()> {
    let response = client.post("/v1/chat/completions", name, request)?;
    let no_effect = response.headers().get("x-deltafin-no-effect").and_then(|names| names.to_str().ok());
    if no_effect.is_some_and(|names| names.contains("temperature")) {
        tracing::warn!("--temperature has no effect, as the server was started without --sampling");
    }
    for line in BufReader::new(response.into_body().into_reader()).lines() {
        match line.map_err(|cause| format!("the reply broke off: {cause}"))?.strip_prefix("data: ") {
            Some("[DONE]") => return Ok(chunks.send(Value::Null)?),
            Some(chunk) => chunks.send(serde_json::from_str(chunk)?)?,
            None => {}
        }
    }
    Err("the reply broke off".into())
}

impl Remote {
    fn progress(&self, id: &Value) -> Option<Progress> {
        let status = self.0.get("/status").ok()?;
        let prompt = &status["running"].as_array()?.iter().find(|running| running["id"] == *id)?["prompt"];
        let (done, count) = (prompt["done"].as_f64()?, |name: &str| Some(prompt[name].as_u64()? as usize));
        let done = (done * PROGRESS_STEPS as f64) as u64;
        Some(Progress { done, total: PROGRESS_STEPS, layer: count("layer")?, layers: count("layers")? })
    }
}

impl Speaker for Remote {
    fn reply(&mut self, request: &Value, listener: &mut dyn Listener) -> Result<String> {
        let name = format!("chat-{:016x}", fastrand::u64(..));
        let (sender, chunks) = channel();
        let (client, own_name, mut request) = (self.0.clone(), name.clone(), request.clone());
        request["stream"] = true.into();
        std::thread::Builder::new().spawn(move || {
            if let Err(error) = stream(&client, &own_name, &request, &sender) {
                sender.send(json!({"error": {"message": error.to_string()}})).ok();
            }
        })?;

        let (mut id, mut finish, mut is_reading, mut is_stopping) = (Value::Null, String::new(), true, false);
        loop {
            // Until the server has the request, there is nothing that it could cancel.
            if listener.cancelled() && !is_stopping {
                is_stopping = self.0.post("/v1/cancel", "", &json!({"id": name})).is_ok();
            }
            let chunk = match chunks.recv_timeout(POLL) {
                Err(RecvTimeoutError::Timeout) => {
                    let progress = (is_reading && !id.is_null()).then(|| self.progress(&id)).flatten();
                    progress.into_iter().for_each(|progress| listener.event(Event::Progress(progress)));
                    continue;
                }
                Ok(Value::Null) | Err(RecvTimeoutError::Disconnected) => return Ok(finish),
                Ok(chunk) => chunk,
            };
            match chunk["error"]["message"].as_str() {
                Some(_) if chunk["error"]["code"] == "cancelled" => return Ok("cancelled".into()),
                Some(message) => return Err(message.into()),
                None => id = chunk["id"].clone(),
            }
            let choice = &chunk["choices"][0];
            let text = |name: &str| choice["delta"][name].as_str().filter(|text| !text.is_empty()).map(String::from);
            for delta in
                text("reasoning_content").map(Delta::Reasoning).into_iter().chain(text("content").map(Delta::Content))
            {
                is_reading = false;
                listener.event(Event::Delta(delta));
            }
            finish = choice["finish_reason"].as_str().map_or(finish, String::from);
        }
    }
}
