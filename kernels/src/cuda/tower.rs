//! A vision tower, which runs between a language model's batches, in the memory of their activations.
//!
//! It allocates nothing, so it can't exceed the budget. Its weights are copied in for each image,
//! a stage at a time.

mod stages;

use std::sync::{Arc, Mutex};

use self::stages::Role;
pub use self::stages::lay_out;
use super::arena::Arena;
use super::buffer::{Area, Frame, Region, Size};
use super::builder::Stage;
use super::driver::{Address, Stream};
use super::engine::{self, State};
use super::mirror::Array;
use super::ops::Ops;
use super::pass::{Chunk, Place, Tiles};
use super::tiles;
use crate::{Encoder, Error, Features, Patches, Result, VisionTower};

/// Patches pass a stage in chunks of about this many.
const CHUNK_ROWS: usize = 1024;

pub struct Tower {
    tower: VisionTower,
    stages: Vec<(Stage, Role)>,
    state: Arc<Mutex<State>>,
}

/// All that an image needs.
struct Memory {
    /// The running stage's blob.
    base: Address,
    unpacked: Address,
    hidden: Area,
    cache: Area,
    scratch: Arena,
    places: Array<Place>,
    axes: Address,
    /// Of whole squares, so that each can be merged alone.
    chunks: Vec<Chunk>,
}

impl Tower {
    pub fn new(tower: VisionTower, state: Arc<Mutex<State>>) -> Result<Self> {
        tower.validate()?;
        let stages = engine::with_gpu(&state, |State { ops, context, .. }| {
            let (stages, kernels) = lay_out(&tower, ops.arithmetic)?;
            ops.launcher.load(context, &kernels)?;
            // Compiling took none of the GPU's time.
            ops.pacer.begin(&ops.stream);
            Ok(stages)
        })?;
        Ok(Self { tower, stages, state })
    }

    /// How many patches make one of a stage's rows.
    fn merged(&self, role: &Role) -> usize {
        if matches!(role, Role::Merge(_)) { self.tower.merge_size.pow(2) } else { 1 }
    }

    /// Takes it all at once, so that an image that is too large is refused before any work.
    fn memory(&self, patches: &Patches, mut arena: Arena, stream: &Stream) -> Result<Memory> {
        let (tower, count) = (&self.tower, patches.rows * patches.columns);
        let height = CHUNK_ROWS.next_multiple_of(tower.merge_size.pow(2)).min(count);
        let most = |of: &dyn Fn(&Stage, &Role) -> usize| {
            self.stages.iter().map(|(stage, role)| of(stage, role)).fold(0, usize::max)
        };
        let scratch =
            most(&|stage, role| stage.size(Region::Scratch).bytes(height / self.merged(role)));
        let cache = Size { fixed: 0, per_row: most(&|stage, _| stage.size(Region::Cache).per_row) };
        let places = (0..count).map(|index| {
            let [row, column] = patches.place(index, tower.merge_size);
            let axes = [row, column, patches.columns].map(|n| n as u32);
            Place { position: index as u32, length: count as u32, key_row: 0, axes }
        });
        let axes = [0, 1].into_iter().flat_map(|axis| vec![axis; tower.inv_freq.len()]);
        let chunks = tiles::steps(0..count, height).map(|rows| {
            let all = tiles::seeing_all(rows.len(), count, 64);
            let tiles = Tiles { count: all.len(), at: arena.put(stream, all)?, most_keys: count };
            Ok(Chunk::with_tiles(rows, tiles))
        });
        Ok(Memory {
            chunks: chunks.collect::<Result<_>>()?,
            base: arena.take(most(&|stage, _| stage.blob.len()))?,
            unpacked: arena.take(most(&|stage, _| stage.blob.unpacked))?,
            hidden: Area::take(&mut arena, Size { fixed: 0, per_row: 4 * tower.width() }, count)?,
            cache: Area::take(&mut arena, cache, count)?,
            scratch: Arena::new(arena.take(scratch)?, scratch),
            places: arena.put(stream, places.collect())?,
            axes: arena.put::<u32>(stream, axes.collect())?.0,
        })
    }

    /// Returns what each merger makes.
    fn run(&self, ops: &mut Ops, memory: &Memory, patches: &Patches) -> Result<Vec<Vec<f32>>> {
        let (&Memory { base, hidden, cache, places, axes, .. }, mut all) = (memory, Vec::new());
        ops.unpacked = memory.unpacked;
        for (stage, role) in &self.stages {
            ops.staging.send(&ops.stream, base, 0..stage.blob.len(), |at, out| {
                stage.blob.write(at, out)
            })?;
            let (merged, mut features) = (self.merged(role), Vec::new());
            for chunk in &memory.chunks {
                let (first, rows, mut spare) =
                    (chunk.rows.start, chunk.rows.len() / merged, memory.scratch);
                let (scratch, none) =
                    (Area::take(&mut spare, stage.size(Region::Scratch), rows)?, Area::default());
                let areas =
                    [hidden.at_row(first / merged), scratch, none, cache.at_row(first), none, none];
                let frame = &Frame {
                    rows,
                    tokens: &[],
                    routes: &[],
                    rounding: crate::Rounding::default(),
                    places: places.skip(first),
                    axes,
                    chunk,
                    base,
                    areas,
                    spare,
                };
                if let Role::Embed(input) = role {
                    let values = &patches.values[first * input.width..][..rows * input.width];
                    ops.staging.send_values(&ops.stream, frame.at(input.buffer), values)?;
                }
                stage.run(ops, frame)?;
                if let Role::Merge(out) = role {
                    let words = ops.stream.download(frame.at(out.buffer), rows * out.width)?;
                    features.extend(words.into_iter().map(f32::from_bits));
                }
            }
            all.extend(Some(features).filter(|features| !features.is_empty()));
        }
        Ok(all)
    }
}

impl Encoder for Tower {
    fn encode(&self, patches: Patches) -> Result<Features> {
        self.tower.validate_patches(&patches)?;
        let Patches { rows, columns, .. } = patches;
        engine::with_gpu(&self.state, |state| {
            let memory = self.memory(&patches, state.arena(), &state.ops.stream).map_err(
                |error| match error {
                    Error::Invalid(_) => Error::Unsupported(format!(
                        "a vision tower on {rows}×{columns} patches within the GPU memory budget"
                    )),
                    other => other,
                },
            )?;
            let mut deepstack = self.run(&mut state.ops, &memory, &patches)?;
            Ok(Features { embeddings: deepstack.pop().unwrap_or_default(), deepstack })
        })
    }
}
