//! The part of the residual stream that is on the GPU.
//!
//! At 131,072 tokens of a mid-sized model the stream alone is 2 GiB. Where it doesn't fit, the batch
//! passes each layer a segment at a time, and the others wait on the host. They change places a chunk
//! at a time, just before its turn, so that the copies hide behind the work on the chunks before.

use std::ops::Range;
use std::sync::Arc;

use super::driver::{Address, Context, Event, Stream};
use super::ops::Ops;
use super::pass::{Pass, Segment};
use super::{staging, tiles};
use crate::{Error, Result};

pub struct Window<'a> {
    start: Address,
    row_bytes: usize,
    pass: &'a Pass,
    /// Unless the batch is one segment.
    spill: Option<Spill>,
}

struct Spill {
    /// For each chunk. Empty until it first leaves the GPU.
    stored: Vec<Vec<u8>>,
    /// The chunks on the GPU, each with its rows in the window and its last use.
    present: Vec<(usize, Range<usize>, Event)>,
    copies: Stream,
    context: Arc<Context>,
}

impl<'a> Window<'a> {
    pub fn new(
        context: &Arc<Context>,
        start: Address,
        row_bytes: usize,
        pass: &'a Pass,
    ) -> Result<Self> {
        let spill = (pass.segments.len() > 1).then(|| {
            let (stored, copies) = (vec![Vec::new(); pass.chunks.len()], Stream::new(context)?);
            Ok(Spill { stored, present: Vec::new(), copies, context: context.clone() })
        });
        Ok(Self { start, row_bytes, pass, spill: spill.transpose()? })
    }

    /// Brings a segment's `rows` here, for what `work` queues. That is told where the first one is.
    pub fn with_rows<T>(
        &mut self,
        ops: &mut Ops,
        segment: &Segment,
        rows: &Range<usize>,
        work: impl FnOnce(&mut Ops, Address) -> Result<T>,
    ) -> Result<T> {
        let at = |row: usize| self.start + (row * self.row_bytes) as Address;
        let first = at(rows.start - segment.rows.start);
        let Some(spill) = &mut self.spill else { return work(ops, first) };
        let rows_of = |chunk: usize| &self.pass.chunks[chunk].rows;
        let is_wanted = |chunk: &usize| !tiles::overlap(rows_of(*chunk), rows).is_empty();
        for chunk in segment.chunks.clone().filter(is_wanted) {
            if spill.present.iter().all(|present| present.0 != chunk) {
                let Range { start, end } = rows_of(chunk);
                spill.bring(
                    ops,
                    chunk,
                    start - segment.rows.start..end - segment.rows.start,
                    at,
                )?;
            }
        }
        let result = work(ops, first)?;
        let mut used = spill.present.iter().filter(|present| is_wanted(&present.0));
        used.try_for_each(|(_, _, last_use)| ops.stream.record(last_use))?;
        Ok(result)
    }
}

impl Spill {
    fn bring(
        &mut self,
        ops: &mut Ops,
        chunk: usize,
        place: Range<usize>,
        at: impl Fn(usize) -> Address,
    ) -> Result<()> {
        let in_the_way =
            self.present.extract_if(.., |it| !tiles::overlap(&it.1, &place).is_empty());
        for (other, rows, last_use) in in_the_way {
            let (stored, bytes) =
                (&mut self.stored[other], (at(rows.end) - at(rows.start)) as usize);
            let lacking =
                |_| Error::OutOfMemory("on the host, for a long prompt's activations".into());
            if stored.is_empty() {
                // Fresh zeros are touched only when the copy writes them, on all cores.
                Vec::<u8>::new().try_reserve_exact(bytes).map_err(lacking)?;
                *stored = vec![0; bytes];
            }
            self.copies.after(&last_use)?;
            ops.staging.receive(&self.copies, at(rows.start), stored)?;
        }
        let (stored, arrived) = (&self.stored[chunk], Event::new(&self.context)?);
        let write = |start, out: &mut [u8]| staging::copy(&stored[start..], out);
        ops.staging.send(&self.copies, at(place.start), 0..stored.len(), write)?;
        self.copies.record(&arrived)?;
        ops.stream.after(&arrived)?;
        self.present.push((chunk, place, arrived));
        Ok(())
    }
}
