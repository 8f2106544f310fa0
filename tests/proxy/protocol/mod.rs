//! What differs between the text APIs.

mod completions;
mod conversion;
mod errors;
mod responses_and_messages;
