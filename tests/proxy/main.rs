//! `plumbline serve` from the outside: the real binary between a client and stand-in servers.
//!
//! One test binary, because linking is slow. tests/real runs real servers.

#![cfg(test)]

#[path = "../tiny_model/mod.rs"]
mod tiny_model;

mod any_failure;
mod apis;
mod audio;
mod broken_backends;
mod credentials;
mod deferred_model;
mod drained;
mod edge;
mod enforcing;
mod field_failures;
mod loops;
mod moving;
mod operating;
mod relay;
mod reloading;
mod rollout;
mod seams;
mod streaming_upstream;
mod support;
mod telemetry;
mod verdicts;
