//! Shrinking an image, in Pillow's fixed-point arithmetic.

use super::decode::{Decoded, Pixel};

const TAP_BITS: u32 = 22;
/// An image that is more than so many times as tall as it is wide loses its height first.
const TALL: usize = 100;

pub struct Rgba {
    pub width: usize,
    pub pixels: Vec<Pixel>,
}

/// Fills in a row of an image.
type Rows<'a> = &'a dyn Fn(usize, &mut [Pixel]);

/// What makes one output pixel: the first input pixel, and the weights from there on.
struct Taps {
    first: usize,
    weights: Vec<i32>,
}

impl Rgba {
    fn of_rows([width, height]: [usize; 2], mut fill: impl FnMut(usize, &mut [Pixel])) -> Self {
        let mut pixels = vec![Pixel::default(); width * height];
        pixels.chunks_mut(width).enumerate().for_each(|(y, row)| fill(y, row));
        Self { width, pixels }
    }

    fn row(&self, y: usize, pixels: &mut [Pixel]) {
        pixels.copy_from_slice(&self.pixels[y * self.width..][..self.width]);
    }
}

pub fn resize(image: &Decoded, size: [usize; 2]) -> Rgba {
    if size == image.size {
        return Rgba::of_rows(size, |y, row| image.row(y, row));
    }
    if image.is_indexed { nearest(image, size) } else { bicubic(image, size) }
}

fn nearest(image: &Decoded, size: [usize; 2]) -> Rgba {
    let [columns, rows] = [0, 1].map(|axis| {
        let step = image.size[axis] as f64 / size[axis] as f64;
        let centres = std::iter::successors(Some(step / 2.0), |centre| Some(centre + step));
        Vec::from_iter(centres.take(size[axis]).map(|centre| centre as usize))
    });
    let mut source = vec![Pixel::default(); image.size[0]];
    Rgba::of_rows(size, |y, row| {
        image.row(rows[y], &mut source);
        row.iter_mut().zip(&columns).for_each(|(pixel, &x)| *pixel = source[x]);
    })
}

fn bicubic(image: &Decoded, [new_width, new_height]: [usize; 2]) -> Rgba {
    let [width, height] = image.size;
    let weighted = |y: usize, row: &mut [Pixel]| {
        image.row(y, row);
        for [colour @ .., alpha] in row {
            *colour = colour.map(|value| ((u32::from(value) * u32::from(*alpha) + 127) / 255) as u8);
        }
    };
    let mut result = if height > TALL * width {
        let halfway = shorten(&weighted, [width, height], new_height);
        narrow(&|y, row| halfway.row(y, row), [width, new_height], new_width)
    } else {
        let halfway = narrow(&weighted, [width, height], new_width);
        shorten(&|y, row| halfway.row(y, row), [new_width, height], new_height)
    };
    for [colour @ .., alpha] in &mut result.pixels {
        *colour = colour.map(|value| (255 * u32::from(value) / u32::from(*alpha).max(1)).min(255) as u8);
    }
    result
}

fn narrow(rows: Rows, [width, height]: [usize; 2], new_width: usize) -> Rgba {
    let all_taps = Vec::from_iter((0..new_width).map(|x| Taps::new(x, width, new_width)));
    let mut source = vec![Pixel::default(); width];
    Rgba::of_rows([new_width, height], |y, row| {
        rows(y, &mut source);
        for (pixel, taps) in row.iter_mut().zip(&all_taps) {
            let mut sums = [0; 4];
            taps.weights.iter().zip(&source[taps.first..]).for_each(|(&weight, input)| add(&mut sums, weight, input));
            *pixel = sums.map(rounded);
        }
    })
}

fn shorten(rows: Rows, [width, height]: [usize; 2], new_height: usize) -> Rgba {
    let mut source = vec![Pixel::default(); width];
    Rgba::of_rows([width, new_height], |y, row| {
        let taps = Taps::new(y, height, new_height);
        let mut sums = vec![0; 4 * width];
        for (input, weight) in (taps.first..).zip(taps.weights) {
            rows(input, &mut source);
            add(&mut sums, weight, source.as_flattened());
        }
        row.as_flattened_mut().iter_mut().zip(sums).for_each(|(value, sum)| *value = rounded(sum));
    })
}

fn add(sums: &mut [i32], weight: i32, values: &[u8]) {
    sums.iter_mut().zip(values).for_each(|(sum, &value)| *sum += weight * i32::from(value));
}

fn rounded(sum: i32) -> u8 {
    ((sum + (1 << (TAP_BITS - 1))) >> TAP_BITS).clamp(0, 255) as u8
}

fn cubic(t: f64) -> f64 {
    match t.abs() {
        t @ ..1.0 => (1.5 * t - 2.5) * t * t + 1.0,
        t @ ..2.0 => (((t - 5.0) * t + 8.0) * t - 4.0) * -0.5,
        _ => 0.0,
    }
}

impl Taps {
    fn new(output: usize, old: usize, new: usize) -> Self {
        let scale = old as f64 / new as f64;
        let centre = (output as f64 + 0.5) * scale;
        let inputs = (centre - 2.0 * scale + 0.5) as usize..old.min((centre + 2.0 * scale + 0.5) as usize);
        let weights = inputs.clone().map(|input| cubic((input as f64 - centre + 0.5) * (1.0 / scale)));
        let total: f64 = weights.clone().sum();
        let fixed = |weight: f64| (weight / total * f64::from(1 << TAP_BITS) + 0.5f64.copysign(weight)) as i32;
        Self { first: inputs.start, weights: weights.map(fixed).collect() }
    }
}
