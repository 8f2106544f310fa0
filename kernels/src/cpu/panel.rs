//! The inner product under both `linear` and attention.
//!
//! A *panel* is sixteen rows of activations, transposed, so that each lane is one row. The other
//! factor is only ever broadcast a number at a time, so it needs no rearranging: weights, keys and
//! values are read in the order in which they are stored.

use std::array::from_fn;

use super::simd::{LANES, Lanes, Simd};

/// Transposes up to sixteen rows into `panel`. Lanes without a row are left as they were.
#[inline(always)]
pub fn pack<'a>(rows: impl Iterator<Item = &'a [f32]>, panel: &mut [Lanes]) {
    for (lane, row) in (0..LANES).zip(rows) {
        for (lanes, value) in panel.iter_mut().zip(row) {
            lanes.0[lane] = *value;
        }
    }
}

/// Splits `$sums` into the widest strips whose running sums stay in registers.
macro_rules! in_strips {
    ($S:ty, $sums:expr, $kernel:ident($($argument:expr),*)) => {{
        let mut at = 0;
        while at < $sums.len() {
            let rest = &mut $sums[at..];
            at += if <$S>::MANY_REGISTERS && let Some(strip) = rest.first_chunk_mut::<12>() {
                $kernel($($argument,)* at, strip)
            } else if let Some(strip) = rest.first_chunk_mut::<6>() {
                $kernel($($argument,)* at, strip)
            } else if let Some(strip) = rest.first_chunk_mut::<4>() {
                $kernel($($argument,)* at, strip)
            } else {
                $kernel($($argument,)* at, std::array::from_mut(&mut rest[0]))
            };
        }
    }};
}

/// `sums[r] += Σᵢ matrix[r][i] · panel[i]`, where the matrix's rows are as long as the panel.
#[inline(always)]
pub fn add_product<S: Simd>(simd: S, matrix: &[f32], panel: &[Lanes], sums: &mut [Lanes]) {
    in_strips!(S, sums, add_rows(simd, matrix, panel));
}

/// `sums[c] += Σᵢ matrix[i][c] · panel[i]`, where the matrix's rows are as long as `sums`.
#[inline(always)]
pub fn add_transposed_product<S: Simd>(
    simd: S,
    matrix: &[f32],
    panel: &[Lanes],
    sums: &mut [Lanes],
) {
    let width = sums.len();
    in_strips!(S, sums, add_columns(simd, matrix, width, panel));
}

#[inline(always)]
#[expect(unsafe_code)]
fn add_rows<S: Simd, const N: usize>(
    simd: S,
    matrix: &[f32],
    panel: &[Lanes],
    first: usize,
    sums: &mut [Lanes; N],
) -> usize {
    let depth = panel.len();
    let mut rows = [&matrix[..depth]; N];
    for (r, row) in rows.iter_mut().enumerate() {
        *row = &matrix[(first + r) * depth..][..depth];
    }
    let mut totals: [_; N] = from_fn(|r| simd.load(&sums[r].0));
    for (i, lanes) in panel.iter().enumerate() {
        let lanes = simd.load(&lanes.0);
        for r in 0..N {
            // SAFETY: each row was cut to the panel's length above. The compiler doesn't always see
            // that, and a check left in this loop spills its registers and halves its speed.
            let factor = unsafe { *rows[r].get_unchecked(i) };
            totals[r] = simd.mul_add(simd.splat(factor), lanes, totals[r]);
        }
    }
    for r in 0..N {
        sums[r].0 = simd.store(totals[r]);
    }
    N
}

#[inline(always)]
fn add_columns<S: Simd, const N: usize>(
    simd: S,
    matrix: &[f32],
    width: usize,
    panel: &[Lanes],
    first: usize,
    sums: &mut [Lanes; N],
) -> usize {
    let mut totals: [_; N] = from_fn(|c| simd.load(&sums[c].0));
    for (row, lanes) in matrix.chunks_exact(width).zip(panel) {
        let (factors, lanes) = (&row[first..][..N], simd.load(&lanes.0));
        for c in 0..N {
            totals[c] = simd.mul_add(simd.splat(factors[c]), lanes, totals[c]);
        }
    }
    for c in 0..N {
        sums[c].0 = simd.store(totals[c]);
    }
    N
}
