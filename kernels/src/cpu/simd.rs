//! Sixteen fp32 lanes on whichever instruction set this processor has.
//!
//! A kernel is written once, generic over [`Simd`] and marked `#[inline(always)]`, and
//! [`vectorized!`] compiles it for each set. Only the matrix products spell out their vectors;
//! plain loops inside the macro are left to the compiler, which may use the same instructions.

#[cfg(target_arch = "x86_64")]
mod x86;

#[cfg(target_arch = "x86_64")]
pub use x86::{Avx2, Avx512, prefetch};

#[cfg(not(target_arch = "x86_64"))]
pub fn prefetch(_: &[u8], _ahead: usize) {}

pub const LANES: usize = 16;

/// One vector in memory, on a cache line of its own.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub struct Lanes(pub [f32; LANES]);

/// An instruction set. Holding a value proves that the processor has it.
pub trait Simd: Copy {
    type Vector: Copy;
    /// Whether twelve vectors fit in registers, with room to spare. Six always do.
    const MANY_REGISTERS: bool = false;

    fn splat(self, value: f32) -> Self::Vector;
    fn load(self, values: &[f32; LANES]) -> Self::Vector;
    fn load_bf16(self, bytes: &[u8; 2 * LANES]) -> Self::Vector;
    fn load_f16(self, bytes: &[u8; 2 * LANES]) -> Self::Vector;
    fn store(self, vector: Self::Vector) -> [f32; LANES];
    /// `a * b + c`, rounded once where the hardware can.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
}

#[derive(Clone, Copy, Debug)]
pub enum Isa {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
}

impl Isa {
    /// The sets that this processor has, slowest first.
    pub fn available() -> impl Iterator<Item = Self> {
        [
            Some(Self::Portable),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Self::Avx512),
        ]
        .into_iter()
        .flatten()
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "AVX2",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "AVX-512",
        }
    }
}

/// Evaluates the body with the instructions of an [`Isa`] enabled.
macro_rules! vectorized {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa {
            $crate::cpu::simd::Isa::Portable => {
                let $simd = $crate::cpu::simd::Portable;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Isa::Avx2($simd) => $simd.enter(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Isa::Avx512($simd) => $simd.enter(
                #[inline(always)]
                || $body,
            ),
        }
    };
}
pub(super) use vectorized;

/// Plain arrays, which the compiler turns into the target's baseline: NEON or SSE2.
#[derive(Clone, Copy)]
pub struct Portable;

impl Simd for Portable {
    type Vector = [f32; LANES];

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        [value; LANES]
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Self::Vector {
        *values
    }

    #[inline(always)]
    fn load_bf16(self, bytes: &[u8; 2 * LANES]) -> Self::Vector {
        std::array::from_fn(|i| f32::from_le_bytes([0, 0, bytes[2 * i], bytes[2 * i + 1]]))
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8; 2 * LANES]) -> Self::Vector {
        std::array::from_fn(|i| half::f16::from_le_bytes([bytes[2 * i], bytes[2 * i + 1]]).to_f32())
    }

    #[inline(always)]
    fn store(self, vector: Self::Vector) -> [f32; LANES] {
        vector
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        // Without the instruction, a fused multiply-add is a slow library call.
        let fused = cfg!(any(target_arch = "aarch64", target_feature = "fma"));
        std::array::from_fn(|i| if fused { a[i].mul_add(b[i], c[i]) } else { a[i] * b[i] + c[i] })
    }
}

/// Adds up the lanes in a fixed tree, so that every instruction set takes the same order.
#[inline(always)]
pub fn sum(lanes: [f32; LANES]) -> f32 {
    let eight: [f32; 8] = std::array::from_fn(|i| lanes[i] + lanes[i + 8]);
    let four: [f32; 4] = std::array::from_fn(|i| eight[i] + eight[i + 4]);
    (four[0] + four[2]) + (four[1] + four[3])
}

/// The dot product of two slices of one length.
#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        sums.iter_mut().zip(a.iter().zip(b)).for_each(|(sum, (a, b))| *sum += a * b);
    }
    sum(sums) + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}

/// `e^x` to about one unit in the last place, in arithmetic that the compiler can vectorize.
///
/// Anything below e^-87 is 0, which keeps slow subnormals out of softmax; anything above e^88 is
/// e^88. NaN stays NaN.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    /// Adding this rounds to a whole number, and leaves that number in the low bits.
    const ROUND: f32 = 12_582_912.0;
    /// ln 2 in two parts, the first short enough for its multiples to be exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    let clamped = x.clamp(-87.0, 88.0);
    let shifted = clamped * std::f32::consts::LOG2_E + ROUND;
    let twos = shifted - ROUND;
    let rest = clamped - twos * LN_2[0] - twos * LN_2[1];
    let mut series = 1.0 / 5040.0;
    for coefficient in TAYLOR {
        series = series * rest + coefficient;
    }
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * power }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_agrees_with_the_library() {
        for step in -87_000..88_000 {
            let x = step as f32 / 1000.0;
            let error = f64::from(exp(x)) / f64::from(x).exp() - 1.0;
            assert!(error.abs() < 2e-7, "exp({x}) is off by {error}");
        }
        assert_eq!(exp(f32::NEG_INFINITY), 0.0);
        assert!(exp(f32::NAN).is_nan());
    }
}
