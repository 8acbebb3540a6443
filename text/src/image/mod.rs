//! Images in a chat: from a file to its place in the prompt, and to the pixels that the model sees.
//!
//! Every step gives the bytes of Moonshot's processor, which uses Pillow.

mod decode;
mod jpeg;
mod pixels;
mod preprocessor;
mod resize;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use crate::ChatError;
use decode::Header;
pub use pixels::Pixels;
pub(crate) use preprocessor::{Preprocessor, Room};

const MAX_PIXELS: u64 = 100_000_000;
const MAX_SIDE: usize = 1 << 20;
/// Of all the images of a chat. A small file can have many pixels and few tokens.
const MAX_CHAT_PIXELS: u64 = 4_000_000_000;

/// An image as it was sent.
#[derive(Clone)]
pub(crate) struct ImageFile {
    /// Where it stands in the request.
    pub path: String,
    pub bytes: Arc<[u8]>,
}

impl fmt::Debug for ImageFile {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} bytes at {}", self.bytes.len(), self.path)
    }
}

/// An image in a prompt. Only its header has been read.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Image {
    /// The positions of its markers, its size in words, and its rows.
    pub span: Range<usize>,
    /// Those that take the tower's rows in place of embeddings.
    pub rows: Range<usize>,
    file: ImageFile,
    header: Header,
    /// The width and the height after resizing.
    size: [usize; 2],
    preprocessor: Arc<Preprocessor>,
}

/// Reads the headers of a chat's images, and refuses those that are too large.
pub(crate) fn measure<'a>(
    files: impl Iterator<Item = &'a ImageFile>,
    preprocessor: &Arc<Preprocessor>,
    room: Room,
) -> Result<Vec<Image>, ChatError> {
    let mut all_pixels = 0;
    let measure = |file: &ImageFile| {
        let header = Header::read(&file.bytes).map_err(|complaint| ChatError::new(&file.path, complaint))?;
        let size = preprocessor.fit(header.size);
        let image =
            Image { span: 0..0, rows: 0..0, file: file.clone(), header, size, preprocessor: preprocessor.clone() };
        all_pixels += header.pixels();
        let problem = if header.pixels() > MAX_PIXELS || header.size.iter().any(|&side| side > MAX_SIDE) {
            format!("the limits are {MAX_PIXELS} in all and {MAX_SIDE} on a side; scale it down")
        } else if all_pixels > MAX_CHAT_PIXELS {
            format!("the limit for all of a chat's images is {MAX_CHAT_PIXELS}; send fewer or smaller ones")
        } else if image.tokens() > room.tokens || image.preparing_bytes() > room.bytes {
            "there is not enough memory for so many; scale it down, or raise --memory".into()
        } else {
            return Ok(image);
        };
        Err(image.refuse_size(&problem))
    };
    files.map(measure).collect()
}

impl Image {
    /// Where it stands in the request, such as `messages[2].content[1]`.
    pub fn path(&self) -> &str {
        &self.file.path
    }

    /// Its patches' rows and columns.
    pub fn grid(&self) -> [usize; 2] {
        let [width, height] = self.size;
        [height, width].map(|side| side.div_ceil(2 * self.preprocessor.patch()) * 2)
    }

    pub fn tokens(&self) -> usize {
        let [rows, cols] = self.grid();
        rows * cols / 4
    }

    pub fn file_bytes(&self) -> usize {
        self.file.bytes.len()
    }

    /// The most memory that [`digest`](Self::digest) takes.
    pub fn decoding_bytes(&self) -> u64 {
        self.header.decoding_bytes
    }

    /// The most memory that [`pixels`](Self::pixels) takes.
    pub fn preparing_bytes(&self) -> u64 {
        let ([width, height], [new_width, new_height]) = (self.header.size, self.size);
        let halfway = (new_width * height).max(width * new_height);
        self.decoding_bytes() + 4 * (halfway + new_width * new_height) as u64
    }

    /// A refusal that states its size, which `problem` then continues.
    pub fn refuse_size(&self, problem: &str) -> ChatError {
        let [width, height] = self.header.size;
        ChatError::new(self.path(), format!("is an image of {width} x {height} pixels, and {problem}"))
    }

    /// A hash of its pixels and of how they are prepared. It fails if the file is damaged. A file that has been seen
    /// lately is not decoded again.
    pub fn digest(&self) -> Result<[u8; 32], ChatError> {
        self.preprocessor.digest(&self.file.bytes, |hasher| {
            self.decode()?.hash(hasher);
            Ok(())
        })
    }

    pub fn pixels(&self) -> Result<Pixels, ChatError> {
        Ok(Pixels::new(resize::resize(&self.decode()?, self.size), &self.preprocessor))
    }

    fn decode(&self) -> Result<decode::Decoded, ChatError> {
        self.header.decode(&self.file.bytes).map_err(|complaint| ChatError::new(self.path(), complaint))
    }

    /// `<|media_begin|>`, `<|media_content|>`, `<|media_pad|>` and `<|media_end|>`.
    pub(crate) fn markers(&self) -> [u32; 4] {
        self.preprocessor.markers
    }

    /// The model is told the size before resizing.
    pub(crate) fn caption(&self) -> String {
        let [width, height] = self.header.size;
        format!("image {width}x{height}")
    }
}
