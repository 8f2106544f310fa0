//! Weights in host memory, in the format that their checkpoint stores.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use half::{bf16, f16};

use crate::{Error, Result};

/// How a tensor's elements are stored. All are little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dtype {
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
}

impl Dtype {
    /// Bytes per element.
    pub fn size(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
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
}

impl Tensor {
    /// Views the bytes of `storage` that start at `offset`.
    pub fn new(storage: Storage, offset: usize, dtype: Dtype, shape: &[usize]) -> Result<Self> {
        let available = (*storage).as_ref().len();
        let end = shape
            .iter()
            .try_fold(dtype.size(), |bytes, &extent| bytes.checked_mul(extent))
            .and_then(|bytes| bytes.checked_add(offset))
            .filter(|&end| end <= available)
            .ok_or_else(|| {
                Error::Invalid(format!(
                    "a {dtype:?} tensor of shape {shape:?} at byte {offset} overruns its {available} bytes"
                ))
            })?;
        Ok(Self { storage, range: offset..end, dtype, shape: shape.to_vec() })
    }

    /// Rounds `values` to `dtype`, in memory of its own.
    pub fn from_f32(values: &[f32], dtype: Dtype, shape: &[usize]) -> Result<Self> {
        let values = values.iter().copied();
        let bytes: Vec<u8> = match dtype {
            Dtype::Bf16 => values.flat_map(|x| bf16::from_f32(x).to_le_bytes()).collect(),
            Dtype::F16 => values.flat_map(|x| f16::from_f32(x).to_le_bytes()).collect(),
            Dtype::F32 => values.flat_map(f32::to_le_bytes).collect(),
        };
        Self::new(Arc::new(bytes), 0, dtype, shape)
    }

    /// How the elements are stored.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The extents, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements as they are stored.
    pub fn bytes(&self) -> &[u8] {
        &(*self.storage).as_ref()[self.range.clone()]
    }

    /// Some of the rows of a matrix.
    pub(crate) fn rows(&self, rows: Range<usize>) -> Result<Self> {
        let offset = self.range.start + rows.start * self.shape[1] * self.dtype.size();
        Self::new(self.storage.clone(), offset, self.dtype, &[rows.len(), self.shape[1]])
    }

    /// Fills `out` with the elements from the flat index `start` on.
    ///
    /// # Panics
    /// If the tensor ends before `out` is full.
    pub fn read(&self, start: usize, out: &mut [f32]) {
        fn widen<const N: usize>(bytes: &[u8], out: &mut [f32], one: impl Fn([u8; N]) -> f32) {
            out.iter_mut().zip(bytes.as_chunks().0).for_each(|(out, &bytes)| *out = one(bytes));
        }
        let size = self.dtype.size();
        let bytes = &self.bytes()[start * size..][..out.len() * size];
        match self.dtype {
            Dtype::Bf16 => {
                widen(bytes, out, |b| f32::from_bits(u32::from(u16::from_le_bytes(b)) << 16))
            }
            Dtype::F16 => widen(bytes, out, |b| f16::from_le_bytes(b).to_f32()),
            Dtype::F32 => widen(bytes, out, f32::from_le_bytes),
        }
    }

    /// Every element, widened.
    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.range.len() / self.dtype.size()];
        self.read(0, &mut values);
        values
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}{:?}", self.dtype, self.shape)
    }
}
