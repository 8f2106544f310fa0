//! From a router's logits to the rows that each expert gets.

use super::head::largest;
use super::matrix::Matrix;
use super::mlp::{sigmoid, softplus};
use super::pass::Pass;
use crate::routes::favour;
use crate::{Choice, Error, ExpertGroups, Result, Router, Scoring, Tensor};

/// A row that goes through an expert, and the weight of the result.
pub type Route = (usize, f32);

/// The routes of each expert.
pub fn route(
    router: &Router,
    logits: &Matrix,
    pass: &Pass,
    layer: usize,
) -> Result<Vec<Vec<Route>>> {
    let experts = logits.width;
    let factors = router.expert_scales.as_ref().map_or(vec![1.0; experts], Tensor::to_f32);
    let correction = match &router.choice {
        Choice::Corrected(bias, _) => bias.to_f32(),
        _ => Vec::new(),
    };
    let mut routes = vec![Vec::new(); experts];
    for (row, (logits, &token)) in logits.rows().zip(&pass.tokens).enumerate() {
        let scores = scores(router.scoring, logits);
        let place = pass.places[row];
        let theirs = place.routes.map_or(&[][..], |routes| routes.at(place.position, layer));
        let theirs = &theirs[..theirs.len().min(router.top_k)];
        let chosen = match &router.choice {
            // Logits are in the scores' order, and don't round to equal values as soon.
            Choice::Largest => {
                let mut ranks = logits.to_vec();
                favour(&mut ranks, theirs);
                best(&ranks, router.top_k)
            }
            Choice::Corrected(_, groups) => {
                let mut ranks: Vec<_> =
                    scores.iter().zip(&correction).map(|(a, b)| a + b).collect();
                favour(&mut ranks, theirs);
                groups.iter().for_each(|groups| keep_best_groups(&mut ranks, *groups));
                best(&ranks, router.top_k)
            }
            Choice::ByToken(table) => listed(table, token, experts)?,
        };
        let sum = chosen.iter().map(|&expert| scores[expert]).sum::<f32>() + 1e-20;
        // A NaN is never the largest, but it must not go unnoticed.
        let is_sound = !scores.iter().any(|score| score.is_nan());
        let scale = if is_sound { router.scale } else { f32::NAN };
        let total = if router.normalize { sum } else { 1.0 };
        for expert in chosen {
            routes[expert].push((row, scores[expert] / total * scale * factors[expert]));
        }
    }
    Ok(routes)
}

fn scores(scoring: Scoring, logits: &[f32]) -> Vec<f32> {
    let logits = logits.iter().copied();
    match scoring {
        Scoring::Softmax => {
            let max = logits.clone().fold(f32::MIN, f32::max);
            let weights = logits.map(|logit| (logit - max).exp());
            let total: f32 = weights.clone().sum();
            weights.map(|weight| weight / total).collect()
        }
        Scoring::Sigmoid => logits.map(sigmoid).collect(),
        Scoring::SqrtSoftplus => logits.map(|logit| softplus(logit).sqrt()).collect(),
    }
}

fn best(values: &[f32], count: usize) -> Vec<usize> {
    largest(values, count).into_iter().map(|(index, _)| index as usize).collect()
}

fn keep_best_groups(ranks: &mut [f32], ExpertGroups { count, kept }: ExpertGroups) {
    let size = ranks.len() / count;
    let best_two = |group| largest(group, 2).iter().map(|(_, rank)| rank).sum();
    let kept = best(&ranks.chunks_exact(size).map(best_two).collect::<Vec<f32>>(), kept);
    for (index, group) in ranks.chunks_exact_mut(size).enumerate() {
        if !kept.contains(&index) {
            group.fill(f32::NEG_INFINITY);
        }
    }
}

fn listed(table: &Tensor, token: u32, experts: usize) -> Result<Vec<usize>> {
    let row = Matrix::look_up(table, &[token]).values;
    match row.iter().find(|expert| !(0.0..experts as f32).contains(expert)) {
        Some(expert) => Err(Error::Invalid(format!(
            "tid2eid sends token {token} to expert {expert}, but there are {experts}"
        ))),
        None => Ok(row.into_iter().map(|expert| expert as usize).collect()),
    }
}
