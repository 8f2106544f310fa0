//! The wire format of chat completions: requests, stream events and whole responses.

mod asked;
mod completion;
mod event;
mod request;
mod rewrite;
pub mod think;

pub use asked::Asked;
pub use completion::Completion;
pub use event::{CallDelta, Chunk, Delta, Event, Finish, Payload, ReasoningField, Silence, Usage};
pub use request::ChatRequest;
pub use rewrite::Envelope;

pub const PATH: &str = "/v1/chat/completions";
/// The `stop_reason` of an answer that the guard ended.
pub const LOOP_STOP_REASON: &str = "plumbline:loop";
