//! From a file to the RGBA pixels of its first frame. Gamma, colour profiles and orientation are ignored.

use std::fmt::Display;
use std::io::Cursor;

use ::image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits};

use super::jpeg;

/// For a decoder's rows and the file's profiles and comments.
const DECODER_BYTES: u64 = 16 << 20;
/// Where a PNG has its bits per sample and its colour type, and those types.
const PNG_DEPTH: usize = 24;
const PNG_COLOUR: usize = 25;
const GREY: u8 = 0;
const RGB: u8 = 2;
const PALETTE: u8 = 3;

pub type Pixel = [u8; 4];

#[derive(Clone, Copy, Debug)]
pub struct Header {
    /// The width and the height.
    pub size: [usize; 2],
    pub decoding_bytes: u64,
    format: ImageFormat,
    /// Whether it has a palette, or one bit a pixel.
    is_indexed: bool,
    /// Whether a colour that is marked as transparent is shown all the same.
    is_opaque: bool,
}

pub struct Decoded {
    pub size: [usize; 2],
    pub is_indexed: bool,
    is_opaque: bool,
    image: DynamicImage,
}

fn damaged(format: ImageFormat, cause: impl Display) -> String {
    format!("is a damaged {} image: {cause}", format.extensions_str()[0].to_uppercase())
}

fn decoder(file: &[u8], format: ImageFormat, bytes: u64) -> Result<impl ImageDecoder, String> {
    let mut limits = Limits::no_limits();
    limits.max_alloc = Some(DECODER_BYTES + bytes);
    let mut reader = ImageReader::with_format(Cursor::new(file), format);
    reader.limits(limits);
    reader.into_decoder().map_err(|cause| damaged(format, cause))
}

impl Header {
    /// The format is told by the content, whatever media type came with it.
    pub fn read(file: &[u8]) -> Result<Self, String> {
        let format = ::image::guess_format(file).ok().filter(ImageFormat::reading_enabled);
        let format = format.ok_or("is not a PNG, JPEG, WebP or GIF image; convert it to one of those")?;
        let decoder = decoder(file, format, 0)?;
        let (width, height) = decoder.dimensions();
        if width == 0 || height == 0 {
            return Err(damaged(format, "it has no pixels"));
        }
        // Besides the result, for each pixel: all the coefficients of a JPEG of several scans, or a frame and a canvas.
        let scratch = match format {
            ImageFormat::Png => 0,
            ImageFormat::Jpeg => match jpeg::scans(file) {
                None => return Err(damaged(format, "it is cut short")),
                Some(1) => 1,
                Some(_) => 9,
            },
            _ => 8,
        };
        let per_pixel = u64::from(decoder.color_type().bytes_per_pixel()) + scratch;
        let png = (format == ImageFormat::Png).then(|| (file[PNG_COLOUR], file[PNG_DEPTH]));
        Ok(Self {
            size: [width as usize, height as usize],
            decoding_bytes: (u64::from(width) * u64::from(height))
                .saturating_mul(per_pixel)
                .saturating_add(file.len() as u64),
            format,
            is_indexed: format == ImageFormat::Gif || matches!(png, Some((PALETTE, _) | (GREY, 1))),
            is_opaque: matches!(png, Some((RGB, _) | (GREY, 16))),
        })
    }

    pub fn pixels(&self) -> u64 {
        self.size[0] as u64 * self.size[1] as u64
    }

    pub fn decode(&self, file: &[u8]) -> Result<Decoded, String> {
        let decoder = decoder(file, self.format, 4 * self.pixels())?;
        let image = DynamicImage::from_decoder(decoder).map_err(|cause| damaged(self.format, cause))?;
        Ok(Decoded { size: self.size, is_indexed: self.is_indexed, is_opaque: self.is_opaque, image })
    }
}

impl Decoded {
    pub fn row(&self, y: usize, pixels: &mut [Pixel]) {
        let colour = self.image.color();
        let (step, channels) = (usize::from(colour.bytes_per_pixel()), usize::from(colour.channel_count()));
        // A sample of 16 bits keeps its high byte, where the library's own conversion would round.
        let sample_bytes = step / channels;
        let high = if cfg!(target_endian = "little") { sample_bytes - 1 } else { 0 };
        let colours = if colour.has_color() { [0, 1, 2] } else { [0; 3] };
        let [red, green, blue] = colours.map(|channel| channel * sample_bytes + high);
        let alpha = (colour.has_alpha() && !self.is_opaque).then_some((channels - 1) * sample_bytes + high);
        let row = &self.image.as_bytes()[y * self.size[0] * step..];
        for (pixel, stored) in pixels.iter_mut().zip(row.chunks_exact(step)) {
            *pixel = [stored[red], stored[green], stored[blue], alpha.map_or(u8::MAX, |alpha| stored[alpha])];
        }
    }

    pub fn hash(&self, hasher: &mut blake3::Hasher) {
        let [width, height] = self.size;
        hasher.update(format!("{width}x{height} {}\n", self.is_indexed).as_bytes());
        let mut row = vec![Pixel::default(); width];
        for y in 0..height {
            self.row(y, &mut row);
            hasher.update(row.as_flattened());
        }
    }
}
