//! `plumbline serve` from the outside: the real binary between a client and stand-in servers.
//!
//! One test binary, because linking is slow. tests/real runs real servers.

#![cfg(test)]

#[path = "../tiny_model/mod.rs"]
mod tiny_model;

mod relay;
mod support;
mod verdicts;
