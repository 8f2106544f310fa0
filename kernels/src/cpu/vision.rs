//! The vision tower.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Cores;
use super::attention::{KvHead, append_kv};
use super::forward::PASS_ROWS;
use super::matrix::Matrix;
use super::mlp::sigmoid;
use super::rope::Rotations;
use crate::{Encoder, Features, Merger, Patches, Result, VisionLayer, VisionTower};

pub struct CpuEncoder {
    pub tower: VisionTower,
    pub cores: Arc<Mutex<Cores>>,
}

/// Patches that go through a layer together.
struct Strip {
    hidden: Matrix,
    rotations: Rotations,
}

impl Encoder for CpuEncoder {
    fn encode(&self, patches: Patches) -> Result<Features> {
        let tower = &self.tower;
        tower.validate_patches(&patches)?;
        // Whole squares, so that each strip can be merged alone.
        let (count, height) =
            (patches.rows * patches.columns, PASS_ROWS.next_multiple_of(tower.merge_size.pow(2)));
        let starts = (0..count).step_by(height);
        let mut strips: Vec<_> =
            starts.map(|start| self.embed(patches, start..count.min(start + height))).collect();

        let mut deepstack = Vec::new();
        for (index, layer) in tower.layers.iter().enumerate() {
            self.apply(layer, &mut strips)?;
            let mergers = tower.deepstack.iter().filter(|(after, _)| *after == index);
            deepstack.extend(mergers.map(|(_, merger)| self.merge(merger, &strips)));
        }
        Ok(Features { embeddings: self.merge(&tower.merger, &strips), deepstack })
    }
}

impl CpuEncoder {
    fn embed(&self, patches: Patches, range: Range<usize>) -> Strip {
        let tower = &self.tower;
        let (width, merge, side) = (tower.patch_values(), tower.merge_size, tower.side());
        let values = patches.values[range.start * width..range.end * width].to_vec();
        let mut hidden = self.cores.lock().linear(&Matrix { width, values }, &tower.patch_embed);

        let places = range.map(|index| patches.place(index, merge));
        let mut learned = vec![0.0; hidden.width];
        for (x, [row, column]) in hidden.rows_mut().zip(places.clone()) {
            for (above, vertical) in neighbours(row, patches.rows, side) {
                for (left, horizontal) in neighbours(column, patches.columns, side) {
                    tower.position_embedding.read((above * side + left) * x.len(), &mut learned);
                    x.iter_mut().zip(&learned).for_each(|(x, y)| *x += vertical * horizontal * y);
                }
            }
        }

        let frequencies = tower.inv_freq.repeat(2);
        let places: Vec<_> = places.collect();
        let position = |row: usize, frequency: usize| places[row][frequency / tower.inv_freq.len()];
        Strip { hidden, rotations: Rotations::new(&frequencies, 1.0, places.len(), position) }
    }

    fn apply(&self, layer: &VisionLayer, strips: &mut [Strip]) -> Result<()> {
        let dim = self.tower.width() / self.tower.heads;
        let mut heads = vec![KvHead::default(); self.tower.heads];
        let (mut queries, mut count) = (Vec::new(), 0);
        for Strip { hidden, rotations } in &*strips {
            let mut cores = self.cores.lock();
            let x = cores.layer_norm(hidden.clone(), &layer.norm1);
            let [mut q, mut k, v] = cores.linears(&x, layer.qkv.each_ref());
            cores.rotate(&mut q, dim, rotations);
            cores.rotate(&mut k, dim, rotations);
            append_kv(&mut heads, &k, &v, 0..x.height())?;
            queries.push(q);
            count += x.height();
        }
        for (Strip { hidden, .. }, mut q) in strips.iter_mut().zip(queries) {
            let mut cores = self.cores.lock();
            let scale = (dim as f32).sqrt().recip();
            cores.attend(&mut q, 0..hidden.height(), &heads, dim, scale, &|_| 0..count);
            hidden.add(0, &cores.linear(&q, &layer.out_proj).values);

            let x = cores.layer_norm(hidden.clone(), &layer.norm2);
            let mut x = cores.linear(&x, &layer.fc1);
            cores.for_each_row(
                &mut x,
                #[inline(always)]
                |_, row| row.iter_mut().for_each(|x| *x = gelu_tanh(*x)),
            );
            hidden.add(0, &cores.linear(&x, &layer.fc2).values);
        }
        Ok(())
    }

    fn merge(&self, merger: &Merger, strips: &[Strip]) -> Vec<f32> {
        let width = self.tower.width() * self.tower.merge_size.pow(2);
        let merged = strips.iter().flat_map(|strip| {
            let mut cores = self.cores.lock();
            let mut x = cores.layer_norm(Matrix { width, ..strip.hidden.clone() }, &merger.norm);
            if let Some(fc1) = &merger.fc1 {
                x = cores.linear(&x, fc1);
                cores.for_each_row(&mut x, |_, row| row.iter_mut().for_each(|x| *x = gelu(*x)));
            }
            cores.linear(&x, &merger.fc2).values
        });
        merged.collect()
    }
}

/// The two of `side` learned positions on either side of one of `size`, with their weights.
fn neighbours(index: usize, size: usize, side: usize) -> [(usize, f32); 2] {
    let place = (index * (side - 1)) as f32 / (size - 1).max(1) as f32;
    [(place as usize, 1.0 - place.fract()), ((place as usize + 1).min(side - 1), place.fract())]
}

fn gelu(x: f32) -> f32 {
    0.5 * x * (1.0 + libm::erff(x * FRAC_1_SQRT_2))
}

/// `(1 + tanh(y)) / 2` is `sigmoid(2y)`.
#[inline(always)]
fn gelu_tanh(x: f32) -> f32 {
    x * sigmoid(2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (x + 0.044_715 * x * x * x))
}
