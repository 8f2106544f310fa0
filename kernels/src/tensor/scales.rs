//! What turns a quantized matrix's elements into weights.

use super::Tensor;
use crate::{Error, Result};

/// A weight is `(element - zero - zeros[block]) * (grid[block] * multiplier / divisor)`.
///
/// ModelOpt stores a global multiplier and compressed-tensors a divisor. Both are kept, as turning
/// one into the other would round differently from its maker.
#[derive(Clone, Debug)]
pub struct Scales {
    /// `[block rows, block columns]`. The last blocks may be cut short.
    pub grid: Tensor,
    /// The rows and columns of one block.
    pub block: [usize; 2],
    /// 1 if there is none.
    pub multiplier: f32,
    /// 1 if there is none.
    pub divisor: f32,
    /// What all elements are offset by.
    pub zero: f32,
    /// Of the grid's shape.
    pub zeros: Option<Tensor>,
    /// For each column, its column in the grid, where a block's columns are not neighbours.
    pub groups: Option<Tensor>,
}

impl Scales {
    /// A factor for each block, and nothing more.
    pub fn new(grid: Tensor, block: [usize; 2]) -> Self {
        Self { grid, block, multiplier: 1.0, divisor: 1.0, zero: 0.0, zeros: None, groups: None }
    }

    pub(super) fn validate(&self, [height, width]: [usize; 2]) -> Result<()> {
        let (grid, block) = (self.grid.shape(), self.block);
        let covers = !block.contains(&0)
            && width > 0
            && grid == [height.div_ceil(block[0]), width.div_ceil(block[1])]
            && self.zeros.iter().all(|zeros| zeros.shape() == grid);
        if !covers {
            return Err(Error::Invalid(format!(
                "{grid:?} blocks of {block:?} don't scale [{height}, {width}]"
            )));
        }
        let is_sound = |groups: &Tensor| {
            groups.shape() == [width]
                && groups.to_f32().iter().all(|group| (0.0..grid[1] as f32).contains(group))
        };
        if !self.groups.iter().all(is_sound) {
            return Err(Error::Invalid(format!("a column is in none of the {} groups", grid[1])));
        }
        Ok(())
    }

    /// Scales `values`, which are a row's from `column` on.
    pub(super) fn apply(&self, [row, column]: [usize; 2], mut values: &mut [f32]) {
        let ([height, run], grid_width) = (self.block, self.grid.shape()[1]);
        let blocks = match self.groups {
            Some(_) => 0..grid_width,
            None => column / run..(column + values.len()).div_ceil(run),
        };
        let mut both = vec![0.0; 2 * blocks.len()];
        let (factors, zeros) = both.split_at_mut(blocks.len());
        let first = row / height * grid_width + blocks.start;
        self.grid.read(first, factors);
        self.zeros.iter().for_each(|grid| grid.read(first, zeros));
        factors.iter_mut().for_each(|factor| *factor = *factor * self.multiplier / self.divisor);
        zeros.iter_mut().for_each(|zero| *zero += self.zero);

        if let Some(groups) = &self.groups {
            let mut indices = vec![0.0; values.len()];
            groups.read(column, &mut indices);
            for (value, group) in values.iter_mut().zip(indices) {
                *value = (*value - zeros[group as usize]) * factors[group as usize];
            }
            return;
        }
        let mut length = run - column % run;
        for (factor, zero) in factors.iter().zip(&*zeros) {
            let block = values.split_off_mut(..length.min(values.len())).unwrap_or_default();
            block.iter_mut().for_each(|value| *value = (*value - zero) * factor);
            length = run;
        }
    }
}
