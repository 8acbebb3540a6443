use std::time::Duration;

use deltafin_text::Effort;

use crate::{ApiKey, Origin};

/// What an operator chooses.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The name that clients use; by default the model's own.
    pub model_name: Option<String>,
    /// The most tokens in one choice, and the limit of a request that sets none.
    pub max_tokens: usize,
    pub max_request_bytes: usize,
    /// How many requests may wait besides those that run.
    pub queue: usize,
    /// For chats that name no effort.
    pub reasoning_effort: Effort,
    /// Fields that are dropped unread: top-level ones, and in messages unknown keys and types of parts.
    pub ignored_fields: Vec<String>,
    pub api_key: Option<ApiKey>,
    /// The web pages, besides our own, that may call the server.
    pub origins: Vec<Origin>,
    /// The name that the listener was bound by.
    pub host: String,
    pub max_connections: usize,
    pub timings: Timings,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            model_name: None,
            max_tokens: 1_000_000,
            max_request_bytes: 128 << 20,
            queue: 256,
            reasoning_effort: Effort::default(),
            ignored_fields: Vec::new(),
            api_key: None,
            origins: Vec::new(),
            host: "localhost".into(),
            max_connections: 752,
            timings: Timings::default(),
        }
    }
}

/// How an operator has tokens chosen.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Decoding {
    /// Whether requests' fields of sampling are honoured. If not, output is greedy.
    pub samples: bool,
    /// For requests that name none.
    pub temperature: f32,
    pub top_p: f32,
    /// The most tokens of reasoning in a reply.
    pub reasoning_budget: Option<usize>,
}

impl Default for Decoding {
    /// Moonshot's own temperature and `top_p`.
    fn default() -> Self {
        Self { samples: false, temperature: 1.0, top_p: 0.95, reasoning_budget: None }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Timings {
    /// The longest silence once a reply has begun. Some clients give up after two minutes.
    pub keep_alive: Duration,
    /// How long a whole reply's status is held back, so that a failure can still have its own.
    pub status_patience: Duration,
    /// How long a stopping server waits for clients to read their last bytes.
    pub stop_grace: Duration,
    /// For a request's headers, from the end of the connection's last reply; and again for the start of its body.
    pub request_patience: Duration,
}

impl Default for Timings {
    fn default() -> Self {
        Self {
            keep_alive: Duration::from_secs(10),
            status_patience: Duration::from_secs(45),
            stop_grace: Duration::from_secs(3),
            request_patience: Duration::from_secs(15),
        }
    }
}
