//! Weights as they lie on the GPU: a recipe for a run of bytes, which is followed piece by piece,
//! so that no second copy of a checkpoint need exist on the host.

use half::bf16;
use rayon::prelude::*;

use super::driver::Address;
use super::support::VECTOR;
use crate::{Dtype, Tensor};

/// Where allocations within GPU memory start.
pub const ALIGNMENT: usize = 256;

/// How much one thread writes at a time.
const STRIDE: usize = 1 << 20;

/// An fp32 vector in an image.
#[derive(Clone, Copy, Debug)]
pub struct Vector(usize);

impl Vector {
    pub fn at(self, base: Address) -> Address {
        base + self.0 as Address
    }
}

/// A bf16 matrix in an image, `[outputs, inputs]`.
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    high: usize,
    /// What rounding to bf16 lost, if that is wanted and can be anything.
    low: Option<usize>,
    pub outputs: usize,
    pub inputs: usize,
}

impl Matrix {
    pub fn high(&self, base: Address) -> Address {
        base + self.high as Address
    }

    pub fn low(&self, base: Address) -> Option<Address> {
        self.low.map(|low| base + low as Address)
    }

    pub fn rows(&self, first: usize, outputs: usize) -> Self {
        let skipped = 2 * first * self.inputs;
        Self { high: self.high + skipped, low: self.low.map(|low| low + skipped), outputs, ..*self }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Encoding {
    High,
    Low,
    F32,
}

/// A tensor's rows, each padded with zeros to `pitch` elements.
struct Part {
    offset: usize,
    tensor: Tensor,
    encoding: Encoding,
    columns: usize,
    pitch: usize,
}

/// Parts in order, with zeros between them.
#[derive(Default)]
pub struct Image {
    parts: Vec<Part>,
    len: usize,
}

impl Image {
    pub fn len(&self) -> usize {
        self.len.next_multiple_of(ALIGNMENT)
    }

    pub fn vector(&mut self, tensor: &Tensor) -> Vector {
        self.vectors(&[(Some(tensor), tensor.shape()[0])])
    }

    /// Joins vectors, each padded to its given width. One that is absent is zeros.
    pub fn vectors(&mut self, vectors: &[(Option<&Tensor>, usize)]) -> Vector {
        self.len = self.len();
        let start = Vector(self.len);
        for &(tensor, width) in vectors {
            if let Some(tensor) = tensor {
                self.push(tensor, Encoding::F32, tensor.shape()[0], width);
            }
            self.len += 4 * width;
        }
        start
    }

    /// Stacks matrices of one width, each padded to its given height, and pads the width for the kernels.
    pub fn matrix(&mut self, matrices: &[(&Tensor, usize)], exact: bool) -> Matrix {
        let columns = matrices[0].0.shape()[1];
        let inputs = columns.next_multiple_of(VECTOR);
        let mut plane = |encoding| {
            self.len = self.len();
            let start = self.len;
            for &(tensor, height) in matrices {
                self.push(tensor, encoding, columns, inputs);
                self.len += 2 * height * inputs;
            }
            start
        };
        let high = plane(Encoding::High);
        let lossy = matrices.iter().any(|(tensor, _)| tensor.dtype() != Dtype::Bf16);
        let low = (exact && lossy).then(|| plane(Encoding::Low));
        Matrix { high, low, outputs: matrices.iter().map(|(_, height)| height).sum(), inputs }
    }

    fn push(&mut self, tensor: &Tensor, encoding: Encoding, columns: usize, pitch: usize) {
        let mut part = Part { offset: self.len, tensor: tensor.clone(), encoding, columns, pitch };
        if columns == pitch {
            // One long row is copied faster than many.
            (part.columns, part.pitch) = (part.elements(), part.elements());
        }
        self.parts.push(part);
    }

    /// Writes the image's bytes from `start` on. Both ends must be multiples of 4.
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
    fn elements(&self) -> usize {
        self.tensor.shape().iter().product()
    }

    /// Writes a run of values or of padding, and returns its length.
    fn write(&self, start: usize, out: &mut [u8]) -> usize {
        let size = if self.encoding == Encoding::F32 { 4 } else { 2 };
        let (row, column) = (start / size / self.pitch, start / size % self.pitch);
        let room = out.len() / size;
        if row * self.columns >= self.elements() {
            return zero(out);
        }
        if column >= self.columns {
            return zero(&mut out[..size * room.min(self.pitch - column)]);
        }
        let first = row * self.columns + column;
        let out = &mut out[..size * room.min(self.columns - column)];
        if (self.encoding, self.tensor.dtype()) == (Encoding::High, Dtype::Bf16) {
            out.copy_from_slice(&self.tensor.bytes()[2 * first..][..out.len()]);
            return out.len();
        }
        let mut values = [0.0; 1024];
        let values = &mut values[..(out.len() / size).min(1024)];
        self.tensor.read(first, values);
        let high = bf16::from_f32;
        match self.encoding {
            Encoding::High => encode(values, out, |x| high(x).to_le_bytes()),
            Encoding::Low => encode(values, out, |x| high(x - high(x).to_f32()).to_le_bytes()),
            Encoding::F32 => encode(values, out, f32::to_le_bytes),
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
        let mut image = Image::default();
        let biases = image.vectors(&[(None, 4), (Some(&bias), 3)]);
        let matrix = image.matrix(&[(&wide, 4), (&narrow, 2)], true);
        assert_eq!((matrix.outputs, matrix.inputs), (6, 8));

        for piece in [4, 12, 256, image.len()] {
            let mut bytes = vec![0xff; image.len()];
            bytes.chunks_mut(piece).enumerate().for_each(|(i, out)| image.write(i * piece, out));
            let storage: crate::Storage = std::sync::Arc::new(bytes);
            let read = |at: Address, dtype, len| {
                Tensor::new(storage.clone(), at as usize, dtype, &[len]).unwrap().to_f32()
            };
            assert_eq!(read(biases.at(0), Dtype::F32, 7), [0.0, 0.0, 0.0, 0.0, 1.5, -2.0, 0.0]);
            let (high, low) = (
                read(matrix.high(0), Dtype::Bf16, 48),
                read(matrix.low(0).unwrap(), Dtype::Bf16, 48),
            );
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
