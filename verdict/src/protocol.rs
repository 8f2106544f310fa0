//! What the proxy asks a reference server, and what it gets back, as JSON over HTTP.
//!
//! The version is in the path. Within a version fields are only ever added, each with a default,
//! so that one reference can serve sidecars of several releases.

use serde::{Deserialize, Serialize};

/// The route that takes a [`ScoreRequest`] by `POST` and answers with [`Scores`].
///
/// A failure has OpenAI's error shape: 4xx for a request that this reference can never score,
/// 503 for one that it can't score now.
pub const SCORE_PATH: &str = "/plumbline/v1/score";

/// Asks for the distribution of the token that follows a prompt.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ScoreRequest {
    /// The prompt, with placeholders expanded.
    pub token_ids: Vec<u32>,
    /// How many of the likeliest next tokens to return.
    #[serde(default)]
    pub top: usize,
    /// Next tokens to score however unlikely they are: the ones that a backend favoured.
    #[serde(default)]
    pub candidates: Vec<u32>,
    /// Tokens that followed the prompt. Each is scored given all that came before it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub answer_ids: Vec<u32>,
    /// How many of the likeliest tokens to return at each position of the answer.
    #[serde(default)]
    pub answer_top: usize,
    /// The temperature of [`PositionScores::tempered_log_sum_exp`]: positive, and 1 if absent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub temperature: Option<f32>,
    /// The prompt's images, in order, as data URLs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<String>,
    /// Asks it to round as such a server would, which shows how much noise that makes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rounding: Option<Rounding>,
    /// The experts that a backend chose. They are followed where the router is near a tie.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub routed_experts: Option<RoutedExperts>,
}

/// A server's precision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Rounding {
    /// bf16 throughout.
    #[serde(rename = "bf16")]
    Bits16,
    /// FP8 weights, activations and KV cache.
    #[serde(rename = "8bit")]
    Bits8,
    /// The same with 4-bit weights.
    #[serde(rename = "4bit")]
    Bits4,
    /// 8 bits, or 4 if the checkpoint has servers round activations to those.
    #[serde(rename = "checkpoint")]
    Checkpoint,
}

/// A backend's experts for consecutive tokens of the prompt and the answer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RoutedExperts {
    /// The first of those tokens' position.
    pub start: usize,
    /// All of the model's, with experts or without.
    pub layers: usize,
    /// How many experts a token has in a layer.
    pub top_k: usize,
    /// `[tokens, layers, top_k]`.
    pub experts: Vec<u16>,
}

/// The reference's view of the next token, before any temperature or penalty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Scores {
    /// The likeliest tokens, best first.
    pub top: Vec<TokenScore>,
    /// The request's candidates, in its order.
    #[serde(default)]
    pub candidates: Vec<TokenScore>,
    /// One entry for each of the request's `answer_ids`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub answer: Vec<PositionScores>,
    /// The request's. An older reference leaves it out, and has not rounded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rounding: Option<Rounding>,
}

/// The reference's view of one position of an answer, with enough to replay a sampler on it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PositionScores {
    /// The token that the answer has here.
    pub token: TokenScore,
    /// The likeliest tokens, best first.
    pub top: Vec<TokenScore>,
    /// `ln Σ exp(logit)`. Added to a logprob it gives the logit, which repetition penalties scale.
    pub log_sum_exp: f32,
    /// `ln Σ exp(logit / temperature)`, over the whole vocabulary.
    pub tempered_log_sum_exp: f32,
}

impl PositionScores {
    /// The same, given that the token is none of those that `is_masked`. `None` if that leaves too
    /// little to go by.
    pub fn without(&self, is_masked: impl Fn(u32) -> bool, temperature: f32) -> Option<Self> {
        const LEAST_LEFT: f32 = 0.1;
        let (masked, mut top): (Vec<_>, Vec<TokenScore>) =
            self.top.iter().partition(|it| is_masked(it.id));
        let left = |temperature: f32, log_total: f32| {
            let share =
                |it: &TokenScore| ((it.logprob + self.log_sum_exp) / temperature - log_total).exp();
            Some(1.0 - masked.iter().map(share).sum::<f32>()).filter(|&left| left >= LEAST_LEFT)
        };
        let plain = left(1.0, self.log_sum_exp)?.ln();
        let tempered = left(temperature, self.tempered_log_sum_exp)?.ln();
        let mut token = self.token;
        top.iter_mut().chain([&mut token]).for_each(|it| it.logprob -= plain);
        Some(Self {
            token,
            top,
            log_sum_exp: self.log_sum_exp + plain,
            tempered_log_sum_exp: self.tempered_log_sum_exp + tempered,
        })
    }
}

/// One token and its natural log-probability.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TokenScore {
    /// The token's id.
    pub id: u32,
    /// Always finite: the reference refuses to answer with NaN.
    pub logprob: f32,
}
