//! Weights as they lie on the GPU: the layout of a run of bytes, which is written piece by piece,
//! so that no second copy of a checkpoint need exist on the host.

mod packed;

use std::collections::HashMap;

use half::bf16;
use rayon::prelude::*;

use super::driver::Address;
use super::kernel::VECTOR;
use crate::{Dtype, Result, Tensor};
pub use packed::is_packed;

/// Where allocations within GPU memory start.
pub const ALIGNMENT: usize = 256;

/// How much of a quantized matrix is unpacked at a time. Tests use little, to reach the seams.
pub const UNPACKED_BYTES: usize = if cfg!(test) { 1 << 19 } else { 128 << 20 };

/// How much one thread writes at a time.
const STRIDE: usize = 1 << 20;

/// An fp32 vector in a blob.
#[derive(Clone, Copy, Debug)]
pub struct Vector(usize);

impl Vector {
    pub fn at(self, base: Address) -> Address {
        base + self.0 as Address
    }

    pub fn skip(self, elements: usize) -> Self {
        Self(self.0 + 4 * elements)
    }
}

/// A matrix in a blob, `[outputs, inputs]`.
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    pub outputs: usize,
    pub inputs: usize,
    pub form: Form,
}

#[derive(Clone, Copy, Debug)]
pub enum Form {
    /// In bf16. `low` is what rounding lost, if that is wanted and can be anything.
    Planes { high: usize, low: Option<usize> },
    /// Rows of the `count` tensors in the table at `parts`, to be unpacked into two planes if `split`.
    Packed { parts: usize, count: usize, first_row: usize, split: bool },
}

impl Matrix {
    pub fn rows(mut self, first: usize, outputs: usize) -> Self {
        match &mut self.form {
            Form::Planes { high, low } => {
                [Some(high), low.as_mut()]
                    .into_iter()
                    .flatten()
                    .for_each(|plane| *plane += 2 * first * self.inputs);
            }
            Form::Packed { first_row, .. } => *first_row += first,
        }
        Self { outputs, ..self }
    }

    /// How many rows one product takes.
    pub fn rows_at_once(&self) -> usize {
        match self.unpacked_row_bytes() {
            0 => self.outputs,
            bytes => ((UNPACKED_BYTES / bytes / 128).max(1) * 128).min(self.outputs),
        }
    }

