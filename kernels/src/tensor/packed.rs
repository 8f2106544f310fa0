//! FP8 and FP4 elements, and the scales that turn them into weights.

use std::sync::LazyLock;

use super::Tensor;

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

pub fn widen_fp8(bytes: &[u8], out: &mut [f32]) {
    let table = &*FP8;
    out.iter_mut().zip(bytes).for_each(|(out, &byte)| *out = table[usize::from(byte)]);
}

pub fn widen_fp4(mut bytes: &[u8], starts_in_mid_byte: bool, mut out: &mut [f32]) {
    let pair = |byte: u8| [FP4[usize::from(byte & 15)], FP4[usize::from(byte >> 4)]];
    if starts_in_mid_byte && let Some(first) = out.split_off_first_mut() {
        *first = pair(bytes[0])[1];
        bytes = &bytes[1..];
    }
    let (pairs, last) = out.as_chunks_mut();
    pairs.iter_mut().zip(bytes).for_each(|(out, &byte)| *out = pair(byte));
    if let [last] = last {
        *last = pair(bytes[pairs.len()])[0];
    }
}

/// A factor for each block of a matrix: `grid[block] * multiplier / divisor`.
///
/// ModelOpt stores a global multiplier and compressed-tensors a divisor. Both are kept, as turning
/// one into the other would round differently from its maker.
#[derive(Clone, Debug)]
pub struct Scales {
    /// `[block rows, block columns]`. The last blocks may be cut short.
    pub grid: Tensor,
    /// The rows and columns of one block.
    pub block: [usize; 2],
    /// 1 if there is none.
    pub multiplier: f32,
    /// 1 if there is none.
    pub divisor: f32,
}

impl Scales {
    /// Scales `values`, which begin at the flat index `start` of a matrix that is `width` wide.
    pub(super) fn apply(&self, width: usize, start: usize, mut values: &mut [f32]) {
        let ([height, run], grid_width) = (self.block, self.grid.shape()[1]);
        let (mut row, mut column) = (start / width, start % width);
        let mut factors = Vec::new();
        while let Some(mut line) = values.split_off_mut(..values.len().min(width - column))
            && !line.is_empty()
        {
            factors.resize((column + line.len()).div_ceil(run) - column / run, 0.0);
            self.grid.read(row / height * grid_width + column / run, &mut factors);
            let mut length = run - column % run;
            for factor in &factors {
                let factor = factor * self.multiplier / self.divisor;
                let block = line.split_off_mut(..length.min(line.len())).unwrap_or_default();
                block.iter_mut().for_each(|value| *value *= factor);
                length = run;
            }
            (row, column) = (row + 1, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::Dtype;

    #[test]
    fn fp8_has_the_formats_landmarks() {
        assert_eq!(
            [1, 8, 0x38, 0x7E, 0xC1].map(|byte| FP8[byte]),
            [1.0 / 512.0, 1.0 / 64.0, 1.0, 448.0, -2.25]
        );
        assert!(FP8[0x7F].is_nan() && FP8[0xFF].is_nan());
    }

    #[test]
    fn any_run_of_any_rows_gets_its_own_blocks_scales() {
        let bytes: Vec<u8> = (0..25).map(|i| (i * 37 % 256) as u8).collect();
        let grid =
            Tensor::from_f32(&[1., 2., 3., 4., 5., 6., 7., 8., 9.], Dtype::Bf16, &[3, 3]).unwrap();
        let expected: Vec<_> = (0..50)
            .map(|i| {
                FP4[usize::from(bytes[i / 2] >> (i % 2 * 4) & 15)]
                    * 1.5
                    * (i / 20 * 3 + i % 10 / 4 + 1) as f32
            })
            .collect();
        let scales = Scales { grid, block: [2, 4], multiplier: 3.0, divisor: 2.0 };
        let packed = Tensor::new(Arc::new(bytes), 0, Dtype::Fp4, &[5, 10]).unwrap();
        assert!(packed.clone().scaled(Scales { block: [2, 5], ..scales.clone() }).is_err());
        let matrix = packed.scaled(scales).unwrap();
        for start in 0..=50 {
            for end in start..=50 {
                let mut values = vec![0.0; end - start];
                matrix.read(start, &mut values);
                assert_eq!(values, expected[start..end]);
            }
        }
        assert_eq!(matrix.rows(1..5).unwrap().rows(2..4).unwrap().to_f32(), expected[30..]);
    }
}
