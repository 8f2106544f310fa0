//! Puts each stage's weights on the GPU: once, or anew for every batch, on a stream of their own.

use std::sync::Arc;

use rayon::prelude::*;

use super::blob::{self, Blob, Matrix};
use super::driver::{Address, Context, Event, Owned, Pinned, Stream};
use super::plan::{Embedding, MemoryPlan, buffer_of};
use super::stage::{Stage, Work};
use super::staging::Staging;
use super::stream_buffer::{Slot, StreamBuffer};
use crate::{Result, Tensor};

struct Streamed {
    slot: Slot,
    /// Where its blob lies in pinned memory. Without one it goes through staging.
    pinned_at: Option<usize>,
    done: Event,
}

pub struct Weights {
    /// Where each stage is while it runs.
    bases: Vec<Address>,
    /// For each stage that is not resident.
    streamed: Vec<Option<Streamed>>,
    table: Option<(Address, Matrix)>,
    copies: Stream,
    arrived: Event,
    staging: Staging,
    pinned: Pinned,
    _memory: Owned<Address>,
}

impl Weights {
    /// Pins at most `allowance` bytes: staging first, and then as many streamed stages as fit.
    pub fn new(context: &Arc<Context>, plan: &MemoryPlan, allowance: usize) -> Result<Self> {
        let memory = context.allocate(plan.weight_bytes())?;
        let copies = Stream::new(context)?;
        let mut staging =
            Staging::new(context, allowance.min(plan.bytes()).max(super::staging::MIN_BYTES))?;

        let lane_bases = [memory.raw(), memory.raw() + plan.buffers[0] as Address];
        let mut free = lane_bases[1] + plan.buffers[1] as Address;
        let mut keep = |blob: &Blob| {
            let base = free;
            free += blob.len() as Address;
            staging.send(&copies, base, 0..blob.len(), |at, out| blob.write(at, out)).map(|()| base)
        };

        let mut buffers = plan.buffers.map(StreamBuffer::new);
        let (pinnable, mut pinned_len) = (allowance - Staging::bytes(allowance), 0);
        let (mut bases, mut streamed) = (Vec::new(), Vec::new());
        for (index, stage) in plan.stages.iter().enumerate() {
            if index < plan.resident {
                bases.push(keep(&stage.blob)?);
                streamed.push(None);
                continue;
            }
            let (len, buffer) = (stage.blob.len(), buffer_of(stage));
            let slot = buffers[buffer].place(index, len);
            let pinned_at = (pinned_len + len <= pinnable).then_some(pinned_len);
            pinned_len += pinned_at.map_or(0, |_| len);
            bases.push(lane_bases[buffer] + slot.offset as Address);
            streamed.push(Some(Streamed { slot, pinned_at, done: Event::new(context)? }));
        }
        let table = match (&plan.embedding, plan.stages.last().zip(bases.last())) {
            (Embedding::Resident(blob, matrix), _) => Some((keep(blob)?, *matrix)),
            (Embedding::Tied, Some((Stage { work: Work::Head(head), .. }, &base))) => {
                Some((base, head.matrix))
            }
            _ => None,
        };
        copies.drain()?;

        let mut pinned = Pinned::new(context, pinned_len)?;
        for (stage, streamed) in plan.stages.iter().zip(&streamed) {
            if let Some(Streamed { pinned_at: Some(at), .. }) = streamed {
                stage.blob.write(0, &mut pinned.bytes()[*at..][..stage.blob.len()]);
            }
        }
        let arrived = Event::new(context)?;
        Ok(Self { bases, streamed, table, copies, arrived, staging, pinned, _memory: memory })
    }

    /// The embedding table, if it is on the GPU.
    pub fn table(&self) -> Option<(Address, Matrix)> {
        self.table
    }

    /// Looks tokens up on the host, and queues the copy of their rows, as fp32.
    pub fn send_rows(
        &mut self,
        work: &Stream,
        to: Address,
        table: &Tensor,
        tokens: &[u32],
    ) -> Result<()> {
        let width = table.shape()[1];
        self.staging.send(work, to, 0..4 * width * tokens.len(), |start, out| {
            out.par_chunks_mut(1 << 16).enumerate().for_each(|(index, mut out)| {
                let mut at = (start + (index << 16)) / 4;
                let mut values = [0.0; 1024];
                while !out.is_empty() {
                    let count = values.len().min(width - at % width).min(out.len() / 4);
                    table.read(
                        tokens[at / width] as usize * width + at % width,
                        &mut values[..count],
                    );
                    blob::encode(&values[..count], out, f32::to_le_bytes);
                    out = &mut out[4 * count..];
                    at += count;
                }
            });
        })
    }

    /// Queues the copy of values that are in pageable memory.
    pub fn send_values(&mut self, work: &Stream, to: Address, values: &[f32]) -> Result<()> {
        self.staging.send(work, to, 0..4 * values.len(), |start, out| {
            blob::encode(&values[start / 4..][..out.len() / 4], out, f32::to_le_bytes);
        })
    }

    /// Queues the copy of weights that are not part of the plan.
    pub fn send_blob(&mut self, work: &Stream, to: Address, blob: &Blob) -> Result<()> {
        self.staging.send(work, to, 0..blob.len(), |at, out| blob.write(at, out))
    }

    /// Returns where a stage's weights will be for what is next queued on `work`.
    pub fn acquire(&mut self, index: usize, stage: &Stage, work: &Stream) -> Result<Address> {
        let base = self.bases[index];
        let Some(Streamed { slot, pinned_at, .. }) = &self.streamed[index] else { return Ok(base) };
        for (part, after) in &slot.copies {
            if let Some(earlier) = after.and_then(|index| self.streamed[index].as_ref()) {
                self.copies.after(&earlier.done)?;
            }
            match pinned_at {
                // SAFETY: pinned blobs never change, and freeing them waits for the GPU.
                Some(at) => unsafe {
                    self.copies.upload(
                        base + part.start as Address,
                        &self.pinned.bytes()[*at..][part.clone()],
                    )?;
                },
                None => self
                    .staging
                    .send(&self.copies, base, part.clone(), |at, out| stage.blob.write(at, out))?,
            }
        }
        self.copies.record(&self.arrived)?;
        work.after(&self.arrived)?;
        Ok(base)
    }

    /// Lets a stage's place be reused after what is now queued on `work`.
    pub fn release(&self, index: usize, work: &Stream) -> Result<()> {
        self.streamed[index].as_ref().map_or(Ok(()), |stage| work.record(&stage.done))
    }
}
