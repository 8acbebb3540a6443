//! The arithmetic's two modes.

use std::arch::asm;
use std::str::FromStr;

/// What becomes of values below 2⁻¹²⁶.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Subnormals {
    #[default]
    Keep,
    /// They count as zero, as inputs and as results. Metal and Vulkan devices can do no other.
    Flush,
}

impl FromStr for Subnormals {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "keep" => Ok(Self::Keep),
            "flush" => Ok(Self::Flush),
            _ => Err(format!("unknown mode {name:?}: use keep or flush")),
        }
    }
}

impl Subnormals {
    /// All NaNs are alike. When flushing, so are values up to 2⁻¹²⁶: processors disagree on the last rounding below it, and
    /// on the sign of a flushed zero.
    pub(crate) fn are_alike(self, a: f32, b: f32) -> bool {
        let is_flushed = |value: f32| self == Self::Flush && value.abs().to_bits() <= f32::MIN_POSITIVE.to_bits();
        a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan() || is_flushed(a) && is_flushed(b)
    }

    /// Runs `work` on this thread in this mode.
    #[inline(always)]
    pub(crate) fn apply<T>(self, work: impl FnOnce() -> T) -> T {
        let _restore = (self == Self::Flush).then(Flushing::begin);
        apart(work)
    }
}

/// The compiler assumes the default mode, and must not move arithmetic across the switch.
#[inline(never)]
fn apart<T>(work: impl FnOnce() -> T) -> T {
    std::hint::black_box(std::hint::black_box(work)())
}

/// The control register as it was.
struct Flushing(u64);

impl Flushing {
    /// FTZ and DAZ, or FZ.
    const BITS: u64 = if cfg!(target_arch = "x86_64") { 0x8040 } else { 1 << 24 };

    fn begin() -> Self {
        let before = control();
        set_control(before | Self::BITS);
        Self(before)
    }
}

impl Drop for Flushing {
    fn drop(&mut self) {
        set_control(self.0);
    }
}

fn control() -> u64 {
    let mut bits = 0u64;
    // SAFETY: it writes only `bits`.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("stmxcsr [{}]", in(reg) &raw mut bits, options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {}, fpcr", inout(reg) bits, options(nostack));
    }
    bits
}

#[inline(never)]
fn set_control(bits: u64) {
    // SAFETY: only the treatment of subnormals changes, and only the kernels run meanwhile.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("ldmxcsr [{}]", in(reg) &raw const bits, options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("msr fpcr, {}", in(reg) bits, options(nostack));
    }
}
