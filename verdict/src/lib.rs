//! The scoring protocol, and the statistics that compare a backend with the reference.
//!
//! One request gives a [`Divergence`] at its first token and [`AnswerEvidence`] over the rest,
//! each with a score from 0 to 1 under the model's [`Noise`]. A [`Detector`] adds up one backend's scores.
//! [`canary`] compares a new backend with the others.
//!
//! Nothing here does I/O: `proxy` and `shadow` both use these types and meet nowhere else.

mod answer;
pub mod canary;
mod detector;
mod first_token;
mod likelihood;
mod noise;
pub mod paired;
pub mod protocol;
pub mod report;
mod retokenized;
mod sampler;

pub use answer::{AnswerEvidence, TokenCertainty, TokenEvidence};
pub use detector::{Detector, Observation};
pub use first_token::{Candidate, Divergence};
pub use noise::{ErrorCounts, Noise, excess_score, position_error, typical_error};
pub use retokenized::{Vocabulary, certainties};
pub use sampler::{PenaltyScope, Sampler};
