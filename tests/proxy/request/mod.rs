//! What a backend is sent: the prompt, the fields and the headers.

mod canonical_prompts;
mod credentials;
mod deferred_model;
mod makers_formats;
mod reordered_images;
mod spans;
mod take_back;
mod traces;
mod translation;
mod wrong_template;
