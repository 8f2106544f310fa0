//! Reading a file.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::{Config, Model, read};

/// Far above any configuration, key or chat template.
const MAX_FILE_BYTES: u64 = 4 << 20;
const TOO_LARGE: &str = "it is larger than 4 MiB";

/// What is wrong with a configuration: each mistake at its line, and no secret.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub(crate) String);

impl Config {
    /// Reads a file, and the secrets that it names. Relative paths start at the file's folder.
    pub fn load(path: &Path) -> Result<Self, Error> {
        Self::parse(&read_text(path)?, path, false)
    }

    /// Reads `text` as the file at `path`. With `syntax_only`, no variable, other file or host name
    /// is looked up, so the result can be examined but not served.
    pub fn parse(text: &str, path: &Path, syntax_only: bool) -> Result<Self, Error> {
        if text.len() as u64 > MAX_FILE_BYTES {
            return Err(Error(format!("cannot read {}: {TOO_LARGE}", path.display())));
        }
        read::read(text.trim_start_matches('\u{feff}'), path, syntax_only)
    }

    /// The secrets' files, the template and the profile. A change in one calls for a reload.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }
}

impl Model {
    /// The text of the operator's chat template, if one is named.
    pub fn template_text(&self) -> Result<Option<String>, Error> {
        self.template.as_deref().map(read_text).transpose()
    }
}

/// Reads UTF-8 text without its byte order mark.
pub(crate) fn read_text(path: &Path) -> Result<String, Error> {
    let fail = |why: &str| Error(format!("cannot read {}: {why}", path.display()));
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| fail(&error.to_string()))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(fail(TOO_LARGE));
    }
    let text = String::from_utf8(bytes).map_err(|_| fail("it is not saved as UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
