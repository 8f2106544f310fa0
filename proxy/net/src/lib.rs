//! Sockets, TLS and HTTP, toward clients and toward servers. It knows no LLM API.

#![expect(missing_docs, reason = "only the proxy's own crates use it")]

pub mod body;
pub mod client;
pub mod error;
pub mod flag;
pub mod headers;
pub mod idle_timeout;
pub mod lifecycle;
pub mod listener;
pub mod memory;
pub mod offload;
pub mod pacing;
pub mod tls;
mod wake_filter;
