//! Cuts a batch's buffers out of the memory set aside for activations.

use super::blob::ALIGNMENT;
use super::driver::{Address, Stream};
use crate::{Error, Result};

/// What is left. A copy hands out the same memory again, for buffers that are never live together.
#[derive(Clone, Copy)]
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

    /// Takes `rows` rows of each size.
    pub fn take_each<const N: usize>(
        &mut self,
        rows: usize,
        row_bytes: [usize; N],
    ) -> Result<[Address; N]> {
        let mut starts = [0; N];
        for (start, bytes) in starts.iter_mut().zip(row_bytes) {
            *start = self.take(rows * bytes)?;
        }
        Ok(starts)
    }

    /// Takes room for `words`, and queues their copy into it.
    pub fn put(
        &mut self,
        stream: &Stream,
        words: impl IntoIterator<Item = u32>,
    ) -> Result<Address> {
        let bytes: Vec<u8> = words.into_iter().flat_map(u32::to_le_bytes).collect();
        let start = self.take(bytes.len())?;
        if !bytes.is_empty() {
            // SAFETY: a vector's memory is not pinned.
            unsafe { stream.upload(start, &bytes)? };
        }
        Ok(start)
    }
}

pub fn too_large() -> Error {
    Error::Invalid("the batch asks for more scores than fit the GPU memory budget".into())
}
