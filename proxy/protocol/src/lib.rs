//! What travels between a client and an inference server. It does no I/O, and sees no backend.
//!
//! An [`api::Api`] reads a request into the same few facts. Its [`format::Format`] turns events
//! into the same [`event::Delta`]s and, after a rescue, back into events. [`routes`] lists them.

#![expect(missing_docs, reason = "only the proxy's own crates use it")]

pub mod aliases;
pub mod api;
mod blocks;
mod bulk;
pub mod chat;
mod chat_equivalent;
mod chunks;
pub mod completions;
pub mod control_tokens;
pub mod conversation;
pub mod defect;
pub mod depth;
pub mod dialect;
pub mod event;
pub mod extras;
pub mod facts;
mod form;
pub mod format;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
pub mod json;
pub mod lax;
mod messages;
mod meter;
pub mod prompt_text;
mod queue;
pub mod request;
pub mod responses;
pub mod routes;
pub mod saved;
pub mod speech;
pub mod sse;
pub mod think;
pub mod transcript;
