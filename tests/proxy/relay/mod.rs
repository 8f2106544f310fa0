//! What the client gets when an answer is healthy, loops or breaks.

mod any_failure;
mod bad_rescues;
mod broken_backends;
mod control_tokens;
mod healthy;
mod large_answers;
mod loops;
mod nan_logits;
pub mod passthrough;
mod retry_budget;
mod seams;
mod shutdown;
mod side_effects;
mod silent_backends;
mod slow_drift;
mod speech;
mod stored_responses;
mod stream_upstream;
mod transcripts;
mod wire_faults;
