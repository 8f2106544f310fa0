//! What differs between the text APIs.

mod agents;
mod chunks;
mod coding_agents;
mod completions;
mod conversion;
mod errors;
mod lax_numbers;
mod responses_and_messages;
mod tool_calls;
mod unknown_fields;
