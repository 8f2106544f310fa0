//! One guarded request: what each backend is sent for it, and what comes back.
//!
//! An [`exchange::Exchange`] holds the request, its plan and its canonical prompt. An
//! [`upstream::Upstream`] reads one response, and is the only place where a status, an event or a
//! silence becomes a [`fault::Fault`]. An [`observer::Observer`] hears how the answer went.

#![expect(missing_docs, reason = "only the proxy's own crates use it")]

pub mod exchange;
pub mod fault;
pub mod observer;
pub mod process;
pub mod span;
pub mod upstream;
