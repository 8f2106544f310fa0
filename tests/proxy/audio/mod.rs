//! Transcripts and speech.

mod speech;
pub mod studio;
mod transcripts;
