//! One repository's place in the Hugging Face cache, laid out and locked as Python does it.
//!
//! ```text
//! models--OWNER--NAME/refs/BRANCH              the commit that a branch pointed to
//!                     blobs/ETAG               contents (ETAG.incomplete while downloading)
//!                     snapshots/COMMIT/FILE    a link to a blob
//!                     .no_exist/COMMIT/FILE    the commit has no such file
//! .locks/models--OWNER--NAME/ETAG.lock
//! ```

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::Error;

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    /// The commit that `revision` stood for when it was last resolved.
    pub fn commit(&self, revision: &str) -> Option<String> {
        let commit = if is_commit(revision) {
            revision.to_owned()
        } else {
            fs::read_to_string(self.folder.join("refs").join(revision)).ok()?.trim().to_owned()
        };
        (is_commit(&commit) && self.snapshot(&commit, "").is_dir()).then_some(commit)
    }

    /// Best effort: a read-only cache still serves what it holds.
    pub fn remember_commit(&self, revision: &str, commit: &str) {
        if revision != commit && self.commit(revision).as_deref() != Some(commit) {
            let _ = write_whole(&self.folder.join("refs").join(revision), commit);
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
        complete: impl FnOnce(&mut File) -> Result<(), Error>,
    ) -> Result<PathBuf, Error> {
        let _lock = self.lock(file, etag)?;
        let blob = self.folder.join("blobs").join(etag);
        let link = self.snapshot(commit, file);
        if link.is_file() {
            return Ok(link);
        }
        if !blob.is_file() {
            let path = blob.with_file_name(format!("{etag}.incomplete"));
            let mut partial = open_to_append(&path)?;
            complete(&mut partial)?;
            partial.sync_all().and_then(|()| fs::rename(&path, &blob)).map_err(Error::io(&path))?;
        }
        let up = "../".repeat(Path::new(file).components().count() + 1);
        create_parent(&link)
            .and_then(|()| {
                // A link whose blob was deleted would be in the way.
                let _ = fs::remove_file(&link);
                symlink(&format!("{up}blobs/{etag}"), &link).or_else(|_| fs::rename(&blob, &link))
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
    let temporary = path.with_added_extension(format!("{}.tmp", std::process::id()));
    File::create(&temporary)?.write_all(text.as_bytes())?;
    fs::rename(temporary, path)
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
