//! Writes tags as token ids. Markers go in by id and every piece of text is encoded alone, so no text can forge a tag
//! or merge with its neighbour.

use std::collections::HashMap;
use std::ops::Range;

use super::Markers;
use crate::chat::Message;
use crate::{Image, Specials, TextError, Tokenizer};

pub type Attributes<'a> = [(&'a str, &'a str)];
pub type Written = Result<(), TextError>;

pub struct Writer<'a> {
    tokenizer: &'a Tokenizer,
    markers: Markers,
    /// Text is left out once there are this many ids.
    pub limit: usize,
    pub ids: Vec<u32>,
    /// By their paths.
    expected: HashMap<String, Image>,
    /// Those that have been written.
    pub images: Vec<Image>,
}

impl<'a> Writer<'a> {
    pub fn new(tokenizer: &'a Tokenizer, markers: Markers) -> Self {
        Self { tokenizer, markers, limit: usize::MAX, ids: Vec::new(), expected: HashMap::new(), images: Vec::new() }
    }

    /// The images of the messages to come.
    pub fn expect(&mut self, images: Vec<Image>) {
        self.expected = images.into_iter().map(|image| (image.path().into(), image)).collect();
    }

    pub fn text(&mut self, text: &str) -> Written {
        self.tokenizer.encode_onto(text, Specials::AsText, self.limit, &mut self.ids)
    }

    pub fn parts(&mut self, parts: &[String]) -> Written {
        parts.iter().try_for_each(|part| self.text(part))
    }

    /// Some of a message's parts, which may be images.
    pub fn content(&mut self, message: &Message, mut parts: Range<usize>) -> Written {
        parts.try_for_each(|index| match message.images.binary_search_by_key(&index, |(index, _)| *index) {
            Ok(found) => self.image(self.expected[&message.images[found].1.path].clone()),
            Err(_) => self.text(&message.content[index]),
        })
    }

    fn image(&mut self, mut image: Image) -> Written {
        let [begin, content, pad, end] = image.markers();
        let start = self.ids.len();
        self.ids.push(begin);
        self.text(&image.caption())?;
        self.ids.push(content);
        let first_row = self.ids.len();
        self.ids.extend(std::iter::repeat_n(pad, image.tokens().min(self.limit.saturating_sub(first_row))));
        image.rows = first_row..self.ids.len();
        self.ids.push(end);
        image.span = start..self.ids.len();
        self.images.push(image);
        Ok(())
    }

    pub fn open(&mut self, tag: &str, attributes: &Attributes) -> Written {
        self.ids.push(self.markers.open);
        self.text(tag)?;
        for (key, value) in attributes {
            self.text(&format!(" {key}"))?;
            self.text("=\"")?;
            self.text(&value.replace('&', "&amp;").replace('"', "&quot;"))?;
            self.text("\"")?;
        }
        self.ids.push(self.markers.separator);
        Ok(())
    }

    pub fn element(&mut self, tag: &str, attributes: &Attributes, body: impl FnOnce(&mut Self) -> Written) -> Written {
        self.open(tag, attributes)?;
        body(self)?;
        self.close(tag)
    }

    pub fn close(&mut self, tag: &str) -> Written {
        self.ids.push(self.markers.close);
        self.text(tag)?;
        self.ids.push(self.markers.separator);
        Ok(())
    }

    pub fn message(&mut self, attributes: &Attributes, body: impl FnOnce(&mut Self) -> Written) -> Written {
        self.element("message", attributes, body)?;
        self.ids.push(self.markers.end_of_message);
        Ok(())
    }
}
