//! A download's own file, which becomes a blob only once its hash is right.
//!
//! Locks don't exclude on every file system, so no two processes ever write to one file.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use ring::digest::{Algorithm, Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

/// Python's tools know files with this ending for unfinished ones.
const ENDING: &str = ".incomplete";

pub struct Download {
    pub file: File,
    pub path: PathBuf,
}

/// What a file's hash says of it.
#[derive(PartialEq, Eq)]
pub enum Integrity {
    /// Or its ETag is no hash.
    Sound,
    Corrupt,
    /// Its ETag looks like Git's hash and is not, which may be a mirror's way. This is its own.
    Unmatched(String),
}

impl Download {
    /// With `resumes`, it begins with the most that an earlier download of `blob` got.
    pub fn begin(blob: &Path, resumes: bool) -> io::Result<Self> {
        let path =
            blob.with_added_extension(format!("plumbline-{:016x}{ENDING}", fastrand::u64(..)));
        let length = |path: &PathBuf| path.metadata().map_or(0, |it| it.len());
        let earlier = unfinished(blob).filter(|_| resumes).max_by_key(length);
        fs::create_dir_all(blob.parent().unwrap_or(blob))?;
        // A copy, since its writer may still be at work.
        if let Some(earlier) = earlier.filter(|it| fs::copy(it, &path).is_ok() && is_ours(it)) {
            let _ = fs::remove_file(earlier);
        }
        Ok(Self { file: File::options().create(true).read(true).append(true).open(&path)?, path })
    }

    /// The Hub names a large file by its SHA-256, and any other as Git does.
    pub fn integrity(&mut self, etag: &str) -> io::Result<Integrity> {
        if !etag.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Ok(Integrity::Sound);
        }
        let header = format!("blob {}\0", self.file.metadata()?.len());
        Ok(match etag.len() {
            64 if !self.hash(&SHA256, "")?.eq_ignore_ascii_case(etag) => Integrity::Corrupt,
            40 => match self.hash(&SHA1_FOR_LEGACY_USE_ONLY, &header)? {
                hash if hash.eq_ignore_ascii_case(etag) => Integrity::Sound,
                hash => Integrity::Unmatched(hash),
            },
            _ => Integrity::Sound,
        })
    }

    fn hash(&mut self, algorithm: &'static Algorithm, header: &str) -> io::Result<String> {
        let (mut context, mut buffer) = (Context::new(algorithm), vec![0; 1 << 18]);
        context.update(header.as_bytes());
        io::Seek::rewind(&mut self.file)?;
        while let count @ 1.. = self.file.read(&mut buffer)? {
            context.update(&buffer[..count]);
        }
        Ok(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
    }

    pub fn keep_as(mut self, blob: &Path) -> io::Result<()> {
        // Another process has resumed from it, and taken its name away.
        if !self.path.exists() {
            let mut again = File::create(&self.path)?;
            io::Seek::rewind(&mut self.file)?;
            io::copy(&mut self.file, &mut again)?;
            self.file = again;
        }
        self.file.sync_all()?;
        fs::rename(&self.path, blob)
    }
}

fn is_ours(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.to_string_lossy().contains(".plumbline-"))
}

fn unfinished(blob: &Path) -> impl Iterator<Item = PathBuf> {
    let start = format!("{}.", blob.file_name().unwrap_or_default().to_string_lossy());
    let entries = blob.parent().and_then(|folder| folder.read_dir().ok()).into_iter().flatten();
    entries.flatten().filter_map(move |entry| {
        let name = entry.file_name().into_string().ok()?;
        (name.starts_with(&start) && name.ends_with(ENDING)).then(|| entry.path())
    })
}
