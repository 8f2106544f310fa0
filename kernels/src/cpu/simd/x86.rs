//! AVX2 and AVX-512.

#![expect(unsafe_code)]

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{LANES, Simd};

/// Asks for the cache line that lies `ahead` bytes after the start of `bytes`.
#[inline(always)]
pub fn prefetch(bytes: &[u8], ahead: usize) {
    // SAFETY: every x86-64 has SSE, and a prefetch of any address is only a hint.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(bytes.as_ptr().wrapping_add(ahead).cast()) }
}

#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }

    pub fn enter<T>(self, body: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        // SAFETY: `self` proves that the processor has these features.
        unsafe { enabled(body) }
    }
}

impl Simd for Avx2 {
    type Vector = [__m256; 2];

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        // SAFETY: `self` proves AVX.
        [unsafe { _mm256_set1_ps(value) }; 2]
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Self::Vector {
        // SAFETY: any bits are a valid vector.
        unsafe { transmute::<[f32; LANES], Self::Vector>(*values) }
    }

    #[inline(always)]
    fn load_bf16(self, bytes: &[u8; 2 * LANES]) -> Self::Vector {
        // SAFETY: `self` proves AVX2, and any bits are a valid vector.
        unsafe {
            let [low, high] = transmute::<[u8; 2 * LANES], [__m128i; 2]>(*bytes);
            [
                _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(low))),
                _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(high))),
            ]
        }
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8; 2 * LANES]) -> Self::Vector {
        // SAFETY: `self` proves F16C, and any bits are a valid vector.
        unsafe {
            let [low, high] = transmute::<[u8; 2 * LANES], [__m128i; 2]>(*bytes);
            [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)]
        }
    }

    #[inline(always)]
    fn store(self, vector: Self::Vector) -> [f32; LANES] {
        // SAFETY: any bits are valid floats.
        unsafe { transmute::<Self::Vector, [f32; LANES]>(vector) }
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        // SAFETY: `self` proves FMA.
        unsafe { [_mm256_fmadd_ps(a[0], b[0], c[0]), _mm256_fmadd_ps(a[1], b[1], c[1])] }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        is_x86_feature_detected!("avx512f").then_some(Self(()))
    }

    pub fn enter<T>(self, body: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f")]
        fn enabled<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        // SAFETY: `self` proves that the processor has this feature.
        unsafe { enabled(body) }
    }
}

impl Simd for Avx512 {
    type Vector = __m512;
    const MANY_REGISTERS: bool = true;

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        // SAFETY: `self` proves AVX-512F.
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Self::Vector {
        // SAFETY: any bits are a valid vector.
        unsafe { transmute::<[f32; LANES], Self::Vector>(*values) }
    }

    #[inline(always)]
    fn load_bf16(self, bytes: &[u8; 2 * LANES]) -> Self::Vector {
        // SAFETY: `self` proves AVX-512F, and any bits are a valid vector.
        unsafe {
            let halves = transmute::<[u8; 2 * LANES], __m256i>(*bytes);
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(halves)))
        }
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8; 2 * LANES]) -> Self::Vector {
        // SAFETY: `self` proves AVX-512F, and any bits are a valid vector.
        unsafe { _mm512_cvtph_ps(transmute::<[u8; 2 * LANES], __m256i>(*bytes)) }
    }

    #[inline(always)]
    fn store(self, vector: Self::Vector) -> [f32; LANES] {
        // SAFETY: any bits are valid floats.
        unsafe { transmute::<Self::Vector, [f32; LANES]>(vector) }
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        // SAFETY: `self` proves AVX-512F.
        unsafe { _mm512_fmadd_ps(a, b, c) }
    }
}
