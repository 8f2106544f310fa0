//! Reading a file.

use std::path::{Path, PathBuf};

use plumbline_common::text;

use crate::{Config, Model, read};

/// Far above any configuration, key or chat template.
const MAX_FILE_BYTES: u64 = 4 << 20;

/// What is wrong with a configuration: each mistake at its line, and no secret.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub(crate) String);

impl Error {
    fn cannot_read(path: &Path, why: &text::Error) -> Self {
        Self(format!("cannot read {}: {why}", path.display()))
    }
}

impl Config {
    /// Reads a file, and the secrets that it names. Relative paths start at the file's folder.
    pub fn load(path: &Path) -> Result<Self, Error> {
        Self::parse(&read_file(path)?, path, false)
    }

    /// Reads `text` as the file at `path`. With `syntax_only`, no variable, other file or host name
    /// is looked up, so the result can be examined but not served.
    pub fn parse(text: &str, path: &Path, syntax_only: bool) -> Result<Self, Error> {
        if text.len() as u64 > MAX_FILE_BYTES {
            return Err(Error::cannot_read(
                path,
                &text::Error::TooLarge { max_bytes: MAX_FILE_BYTES },
            ));
        }
        read::read(text::trim_bom(text), path, syntax_only)
    }

    /// The secrets' files, the template, the profile and baselines. A change calls for a reload.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }
}

impl Model {
    /// The text of the operator's chat template, if one is named.
    pub fn template_text(&self) -> Result<Option<String>, Error> {
        self.template.as_deref().map(read_file).transpose()
    }
}

/// Reads the configuration, or a file that it names.
pub(crate) fn read_file(path: &Path) -> Result<String, Error> {
    text::read_text(path, MAX_FILE_BYTES).map_err(|why| Error::cannot_read(path, &why))
}
