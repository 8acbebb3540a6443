//! What the tower sees: the resized image on a chessboard, padded with black and cut into patches.

use super::Preprocessor;
use super::resize::Rgba;

pub struct Pixels {
    image: Rgba,
    patch: usize,
    /// What each byte of each channel becomes.
    values: [[f32; 256]; 3],
}

impl Pixels {
    pub(super) fn new(mut image: Rgba, preprocessor: &Preprocessor) -> Self {
        for (y, row) in image.pixels.chunks_mut(image.width).enumerate() {
            for (x, [colour @ .., alpha]) in row.iter_mut().enumerate().filter(|(_, pixel)| pixel[3] < u8::MAX) {
                let (share, behind) = (f32::from(*alpha) / 255.0, f32::from(preprocessor.background(x, y)));
                *colour = colour.map(|value| (share * f32::from(value) + (1.0 - share) * behind) as u8);
            }
        }
        Self { image, patch: preprocessor.patch(), values: preprocessor.values() }
    }

    /// Appends the values of the patch at a row and a column: by channel, then y, then x.
    pub fn patch(&self, [row, column]: [usize; 2], out: &mut Vec<f32>) {
        let Rgba { width, pixels } = &self.image;
        for (channel, values) in self.values.iter().enumerate() {
            for y in (row * self.patch..).take(self.patch) {
                let line = pixels.get(y * width..(y + 1) * width).unwrap_or_default();
                let bytes =
                    (column * self.patch..).take(self.patch).map(|x| line.get(x).map_or(0, |pixel| pixel[channel]));
                out.extend(bytes.map(|byte| values[usize::from(byte)]));
            }
        }
    }
}
