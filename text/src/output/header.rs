//! Reads the text between a tag's two markers.

/// The tags that have an effect.
pub enum Tag {
    OpenThink,
    OpenResponse,
    OpenCall {
        tool: Option<String>,
    },
    OpenArgument {
        key: String,
        is_string: bool,
    },
    OpenJson,
    CloseValue,
    CloseCall,
    CloseThink,
    /// Of the response, or of the whole message.
    CloseAnswer,
    /// Text after it belongs to nothing.
    Gap,
}

#[derive(Clone, Debug)]
pub struct Header {
    opens: bool,
    bytes: Vec<u8>,
}

impl Header {
    pub fn new(opens: bool) -> Self {
        Self { opens, bytes: Vec::new() }
    }

    pub fn extend(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    pub fn into_known_tag(self) -> Option<Tag> {
        let text = String::from_utf8_lossy(&self.bytes);
        let (name, attributes) = text.split_once(' ').unwrap_or((&text, ""));
        Some(match (self.opens, name) {
            (true, "think") => Tag::OpenThink,
            (true, "response") => Tag::OpenResponse,
            (true, "call") => Tag::OpenCall { tool: attribute(attributes, "tool").filter(|tool| !tool.is_empty()) },
            (true, "argument") => Tag::OpenArgument {
                key: attribute(attributes, "key").unwrap_or_default(),
                is_string: attribute(attributes, "type").is_none_or(|kind| kind == "string"),
            },
            (true, "json") => Tag::OpenJson,
            (false, "argument" | "json") => Tag::CloseValue,
            (false, "call") => Tag::CloseCall,
            (false, "think") => Tag::CloseThink,
            (false, "response" | "message") => Tag::CloseAnswer,
            (_, "tools") => Tag::Gap,
            _ => return None,
        })
    }
}

fn attribute(mut attributes: &str, wanted: &str) -> Option<String> {
    loop {
        let (before, rest) = attributes.split_once("=\"")?;
        let (value, rest) = rest.split_once('"')?;
        if before.split_whitespace().next_back() == Some(wanted) {
            return Some(value.replace("&quot;", "\"").replace("&amp;", "&"));
        }
        attributes = rest;
    }
}
