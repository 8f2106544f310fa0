//! What the client gets when an answer is healthy, loops or breaks.

mod answer_corpus;
mod any_failure;
mod bad_rescues;
mod broken_answers;
mod broken_backends;
mod call_hold;
mod control_tokens;
mod healthy;
mod keep_alive;
mod large_answers;
mod loops;
mod nan_logits;
pub mod passthrough;
mod proof;
mod races;
mod retry_budget;
mod seams;
mod shutdown;
mod side_effects;
mod silent_backends;
mod slow_drift;
mod speech;
mod steering;
mod stored_responses;
mod stream_upstream;
mod transcripts;
mod wire_faults;
