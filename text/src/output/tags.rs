//! Finds K3's tags. Markers are recognised by id alone: the model can spell one in ordinary tokens, and that is text.

use super::channels::{Channel, Channels};
use super::header::Header;
use super::utf8::Utf8Stream;
use super::{Delta, Ending};
use crate::k3::Markers;

#[derive(Clone, Debug)]
pub struct Tags {
    markers: Markers,
    /// A tag that has begun and not yet ended.
    header: Option<Header>,
    pub(super) channels: Channels,
}

impl Tags {
    pub fn new(markers: Markers, in_reasoning: bool) -> Self {
        let channel = if in_reasoning { Channel::Reasoning(String::new()) } else { Channel::Content };
        Self { markers, header: None, channels: Channels::new(channel) }
    }

    pub(super) fn in_header(&self) -> bool {
        self.header.is_some()
    }

    pub(super) fn extend_header(&mut self, bytes: &[u8]) {
        self.header.iter_mut().for_each(|header| header.extend(bytes));
    }

    pub(super) fn push_special(&mut self, id: u32, text: &mut Utf8Stream, out: &mut Vec<Delta>) {
        if id == self.markers.open || id == self.markers.close {
            self.channels.write(text.flush(), out);
            self.header = Some(Header::new(id == self.markers.open));
        } else if id == self.markers.separator
            && let Some(tag) = self.header.take().and_then(Header::into_known_tag)
        {
            self.channels.apply(tag, out);
        }
    }

    pub(super) fn finish(&mut self, ending: Ending, out: &mut Vec<Delta>) {
        self.header = None;
        self.channels.finish(ending, out);
    }
}
