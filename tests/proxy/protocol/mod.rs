//! What differs between the text APIs.

mod chunks;
mod completions;
mod conversion;
mod errors;
mod lax_numbers;
mod responses_and_messages;
mod tool_calls;
mod unknown_fields;
