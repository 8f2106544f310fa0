//! A model's files: a local folder, or a Hugging Face repository behind the standard cache.

mod cache;
mod client;
mod download;
mod environment;
mod repo;

use std::fs;
use std::path::{Component, Path, PathBuf};

use plumbline_common::text;
use serde_json::Value;

use crate::Error;
use environment::Environment;
use repo::Repo;

/// The largest text file read into memory. Big vocabularies take about 35 MiB.
const MAX_TEXT_BYTES: u64 = 256 << 20;

/// A local folder, or a Hugging Face id backed by the standard cache. Files download on demand.
pub struct ModelFiles {
    name: String,
    location: Location,
}

enum Location {
    Folder(PathBuf),
    Hub(Box<Repo>),
}

impl ModelFiles {
    /// Opens a folder, or else the main branch of a Hugging Face model.
    pub fn open(source: &str) -> Result<Self, Error> {
        Self::open_at(source, None)
    }

    /// Opens a model at a branch, tag or commit, which a folder ignores.
    ///
    /// The revision is resolved once, so that all files come from one commit.
    pub fn open_at(source: &str, revision: Option<&str>) -> Result<Self, Error> {
        let no_model = |reason: String| Error::NoModel { model: source.to_owned(), reason };
        let path = Path::new(source);
        let location = if path.is_dir() {
            Location::Folder(path.to_owned())
        } else if path.exists() {
            return Err(no_model("it is a file; name the model's folder".into()));
        } else if is_repo_id(source) {
            let repo = Repo::open(Environment::read(), source, revision.unwrap_or("main"));
            Location::Hub(Box::new(repo.map_err(no_model)?))
        } else {
            return Err(no_model("no such folder, and not a Hugging Face id".into()));
        };
        Ok(Self { name: source.to_owned(), location })
    }

    /// The source as it was given.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The path of a file, downloaded if need be. `None` if the model has no such file.
    pub fn get(&self, file: &str) -> Result<Option<PathBuf>, Error> {
        check_name(file)?;
        match &self.location {
            Location::Folder(folder) => Ok(Some(folder.join(file)).filter(|path| path.is_file())),
            Location::Hub(repo) => repo.get(file),
        }
    }

    /// The size of a file in bytes, without downloading it.
    pub fn size(&self, file: &str) -> Result<Option<u64>, Error> {
        check_name(file)?;
        match &self.location {
            Location::Folder(folder) => Ok(file_size(&folder.join(file))),
            Location::Hub(repo) => repo.size(file),
        }
    }

    /// Whether a file can be had without a download.
    pub fn is_on_disk(&self, file: &str) -> bool {
        match &self.location {
            Location::Folder(folder) => folder.join(file).is_file(),
            Location::Hub(repo) => repo.is_cached(file),
        }
    }

    /// The folder that downloads go to, and the bytes that are free there.
    pub fn free_disk(&self) -> Option<(PathBuf, u64)> {
        let Location::Hub(repo) = &self.location else { return None };
        repo.folder().ancestors().find_map(|folder| {
            let disk = rustix::fs::statvfs(folder).ok()?;
            Some((folder.to_owned(), disk.f_bavail.saturating_mul(disk.f_frsize)))
        })
    }

    /// A JSON file, parsed. A byte order mark is allowed.
    pub fn json(&self, file: &str) -> Result<Option<Value>, Error> {
        let Some(text) = self.text(file)? else { return Ok(None) };
        serde_json::from_str(&text)
            .or_else(|error| serde_json::from_str(&null_non_finite(&text)).map_err(|_| error))
            .map_err(|error| self.bad_file(file, format!("not valid JSON: {error}")))
    }

    pub(crate) fn text(&self, file: &str) -> Result<Option<String>, Error> {
        self.get(file)?.map(|path| read(&path)).transpose()
    }

    pub(crate) fn bad_file(&self, file: &str, reason: impl ToString) -> Error {
        Error::bad_file(format!("{file} of {}", self.name), reason)
    }

    /// The error for a file that the model must have.
    pub(crate) fn missing(&self, file: &str) -> Error {
        match &self.location {
            Location::Hub(repo) if repo.is_offline() => {
                self.bad_file(file, "not in the cache, and Hugging Face is offline")
            }
            _ => self.bad_file(file, "no such file"),
        }
    }
}

/// Reads a model's file or a profile.
pub(crate) fn read(path: &Path) -> Result<String, Error> {
    let bad = |reason: &str| Error::bad_file(path.display(), reason);
    let text = text::read_text(path, MAX_TEXT_BYTES).map_err(|error| match error {
        text::Error::Io(cause) => Error::io(path)(cause),
        text::Error::TooLarge { .. } => bad(&format!("larger than {} MiB", MAX_TEXT_BYTES >> 20)),
        text::Error::NotUtf8 { .. } => bad("not UTF-8"),
    })?;
    if text.starts_with("version https://git-lfs") {
        return Err(bad("a Git LFS pointer, not the file itself; run `git lfs pull`"));
    }
    Ok(text)
}

/// Python writes `Infinity` and `NaN` into config files, which JSON does not allow.
fn null_non_finite(json: &str) -> String {
    let (mut out, mut rest) = (String::new(), json);
    let (mut in_string, mut escaped) = (false, false);
    while let Some(c) = rest.chars().next() {
        let word = ["-Infinity", "Infinity", "NaN"].iter().find_map(|w| rest.strip_prefix(w));
        if let Some(after) = word.filter(|_| !in_string) {
            out.push_str("null");
            rest = after;
            continue;
        }
        in_string ^= c == '"' && !escaped;
        escaped = c == '\\' && !escaped;
        out.push(c);
        rest = &rest[c.len_utf8()..];
    }
    out
}

fn file_size(path: &Path) -> Option<u64> {
    fs::metadata(path).ok().filter(|metadata| metadata.is_file()).map(|metadata| metadata.len())
}

fn is_repo_id(source: &str) -> bool {
    let is_name = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    source.split('/').count() <= 2 && source.split('/').all(is_name)
}

fn stays_inside(name: &str) -> bool {
    !name.is_empty() && Path::new(name).components().all(|c| matches!(c, Component::Normal(_)))
}

/// File names also come from a model's own index, and must not lead out of its folder.
fn check_name(file: &str) -> Result<(), Error> {
    if stays_inside(file) {
        Ok(())
    } else {
        Err(Error::bad_file(file, "not a file name inside the model's folder"))
    }
}
