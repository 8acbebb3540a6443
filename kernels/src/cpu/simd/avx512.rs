use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Avx2, Order, Simd};
use crate::buffer::LANES;
use crate::matrix::MXFP4_WEIGHTS;

#[derive(Clone, Copy)]
pub struct Avx512(Avx2);

impl Avx512 {
    pub fn detect() -> Option<Self> {
        Avx2::detect().filter(|_| is_x86_feature_detected!("avx512f")).map(Self)
    }

    #[inline(always)]
    fn look_up(self, codes: i64, table: __m512) -> __m512 {
        // SAFETY: `self` proves AVX-512F.
        unsafe {
            let shifts = _mm512_setr_epi32(0, 0, 4, 4, 8, 8, 12, 12, 16, 16, 20, 20, 24, 24, 28, 28);
            _mm512_permutexvar_ps(_mm512_srlv_epi32(_mm512_set1_epi64(codes), shifts), table)
        }
    }
}

impl Simd for Avx512 {
    type Lanes = __m512;

    const MXFP4_ORDER: Order = [0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15];
    const PACKED_ORDER: Order = Avx2::BF16_ORDER;
    const ROOMY: bool = true;
    const NARROW_PREFETCH_BYTES: usize = 2048;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f")]
        #[inline(never)]
        fn compiled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves the feature.
        unsafe { compiled(work) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m512 {
        // SAFETY: `self` proves AVX-512F.
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> __m512 {
        cast(*values)
    }

    #[inline(always)]
    fn unload(self, lanes: __m512) -> [f32; LANES] {
        cast(lanes)
    }

    #[inline(always)]
    fn add(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` proves AVX-512F.
        unsafe { _mm512_add_ps(a, b) }
    }

    #[inline(always)]
    fn fma(self, a: __m512, b: __m512, c: __m512) -> __m512 {
        // SAFETY: `self` proves AVX-512F.
        unsafe { _mm512_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn swap(self, lanes: __m512, distance: usize) -> __m512 {
        // SAFETY: `self` proves AVX-512F.
        unsafe {
            let positions = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
            _mm512_permutexvar_ps(_mm512_xor_si512(positions, _mm512_set1_epi32(distance as i32)), lanes)
        }
    }

    #[inline(always)]
    fn bf16(self, bytes: &[u8; 32]) -> __m512 {
        // SAFETY: `self` proves AVX-512F.
        cast(unsafe { _mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(cast(*bytes))) })
    }

    #[inline(always)]
    fn int8(self, codes: &[u8; 16]) -> Self::Lanes {
        // SAFETY: `self` proves AVX-512F.
        unsafe { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(cast(*codes))) }
    }

    #[inline(always)]
    fn mxfp4(self, codes: &[u8; 16], scale: u8) -> [__m512; 2] {
        let table = self.load(&MXFP4_WEIGHTS[usize::from(scale)].0);
        let [first, second]: [i64; 2] = cast(*codes);
        [self.look_up(first, table), self.look_up(second, table)]
    }

    #[inline(always)]
    fn packed(self, low: &[u8; 32], codes: &[u8; 16], table: &[u8; 16]) -> [__m512; 2] {
        let [first, last] = self.0.pair(cast(*low), self.0.look_up(codes, table));
        [self.bf16(&cast(first)), self.bf16(&cast(last))]
    }

    #[inline(always)]
    fn escaped(self, low: &[u8; 32], high: &[u8; 32]) -> [__m512; 2] {
        let [first, last] = self.0.pair(cast(*low), cast(*high));
        [self.bf16(&cast(first)), self.bf16(&cast(last))]
    }

    #[inline(always)]
    fn transpose(self, mut rows: [__m512; LANES]) -> [__m512; LANES] {
        // SAFETY: `self` proves AVX-512F.
        unsafe {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            // Interleaving row i with row i + 8 rotates the eight bits of (row, column) by one.
            for _ in 0..4 {
                let before = rows;
                for i in 0..8 {
                    rows[2 * i] = _mm512_permutex2var_ps(before[i], low, before[i + 8]);
                    rows[2 * i + 1] = _mm512_permutex2var_ps(before[i], high, before[i + 8]);
                }
            }
        }
        rows
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}
