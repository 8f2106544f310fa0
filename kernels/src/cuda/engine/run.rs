//! The loop that takes one batch through a network's layers and its head.

use std::ops::Range;

use super::{Engine, State};
use crate::cuda::arena::Arena;
use crate::cuda::buffer::{Area, Frame, Region, Size};
use crate::cuda::builder::Stage;
use crate::cuda::driver::Address;
use crate::cuda::embedding::Embeddings;
use crate::cuda::head::{self, Head};
use crate::cuda::ops::Ops;
use crate::cuda::packing::Packing;
use crate::cuda::pass::{Chunk, Pass, Segment};
use crate::cuda::plan::{MAX_ROWS, MIN_ROWS, Sizes};
use crate::cuda::tiles;
use crate::cuda::weights::Weights;
use crate::cuda::window::Window;
use crate::{Batch, Error, Progress, Result, Rounding, Routes, Scores};

/// A readout's row, its sequence, and its index there.
type Wanted = (usize, usize, usize);

struct Run<'a> {
    engine: &'a Engine,
    pass: &'a Pass,
    embeddings: Embeddings<'a>,
    routes: Vec<(Option<&'a Routes>, usize)>,
    rounding: Rounding,
    /// In order.
    read_rows: Vec<usize>,
    hidden: Area,
    kept: Area,
    cache: Area,
    shared: Area,
    /// What the running layer carries, and then a copy for each branch.
    carried: Area,
    scratch: Arena,
}

pub fn batch(
    engine: &Engine,
    state: &mut State,
    batch: &Batch,
    (packing, sizes): (&Packing, Sizes),
    progress: Progress,
) -> Result<Vec<Vec<Scores>>> {
    let mut arena = state.arena();
    let State { ops, weights, context, .. } = state;
    let (program, footprint, tokens) =
        (&engine.plan.program, &engine.plan.footprint, packing.rows());
    let mut wanted: Vec<Wanted> = Vec::new();
    for (index, part) in packing.parts.iter().enumerate() {
        let readouts = batch.sequences[part.sequence].readouts.iter().enumerate();
        wanted.extend(
            readouts.map(|(nth, it)| (packing.row_of(index, it.position), part.sequence, nth)),
        );
    }
    wanted.sort_unstable();

    ops.unpacked = arena.take(footprint.unpacked)?;
    let pass = &Pass::new(&ops.stream, &mut arena, batch, packing, sizes)?;
    let (hidden, for_head) = (Area::take(&mut arena, footprint.hidden, sizes.window)?, arena);
    let carried = Size { fixed: footprint.carried * (1 + packing.branches.len()), per_row: 0 };
    let run = Run {
        engine,
        pass,
        embeddings: Embeddings::new(&engine.network, &program.embedding, batch, packing),
        routes: routes_by_row(batch, packing),
        rounding: batch.rounding,
        read_rows: wanted.iter().map(|wanted| wanted.0).collect(),
        hidden,
        kept: Area::take(&mut arena, footprint.kept, sizes.window)?,
        cache: Area::take(&mut arena, footprint.cache, tokens)?,
        shared: Area::take(&mut arena, footprint.shared, tokens)?,
        carried: Area::take(&mut arena, carried, 0)?,
        scratch: arena,
    };
    let window = &mut Window::new(context, hidden.start, footprint.hidden.per_row, pass)?;
    run.layers(ops, weights, window, progress)?;

    let mut scores: Vec<_> =
        batch.sequences.iter().map(|it| vec![Scores::default(); it.readouts.len()]).collect();
    let readout = |&(_, sequence, nth): &Wanted| &batch.sequences[sequence].readouts[nth];
    let (top, mut wanted) = (batch.top.min(engine.network.vocab()), &wanted[..]);
    while let Some(&(first, ..)) = wanted.first() {
        let segment = &pass.segments[pass.segments.partition_point(|it| it.rows.end <= first)];
        let near = wanted.iter().take_while(|wanted| wanted.0 < segment.rows.end);
        let now;
        (now, wanted) = wanted.split_at(head::readouts_at_once(near.map(readout), top, for_head));
        let each = now.iter().map(|wanted| ((wanted.0 - first) as u32, readout(wanted))).unzip();
        let head = Head::new(ops, for_head, (&engine.network, &program.head), each, top)?;
        window.with_rows(ops, segment, &(first..now[now.len() - 1].0 + 1), |ops, hidden| {
            (program.stages.len()..).zip(&engine.plan.head).try_for_each(|(index, slice)| {
                weights.with_blob(ops, (index, &slice.blob), |ops, base| {
                    head.run(ops, hidden, slice, base)
                })
            })
        })?;
        for (&(_, sequence, nth), own) in now.iter().zip(head.finish(ops)?) {
            scores[sequence][nth] = own;
        }
    }
    Ok(scores)
}

fn routes_by_row<'a>(batch: &'a Batch, packing: &Packing) -> Vec<(Option<&'a Routes>, usize)> {
    let has_any = batch.sequences.iter().any(|sequence| sequence.routes.is_some());
    let rows = packing.parts.iter().filter(|_| has_any).flat_map(|part| {
        let routes = batch.sequences[part.sequence].routes.as_ref();
        (part.shared..part.length()).map(move |position| (routes, position))
    });
    rows.collect()
}

