//! Completions, responses and messages.
