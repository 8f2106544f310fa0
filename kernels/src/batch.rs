//! What one prefill takes and gives.

use crate::{Error, Images, Network, Result, Rounding, Routes};

/// The largest [`Batch::top`].
pub const MAX_TOP: usize = 256;

/// Sequences of any lengths, run together without padding. None sees another.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    /// Each starts at position 0.
    pub sequences: Vec<Sequence>,
    /// How many of the likeliest tokens each readout returns, if the vocabulary has that many.
    pub top: usize,
    /// How much to round, beyond what the device's precision does.
    pub rounding: Rounding,
}

/// Tokens, and the places where their logits are wanted.
#[derive(Clone, Debug, Default)]
pub struct Sequence {
    /// At least one.
    pub tokens: Vec<u32>,
    /// In any order.
    pub readouts: Vec<Readout>,
    /// What stands in for some of the tokens.
    pub images: Option<Images>,
    /// The experts that a server chose for these tokens.
    pub routes: Option<Routes>,
}

/// Asks about the token that follows `tokens[position]`.
#[derive(Clone, Debug)]
pub struct Readout {
    /// An index into the sequence's tokens.
    pub position: usize,
    /// Tokens whose logits are wanted however unlikely they are.
    pub chosen: Vec<u32>,
    /// Positive. It affects only [`Scores::tempered_log_sum_exp`].
    pub temperature: f32,
}

/// A summary of one row of logits. A token's log-probability is `logit - log_sum_exp`.
///
/// A row with a NaN in it has a NaN `log_sum_exp`, and then `top` means nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scores {
    /// Ids with their logits, largest first; of equals, the lower id first.
    pub top: Vec<(u32, f32)>,
    /// The logits of [`Readout::chosen`], in its order.
    pub chosen: Vec<f32>,
    /// `ln Σ exp(logit)` over the whole vocabulary.
    pub log_sum_exp: f32,
    /// `ln Σ exp(logit / temperature)` over the whole vocabulary.
    pub tempered_log_sum_exp: f32,
}

impl Readout {
    /// A readout with no chosen tokens, at temperature 1.
    pub fn at(position: usize) -> Self {
        Self { position, chosen: Vec::new(), temperature: 1.0 }
    }
}

impl Batch {
    /// How many tokens the sequences hold in all.
    pub fn tokens(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.tokens.len()).sum()
    }

    /// Checks every id and position, so that a device can index without checks.
    pub(crate) fn validate(&self, network: &Network) -> Result<()> {
        let vocab = network.vocab();
        let invalid = |reason: String| Err(Error::Invalid(reason));
        if self.top > MAX_TOP {
            return invalid(format!("top is {}, but may be at most {MAX_TOP}", self.top));
        }
        for Sequence { tokens, readouts, images, .. } in &self.sequences {
            if tokens.is_empty() {
                return invalid("a prompt has no tokens".into());
            }
            let chosen = readouts.iter().flat_map(|readout| &readout.chosen);
            if let Some(id) = tokens.iter().chain(chosen).find(|&&id| id as usize >= vocab) {
                return invalid(format!("token id {id} is outside the vocabulary of {vocab}"));
            }
            if let Some(images) = images {
                images.validate(tokens.len(), network)?;
            }
            for &Readout { position, temperature, .. } in readouts {
                if position >= tokens.len() {
                    return invalid(format!("position {position} is past {} tokens", tokens.len()));
                }
                if !(temperature.is_normal() && temperature > 0.0) {
                    return invalid(format!("temperature {temperature} is not a positive number"));
                }
            }
        }
        Ok(())
    }
}
