//! The backends: how each is reached, how it is doing, what it can do, and which one is next.
//!
//! It holds no request, and no evidence against a backend.

#![expect(missing_docs, reason = "only the proxy's own crates use it")]

pub mod backend;
pub mod generation;
pub mod health;
pub mod model;
pub mod orders;
pub mod phase;
pub mod probe;
pub mod profile;
pub mod prompt_match;
pub mod protection;
pub mod ranking;
pub mod state_file;
pub mod tokenize;
