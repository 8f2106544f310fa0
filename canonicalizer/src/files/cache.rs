//! One repository's place in the Hugging Face cache, laid out and locked as Python does it.
//!
//! ```text
//! models--OWNER--NAME/refs/BRANCH              the commit that a branch pointed to
//!                     blobs/ETAG               contents (ETAG.*.incomplete while downloading)
//!                     snapshots/COMMIT/FILE    a link to a blob
//!                     .no_exist/COMMIT/FILE    the commit has no such file
//!                     .plumbline/BRANCH        the commit that Plumbline last resolved a branch to
//! .locks/models--OWNER--NAME/ETAG.lock
//! ```

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::download::{Download, Integrity};
use crate::Error;

const OWN_REFS: &str = ".plumbline";
/// A download whose hash is wrong is made again, from its first byte.
const DOWNLOADS: usize = 3;

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The commit that `revision` stood for when it was last resolved. The engine's comes first, if
    /// there is an engine, which has the weights.
    pub fn commit(&self, revision: &str) -> Option<String> {
        let is_cached = |commit: &String| is_commit(commit) && self.snapshot(commit, "").is_dir();
        if is_commit(revision) {
            return Some(revision.to_owned()).filter(is_cached);
        }
        let [shared, own] = ["refs", OWN_REFS].map(|folder| {
            let text = fs::read_to_string(self.folder.join(folder).join(revision)).ok()?;
            Some(text.trim().to_owned()).filter(is_cached)
        });
        let has_weights = |commit: &String| {
            let mut files = self.snapshot(commit, "").read_dir().into_iter().flatten().flatten();
            files.any(|it| {
                it.path().extension().is_some_and(|it| it == "safetensors" || it == "bin")
            })
        };
        shared.clone().filter(has_weights).or(own).or(shared)
    }

    /// Best effort: a read-only cache still serves what it holds.
    ///
    /// A shared ref is never moved, since an offline engine would then look for its weights in a
    /// snapshot that has only our few files.
    pub fn remember_commit(&self, revision: &str, commit: &str) {
        if revision == commit {
            return;
        }
        let [shared, own] =
            ["refs", OWN_REFS].map(|folder| self.folder.join(folder).join(revision));
        if fs::read_to_string(&own).ok().as_deref() != Some(commit) {
            let _ = write_whole(&own, commit);
        }
        // Linking fails if it exists, and shows no reader half a file.
        if !shared.exists() && create_parent(&shared).is_ok() {
            let temporary = temporary_name(&own);
            let _ = fs::write(&temporary, commit).and_then(|()| fs::hard_link(&temporary, shared));
            let _ = fs::remove_file(temporary);
        }
    }

    pub fn snapshot(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(file)
    }

    pub fn is_absent(&self, commit: &str, file: &str) -> bool {
        self.absence(commit, file).is_file()
    }

    /// Best effort, like [`Self::remember_commit`].
    pub fn remember_absent(&self, commit: &str, file: &str) {
        let _ = write_whole(&self.absence(commit, file), "");
    }

    fn absence(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }

    /// Puts a file into a snapshot. Unless its blob is there already, `complete` has to finish
    /// the partial download that it is given.
    pub fn store(
        &self,
        commit: &str,
        file: &str,
        etag: &str,
        complete: impl Fn(&mut File) -> Result<(), Error>,
    ) -> Result<PathBuf, Error> {
        let _lock = self.lock(file, etag)?;
        let blob = self.folder.join("blobs").join(etag);
        let link = self.snapshot(commit, file);
        if link.is_file() {
            return Ok(link);
        }
        if !blob.is_file() {
            fetch(&blob, file, etag, complete)?;
        }
        let up = "../".repeat(Path::new(file).components().count() + 1);
        create_parent(&link)
            .and_then(|()| {
                // By renaming, since another process's link, or one whose blob is gone, may be there.
                let temporary = temporary_name(&link);
                symlink(&format!("{up}blobs/{etag}"), &temporary)
                    .or_else(|_| fs::copy(&blob, &temporary).map(drop))
                    .and_then(|()| fs::rename(&temporary, &link))
            })
            .map_err(Error::io(&link))?;
        Ok(link)
    }

    fn lock(&self, file: &str, etag: &str) -> Result<File, Error> {
        let path = self.locks.join(format!("{etag}.lock"));
        let lock = open_to_append(&path)?;
        // Some network file systems have no locks, which is no reason to refuse a download.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            tracing::info!("waiting for another download of {file}");
            lock.lock().map_err(Error::io(path))?;
        }
        Ok(lock)
    }
}

fn fetch(
    blob: &Path,
    file: &str,
    etag: &str,
    complete: impl Fn(&mut File) -> Result<(), Error>,
) -> Result<(), Error> {
    let mut before = Integrity::Corrupt;
    for number in 0..DOWNLOADS {
        let mut download = Download::begin(blob, number == 0).map_err(Error::io(blob))?;
        complete(&mut download.file)?;
        let integrity = download.integrity(etag).map_err(Error::io(&download.path))?;
        let is_confirmed = integrity != Integrity::Corrupt && integrity == before;
        if integrity == Integrity::Sound || is_confirmed {
            return download.keep_as(blob).map_err(Error::io(blob));
        }
        let _ = fs::remove_file(download.path);
        before = integrity;
    }
    Err(Error::bad_file(file, "each download had another hash than the Hub gives for it"))
}

pub fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn open_to_append(path: &Path) -> Result<File, Error> {
    create_parent(path)
        .and_then(|()| File::options().create(true).append(true).open(path))
        .map_err(Error::io(path))
}

/// Writes by renaming, so that no reader sees half a file.
fn write_whole(path: &Path, text: &str) -> io::Result<()> {
    create_parent(path)?;
    let temporary = temporary_name(path);
    File::create(&temporary)?.write_all(text.as_bytes())?;
    fs::rename(temporary, path)
}

/// Processes in containers all have the same id.
fn temporary_name(path: &Path) -> PathBuf {
    path.with_added_extension(format!("{:016x}.tmp", fastrand::u64(..)))
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

#[cfg(unix)]
fn symlink(target: &str, link: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, link)
}

#[cfg(not(unix))]
fn symlink(_target: &str, _link: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
