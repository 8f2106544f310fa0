//! A versioned JSON file in the state folder.
//!
//! It is written on a task of its own, so that no disk can hold up a decision.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use plumbline_common::text::read_text;
use plumbline_config::Config;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

const MAX_BYTES: u64 = 1 << 20;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// How long the report of a decision waits for it to reach the disk.
const WRITE_TIMEOUT: Duration = Duration::from_secs(2);

/// What one file holds, beside its `version`.
pub trait Contents: Clone + Serialize + DeserializeOwned + Send + Sync + 'static {
    const FILE_NAME: &str;
    const FORMAT_VERSION: u64;
    /// What the log calls it.
    const SUBJECT: &str;
}

pub struct StateFile<T> {
    /// `None` without a `state_dir`.
    path: Option<PathBuf>,
    /// The latest contents, and their number.
    wanted: watch::Sender<(u64, Option<T>)>,
    /// The number last tried, and why it could not be written.
    tried: watch::Sender<(u64, Option<String>)>,
}

impl<T: Contents> StateFile<T> {
    pub fn new(config: &Config) -> Self {
        Self {
            path: config.state_dir.as_ref().map(|folder| folder.join(T::FILE_NAME)),
            wanted: watch::Sender::new((0, None)),
            tried: watch::Sender::new((0, None)),
        }
    }

    pub fn has_folder(&self) -> bool {
        self.path.is_some()
    }

    pub fn keep(&self, contents: &T) {
        self.wanted.send_modify(|wanted| *wanted = (wanted.0 + 1, Some(contents.clone())));
    }

    /// What was last kept, by this process or by an earlier one.
    pub fn recall(&self) -> Result<Option<T>, String> {
        let kept = self.wanted.borrow().1.clone();
        match &self.path {
            Some(path) if kept.is_none() => {
                read(path).map_err(|error| format!("{} can't be read: {error}", path.display()))
            }
            _ => Ok(kept),
        }
    }

    /// Whether a restart would find all that was kept.
    pub fn is_saved(&self) -> bool {
        let latest = self.wanted.borrow().0;
        self.has_folder() && *self.tried.borrow() == (latest, None)
    }

    /// Why the latest write failed, if it did.
    pub fn write_error(&self) -> Option<String> {
        self.tried.borrow().1.clone()
    }

    /// Waits, but not for long, until all that was kept has been written or has failed to be.
    pub async fn flush(&self) {
        let (latest, mut tried) = (self.wanted.borrow().0, self.tried.subscribe());
        if self.has_folder() {
            let caught_up = tried.wait_for(|&(number, _)| number >= latest);
            let _ = tokio::time::timeout(WRITE_TIMEOUT, caught_up).await;
        }
    }

    /// Writes what is kept, for ever.
    pub async fn run(&self) {
        let Some(path) = &self.path else { return };
        let mut wanted = self.wanted.subscribe();
        loop {
            let (number, contents) = wanted.borrow_and_update().clone();
            if let Some(contents) = contents.filter(|_| *self.tried.borrow() != (number, None)) {
                let target = path.clone();
                let writing = tokio::task::spawn_blocking(move || write(&target, &contents));
                let error = writing.await.unwrap_or_else(|error| Err(error.into())).err();
                let error = error.map(|it| format!("{} can't be written: {it}", path.display()));
                let (_, earlier) = self.tried.send_replace((number, error.clone()));
                if let (Some(error), None) = (error, earlier) {
                    let subject = T::SUBJECT;
                    tracing::warn!(
                        error,
                        "cannot save {subject}, so a restart would undo a change"
                    );
                }
            }
            let _ = tokio::time::timeout(RETRY_INTERVAL, wanted.changed()).await;
        }
    }
}

/// `None` if there is no such file.
fn read<T: Contents>(path: &Path) -> io::Result<Option<T>> {
    let text = match read_text(path, MAX_BYTES).map_err(io::Error::from) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(None);
        }
        text => text?,
    };
    let (json, known): (serde_json::Value, _) = (serde_json::from_str(&text)?, T::FORMAT_VERSION);
    match json["version"].as_u64() {
        Some(version) if version == known => Ok(Some(serde_json::from_value(json)?)),
        Some(version) => Err(io::Error::other(format!(
            "it has format {version}, and this Plumbline knows format {known}"
        ))),
        None => Err(io::Error::other("it has no `version`")),
    }
}

/// Leaves the old file or the new one, whatever fails. One that can't be read is kept beside it.
fn write<T: Contents>(path: &Path, contents: &T) -> io::Result<()> {
    #[derive(Serialize)]
    struct Versioned<'a, T> {
        version: u64,
        #[serde(flatten)]
        contents: &'a T,
    }

    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let unfinished = path.with_extension("tmp");
    let mut file = File::create(&unfinished)?;
    let versioned = Versioned { version: T::FORMAT_VERSION, contents };
    file.write_all(&serde_json::to_vec_pretty(&versioned)?)?;
    file.sync_all()?;
    if read::<T>(path).is_err() {
        let aside = path.with_extension(format!("unread-{:08x}.json", fastrand::u32(..)));
        fs::rename(path, &aside)?;
        tracing::warn!(file = %aside.display(), "a state file that can't be read is kept aside");
    }
    fs::rename(unfinished, path)?;
    File::open(folder)?.sync_all()
}
