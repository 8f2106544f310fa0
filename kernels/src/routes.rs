//! The experts that a server chose, which settle a router's near ties.
//!
//! Rounding tips such a tie either way, and both are right. A choice that is no near tie is the
//! server's mistake, so it is not followed.

/// What a server's choice adds to an expert's rank, in standard deviations of that token's ranks.
/// It has its twin in route.cu.
const NEAR_TIE: f32 = 0.1;

/// A server's choices for consecutive tokens of a sequence.
#[derive(Clone, Debug, Default)]
pub struct Routes {
    /// The first of those tokens' position.
    pub start: usize,
    /// All of the network's, with experts or without.
    pub layers: usize,
    /// How many experts a token has in a layer.
    pub top_k: usize,
    /// `[tokens, layers, top_k]`. One that doesn't exist is ignored.
    pub experts: Vec<u16>,
}

impl Routes {
    /// Empty where the server has not said.
    pub(crate) fn at(&self, position: usize, layer: usize) -> &[u16] {
        let own = || {
            let token = position.checked_sub(self.start).filter(|_| layer < self.layers)?;
            let row = token.checked_mul(self.layers)?.checked_add(layer)?;
            self.experts.get(row.checked_mul(self.top_k)?..)?.get(..self.top_k)
        };
        own().unwrap_or_default()
    }
}

/// Raises the ranks of the experts that a server chose.
pub(crate) fn favour(ranks: &mut [f32], chosen: &[u16]) {
    if chosen.is_empty() {
        return;
    }
    let count = ranks.len() as f32;
    let mean = ranks.iter().sum::<f32>() / count;
    let variance = ranks.iter().map(|rank| (rank - mean).powi(2)).sum::<f32>() / count;
    for (expert, rank) in (0..).zip(ranks) {
        if chosen.contains(&expert) {
            *rank += NEAR_TIE * variance.sqrt();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_near_tie_is_tipped() {
        let best_with = |chosen| {
            let mut ranks = [2.0, 1.95, 1.0, -2.0];
            favour(&mut ranks, &[chosen, chosen]);
            (0..4).max_by(|&a, &b| ranks[a].total_cmp(&ranks[b]))
        };
        assert_eq!([1, 2, 9].map(best_with), [1, 0, 0].map(Some));
    }

    #[test]
    fn places_that_it_does_not_cover_are_empty() {
        let routes = Routes { start: 5, layers: 2, top_k: 2, experts: (0..8).collect() };
        assert_eq!(routes.at(6, 1), [6, 7]);
        assert!(
            [(4, 0), (7, 0), (5, 2)].iter().all(|&(at, layer)| routes.at(at, layer).is_empty())
        );
    }
}
