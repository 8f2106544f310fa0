//! Mock servers, strict clients and small models for Plumbline's tests.
//!
//! ```ignore
//! let a = scripted_backend(Script::of(STORY).fails_after(5, Fault::Cut));
//! let b = MockBackend::new(Llamacpp).start();
//! let proxy = Proxy::in_front_of(&[&a, &b], "guard.nudge = false");
//! assert_eq!(proxy.ask(MESSAGES, json!({"stream": true})).content(), STORY);
//! proxy.expect_metric("failovers_total", &["from=a", "to=b"], 1);
//! ```
//!
//! It shares no code with Plumbline, so it can be an oracle, and any crate's tests can use it. Only
//! [`plumbline`], [`Proxy`] and [`Reference`] need the binary.
//!
//! Servers run on threads of their own, and clients block. An async test that calls a client or
//! [`wait_until`] needs `#[tokio::test(flavor = "multi_thread")]`.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]
#![allow(missing_docs, reason = "a helper is documented where its name isn't enough")]

mod answer;
pub mod audio;
mod backend;
mod browser;
mod canned;
mod client;
mod echo;
pub mod hub;
mod interceptor;
mod model;
mod process;
mod requests;
mod runtime;
mod server;
mod texts;
mod tls;
mod wait;

pub use answer::{Answer, ChatAnswer, ChatChoice};
pub use backend::Dialect::{self, Edgellm, Llamacpp, Sglang, Trtllm, Vllm};
pub use backend::presets::*;
pub use backend::{
    Call, Fault, Framing, Health, MockBackend, Penalties, Release, RunningBackend, Script,
};
pub use browser::dom_in_browser;
pub use canned::{Canned, EVENT_STREAM, JSON, Then};
pub use client::{Connection, Http, OpenReply, RawConnection, Reply, address, send, try_send};
pub use echo::{EchoBackend, FLOOD_EVENT_BYTES};
pub use interceptor::Interceptor;
pub use model::chatml::{IMAGE, Model, png, qwen_tokenizer};
pub use model::tiny as tiny_model;
pub use process::config::*;
pub use process::reference::*;
pub use process::{Launch, Metrics, Process, Proxy, plumbline};
pub use requests::*;
pub use server::{Port, Request, ResponseWriter};
pub use texts::*;
pub use tls::{CertificateAuthority, Identity};
pub use wait::{TIMEOUT, wait_for, wait_until};
