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
}

/// The reference's view of the next token, before any temperature or penalty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Scores {
    /// The likeliest tokens, best first.
    pub top: Vec<TokenScore>,
    /// The request's candidates, in its order.
    #[serde(default)]
    pub candidates: Vec<TokenScore>,
}

/// One token and its natural log-probability.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TokenScore {
    /// The token's id.
    pub id: u32,
    /// Always finite: the reference refuses to answer with NaN.
    pub logprob: f32,
}
