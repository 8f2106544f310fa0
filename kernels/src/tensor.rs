//! Weights in host memory, in the format and the order in which their checkpoint stores them.
//!
//! Nothing is copied, unpacked or transposed until it is read, so a checkpoint needs no more memory
//! than the part of it that is in use.

mod dtype;
mod layout;
mod scales;
#[cfg(test)]
mod tests;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use half::{bf16, f16};

use crate::{Error, Result};
pub use dtype::Dtype;
pub use layout::Layout;
pub(crate) use layout::Rows;
pub use scales::Scales;

/// Bytes that tensors borrow from: a mapped file, or a `Vec<u8>`.
pub type Storage = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// A read-only view of weights. Clones share the bytes, which need not be aligned.
#[derive(Clone)]
pub struct Tensor {
    pub(crate) stored: Arc<Stored>,
    pub(crate) rows: Rows,
    shape: Vec<usize>,
}

/// A matrix as it lies in memory. Every dimension of a tensor but the last counts toward its rows.
#[derive(Clone)]
pub(crate) struct Stored {
    storage: Storage,
    range: Range<usize>,
    pub dtype: Dtype,
    pub layout: Layout,
    pub size: [usize; 2],
    pub scales: Option<Scales>,
}

impl Stored {
    pub fn bytes(&self) -> &[u8] {
        &(*self.storage).as_ref()[self.range.clone()]
    }
}

impl Tensor {
    /// Views the bytes of `storage` that start at `offset`, row after row.
    pub fn new(storage: Storage, offset: usize, dtype: Dtype, shape: &[usize]) -> Result<Self> {
        Self::with_layout(storage, offset, dtype, Layout::RowMajor, shape)
    }

    /// The same, in any order.
    pub fn with_layout(
        storage: Storage,
        offset: usize,
        dtype: Dtype,
        layout: Layout,
        shape: &[usize],
    ) -> Result<Self> {
        let available = (*storage).as_ref().len();
        let (&width, outer) = shape.split_last().unwrap_or((&1, &[]));
        let measure = || {
            let size = [outer.iter().try_fold(1usize, |rows, &n| rows.checked_mul(n))?, width];
            let bits = layout.elements(dtype, size)?.checked_mul(dtype.bits())?;
            let end = bits.div_ceil(8).checked_add(offset).filter(|&end| end <= available)?;
            Some((size, offset..end))
        };
        let (size, range) = measure().ok_or_else(|| {
            Error::Invalid(format!(
                "a {dtype:?} tensor of shape {shape:?} at byte {offset} doesn't fit its {available} bytes"
            ))
        })?;
        let stored = Stored { storage, range, dtype, layout, size, scales: None };
        Ok(Self { stored: Arc::new(stored), rows: Rows::ALL, shape: shape.to_vec() })
    }

    /// One value throughout, which takes no memory.
    pub fn filled(value: f32, shape: &[usize]) -> Result<Self> {
        Self::with_layout(Arc::new(value.to_le_bytes()), 0, Dtype::F32, Layout::Repeated, shape)
    }

    /// Rounds `values` to `dtype`, in memory of its own.
    pub fn from_f32(values: &[f32], dtype: Dtype, shape: &[usize]) -> Result<Self> {
        let values = values.iter().copied();
        let bytes: Vec<u8> = match dtype {
            Dtype::Bf16 => values.flat_map(|x| bf16::from_f32(x).to_le_bytes()).collect(),
            Dtype::F16 => values.flat_map(|x| f16::from_f32(x).to_le_bytes()).collect(),
            Dtype::F32 => values.flat_map(f32::to_le_bytes).collect(),
            _ => return Err(Error::Unsupported(format!("rounding to {dtype:?}"))),
        };
        Self::new(Arc::new(bytes), 0, dtype, shape)
    }

    /// Gives a whole matrix its scales. It stays packed until it is read.
    pub fn scaled(self, scales: Scales) -> Result<Self> {
        if self.shape != self.stored.size || self.dtype().is_wide_float() {
            return Err(Error::Invalid(format!("{self:?} takes no scales")));
        }
        scales.validate(self.stored.size)?;
        let stored = Stored { scales: Some(scales), ..Stored::clone(&self.stored) };
        Ok(Self { stored: Arc::new(stored), ..self })
    }

    /// The extents, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// A matrix of some of the rows, counted over every dimension but the last.
    pub fn rows(&self, rows: Range<usize>) -> Result<Self> {
        if rows.start > rows.end || rows.end > self.height()? {
            return Err(Error::Invalid(format!("{self:?} has no rows {rows:?}")));
        }
        Ok(Self {
            stored: Arc::clone(&self.stored),
            rows: Rows { skipped: self.rows.skipped + rows.start, ..self.rows },
            shape: vec![rows.len(), self.stored.size[1]],
        })
    }

    /// A matrix of the same `rows` out of every `period`: one part of interleaved projections.
    pub fn rows_of_every(&self, rows: Range<usize>, period: usize) -> Result<Self> {
        let height = self.height()?;
        let divides = !rows.is_empty() && rows.end <= period && height.is_multiple_of(period);
        if !divides || !self.rows.are_adjacent() {
            return Err(Error::Invalid(format!("{self:?} has no rows {rows:?} of every {period}")));
        }
        if height == period {
            return self.rows(rows);
        }
        Ok(Self {
            stored: Arc::clone(&self.stored),
            rows: Rows { first: self.rows.stored(rows.start), run: rows.len(), period, skipped: 0 },
            shape: vec![height / period * rows.len(), self.stored.size[1]],
        })
    }

