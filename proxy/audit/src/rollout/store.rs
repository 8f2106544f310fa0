//! `rollout.json` in the state folder: how far the latest canary got.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::time::SystemTime;

use plumbline_common::text::read_text;
use plumbline_fleet::backend::Backend;
use plumbline_fleet::phase::Phase;
use serde::{Deserialize, Serialize};

pub const FILE_NAME: &str = "rollout.json";
const FORMAT_VERSION: u64 = 1;
const MAX_BYTES: u64 = 1 << 20;

/// A canary that differs in any of these is a new one.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub name: String,
    url: String,
    pub revision: Option<String>,
}

impl Identity {
    pub fn of(canary: &Backend) -> Self {
        let (url, revision) = (canary.config.url.to_string(), canary.config.revision.clone());
        Self { name: canary.name().to_owned(), url, revision }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Progress {
    version: u64,
    pub canary: Identity,
    pub state: Phase,
    /// Counted from 1.
    pub step: usize,
    /// Why it was promoted or rolled back.
    pub reason: Option<String>,
    /// When the state or the step last changed.
    pub since: String,
}

impl Progress {
    pub fn new(canary: Identity) -> Self {
        let version = FORMAT_VERSION;
        Self { version, canary, state: Phase::Running, step: 1, reason: None, since: now() }
    }
}

pub fn now() -> String {
    humantime::format_rfc3339_seconds(SystemTime::now()).to_string()
}

/// `None` if there is no such file.
pub fn read(path: &Path) -> io::Result<Option<Progress>> {
    let text = match read_text(path, MAX_BYTES).map_err(io::Error::from) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(None);
        }
        text => text?,
    };
    let json: serde_json::Value = serde_json::from_str(&text)?;
    match json["version"].as_u64() {
        Some(version) if version != FORMAT_VERSION => Err(io::Error::other(format!(
            "it has format {version}, and this Plumbline knows format {FORMAT_VERSION}"
        ))),
        _ => Ok(Some(serde_json::from_value(json)?)),
    }
}

/// Leaves the old file or the new one, whatever fails. One that can't be read is kept beside it.
pub fn write(path: &Path, progress: &Progress) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let unfinished = path.with_extension("tmp");
    let mut file = File::create(&unfinished)?;
    file.write_all(&serde_json::to_vec_pretty(progress)?)?;
    file.sync_all()?;
    if read(path).is_err() {
        fs::rename(path, path.with_extension(format!("unread-{:08x}.json", fastrand::u32(..))))?;
    }
    fs::rename(unfinished, path)?;
    File::open(folder)?.sync_all()
}
