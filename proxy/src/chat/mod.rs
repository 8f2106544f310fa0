//! The chat request. Every server takes one, so probes and most rescues are put in its words.

mod request;
pub mod think;

pub use request::ChatRequest;

pub const PATH: &str = "/v1/chat/completions";
