//! A mixture of experts. Rows are grouped by expert, so that each one's weights are read once, and
//! those of an expert that no row chose not at all.

use super::Cores;
use super::matrix::Matrix;
use super::mlp::sigmoid;
use super::pass::{PASS_ROWS, Pass};
use super::router::{self, Route};
use crate::{Mlp, Moe, Result};

impl Cores {
    /// `x` is `input` after the branch's norm.
    pub fn moe(
        &mut self,
        input: &Matrix,
        x: &Matrix,
        block: &Moe,
        pass: &Pass,
        layer: usize,
    ) -> Result<Matrix> {
        let own = block.router.norm.as_ref().map(|norm| self.normalized(input.clone(), Some(norm)));
        let logits = self.linear(own.as_ref().unwrap_or(x), &block.router.linear);
        let routes = router::route(&block.router, &logits, pass, layer)?;
        let step = pass.rounding.inputs;
        let x = &x.clone().coarsened(step);

        let latent = block.latent.as_ref().map(|[into, _]| self.linear(x, into));
        let narrow = latent.as_ref().unwrap_or(x);
        let mut sum = Matrix::zeros(x.height(), narrow.width);
        for (expert, routes) in block.experts.iter().zip(&routes) {
            self.add_expert(narrow, expert, routes, step, &mut sum);
        }
        if let Some([_, out_of]) = &block.latent {
            sum = self.linear(&sum, out_of);
        }
        if let Some(expert) = &block.shared_expert {
            let gates = block.shared_expert_gate.as_ref().map(|gate| self.linear(x, gate));
            let weight =
                |row: usize| gates.as_ref().map_or(1.0, |gates| sigmoid(gates.values[row]));
            let routes: Vec<_> = (0..x.height()).map(|row| (row, weight(row))).collect();
            self.add_expert(x, expert, &routes, step, &mut sum);
        }
        Ok(sum)
    }

    fn add_expert(
        &mut self,
        x: &Matrix,
        expert: &Mlp,
        routes: &[Route],
        step: f32,
        sum: &mut Matrix,
    ) {
        for routes in routes.chunks(PASS_ROWS) {
            let y = self.mlp(&x.select(routes.iter().map(|&(row, _)| row)), expert, step);
            for (&(row, weight), y) in routes.iter().zip(y.rows()) {
                let sum = &mut sum.values[row * y.len()..];
                sum.iter_mut().zip(y).for_each(|(sum, y)| *sum += weight * y);
            }
        }
    }
}
