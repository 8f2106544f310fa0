//! The proxy: it relays every route, and guards those that generate.
//!
//! [`Proxy::bind`] opens the listeners and loads the model's tokenizer; [`Proxy::run`] serves.
//! Start reading at `stack`, which names the stages of a request's way.

mod admin;
mod api;
mod audio;
mod backend;
mod body;
mod canonical;
mod chat;
mod check;
mod court;
mod deferred;
mod dialect;
mod exchange;
mod failover;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod headers;
mod incidents;
mod listener;
mod lock;
mod metrics;
mod queue;
mod reload;
mod rollout;
mod server;
mod shadow;
mod shared;
mod sse;
mod stack;
mod tls;
mod wakes;

pub use check::check;
pub use listener::Stop;
pub use reload::Reloader;
pub use server::Proxy;
pub use shared::Error;
pub use stack::explain;
