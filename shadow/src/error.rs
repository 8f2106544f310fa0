//! Why a model didn't load, or a prompt has no scores.

use std::io;
use std::path::PathBuf;

use bytesize::ByteSize;

/// The result of loading or running the reference.
pub type Result<T> = std::result::Result<T, Error>;

/// Each message is complete: no variant has a `source`.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model's files could not be had, or a request has no canonical prompt.
    #[error(transparent)]
    Canonicalizer(#[from] plumbline_canonicalizer::Error),
    /// The config is malformed, or asks for something that isn't implemented.
    #[error("config.json: {0}")]
    Config(String),
    /// The weights are missing, damaged, or not what the config describes.
    #[error("{0}")]
    Checkpoint(String),
    /// The model is larger than the memory at hand.
    #[error("{model} does not fit: it needs {needed} of memory, and {holder} has {free} free")]
    DoesNotFit {
        /// The model as the user named it.
        model: String,
        /// The weights, and a little room to work in.
        needed: ByteSize,
        /// The machine or the cgroup, whichever has less.
        holder: &'static str,
        /// What it has left.
        free: ByteSize,
    },
    /// The request can never be served.
    #[error("{0}")]
    Request(String),
    /// The model's own output is broken.
    #[error("the reference computed NaN or infinite logits; its checkpoint may be damaged")]
    NotFinite,
    /// A GPU was asked for, and there is none to use.
    #[error("cannot use CUDA: {0}")]
    NoGpu(plumbline_kernels::Error),
    /// The device refused or failed.
    #[error(transparent)]
    Device(#[from] plumbline_kernels::Error),
    /// A file of results could not be written.
    #[error("cannot write {}: {}", .0.display(), .1)]
    Write(PathBuf, String),
    /// The server could not go on.
    #[error("cannot serve: {0}")]
    Server(io::Error),
}
