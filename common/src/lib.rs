//! What several crates must do in exactly the same way: read [`text`], check a [`key`], and show
//! [`progress`].
//!
//! It depends on no other crate of Plumbline's.

pub mod json;
pub mod key;
pub mod progress;
pub mod text;
