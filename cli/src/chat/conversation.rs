//! A conversation, which is saved whenever it changes: a reply may have taken hours.

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use base64::prelude::{BASE64_STANDARD, Engine};
use deltafin_text::Reply;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Result, input};

const FORMAT_VERSION: u32 = 1;

/// What shapes the prompt besides the messages. With any other, the model must read them all again.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Setting {
    /// If one was typed.
    pub model: Option<String>,
    pub system: Option<String>,
    pub reasoning_effort: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Conversation {
    version: u32,
    #[serde(flatten)]
    setting: Setting,
    /// As in a request of chat completions.
    messages: Vec<Value>,
    /// The last request's fields of sampling. Only the same seed takes a reply up again.
    sampling: Value,
    /// Whether the last answer came to its own end.
    is_finished: bool,
    /// Answers that a retry has taken the place of.
    replaced: Vec<Value>,
    #[serde(skip)]
    path: PathBuf,
}

/// Only its owner may look into it.
pub fn make_folder(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

pub fn image_part(path: &Path) -> Result<Value> {
    let bytes = input::read_bytes(input::open(path)?, &path.display().to_string())?;
    let url = format!("data:application/octet-stream;base64,{}", BASE64_STANDARD.encode(bytes));
    Ok(json!({"type": "image_url", "image_url": {"url": url}}))
}

impl Conversation {
    pub fn new(folder: &Path) -> Self {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let path = folder.join(format!("{}.json", now.as_micros()));
        Self { version: FORMAT_VERSION, sampling: json!({}), path, ..Self::default() }
    }

    /// The one that was saved last.
    pub fn last(folder: &Path) -> Result<Self> {
        let paths = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let saved = paths.filter(|path| path.extension().is_some_and(|extension| extension == "json"));
        let newest = saved.max_by_key(|path| (path.metadata().and_then(|about| about.modified()).ok(), path.clone()));
        let path = newest.ok_or_else(|| format!("there is no conversation to resume in {}", folder.display()))?;
        let name = path.display().to_string();
        let text = input::read_text(input::open(&path)?, &name)?;
        match serde_json::from_str::<Self>(&text).map_err(|cause| format!("{name} is damaged: {cause}"))? {
            saved if saved.version == FORMAT_VERSION && saved.sampling.is_object() => Ok(Self { path, ..saved }),
            saved => Err(format!("{name} has format {}, which this release can't read; upgrade", saved.version).into()),
        }
    }

    /// A new one with the same setting.
    pub fn next(&self) -> Self {
        Self { setting: self.setting.clone(), ..Self::new(self.folder()) }
    }

    /// What has been said, less the reasoning.
    pub fn recap(&self) -> String {
        let said = |message: &Value| {
            let content = &message["content"];
            let last_part = content.as_array().and_then(|parts| parts.last()).map(|part| &part["text"]);
            let text = last_part.unwrap_or(content).as_str().unwrap_or_default();
            if message["role"] == "user" { format!("> {text}\n") } else { format!("{text}\n\n") }
        };
        let unanswered = if self.is_unanswered() { "That has no answer yet. /retry asks for it.\n" } else { "" };
        self.messages.iter().map(said).chain([unanswered.into()]).collect()
    }

    pub fn model(&self) -> Option<&str> {
        self.setting.model.as_deref()
    }

    /// What is not given stays. An empty system prompt is none.
    pub fn change(&mut self, given: Setting) {
        let before = self.setting.clone();
        self.setting = Setting {
            model: given.model.or(before.model.clone()),
            system: given.system.or(before.system.clone()).filter(|text| !text.is_empty()),
            reasoning_effort: given.reasoning_effort.or(before.reasoning_effort.clone()),
        };
        if self.setting != before && !self.messages.is_empty() {
            tracing::warn!("with another model, system prompt or effort, this whole conversation must be read again");
            self.save();
        }
    }

    /// It takes the place of a message that got no answer.
    pub fn ask(&mut self, text: &str, mut images: Vec<Value>, sampling: Value) {
        if self.is_unanswered() {
            self.messages.pop();
        }
        let content = if images.is_empty() {
            json!(text)
        } else {
            images.push(json!({"type": "text", "text": text}));
            images.into()
        };
        self.messages.push(json!({"role": "user", "content": content}));
        self.sampling = sampling;
        self.save();
    }

    pub fn check_has_question(&self) -> Result<()> {
        if self.messages.is_empty() { Err("nothing has been asked yet".into()) } else { Ok(()) }
    }

    /// For the last question.
    pub fn request(&self) -> Value {
        let asked = self.messages.len() - usize::from(!self.is_unanswered());
        let system = self.setting.system.iter().map(|text| json!({"role": "system", "content": text}));
        let mut request = self.sampling.clone();
        request["reasoning_effort"] = json!(self.setting.reasoning_effort);
        request["messages"] = system.chain(self.messages[..asked].iter().cloned()).collect();
        request
    }

    /// Takes the place of an earlier answer to the last question, unless it is only the start of that. False if it is
    /// not kept, because it is unfinished and the earlier one is whole.
    pub fn answer(&mut self, Reply { reasoning, content, .. }: &Reply, is_finished: bool) -> bool {
        let earlier = self.messages.last().filter(|_| !self.is_unanswered());
        let part = |name: &str| earlier.and_then(|earlier| earlier[name].as_str()).unwrap_or_default();
        let parts = [(part("reasoning_content"), reasoning), (part("content"), content)];
        if !is_finished && parts.iter().all(|(old, new)| old.starts_with(*new)) {
            return true;
        }
        let goes_on = parts.iter().all(|(old, new)| new.starts_with(old));
        if earlier.is_some() && self.is_finished && !is_finished {
            return false;
        }
        if earlier.is_some() {
            self.replaced.extend(self.messages.pop().filter(|_| !goes_on));
        }
        self.messages.push(json!({"role": "assistant", "reasoning_content": reasoning, "content": content}));
        self.is_finished = is_finished;
        self.save();
        true
    }

    fn is_unanswered(&self) -> bool {
        self.messages.last().is_some_and(|last| last["role"] == "user")
    }

    fn folder(&self) -> &Path {
        self.path.parent().expect("a file in a folder")
    }

    /// A full disk is no reason to end the conversation.
    fn save(&self) {
        let write = || -> Result<()> {
            make_folder(self.folder())?;
            Ok(deltafin_storage::write_whole(&self.path, &[serde_json::to_vec(self)?])?)
        };
        if let Err(cause) = write() {
            tracing::warn!("the conversation is not saved in {}: {cause}", self.folder().display());
        }
    }
}