    fn unpacked_row_bytes(&self) -> usize {
        match self.form {
            Form::Planes { .. } => 0,
            Form::Packed { split, .. } => self.inputs * if split { 4 } else { 2 },
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Encoding {
    High,
    Low,
    F32,
    /// The tensor's own bytes, each counted as an element.
    Raw,
}

/// A tensor's rows, each padded with zeros to `pitch` elements.
struct Part {
    offset: usize,
    tensor: Tensor,
    encoding: Encoding,
    rows: usize,
    columns: usize,
    pitch: usize,
}

/// Parts in order, with zeros between them.
#[derive(Default)]
pub struct Blob {
    parts: Vec<Part>,
    len: usize,
    /// Where the bytes at an address on the host, of a length, have been put.
    raw_offsets: HashMap<(usize, usize), usize>,
    /// The room that its quantized matrices need while they are in use.
    pub unpacked: usize,
}

impl Blob {
    pub fn len(&self) -> usize {
        self.len.next_multiple_of(ALIGNMENT)
    }

    pub fn vector(&mut self, tensor: &Tensor) -> Vector {
        self.vectors(&[(Some(tensor), tensor.elements())])
    }

    pub fn values(&mut self, values: &[f32]) -> Result<Vector> {
        Ok(self.vector(&Tensor::from_f32(values, Dtype::F32, &[values.len()])?))
    }

    /// Joins vectors, each padded to its given width. One that is absent is zeros.
    pub fn vectors(&mut self, vectors: &[(Option<&Tensor>, usize)]) -> Vector {
        self.len = self.len();
        let start = Vector(self.len);
        for &(tensor, width) in vectors {
            if let Some(tensor) = tensor {
                self.push(tensor, Encoding::F32, [1, tensor.elements()], width);
            }
            self.len += 4 * width;
        }
        start
    }

    /// Stacks matrices of one width, each padded to its given height, and pads the width for the kernels.
    pub fn matrix(&mut self, matrices: &[(&Tensor, usize)], exact: bool) -> Matrix {
        let inputs = matrices[0].0.shape()[1].next_multiple_of(VECTOR);
        let split = exact && matrices.iter().any(|(tensor, _)| tensor.dtype() != Dtype::Bf16);
        let form = if matrices.iter().any(|(tensor, _)| is_packed(tensor)) {
            self.packed(matrices, split)
        } else {
            let high = self.plane(matrices, Encoding::High, inputs);
            Form::Planes { high, low: split.then(|| self.plane(matrices, Encoding::Low, inputs)) }
        };
        let matrix =
            Matrix { outputs: matrices.iter().map(|(_, height)| height).sum(), inputs, form };
        self.unpack_whole(&matrix.rows(0, matrix.rows_at_once()));
        matrix
    }

    /// Makes room to unpack all of a matrix at once.
    pub fn unpack_whole(&mut self, matrix: &Matrix) {
        self.unpacked = self.unpacked.max(matrix.outputs * matrix.unpacked_row_bytes());
    }

    fn plane(&mut self, matrices: &[(&Tensor, usize)], encoding: Encoding, pitch: usize) -> usize {
        let start = self.len();
        self.len = start;
        for &(tensor, height) in matrices {
            self.push(tensor, encoding, [tensor.shape()[0], tensor.shape()[1]], pitch);
            self.len += 2 * height * pitch;
        }
        start
    }

    fn push(
        &mut self,
        tensor: &Tensor,
        encoding: Encoding,
        [rows, columns]: [usize; 2],
        pitch: usize,
    ) {
        // One long row is copied faster than many.
        let (rows, columns, pitch) = if columns == pitch && tensor.bytes().is_some() {
            (1, rows * columns, rows * columns)
        } else {
            (rows, columns, pitch)
        };
        self.parts.push(Part {
            offset: self.len,
            tensor: tensor.clone(),
            encoding,
            rows,
            columns,
            pitch,
        });
    }

    /// Writes the blob's bytes from `start` on. Both ends must be multiples of 4.
    pub fn write(&self, start: usize, out: &mut [u8]) {
        out.par_chunks_mut(STRIDE).enumerate().for_each(|(index, mut out)| {
            let mut at = start + index * STRIDE;
            while !out.is_empty() {
                let next = self.parts.partition_point(|part| part.offset <= at);
                let room =
                    self.parts.get(next).map_or(out.len(), |part| out.len().min(part.offset - at));
                let written = match next.checked_sub(1).map(|index| &self.parts[index]) {
                    Some(part) => part.write(at - part.offset, &mut out[..room]),
                    None => zero(&mut out[..room]),
                };
                at += written;
                out = &mut out[written..];
            }
        });
    }
}

impl Part {
    /// Writes a run of values or of padding, and returns its length.
    fn write(&self, start: usize, out: &mut [u8]) -> usize {
        let size = match self.encoding {
            Encoding::Raw => 1,
            Encoding::High | Encoding::Low => 2,
            Encoding::F32 => 4,
        };
        let (row, column) = (start / size / self.pitch, start / size % self.pitch);
        let room = out.len() / size;
        if row >= self.rows {
            return zero(out);
        }
        if column >= self.columns {
            return zero(&mut out[..size * room.min(self.pitch - column)]);
        }
        let first = row * self.columns + column;
        let out = &mut out[..size * room.min(self.columns - column)];
        let is_verbatim = matches!(
            (self.encoding, self.tensor.dtype()),
            (Encoding::Raw, _) | (Encoding::High, Dtype::Bf16)
        );
        let whole = self.tensor.bytes().map(|bytes| (bytes, first));
        let stored = whole.or_else(|| Some((self.tensor.plain_row(row)?, column)));
        if let Some((bytes, first)) = stored.filter(|_| is_verbatim) {
            out.copy_from_slice(&bytes[size * first..][..out.len()]);
            return out.len();
        }
        let mut values = [0.0; 1024];
        let values = &mut values[..(out.len() / size).min(1024)];
        self.tensor.read(first, values);
        let high = bf16::from_f32;
        match self.encoding {
            Encoding::High => encode(values, out, |x| high(x).to_le_bytes()),
            Encoding::Low => encode(values, out, |x| high(x - high(x).to_f32()).to_le_bytes()),
            Encoding::F32 | Encoding::Raw => encode(values, out, f32::to_le_bytes),
        }
    }
}

pub fn encode<const N: usize>(
    values: &[f32],
    out: &mut [u8],
    one: impl Fn(f32) -> [u8; N],
) -> usize {
    out.as_chunks_mut().0.iter_mut().zip(values).for_each(|(out, &x)| *out = one(x));
    N * values.len()
}

fn zero(out: &mut [u8]) -> usize {
    out.fill(0);
    out.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_of_any_size_give_padded_planes_that_add_up_to_the_weights() {
        let values: Vec<f32> = (0..15).map(|i| (i as f32 + 0.3).sin()).collect();
        let wide = Tensor::from_f32(&values, Dtype::F32, &[3, 5]).unwrap();
        let narrow = Tensor::from_f32(&values[..10], Dtype::Bf16, &[2, 5]).unwrap();
        let bias = Tensor::from_f32(&[1.5, -2.0], Dtype::F16, &[2]).unwrap();
        let mut blob = Blob::default();
        let biases = blob.vectors(&[(None, 4), (Some(&bias), 3)]);
        let matrix = blob.matrix(&[(&wide, 4), (&narrow, 2)], true);
        assert_eq!((matrix.outputs, matrix.inputs), (6, 8));
        let Form::Planes { high, low: Some(low) } = matrix.form else { panic!("{matrix:?}") };

        for piece in [4, 12, 256, blob.len()] {
            let mut bytes = vec![0xff; blob.len()];
            bytes.chunks_mut(piece).enumerate().for_each(|(i, out)| blob.write(i * piece, out));
            let storage: crate::Storage = std::sync::Arc::new(bytes);
            let read = |at: Address, dtype, len| {
                Tensor::new(storage.clone(), at as usize, dtype, &[len]).unwrap().to_f32()
            };
            assert_eq!(read(biases.at(0), Dtype::F32, 7), [0.0, 0.0, 0.0, 0.0, 1.5, -2.0, 0.0]);
            let (high, low) =
                (read(high as Address, Dtype::Bf16, 48), read(low as Address, Dtype::Bf16, 48));
            for i in 0..48 {
                let expected = match (i / 8, i % 8) {
                    (row @ 0..=2, column @ 0..5) => values[row * 5 + column],
                    (row @ 4..=5, column @ 0..5) => narrow.to_f32()[(row - 4) * 5 + column],
                    _ => 0.0,
                };
                assert!(
                    (high[i] + low[i] - expected).abs() <= expected.abs() / 65536.0,
                    "element {i}"
                );
            }
        }
    }
}
