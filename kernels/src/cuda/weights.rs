//! Puts each blob of weights on the GPU: once, or anew for every batch, on a stream of their own.

use std::sync::Arc;

use super::blob::{Blob, Matrix};
use super::driver::{Address, Context, Event, Owned, Pinned, Stream};
use super::ops::Ops;
use super::plan::{Embedding, MemoryPlan};
use super::staging::Staging;
use super::stream_buffer::StreamBuffer;
use crate::Result;

/// Where a blob is between its turns.
#[derive(Clone, Copy)]
enum Home {
    Resident(Address),
    /// With its stream buffer, and its place in pinned memory. Without one it goes through staging.
    Streamed(usize, Option<usize>),
}

struct Landing {
    buffer: StreamBuffer,
    start: Address,
    /// For each end, the last work on what is there.
    done: [Event; 2],
}

pub struct Weights {
    homes: Vec<Home>,
    landings: [Landing; 2],
    table: Option<(Address, Matrix)>,
    copies: Stream,
    arrived: Event,
    pinned: Pinned,
    _memory: Owned<Address>,
}

impl Weights {
    /// Of an `allowance` of pinned memory, what staging leaves holds as many streamed blobs as fit.
    pub fn new(
        context: &Arc<Context>,
        staging: &mut Staging,
        plan: &MemoryPlan,
        allowance: usize,
    ) -> Result<Self> {
        let (memory, copies) = (context.allocate(plan.weight_bytes())?, Stream::new(context)?);
        let landing = |start, len| {
            let done = [Event::new(context)?, Event::new(context)?];
            Ok(Landing { buffer: StreamBuffer::new(len), start, done })
        };
        let [first, second] = plan.buffers;
        let landings =
            [landing(memory.raw(), first)?, landing(memory.raw() + first as Address, second)?];
        let mut free = memory.raw() + (first + second) as Address;
        let mut keep = |blob: &Blob| {
            let base = free;
            free += blob.len() as Address;
            staging.send(&copies, base, 0..blob.len(), |at, out| blob.write(at, out)).map(|()| base)
        };

        let (pinnable, mut pinned_len, mut homes) =
            (allowance - Staging::bytes(allowance), 0, Vec::new());
        for (index, (blob, buffer)) in plan.blobs().enumerate() {
            if index < plan.resident {
                homes.push(Home::Resident(keep(blob)?));
                continue;
            }
            let pinned_at = (pinned_len + blob.len() <= pinnable).then_some(pinned_len);
            pinned_len += pinned_at.map_or(0, |_| blob.len());
            homes.push(Home::Streamed(buffer, pinned_at));
        }
        let table = match (&plan.embedding, homes.last().zip(plan.head.last())) {
            (Embedding::Resident(blob, matrix), _) => Some((keep(blob)?, *matrix)),
            (Embedding::Tied, Some((&Home::Resident(base), head))) => Some((base, head.matrix)),
            _ => None,
        };
        copies.drain()?;

        let mut pinned = Pinned::new(context, pinned_len)?;
        for ((blob, _), home) in plan.blobs().zip(&homes) {
            if let &Home::Streamed(_, Some(at)) = home {
                blob.write(0, &mut pinned.bytes()[at..][..blob.len()]);
            }
        }
        Ok(Self {
            homes,
            landings,
            table,
            copies,
            arrived: Event::new(context)?,
            pinned,
            _memory: memory,
        })
    }

    /// The embedding table, if it is on the GPU.
    pub fn table(&self) -> Option<(Address, Matrix)> {
        self.table
    }

    /// Has the plan's blob of this `index` on the GPU for what `work` queues, and tells that where.
    pub fn with_blob(
        &mut self,
        ops: &mut Ops,
        (index, blob): (usize, &Blob),
        work: impl FnOnce(&mut Ops, Address) -> Result<()>,
    ) -> Result<()> {
        let (landing, pinned_at) = match self.homes[index] {
            Home::Resident(base) => return work(ops, base),
            Home::Streamed(buffer, pinned_at) => (&mut self.landings[buffer], pinned_at),
        };
        let slot = landing.buffer.place(index, blob.len());
        let base = landing.start + slot.offset as Address;
        for (part, end) in slot.copies {
            self.copies.after(&landing.done[end])?;
            match pinned_at {
                // SAFETY: pinned blobs never change, and freeing them waits for the GPU.
                Some(at) => unsafe {
                    self.copies
                        .upload(base + part.start as Address, &self.pinned.bytes()[at..][part])?;
                },
                None => {
                    ops.staging.send(&self.copies, base, part, |at, out| blob.write(at, out))?
                }
            }
        }
        self.copies.record(&self.arrived)?;
        ops.stream.after(&self.arrived)?;
        work(ops, base)?;
        ops.stream.record(&landing.done[slot.end])
    }
}
