//! Lanes as plain numbers: what every other instruction set must equal.

use std::array::from_fn;

use super::Simd;
use crate::buffer::LANES;
use crate::matrix::MXFP4_WEIGHTS;

#[derive(Clone, Copy)]
pub struct Scalar;

impl Simd for Scalar {
    type Lanes = [f32; LANES];

    #[inline(never)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    fn splat(self, value: f32) -> Self::Lanes {
        [value; LANES]
    }

    fn load(self, values: &[f32; LANES]) -> Self::Lanes {
        *values
    }

    fn unload(self, lanes: Self::Lanes) -> [f32; LANES] {
        lanes
    }

    fn add(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes {
        from_fn(|lane| a[lane] + b[lane])
    }

    #[inline(never)]
    fn fma(self, a: Self::Lanes, b: Self::Lanes, c: Self::Lanes) -> Self::Lanes {
        from_fn(|lane| a[lane].mul_add(b[lane], c[lane]))
    }

    fn swap(self, lanes: Self::Lanes, distance: usize) -> Self::Lanes {
        from_fn(|position| lanes[position ^ distance])
    }

    fn bf16(self, bytes: &[u8; 32]) -> Self::Lanes {
        from_fn(|lane| f32::from_le_bytes([0, 0, bytes[2 * lane], bytes[2 * lane + 1]]))
    }

    fn int8(self, codes: &[u8; 16]) -> Self::Lanes {
        codes.map(|code| f32::from(code as i8))
    }

    #[inline(never)]
    fn mxfp4(self, codes: &[u8; 16], scale: u8) -> [Self::Lanes; 2] {
        let weights = &MXFP4_WEIGHTS[usize::from(scale)].0;
        from_fn(|half| from_fn(|lane| weights[usize::from((codes[8 * half + lane / 2] >> (4 * (lane % 2))) & 15)]))
    }

    #[inline(never)]
    fn packed(self, low: &[u8; 32], codes: &[u8; 16], table: &[u8; 16]) -> [Self::Lanes; 2] {
        self.escaped(low, &from_fn(|at| table[usize::from(codes[at % 16] >> (4 * (at / 16)) & 15)]))
    }

    #[inline(never)]
    fn escaped(self, low: &[u8; 32], high: &[u8; 32]) -> [Self::Lanes; 2] {
        let weight = |at: usize| f32::from_le_bytes([0, 0, low[at], high[at]]);
        from_fn(|half| from_fn(|lane| weight(16 * (lane % 2) + 8 * half + lane / 2)))
    }

    #[inline(never)]
    fn transpose(self, rows: [Self::Lanes; LANES]) -> [Self::Lanes; LANES] {
        from_fn(|column| from_fn(|row| rows[row][column]))
    }

    fn prefetch(self, _: *const u8) {}
}
