//! A reply that a fault or a stop cut short, as it is kept on the disk for its retry.

use serde::{Deserialize, Serialize};

use super::digest::Digest;
use crate::Scored;
use crate::memo::Transcript;

const FORMAT_VERSION: u32 = 1;

type StoredScore = (u32, Option<f64>, Vec<(u32, f64)>);

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    prompt: Vec<StoredScore>,
    reply: Vec<StoredScore>,
    digest: Option<Digest>,
}

pub struct Unfinished {
    pub transcript: Transcript,
    /// If it covers all of the reply so far.
    pub digest: Option<Digest>,
}

impl Unfinished {
    pub fn encode(self) -> Option<Vec<u8>> {
        let store =
            |scores: Vec<Scored>| scores.into_iter().map(|Scored { id, logprob, top }| (id, logprob, top)).collect();
        let Transcript { prompt, reply, .. } = self.transcript;
        let stored =
            Stored { version: FORMAT_VERSION, prompt: store(prompt), reply: store(reply), digest: self.digest };
        postcard::to_stdvec(&stored).ok()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let stored = postcard::from_bytes(bytes).ok().filter(|stored: &Stored| stored.version == FORMAT_VERSION)?;
        let load = |scores: Vec<StoredScore>| {
            scores.into_iter().map(|(id, logprob, top)| Scored { id, logprob, top }).collect()
        };
        let transcript = Transcript { prompt: load(stored.prompt), reply: load(stored.reply), ended: false };
        Some(Self { transcript, digest: stored.digest })
    }
}
