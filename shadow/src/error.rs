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
    /// The same, in a file that holds only the settings of quantization.
    #[error("{0}: {1}")]
    Quantization(&'static str, String),
    /// The config or the weights are missing, or the weights are damaged or not what it describes.
    #[error("{0}")]
    Checkpoint(String),
    /// The weights are larger than memory, and such a download was not allowed.
    #[error(
        "{model} has {size} of weights, more than the {free} of memory that {holder} has free, and \
         a download of that size is not started unasked: fetch them first, as with `hf download {model}`"
    )]
    NotOnDisk {
        /// The model as the user named it.
        model: String,
        /// Of all its weights.
        size: ByteSize,
        /// The machine or the cgroup, whichever has less.
        holder: &'static str,
        /// What it has left.
        free: ByteSize,
    },
    /// The weights would not fit on the disk.
    #[error("{model} needs {needed} more on disk, but {} has {free} free", .folder.display())]
    DiskFull {
        /// The model as the user named it.
        model: String,
        /// What is still to be downloaded.
        needed: ByteSize,
        /// The cache.
        folder: PathBuf,
        /// What its file system has left.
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

impl Error {
    /// Whether the model is one that the reference does not implement, so that waiting won't help.
    pub fn is_unsupported(&self) -> bool {
        matches!(self, Self::Config(_) | Self::Quantization(..))
    }
}
