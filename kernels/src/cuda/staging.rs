//! The way between pageable memory and the GPU: a few pinned buffers, filled while others are copied.

use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;

use super::blob::encode;
use super::driver::{Address, Context, Event, Pinned, Stream};
use crate::{Result, Tensor};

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

    pub fn send_values(&mut self, stream: &Stream, to: Address, values: &[f32]) -> Result<()> {
        self.send(stream, to, 0..4 * values.len(), |start, out| {
            encode(&values[start / 4..][..out.len() / 4], out, f32::to_le_bytes);
        })
    }

    /// Looks rows of a table up on the host, and queues their copy, as fp32.
    pub fn send_rows(
        &mut self,
        stream: &Stream,
        to: Address,
        table: &Tensor,
        rows: &[u32],
    ) -> Result<()> {
        let width = table.shape()[1];
        self.send(stream, to, 0..4 * width * rows.len(), |start, out| {
            out.par_chunks_mut(1 << 16).enumerate().for_each(|(index, mut out)| {
                let mut at = (start + (index << 16)) / 4;
                let mut values = [0.0; 1024];
                while !out.is_empty() {
                    let count = values.len().min(width - at % width).min(out.len() / 4);
                    let first = rows[at / width] as usize * width + at % width;
                    table.read(first, &mut values[..count]);
                    encode(&values[..count], out, f32::to_le_bytes);
                    out = &mut out[4 * count..];
                    at += count;
                }
            });
        })
    }

    /// Copies from the GPU, after what is queued on `stream`, and waits for that.
    pub fn receive(&mut self, stream: &Stream, from: Address, out: &mut [u8]) -> Result<()> {
        let len = self.buffer_len.min(out.len().div_ceil(BUFFERS)).max(1);
        for (round, out) in out.chunks_mut(BUFFERS * len).enumerate() {
            let buffers = self.memory.bytes().chunks_mut(self.buffer_len);
            for (index, (buffer, out)) in buffers.zip(out.chunks(len)).enumerate() {
                let from = from + ((round * BUFFERS + index) * len) as Address;
                stream.after(&self.copied[index])?;
                // SAFETY: the buffer is next used after `copied`, and freeing it waits for the GPU.
                unsafe { stream.fetch(&mut buffer[..out.len()], from)? };
                stream.record(&self.copied[index])?;
            }
            for (index, out) in out.chunks_mut(len).enumerate() {
                self.copied[index].wait()?;
                copy(&self.memory.bytes()[index * self.buffer_len..], out);
            }
        }
        Ok(())
    }
}

/// Fills `out` from the start of `from`, on all cores.
pub fn copy(from: &[u8], out: &mut [u8]) {
    let pieces = out.par_chunks_mut(1 << 18).zip(from.par_chunks(1 << 18));
    pieces.for_each(|(out, from)| out.copy_from_slice(&from[..out.len()]));
}
