//! Everything that can go wrong, from a download to a refused request.

use std::io;
use std::path::PathBuf;

use crate::FormatName;

/// Why a model could not be loaded, or a request has no canonical prompt.
///
/// Each message is complete: no variant has a `source`.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no such folder or Hugging Face model, or it may not be read.
    #[error("cannot open model {model}: {reason}")]
    NoModel {
        /// The model as the user named it.
        model: String,
        /// What was tried, and what to do about it.
        reason: String,
    },
    /// A file of a Hugging Face model could not be fetched.
    #[error("cannot download {url}: {reason}")]
    Download {
        /// The file's address, before any redirect.
        url: String,
        /// The last failure.
        reason: String,
    },
    /// A local file could not be read or written.
    #[error("cannot access {}: {cause}", path.display())]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// A model's file or a profile is missing, or does not hold what it should.
    #[error("{file}: {reason}")]
    BadFile {
        /// The file's name or path.
        file: String,
        /// What is wrong with it.
        reason: String,
    },
    /// The model has neither a chat template nor a profile.
    #[error("model {0} has no chat template; give it a template or a profile")]
    NoTemplate(String),
    /// The model's prompts are made by code whose rules are not known here.
    #[error("the prompt format of {model} is not known: {reason}")]
    UnknownFormat {
        /// The model as the user named it.
        model: String,
        /// What makes its prompts.
        reason: String,
    },
    /// The maker's format has no place for something in the request.
    #[error("{format} format: {reason}")]
    Format {
        /// The format.
        format: FormatName,
        /// What it has no place for.
        reason: String,
    },
    /// The request is malformed, or asks for something that has no canonical form.
    #[error("bad request: {0}")]
    Request(String),
    /// The template does not parse, refused the request, or ran into a limit.
    /// A template's own message may quote the request.
    #[error("chat template: {0}")]
    Template(String),
    /// An image is unreadable, or the model's processor would refuse it.
    #[error("bad image: {0}")]
    Image(String),
    /// The tokenizer failed on a text or on ids.
    #[error("tokenizer: {0}")]
    Tokenizer(String),
}

impl Error {
    pub(crate) fn io(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { path: path.into(), cause }
    }

    pub(crate) fn bad_file(file: impl ToString, reason: impl ToString) -> Self {
        Self::BadFile { file: file.to_string(), reason: reason.to_string() }
    }
}
