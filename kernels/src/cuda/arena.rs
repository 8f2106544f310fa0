//! Cuts a batch's buffers out of the memory set aside for activations.

use super::blob::ALIGNMENT;
use super::driver::{Address, Stream};
use super::mirror::{Array, Mirrored};
use crate::{Error, Result};

/// What is left. A copy hands out the same memory again, for buffers that are never live together.
#[derive(Clone, Copy, Default)]
pub struct Arena {
    next: Address,
    left: usize,
}

impl Arena {
    pub fn new(start: Address, bytes: usize) -> Self {
        Self { next: start, left: bytes }
    }

    pub fn left(&self) -> usize {
        self.left
    }

    pub fn take(&mut self, bytes: usize) -> Result<Address> {
        let (start, bytes) = (self.next, bytes.next_multiple_of(ALIGNMENT));
        self.left = self.left.checked_sub(bytes).ok_or_else(too_large)?;
        self.next += bytes as Address;
        Ok(start)
    }

    /// Takes room for `values`, and queues their copy into it.
    pub fn put<T: Mirrored>(&mut self, stream: &Stream, values: Vec<T>) -> Result<Array<T>> {
        let start = self.take(size_of_val(&values[..]))?;
        if !values.is_empty() {
            stream.put(start, values)?;
        }
        Ok(Array::at(start))
    }
}

pub fn too_large() -> Error {
    Error::Invalid("the batch asks for more scores than fit the GPU memory budget".into())
}
