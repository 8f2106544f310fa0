//! The reference model: checkpoints, families, scoring and its server.
//!
//! [`Reference::load`] reads a model's config, has its family describe the network over the mapped
//! checkpoint, and picks a device. A [`Reference`] then scores prompts directly, or [`serve`]s them.
//!
//! Nothing is guessed: an architecture, a config value or a tensor that isn't understood is refused
//! by name, because a judge that is quietly wrong would convict healthy backends.

mod checkpoint;
mod config;
mod error;
mod family;
mod generate;
mod memory;
mod pixels;
mod quantization;
mod reference;
mod rope;
mod rounding;
mod scoring;
mod server;
mod shards;
mod supervised;
mod vision;

pub use bytesize::ByteSize;
pub use error::{Error, Result};
pub use reference::{DeviceChoice, Downloads, Options, Reference};
pub use server::{BadKey, Key, ServerOptions, serve};
pub use supervised::follow_supervisor;
pub use vision::{Embeddings, write_embeddings};
