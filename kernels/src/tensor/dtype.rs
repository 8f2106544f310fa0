//! The formats of single elements.

use std::sync::LazyLock;

use half::f16;

/// How a tensor's elements are stored. All are little-endian, and of two elements in one byte the
/// first is in the low half.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dtype {
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
    /// E4M3, without infinities.
    Fp8,
    /// E2M1.
    Fp4,
    /// A power of two, with a bias of 127.
    E8m0,
    /// From 0 to 15.
    U4,
    /// From 0 to 255.
    U8,
    /// From -128 to 127.
    I8,
    /// Indices. They are exact up to 2²⁴, like all that is read as fp32.
    I32,
    /// Likewise.
    I64,
}

/// E2M1, by its four bits.
const FP4: [f32; 16] =
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

/// E4M3, by its byte.
static FP8: LazyLock<[f32; 256]> = LazyLock::new(|| {
    std::array::from_fn(|byte| {
        let sign = if byte < 128 { 1.0 } else { -1.0 };
        sign * match ((byte >> 3) & 15, byte & 7) {
            (15, 7) => f32::NAN,
            (0, mantissa) => mantissa as f32 / 512.0,
            (exponent, mantissa) => ((8 + mantissa) << exponent) as f32 / 1024.0,
        }
    })
});

impl Dtype {
    /// Bits per element.
    #[inline]
    pub fn bits(self) -> usize {
        match self {
            Self::Fp4 | Self::U4 => 4,
            Self::Fp8 | Self::E8m0 | Self::U8 | Self::I8 => 8,
            Self::Bf16 | Self::F16 => 16,
            Self::F32 | Self::I32 => 32,
            Self::I64 => 64,
        }
    }

    /// The bytes that hold `count` elements.
    #[inline]
    pub(crate) fn bytes(self, count: usize) -> usize {
        (count * self.bits()).div_ceil(8)
    }

    /// Whether weights of this format mean something without scales.
    pub fn is_wide_float(self) -> bool {
        matches!(self, Self::Bf16 | Self::F16 | Self::F32)
    }

    /// Fills `out` with the elements of `bytes` at these indices.
    #[inline(always)]
    pub(super) fn widen(self, bytes: &[u8], indices: impl Iterator<Item = usize>, out: &mut [f32]) {
        #[inline(always)]
        fn word<const N: usize>(bytes: &[u8], index: usize) -> [u8; N] {
            bytes.as_chunks().0[index]
        }
        // Spelling out each format gives each a loop of its own.
        macro_rules! each {
            (|$i:ident| $value:expr) => {
                out.iter_mut().zip(indices).for_each(|(out, $i)| *out = $value)
            };
        }
        let nibble = |index: usize| bytes[index / 2] >> (index % 2 * 4) & 15;
        match self {
            Self::Bf16 => {
                each!(|i| f32::from_bits(u32::from(u16::from_le_bytes(word(bytes, i))) << 16))
            }
            Self::F16 => each!(|i| f16::from_le_bytes(word(bytes, i)).to_f32()),
            Self::F32 => each!(|i| f32::from_le_bytes(word(bytes, i))),
            Self::Fp8 => {
                let table = &*FP8;
                each!(|i| table[usize::from(bytes[i])])
            }
            Self::Fp4 => each!(|i| FP4[usize::from(nibble(i))]),
            Self::E8m0 => each!(|i| power_of_two(bytes[i])),
            Self::U4 => each!(|i| f32::from(nibble(i))),
            Self::U8 => each!(|i| f32::from(bytes[i])),
            Self::I8 => each!(|i| f32::from(bytes[i].cast_signed())),
            Self::I32 => each!(|i| i32::from_le_bytes(word(bytes, i)) as f32),
            Self::I64 => each!(|i| i64::from_le_bytes(word(bytes, i)) as f32),
        }
    }
}

fn power_of_two(exponent: u8) -> f32 {
    match exponent {
        0 => f32::MIN_POSITIVE / 2.0,
        255 => f32::NAN,
        _ => f32::from_bits(u32::from(exponent) << 23),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_small_floats_have_their_formats_landmarks() {
        assert_eq!(
            [1, 8, 0x38, 0x7E, 0xC1].map(|byte| FP8[byte]),
            [1.0 / 512.0, 1.0 / 64.0, 1.0, 448.0, -2.25]
        );
        assert!(FP8[0x7F].is_nan() && FP8[0xFF].is_nan() && power_of_two(255).is_nan());
        assert_eq!(
            [0, 124, 127, 254].map(|byte| power_of_two(byte).log2()),
            [-127., -3., 0., 127.]
        );
    }
}
