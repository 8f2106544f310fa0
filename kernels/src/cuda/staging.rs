//! The way from pageable memory to the GPU: a few pinned buffers, filled while the others are copied.

use std::ops::Range;
use std::sync::Arc;

use super::driver::{Address, Context, Event, Pinned, Stream};
use crate::Result;

const BUFFERS: usize = 4;
const MAX_BUFFER: usize = 32 << 20;

/// The least pinned memory that will do.
pub const MIN_BYTES: usize = 1 << 20;

pub struct Staging {
    memory: Pinned,
    /// For each buffer, its last copy.
    copied: Vec<Event>,
    next: usize,
    buffer_len: usize,
}

impl Staging {
    /// How much of an allowance of pinned memory it takes.
    pub fn bytes(allowance: usize) -> usize {
        allowance.min(BUFFERS * MAX_BUFFER) / MIN_BYTES * MIN_BYTES
    }

    pub fn new(context: &Arc<Context>, allowance: usize) -> Result<Self> {
        let bytes = Self::bytes(allowance);
        Ok(Self {
            memory: Pinned::new(context, bytes)?,
            copied: (0..BUFFERS).map(|_| Event::new(context)).collect::<Result<_>>()?,
            next: 0,
            buffer_len: bytes / BUFFERS,
        })
    }

    /// Queues the copy of `range` of some bytes to the same range after `base`. `write` produces
    /// them, a piece at a time, from an offset on.
    pub fn send(
        &mut self,
        stream: &Stream,
        base: Address,
        range: Range<usize>,
        write: impl Fn(usize, &mut [u8]),
    ) -> Result<()> {
        for start in range.clone().step_by(self.buffer_len) {
            let copied = &self.copied[self.next];
            copied.wait()?;
            let buffer = &mut self.memory.bytes()[self.next * self.buffer_len..];
            let buffer = &mut buffer[..self.buffer_len.min(range.end - start)];
            write(start, buffer);
            // SAFETY: the buffer is next written after `copied`, and freeing it waits for the GPU.
            unsafe { stream.upload(base + start as Address, buffer)? };
            stream.record(copied)?;
            self.next = (self.next + 1) % BUFFERS;
        }
        Ok(())
    }
}
