//! What several crates must do in exactly the same way: read [`text`], and check a [`key`].
//!
//! It depends on no other crate of Plumbline's.

pub mod key;
pub mod text;
