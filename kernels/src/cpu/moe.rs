//! A mixture of experts. Rows are grouped by expert, so that each one's weights are read once.

use super::Cores;
use super::head::largest;
use super::matrix::Matrix;
use super::mlp::sigmoid;
use crate::{Expert, Moe};

/// A row that goes through an expert, and the weight of the result.
type Route = (usize, f32);

impl Cores {
    pub fn moe(&mut self, x: &Matrix, block: &Moe) -> Matrix {
        let mut routes = vec![Vec::new(); block.experts.len()];
        for (row, logits) in self.linear(x, &block.router).rows().enumerate() {
            let chosen = largest(logits, block.top_k);
            let weight = |logit: f32| (logit - chosen[0].1).exp();
            let all: f32 = logits.iter().map(|&logit| weight(logit)).sum();
            // A NaN is never the largest, but it must not go unnoticed.
            let total = if block.norm_topk_prob && !all.is_nan() {
                chosen.iter().map(|&(_, logit)| weight(logit)).sum()
            } else {
                all
            };
            for &(expert, logit) in &chosen {
                routes[expert as usize].push((row, weight(logit) / total));
            }
        }

        let mut sum = Matrix::zeros(x.height(), x.width);
        for (expert, routes) in block.experts.iter().zip(&routes).filter(|(_, r)| !r.is_empty()) {
            self.add_expert(x, expert, routes, &mut sum);
        }
        if let Some(expert) = &block.shared_expert {
            let gates = block.shared_expert_gate.as_ref().map(|gate| self.linear(x, gate));
            let weight =
                |row: usize| gates.as_ref().map_or(1.0, |gates| sigmoid(gates.values[row]));
            let routes: Vec<_> = (0..x.height()).map(|row| (row, weight(row))).collect();
            self.add_expert(x, expert, &routes, &mut sum);
        }
        sum
    }

    fn add_expert(&mut self, x: &Matrix, expert: &Expert, routes: &[Route], sum: &mut Matrix) {
        let x = x.select(routes.iter().map(|&(row, _)| row));
        let y = self.gated_mlp(&x, [&expert.gate_proj, &expert.up_proj, &expert.down_proj]);
        for (&(row, weight), y) in routes.iter().zip(y.rows()) {
            let sum = &mut sum.values[row * y.len()..];
            sum.iter_mut().zip(y).for_each(|(sum, y)| *sum += weight * y);
        }
    }
}
