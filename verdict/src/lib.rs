//! The scoring protocol, and the statistics that compare a backend with the reference.
//!
//! One request gives a [`Divergence`] at its first token and [`AnswerEvidence`] over the rest,
//! each with a score from 0 to 1. A [`Detector`] adds up one backend's scores.
//! [`canary`] compares a new backend with the others.
//!
//! Nothing here does I/O: `proxy` and `shadow` both use these types and meet nowhere else.

mod answer;
pub mod canary;
mod detector;
mod first_token;
pub mod protocol;
pub mod report;
mod retokenized;
mod sampler;
mod tolerance;

pub use answer::{AnswerEvidence, TokenCertainty, TokenEvidence};
pub use detector::Detector;
pub use first_token::{Candidate, Divergence};
pub use retokenized::{Vocabulary, certainties};
pub use sampler::{PenaltyScope, Sampler};
pub use tolerance::Tolerance;
