//! The user's token for the hub, from where its own tools keep it.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{cache, variable};

pub struct Token {
    secret: String,
    /// A variable or a file.
    pub source: String,
    is_refused: AtomicBool,
}

fn saved_at() -> Option<PathBuf> {
    cache::folder("HF_TOKEN_PATH").or_else(|| Some(cache::home()?.join("token")))
}

impl Token {
    pub fn find() -> Option<Self> {
        let saved = || {
            let path = saved_at()?;
            let text = std::fs::read_to_string(&path).ok()?;
            Some((text.trim_start_matches('\u{feff}').trim().to_owned(), path.display().to_string()))
        };
        let (secret, source) = variable("HF_TOKEN").map(|secret| (secret, "HF_TOKEN".into())).or_else(saved)?;
        (!secret.is_empty()).then(|| Self { secret, source, is_refused: false.into() })
    }

    /// The value of its header, until the hub has refused it.
    pub fn authorization(&self) -> Option<String> {
        (!self.is_refused.load(Relaxed)).then(|| format!("Bearer {}", self.secret))
    }

    /// The hub refuses an expired token even for a public model.
    pub fn give_up(&self) {
        if !self.is_refused.swap(true, Relaxed) {
            tracing::warn!("the hub refuses the token in {}, which may have expired; going on without it", self.source);
        }
    }
}
