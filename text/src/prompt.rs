/// A rendered chat.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prompt {
    pub ids: Vec<u32>,
    pub grammar: Grammar,
    /// Strictly rising token counts at which later requests are likely to part from this one: the end of the tool
    /// declarations and of the leading system messages, both ends of the last user message, the end of the last client
    /// message, the client's own marks, and the end of an image that the last user message goes on from.
    pub landmarks: Vec<usize>,
}

/// How the output that follows a prompt is parsed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Grammar {
    /// A raw completion: all is content, and specials other than stop tokens appear by name.
    Raw,
    /// K3's tags, starting inside `think`; or a template model's reply that starts inside its reasoning.
    K3Think,
    /// K3's tags, starting inside `response`.
    K3Response,
    /// A template model's reply. Specials are dropped.
    Plain,
}

impl Prompt {
    /// `landmarks` may repeat, or be zero for a part that the chat lacks.
    pub(crate) fn new(ids: Vec<u32>, grammar: Grammar, mut landmarks: Vec<usize>) -> Self {
        landmarks.retain(|&count| count > 0);
        landmarks.sort_unstable();
        landmarks.dedup();
        Self { ids, grammar, landmarks }
    }
}
