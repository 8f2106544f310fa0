//! Errors as one line of text.

/// Why the proxy, a reload or a check could not start.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

impl Error {
    pub fn from_cause(cause: impl std::error::Error) -> Self {
        Self(describe(&cause))
    }
}

/// An error and its causes.
pub fn describe(error: &dyn std::error::Error) -> String {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
