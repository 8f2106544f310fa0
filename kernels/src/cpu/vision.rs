//! The vision tower.

use std::f32::consts::FRAC_1_SQRT_2;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Cores;
use super::matrix::Matrix;
use super::mlp;
use super::pass::PASS_ROWS;
use super::softmax::{KvHead, Softmax, append_kv};
use crate::{
    Encoder, Features, Merger, Nonlinearity, Patches, Result, Rope, VisionLayer, VisionTower,
};

pub struct CpuEncoder {
    pub tower: VisionTower,
    pub cores: Arc<Mutex<Cores>>,
}

/// Patches that go through a layer together.
struct Strip {
    hidden: Matrix,
    /// Each patch's row and column.
    places: Vec<[usize; 2]>,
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

        Strip { hidden, places: places.collect() }
    }

    fn apply(&self, layer: &VisionLayer, strips: &mut [Strip]) -> Result<()> {
        let dim = self.tower.width() / self.tower.heads;
        let mut heads = vec![KvHead::default(); self.tower.heads];
        let (mut queries, mut count) = (Vec::new(), 0);
        let (rope, per_axis) =
            (Rope::new(self.tower.inv_freq.repeat(2)), self.tower.inv_freq.len());
        for Strip { hidden, places } in &*strips {
            let mut cores = self.cores.lock();
            let x = cores.layer_norm(hidden.clone(), &layer.norm1);
            let [mut q, mut k, v] = cores.linears(&x, layer.qkv.each_ref());
            let angle =
                |row: usize, pair| places[row][pair / per_axis] as f32 * rope.inv_freq[pair];
            cores.rotate(&mut q, dim, &rope, angle);
            cores.rotate(&mut k, dim, &rope, angle);
            append_kv(&mut heads, &k, &v, 0..x.height())?;
            queries.push(q);
            count += x.height();
        }
        for (Strip { hidden, .. }, q) in strips.iter_mut().zip(queries) {
            let mut cores = self.cores.lock();
            let scale = (dim as f32).sqrt().recip();
            let softmax = Softmax { key_dim: dim, value_dim: dim, scale, sinks: None };
            let mut out = Matrix::zeros(q.height(), q.width);
            cores.attend(&mut out, &q, 0..q.height(), &heads, softmax, &|_| 0..count);
            hidden.add(0, &cores.linear(&out, &layer.out_proj).values);

            let x = cores.layer_norm(hidden.clone(), &layer.norm2);
            let mut x = cores.linear(&x, &layer.fc1);
            cores.for_each_row(
                &mut x,
                #[inline(always)]
                |_, row| mlp::apply(Nonlinearity::GeluTanh, row),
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
