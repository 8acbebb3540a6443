//! Sixteen F32 lanes on each instruction set. The algorithms are written once, over [`Simd`].

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod scalar;

use std::fmt;
use std::str::FromStr;

#[cfg(target_arch = "x86_64")]
pub use avx2::Avx2;

use crate::buffer::LANES;
use crate::matrix::mxfp4_weight;

/// Which of 16 columns each position of a register holds. Widening leaves some formats shuffled, and it is cheaper to
/// shuffle the activations to match, once, than to sort the weights.
pub type Order = [usize; LANES];

pub const IN_ORDER: Order = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];

/// How far ahead the one-token product fetches. Four times as far costs an EPYC 7% on a small model.
pub const PREFETCH_BYTES: usize = 512;

/// A value of an implementing type is the proof that this processor has the instructions.
pub trait Simd: Copy + Send + Sync {
    type Lanes: Copy;

    const BF16_ORDER: Order = IN_ORDER;
    const MXFP4_ORDER: Order = IN_ORDER;
    const PACKED_ORDER: Order = IN_ORDER;
    /// Whether the registers hold 32 sets of lanes rather than 8, which allows larger tiles.
    const ROOMY: bool = false;
    /// [`PREFETCH_BYTES`] for weights of under two bytes.
    const NARROW_PREFETCH_BYTES: usize = PREFETCH_BYTES;

    /// Compiles `work`, and all that is inlined into it, for this instruction set, as a function of its own.
    fn enter<R>(self, work: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Lanes;

    fn load(self, values: &[f32; LANES]) -> Self::Lanes;

    fn unload(self, lanes: Self::Lanes) -> [f32; LANES];

    fn add(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes;

    /// `a · b + c`, rounded once.
    fn fma(self, a: Self::Lanes, b: Self::Lanes, c: Self::Lanes) -> Self::Lanes;

    /// Exchanges each position with the one `distance` away, which is 1, 2, 4 or 8.
    fn swap(self, lanes: Self::Lanes, distance: usize) -> Self::Lanes;

    fn bf16(self, bytes: &[u8; 32]) -> Self::Lanes;

    fn int8(self, codes: &[u8; 16]) -> Self::Lanes;

    fn mxfp4(self, codes: &[u8; 16], scale: u8) -> [Self::Lanes; 2];

    /// A [packed](crate::packing) step, whose codes index `table`.
    fn packed(self, low: &[u8; 32], codes: &[u8; 16], table: &[u8; 16]) -> [Self::Lanes; 2];

    fn escaped(self, low: &[u8; 32], high: &[u8; 32]) -> [Self::Lanes; 2];

    fn transpose(self, rows: [Self::Lanes; LANES]) -> [Self::Lanes; LANES];

    /// A hint: any address will do.
    fn prefetch(self, address: *const u8);
}

/// For each scale, the low bytes and then the high bytes of its 16 weights, all of which a BF16 holds exactly.
#[repr(align(64))]
struct ByteTables([[[u8; 16]; 2]; 256]);

static MXFP4_BYTES: ByteTables = {
    let mut tables = [[[0; 16]; 2]; 256];
    let mut entry = 0;
    while entry < 256 * 16 {
        let (scale, code) = (entry / 16, entry % 16);
        let [_, _, low, high] = mxfp4_weight(code as u8, scale as u8).to_le_bytes();
        (tables[scale][0][code], tables[scale][1][code]) = (low, high);
        entry += 1;
    }
    ByteTables(tables)
};

/// An instruction set that the kernels are written for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isa {
    Scalar,
    Avx2,
    Avx512,
    Neon,
}

impl Isa {
    const FASTEST_FIRST: [Self; 4] = [Self::Avx512, Self::Avx2, Self::Neon, Self::Scalar];

    /// Those that this processor runs, the fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        Self::FASTEST_FIRST.into_iter().filter(|&isa| Proof::of(isa).is_some())
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Scalar => "scalar",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
            Self::Neon => "neon",
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl FromStr for Isa {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let known = Self::FASTEST_FIRST.into_iter().find(|isa| isa.name() == name);
        known.ok_or_else(|| format!("unknown instruction set {name:?}: use scalar, avx2, avx512 or neon"))
    }
}

#[derive(Clone, Copy)]
pub enum Proof {
    Scalar(scalar::Scalar),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
}

impl Proof {
    pub fn of(isa: Isa) -> Option<Self> {
        match isa {
            Isa::Scalar => Some(Self::Scalar(scalar::Scalar)),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => avx2::Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => avx512::Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => neon::Neon::detect().map(Self::Neon),
            _ => None,
        }
    }
}

/// Runs an expression compiled for the proof's instruction set, optionally with its [`Simd`] bound to a name. Plain
/// loops that are inlined into it vectorise, with the bits they have as scalar code.
macro_rules! with_simd {
    ($proof:expr, |$simd:ident| $body:expr) => {{
        use $crate::cpu::simd::{Proof, Simd};
        match $proof {
            Proof::Scalar($simd) => $simd.enter(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            Proof::Avx2($simd) => $simd.enter(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            Proof::Avx512($simd) => $simd.enter(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "aarch64")]
            Proof::Neon($simd) => $simd.enter(
                #[inline(always)]
                || $body,
            ),
        }
    }};
    ($proof:expr, $body:expr) => {
        $crate::cpu::simd::with_simd!($proof, |simd| $body)
    };
}
pub(crate) use with_simd;
