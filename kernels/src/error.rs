//! What can go wrong on a device, sorted by what the caller should do about it.

/// The result of a call to a device.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a device could not do what was asked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The network or the batch is malformed or too large. Trying again cannot help.
    #[error("{0}")]
    Invalid(String),
    /// The request is well formed, but this device doesn't implement it.
    #[error("not supported: {0}")]
    Unsupported(String),
    /// This machine has no such device, or lacks a library that it needs.
    #[error("{0}")]
    Unavailable(String),
    /// Memory ran out. The same call may succeed later.
    #[error("out of memory: {0}")]
    OutOfMemory(String),
    /// The caller no longer wanted the batch.
    #[error("the batch was cancelled")]
    Cancelled,
    /// The device failed. CUDA recovers from that only in a new process.
    #[error("the device failed: {0}")]
    Lost(String),
}