impl Run<'_> {
    fn layers(
        &self,
        ops: &mut Ops,
        weights: &mut Weights,
        window: &mut Window,
        progress: Progress,
    ) -> Result<()> {
        let (pass, program) = (self.pass, &self.engine.plan.program);
        for segment in &pass.segments {
            for Chunk { rows, .. } in &pass.chunks[segment.chunks.clone()] {
                let embed = |ops: &mut Ops, out| {
                    self.embeddings.embed(ops, out, pass, rows, weights.table())
                };
                window.with_rows(ops, segment, rows, embed)?;
            }
        }
        // Once tokens no longer see each other, only the rows that are read out still matter.
        let last_mixer = program.stages.iter().rposition(|stage| stage.mixes);
        for (layer, stages) in program.layers.iter().enumerate() {
            for (segment, index) in
                pass.segments.iter().flat_map(|it| stages.clone().map(move |index| (it, index)))
            {
                let stage = &program.stages[index];
                let turns = self.turns(ops, stage, segment, Some(index) > last_mixer);
                if turns.is_empty() {
                    continue;
                }
                weights.with_blob(ops, (index, &stage.blob), |ops, base| {
                    turns.iter().try_for_each(|(rows, chunk)| {
                        if progress(layer as f32 / program.layers.len() as f32).is_break() {
                            return Err(Error::Cancelled);
                        }
                        window.with_rows(ops, segment, rows, |ops, hidden| {
                            self.stage(
                                ops,
                                stage,
                                &self.frame(stage, segment, rows, chunk, base)?,
                            )?;
                            let ends_layer = index + 1 == stages.end;
                            let deepstack = || {
                                self.embeddings.add_deepstack(
                                    ops,
                                    hidden,
                                    rows,
                                    layer,
                                    self.scratch,
                                )
                            };
                            ends_layer.then(deepstack).unwrap_or(Ok(()))
                        })
                    })
                })?;
            }
        }
        Ok(())
    }

    /// The rows of each run of a stage. One that treats every token alone takes as many as it has room for.
    fn turns(
        &self,
        ops: &Ops,
        stage: &Stage,
        segment: &Segment,
        only_read: bool,
    ) -> Vec<(Range<usize>, &Chunk)> {
        let chunks = &self.pass.chunks[segment.chunks.clone()];
        if stage.mixes {
            return chunks.iter().map(|chunk| (chunk.rows.clone(), chunk)).collect();
        }
        let [start, end] = [segment.rows.start, segment.rows.end]
            .map(|at| self.read_rows.partition_point(|&row| row < at));
        let ranges = if only_read {
            tiles::covering(&self.read_rows[start..end])
        } else {
            vec![segment.rows.clone()]
        };
        // A group of experts gets only a few of the rows.
        let most =
            ops.pacer.rows(if stage.is_part { 2 * MAX_ROWS } else { MAX_ROWS }).max(MIN_ROWS);
        let most = stage.run_size().rows_in(self.scratch.left()).clamp(1, most);
        ranges
            .into_iter()
            .flat_map(|rows| tiles::chunks(rows, most))
            .map(|rows| (rows, &chunks[0]))
            .collect()
    }

    fn frame<'f>(
        &'f self,
        stage: &Stage,
        segment: &Segment,
        rows: &Range<usize>,
        chunk: &'f Chunk,
        base: Address,
    ) -> Result<Frame<'f>> {
        let (mut spare, in_window) = (self.scratch, rows.start - segment.rows.start);
        let mut own = |region| Area::take(&mut spare, stage.size(region), rows.len());
        let scratch = own(Region::Scratch)?;
        let kept = if stage.is_part { self.kept.at_row(in_window) } else { own(Region::Kept)? };
        let (hidden, cache) = (self.hidden.at_row(in_window), self.cache.at_row(chunk.keys.start));
        Ok(Frame {
            rows: rows.len(),
            tokens: &self.pass.tokens[rows.clone()],
            routes: self.routes.get(rows.clone()).unwrap_or_default(),
            rounding: self.rounding,
            places: self.pass.places.skip(rows.start),
            axes: self.pass.axes,
            chunk,
            base,
            areas: [hidden, scratch, kept, cache, self.carried, self.shared.at_row(rows.start)],
            spare,
        })
    }

    /// Runs a stage, and keeps or takes up what it carries at a branch.
    fn stage(&self, ops: &mut Ops, stage: &Stage, frame: &Frame) -> Result<()> {
        let (live, bytes) = (self.carried.start, stage.size(Region::Carried).fixed);
        let saved = |branch: Option<usize>| {
            Some(
                live + ((1 + branch.filter(|_| bytes > 0)?) * self.engine.plan.footprint.carried)
                    as Address,
            )
        };
        saved(frame.chunk.restores).map_or(Ok(()), |saved| ops.stream.copy(live, saved, bytes))?;
        stage.run(ops, frame)?;
        saved(frame.chunk.saves).map_or(Ok(()), |saved| ops.stream.copy(saved, live, bytes))
    }
}
