//! Transcripts and speech.
