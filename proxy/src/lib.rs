//! The proxy put together: it relays every route, and guards those that generate.
//!
//! [`Proxy::bind`] opens the listeners and loads the model's tokenizer; [`Proxy::run`] serves.
//! Start reading at `stack`, which names the stages of a request's way.

mod admin;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod offline;
mod reload;
mod server;
mod stack;
mod state;
mod tasks;

pub use offline::{check, replay};
pub use plumbline_audit::check::Options as CheckOptions;
pub use plumbline_audit::{incidents, replay as replayed};
pub use plumbline_net::error::Error;
pub use plumbline_net::lifecycle::Stop;
pub use plumbline_protocol::saved;
pub use plumbline_request::span::Span;
pub use reload::Reloader;
pub use server::Proxy;
pub use stack::{Explanation, explain};
