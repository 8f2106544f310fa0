//! A versioned JSON file in the state folder, which replicas share.
//!
//! Each replica keeps its own state in memory, so that no disk can hold up a decision. A task of its
//! own merges that into the file, under a lock, and takes in what the others have put there.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use plumbline_common::text::read_text;
use plumbline_config::Config;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

const MAX_BYTES: u64 = 1 << 20;
const SYNC_INTERVAL: Duration = Duration::from_millis(500);
/// How long the report of a decision waits for it to reach the disk.
const WRITE_TIMEOUT: Duration = Duration::from_secs(2);
/// How long one attempt waits for another replica's lock.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);

/// What one file holds, beside its `version`.
pub trait Contents: Clone + PartialEq + Serialize + DeserializeOwned + Send + 'static {
    const FILE_NAME: &str;
    const FORMAT_VERSION: u64;
    /// What the log calls it.
    const SUBJECT: &str;
}

/// One replica's state at one moment.
pub trait Snapshot: Send + 'static {
    type Contents: Contents;

    /// What the file should hold, given what it does. `None` stands for no file.
    fn merge(&self, file: Option<Self::Contents>) -> Option<Self::Contents>;
}

pub struct StateFile {
    /// `None` without a `state_dir`.
    path: Option<PathBuf>,
    /// The number of this replica's latest change.
    changed: watch::Sender<u64>,
    /// The number last tried, and why it could not be written.
    tried: watch::Sender<(u64, Option<String>)>,
}

/// What came of one merge.
pub struct Synced<S: Snapshot> {
    pub snapshot: S,
    pub merged: Option<S::Contents>,
    /// Whether the file holds that.
    pub is_saved: bool,
}

impl StateFile {
    pub fn new<T: Contents>(config: &Config) -> Self {
        Self {
            path: config.state_dir.as_ref().map(|folder| folder.join(T::FILE_NAME)),
            changed: watch::Sender::new(0),
            tried: watch::Sender::new((0, None)),
        }
    }

    pub fn has_folder(&self) -> bool {
        self.path.is_some()
    }

    /// Has the state merged into the file at once.
    pub fn note_change(&self) {
        self.changed.send_modify(|number| *number += 1);
    }

    pub fn recall<T: Contents>(&self) -> Result<Option<T>, String> {
        let Some(path) = &self.path else { return Ok(None) };
        read(path).map_err(|error| format!("{} can't be read: {error}", path.display()))
    }

    /// Whether a restart would find every change.
    pub fn is_saved(&self) -> bool {
        let latest = *self.changed.borrow();
        self.has_folder() && *self.tried.borrow() == (latest, None)
    }

    /// Why the latest write failed, if it did.
    pub fn write_error(&self) -> Option<String> {
        self.tried.borrow().1.clone()
    }

    /// Waits, but not for long, until every change has been written or has failed to be.
    pub async fn flush(&self) {
        let (latest, mut tried) = (*self.changed.borrow(), self.tried.subscribe());
        if self.has_folder() {
            let caught_up = tried.wait_for(|&(number, _)| number >= latest);
            let _ = tokio::time::timeout(WRITE_TIMEOUT, caught_up).await;
        }
    }

    /// Keeps the file and this replica in step, for ever. While `snapshot` gives none, the file is
    /// left alone.
    pub async fn run<S: Snapshot>(
        &self,
        snapshot: impl Fn() -> Option<S>,
        take_in: impl Fn(Synced<S>),
    ) {
        let Some(path) = &self.path else { return };
        let mut changed = self.changed.subscribe();
        loop {
            let (number, mut error) = (*changed.borrow_and_update(), None);
            if let Some(snapshot) = snapshot() {
                let (target, has_news) = (path.clone(), *self.tried.borrow() != (number, None));
                let syncing = move || (sync(&target, &snapshot, has_news), snapshot);
                let Ok(((merged, written), snapshot)) = tokio::task::spawn_blocking(syncing).await
                else {
                    return;
                };
                error =
                    written.err().map(|it| format!("{} can't be written: {it}", path.display()));
                take_in(Synced { snapshot, merged, is_saved: error.is_none() });
            }
            if let (Some(error), (_, None)) =
                (&error, self.tried.send_replace((number, error.clone())))
            {
                let subject = S::Contents::SUBJECT;
                tracing::warn!(error, "cannot save {subject}, so a restart would undo a change");
            }
            let _ = tokio::time::timeout(SYNC_INTERVAL, changed.changed()).await;
        }
    }
}

/// Most rounds only read. A file that can't be read is replaced only for the sake of news.
fn sync<S: Snapshot>(
    path: &Path,
    snapshot: &S,
    has_news: bool,
) -> (Option<S::Contents>, io::Result<()>) {
    let merged = match read(path) {
        Ok(held) if snapshot.merge(held.clone()) == held => return (held, Ok(())),
        Err(_) if !has_news => return (None, Ok(())),
        held => snapshot.merge(held.ok().flatten()),
    };
    let _lock = match lock(path) {
        Ok(lock) => lock,
        Err(error) => return (merged, Err(error)),
    };
    let merged = snapshot.merge(read(path).ok().flatten());
    let written = merged.as_ref().map_or(Ok(()), |merged| write(path, merged));
    (merged, written)
}

/// The system lets go of it if this process dies.
fn lock(path: &Path) -> io::Result<File> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let file = File::options().create(true).append(true).open(path.with_extension("lock"))?;
    let start = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(_) if start.elapsed() > LOCK_TIMEOUT => {
                return Err(io::Error::other("another proxy holds its lock"));
            }
            Err(_) => std::thread::sleep(Duration::from_millis(5)),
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