    /// The same elements in another shape. Any view can be flattened; for more, it must be plain
    /// rows that lie together.
    pub fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        let Stored { storage, range, dtype, layout, .. } = &*self.stored;
        let elements = shape.iter().try_fold(1usize, |all, &extent| all.checked_mul(extent));
        let start = match (layout, self.byte_range()) {
            _ if elements != Some(self.elements()) => None,
            (Layout::Repeated, _) => Some(range.start),
            (_, Some(bytes)) if self.stored.scales.is_none() => Some(range.start + bytes.start),
            _ if shape.len() == 1 => return Ok(Self { shape: shape.to_vec(), ..self.clone() }),
            _ => None,
        };
        let start = start
            .ok_or_else(|| Error::Invalid(format!("{self:?} can't take the shape {shape:?}")))?;
        Self::with_layout(Arc::clone(storage), start, *dtype, *layout, shape)
    }

    /// A matrix of adjacent rows without scales, with rows and columns exchanged.
    pub fn transposed(&self) -> Result<Self> {
        let Stored { storage, range, dtype, scales, .. } = &*self.stored;
        match (&self.shape[..], self.byte_range(), scales) {
            (&[height, width], _, None) if self.stored.layout == Layout::Repeated => {
                self.reshaped(&[width, height])
            }
            (&[height, width], Some(bytes), None) => {
                let (storage, start) = (Arc::clone(storage), range.start + bytes.start);
                Self::with_layout(storage, start, *dtype, Layout::ColumnMajor, &[width, height])
            }
            _ => Err(Error::Unsupported(format!("transposing {self:?}"))),
        }
    }

    /// Every element, widened.
    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.elements()];
        self.read(0, &mut values);
        values
    }

    /// Fills `out` with the elements from the flat index `start` on, unpacked and scaled.
    ///
    /// # Panics
    /// If the tensor ends before `out` is full.
    pub(crate) fn read(&self, mut start: usize, mut out: &mut [f32]) {
        assert!(start + out.len() <= self.elements(), "a read overruns {self:?}");
        let Stored { dtype, layout, size, scales, .. } = &*self.stored;
        while !out.is_empty() {
            let at = [self.rows.stored(start / size[1]), start % size[1]];
            let (line, rest) = out.split_at_mut(out.len().min(size[1] - at[1]));
            layout.read(*dtype, self.stored.bytes(), *size, at, line);
            scales.iter().for_each(|scales| scales.apply(at, line));
            (start, out) = (start + line.len(), rest);
        }
    }

    /// A row of a matrix as it is stored, if it is ordinary floats side by side.
    #[inline]
    pub(crate) fn plain_row(&self, row: usize) -> Option<&[u8]> {
        let Stored { dtype, layout, size, .. } = &*self.stored;
        let length = dtype.bytes(size[1]);
        (dtype.is_wide_float() && *layout == Layout::RowMajor && self.shape.len() == 2)
            .then(|| &self.stored.bytes()[self.rows.stored(row) * length..][..length])
    }

    /// The elements as they are stored, if they lie together, row after row.
    pub(crate) fn bytes(&self) -> Option<&[u8]> {
        self.byte_range().map(|range| &self.stored.bytes()[range])
    }

    /// Bytes that mean something only to a kernel.
    pub(crate) fn from_bytes(bytes: Vec<u8>) -> Self {
        let range = 0..bytes.len();
        Self::of_bytes(Arc::new(bytes), range)
    }

    /// Some of the bytes behind it, in the same way.
    pub(crate) fn stored_bytes(&self, bytes: Range<usize>) -> Self {
        let Stored { storage, range, .. } = &*self.stored;
        Self::of_bytes(Arc::clone(storage), range.start + bytes.start..range.start + bytes.end)
    }

    fn of_bytes(storage: Storage, range: Range<usize>) -> Self {
        let (dtype, layout, length) = (Dtype::U8, Layout::RowMajor, range.len());
        let stored = Stored { storage, range, dtype, layout, size: [1, length], scales: None };
        Self { stored: Arc::new(stored), rows: Rows::ALL, shape: vec![length] }
    }

    /// How many bytes the matrix behind it takes.
    pub fn stored_len(&self) -> usize {
        self.stored.range.len()
    }

    /// How the elements are stored.
    pub fn dtype(&self) -> Dtype {
        self.stored.dtype
    }

    pub(crate) fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    fn byte_range(&self) -> Option<Range<usize>> {
        let Stored { dtype, layout, size, .. } = &*self.stored;
        let first = self.rows.stored(0) * size[1];
        let starts_a_byte = (first * dtype.bits()).is_multiple_of(8);
        (*layout == Layout::RowMajor && self.rows.are_adjacent() && starts_a_byte)
            .then(|| dtype.bytes(first)..dtype.bytes(first + self.elements()))
    }

    fn height(&self) -> Result<usize> {
        match self.shape.split_last() {
            Some((&width, outer)) if width == self.stored.size[1] => Ok(outer.iter().product()),
            _ => Err(Error::Invalid(format!("{self:?} has no rows"))),
        }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}{:?}", self.dtype(), self.shape)
    }
}
