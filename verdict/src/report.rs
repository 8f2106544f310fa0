//! What `plumbline check` found. Its JSON is these types.

use serde::Serialize;

/// The result of checking one backend.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Whether the backend is faithful.
    pub verdict: Verdict,
    /// The model that it was compared with.
    pub model: String,
    /// That model's commit, if it came from Hugging Face.
    pub model_revision: Option<String>,
    /// The backend's URL.
    pub backend: String,
    /// The server's name and version.
    pub engine: String,
    /// The baseline that it was held to, in words.
    pub baseline: Option<String>,
    /// The error in logits that a healthy server stays within at 99 positions of 100, in nats.
    pub tolerance: f64,
    /// The largest error that was seen, in nats.
    pub noise: Option<f64>,
    /// The geometric mean of the errors in its answers' logprobs, in nats.
    pub typical_error: Option<f64>,
    /// The same for a healthy server of its precision.
    pub typical_error_allowed: Option<f64>,
    /// The least `tolerance` that allows the errors that were seen. Only `--calibrate` gives it.
    pub measured_tolerance: Option<f64>,
    /// At most one for each stage, in the stages' order. The first is the one to look into.
    pub findings: Vec<Finding>,
    /// What was noticed that is no fault, and what could not be checked.
    pub notes: Vec<String>,
    /// What `serve` could do for this backend, and what not.
    pub protections: Vec<Protection>,
    /// Each request that was made, the worst answers first.
    pub requests: Vec<Checked>,
}

/// One thing that Plumbline can do for a backend's answers.
#[derive(Clone, Debug, Serialize)]
pub struct Protection {
    /// Which one.
    pub name: &'static str,
    /// Whether it works on this backend.
    pub on: bool,
    /// How it works, or why it doesn't and what would turn it on.
    pub why: String,
}

/// Whether a backend is faithful.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// Nothing differs.
    Pass,
    /// There is a finding.
    Fail,
    /// Nothing was found, but the answers could not be compared with the reference.
    #[default]
    Inconclusive,
}

/// A stage of making an answer, in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Stage {
    /// The prompt's ids, and where its images lie.
    #[default]
    Prompt,
    /// The images' embeddings, if the user has a dump of them.
    Vision,
    /// The logprobs of the first token, and of later ones where the backend lists them.
    FirstToken,
    /// The tokens of the whole answer.
    Answer,
    /// Repetition that the reference wouldn't have written.
    Loop,
    /// Ending the turn.
    Stop,
    /// Making tool calls and clean text of the tokens.
    Broken,
}

/// One difference between the backend and the reference.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// The stage that differs.
    pub kind: Stage,
    /// The name of the request that shows it best.
    pub request: String,
    /// How many of the requests show it.
    pub requests_affected: usize,
    /// The first token that differs, counted from 0 within the prompt or the answer.
    pub position: Option<usize>,
    /// What differs.
    pub summary: String,
    /// The likely cause.
    pub cause: String,
    /// The tokens side by side.
    pub tokens: Vec<SideBySide>,
    /// A shell command that shows it.
    pub reproduce: String,
}

/// One row of a comparison.
#[derive(Clone, Debug, Serialize)]
pub struct SideBySide {
    /// What the row is about: a position, or a token.
    pub at: String,
    /// What the reference has.
    pub reference: String,
    /// What the backend has.
    pub backend: String,
}

/// One request and its answer.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Checked {
    /// What findings call it.
    pub name: String,
    /// The canonical prompt.
    pub prompt: String,
    /// The answer's reasoning and content.
    pub answer: String,
    /// From 0 to 1, if the reference scored it.
    pub score: Option<f64>,
    /// The error in its first token's logprobs, in nats, if they were compared.
    pub first_token_error: Option<f64>,
    /// The answer's tokens, as the reference sees them.
    pub tokens: Vec<AnswerToken>,
}

/// One token of an answer.
#[derive(Clone, Debug, Serialize)]
pub struct AnswerToken {
    /// The characters that it completes.
    pub text: String,
    /// The token that the reference favours here.
    pub expected: String,
    /// How far below that one it lies, in nats.
    pub gap: f64,
    /// How far it lies below anything that the sampler could have chosen.
    pub shortfall: f64,
}
