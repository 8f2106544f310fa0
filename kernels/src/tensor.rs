//! Weights in host memory, in the format that their checkpoint stores.

mod packed;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use half::{bf16, f16};
use rayon::prelude::*;

use crate::{Error, Result};
pub use packed::Scales;

/// How a tensor's elements are stored. All are little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dtype {
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
    /// E4M3, without infinities. As weights, they come with [`Scales`].
    Fp8,
    /// E2M1, two to a byte with the first in the low half. As weights, they come with [`Scales`].
    Fp4,
}

impl Dtype {
    /// Bits per element.
    #[inline]
    pub fn bits(self) -> usize {
        match self {
            Self::Fp4 => 4,
            Self::Fp8 => 8,
            Self::Bf16 | Self::F16 => 16,
            Self::F32 => 32,
        }
    }

    /// The bytes that hold `count` elements.
    #[inline]
    pub(crate) fn bytes(self, count: usize) -> usize {
        count * self.bits() / 8
    }
}

/// Bytes that tensors borrow from: a mapped file, or a `Vec<u8>`.
pub type Storage = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// A read-only, row-major view of weights. Clones share the bytes, which need not be aligned.
#[derive(Clone)]
pub struct Tensor {
    storage: Storage,
    range: Range<usize>,
    dtype: Dtype,
    shape: Vec<usize>,
    /// With the row of their matrix at which this view starts.
    scales: Option<(Arc<Scales>, usize)>,
}

impl Tensor {
    /// Views the bytes of `storage` that start at `offset`.
    pub fn new(storage: Storage, offset: usize, dtype: Dtype, shape: &[usize]) -> Result<Self> {
        if dtype == Dtype::Fp4 && shape.last().is_none_or(|width| width % 2 == 1) {
            return Err(Error::Invalid(format!("FP4 rows of shape {shape:?} end in mid-byte")));
        }
        let available = (*storage).as_ref().len();
        let end = shape
            .iter()
            .try_fold(dtype.bits(), |bits, &extent| bits.checked_mul(extent))
            .and_then(|bits| (bits / 8).checked_add(offset))
            .filter(|&end| end <= available)
            .ok_or_else(|| {
                Error::Invalid(format!(
                    "a {dtype:?} tensor of shape {shape:?} at byte {offset} overruns its {available} bytes"
                ))
            })?;
        Ok(Self { storage, range: offset..end, dtype, shape: shape.to_vec(), scales: None })
    }

    /// Gives a matrix of FP8 or FP4 elements its scales. It stays packed until it is read.
    pub fn scaled(self, scales: Scales) -> Result<Self> {
        let (grid, block) = (scales.grid.shape(), scales.block);
        let covers = matches!(self.shape[..], [rows, columns] if !block.contains(&0) && columns > 0
            && grid == [rows.div_ceil(block[0]), columns.div_ceil(block[1])]);
        if !covers || !matches!(self.dtype, Dtype::Fp8 | Dtype::Fp4) {
            return Err(Error::Invalid(format!(
                "{grid:?} blocks of {block:?} don't scale {self:?}"
            )));
        }
        Ok(Self { scales: Some((Arc::new(scales), 0)), ..self })
    }

    /// Rounds `values` to `dtype`, in memory of its own.
    pub fn from_f32(values: &[f32], dtype: Dtype, shape: &[usize]) -> Result<Self> {
        let values = values.iter().copied();
        let bytes: Vec<u8> = match dtype {
            Dtype::Bf16 => values.flat_map(|x| bf16::from_f32(x).to_le_bytes()).collect(),
            Dtype::F16 => values.flat_map(|x| f16::from_f32(x).to_le_bytes()).collect(),
            Dtype::F32 => values.flat_map(f32::to_le_bytes).collect(),
            Dtype::Fp8 | Dtype::Fp4 => {
                return Err(Error::Unsupported(format!("rounding to {dtype:?}")));
            }
        };
        Self::new(Arc::new(bytes), 0, dtype, shape)
    }

    /// Bytes that mean something only to a kernel.
    pub(crate) fn from_bytes(bytes: Vec<u8>) -> Self {
        let (range, shape) = (0..bytes.len(), vec![bytes.len()]);
        Self { storage: Arc::new(bytes), range, dtype: Dtype::Fp8, shape, scales: None }
    }

    /// The scales of just these rows, and how far into their first block the rows start.
    pub(crate) fn own_scales(&self) -> Option<(Scales, usize)> {
        let (scales, first) = self.scales.as_ref()?;
        let height = scales.block[0];
        let grid = scales.grid.rows(first / height..(first + self.shape[0]).div_ceil(height));
        let grid = grid.expect("`scaled` checked that the grid covers every row");
        Some((Scales { grid, ..Scales::clone(scales) }, first % height))
    }

    /// How the elements are stored.
    pub(crate) fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The extents, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements as they are stored.
    pub(crate) fn bytes(&self) -> &[u8] {
        &(*self.storage).as_ref()[self.range.clone()]
    }

    /// A matrix of some of the rows, counted over every dimension but the last.
    pub fn rows(&self, rows: Range<usize>) -> Result<Self> {
        let width = self.shape.last().copied().unwrap_or(1);
        if rows.start > rows.end || rows.end.saturating_mul(width) > self.elements() {
            return Err(Error::Invalid(format!("{self:?} has no rows {rows:?}")));
        }
        let offset = self.range.start + self.dtype.bytes(rows.start * width);
        Ok(Self {
            scales: self.scales.clone().map(|(scales, first)| (scales, first + rows.start)),
            ..Self::new(self.storage.clone(), offset, self.dtype, &[rows.len(), width])?
        })
    }

    /// The same elements in another shape. A scaled matrix has only its own.
    pub fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        let reshaped = Self::new(self.storage.clone(), self.range.start, self.dtype, shape)?;
        if self.scales.is_some() || reshaped.range != self.range {
            return Err(Error::Invalid(format!("{self:?} can't take the shape {shape:?}")));
        }
        Ok(reshaped)
    }

    /// A stack of matrices of ordinary floats with each one transposed, in memory of its own.
    pub fn transposed(&self) -> Result<Self> {
        let (&[count, rows @ (1..), columns @ (1..)], 16..) = (&self.shape[..], self.dtype.bits())
        else {
            return Err(Error::Unsupported(format!("transposing {self:?}")));
        };
        let mut bytes = vec![0; self.range.len()];
        let size = self.dtype.bytes(rows * columns);
        let transpose = if self.dtype == Dtype::F32 { transpose::<4> } else { transpose::<2> };
        let matrices = bytes.par_chunks_mut(size).zip(self.bytes().par_chunks(size));
        matrices.for_each(|(to, from)| transpose(to, from, rows, columns));
        Self::new(Arc::new(bytes), 0, self.dtype, &[count, columns, rows])
    }

    /// Fills `out` with the elements from the flat index `start` on, unpacked and scaled.
    ///
    /// # Panics
    /// If the tensor ends before `out` is full.
    pub(crate) fn read(&self, start: usize, out: &mut [f32]) {
        fn widen<const N: usize>(bytes: &[u8], out: &mut [f32], one: impl Fn([u8; N]) -> f32) {
            out.iter_mut().zip(bytes.as_chunks().0).for_each(|(out, &bytes)| *out = one(bytes));
        }
        let bytes = &self.bytes()
            [self.dtype.bytes(start)..((start + out.len()) * self.dtype.bits()).div_ceil(8)];
        match self.dtype {
            Dtype::Bf16 => {
                widen(bytes, out, |b| f32::from_bits(u32::from(u16::from_le_bytes(b)) << 16))
            }
            Dtype::F16 => widen(bytes, out, |b| f16::from_le_bytes(b).to_f32()),
            Dtype::F32 => widen(bytes, out, f32::from_le_bytes),
            Dtype::Fp8 => packed::widen_fp8(bytes, out),
            Dtype::Fp4 => packed::widen_fp4(bytes, start % 2 == 1, out),
        }
        if let Some((scales, first_row)) = &self.scales {
            scales.apply(self.shape[1], first_row * self.shape[1] + start, out);
        }
    }

    /// Every element, widened.
    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.elements()];
        self.read(0, &mut values);
        values
    }

    pub(crate) fn elements(&self) -> usize {
        self.shape.iter().product()
    }
}

/// Goes through a band of rows at a time, so that both sides use whole cache lines.
fn transpose<const BYTES: usize>(to: &mut [u8], from: &[u8], rows: usize, columns: usize) {
    const BAND: usize = 32;
    let (to, from) = (to.as_chunks_mut::<BYTES>().0, from.as_chunks().0);
    for first in (0..rows).step_by(BAND) {
        for column in 0..columns {
            for row in first..rows.min(first + BAND) {
                to[column * rows + row] = from[row * columns + column];
            }
        }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}{:?}", self.dtype, self.shape)
    }
}
