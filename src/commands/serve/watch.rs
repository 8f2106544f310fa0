//! Notices that the configuration has changed.
//!
//! It polls the files' contents. Notifications follow an inode, and so miss the symlink swap with
//! which Kubernetes updates a ConfigMap.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Read;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use plumbline_proxy::Reloader;
use tokio::signal::unix::Signal;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::Args;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Half a file can be a valid one, so a change has to stand this long before it is read.
const SETTLING_TIME: Duration = Duration::from_millis(250);
/// A refusal may have a cause that no watched file shows, such as a secret yet to be mounted.
const POLLS_BETWEEN_RETRIES: u32 = 15;
/// Above what the configuration accepts in one file.
const MAX_HASHED_BYTES: u64 = 8 << 20;

/// Some files, and what they held when they were last read.
#[derive(Clone, PartialEq)]
pub struct Snapshot(Vec<(PathBuf, u64)>);

impl Snapshot {
    pub fn of(paths: impl IntoIterator<Item = PathBuf>) -> Self {
        let hash = |path: PathBuf| {
            let (mut bytes, mut hasher) = (Vec::new(), DefaultHasher::new());
            // A pipe can be read only once, and the configuration's reader needs it.
            if path.is_file() {
                let _ = File::open(&path)
                    .and_then(|file| file.take(MAX_HASHED_BYTES).read_to_end(&mut bytes));
            }
            bytes.hash(&mut hasher);
            (path, hasher.finish())
        };
        Self(paths.into_iter().map(hash).collect())
    }

    /// Keeps its first file, which is the configuration itself, and replaces the others.
    pub fn with_others(mut self, others: &[PathBuf]) -> Self {
        let known = self.0.split_off(self.0.len().min(1));
        for path in others {
            match known.iter().find(|(known, _)| known == path) {
                Some(entry) => self.0.push(entry.clone()),
                None => self.0.extend(Self::of([path.clone()]).0),
            }
        }
        self
    }

    async fn again(&self) -> Self {
        let paths: Vec<PathBuf> = self.0.iter().map(|(path, _)| path.clone()).collect();
        spawn_blocking(|| Self::of(paths)).await.unwrap_or_else(|_| self.clone())
    }
}

/// Reloads on each change and on each SIGHUP, for ever.
pub async fn reload(args: Args, mut seen: Snapshot, mut hangups: Signal, proxy: Reloader) {
    // A pipe would read as empty, and with --backend that is valid: it would drop the client keys.
    if args.config.as_ref().is_some_and(|path| path.exists() && !path.is_file()) {
        while hangups.recv().await.is_some() {
            tracing::warn!("the configuration is not a regular file, so it can't be reloaded");
        }
        return;
    }
    let mut refusal: Option<(String, u32)> = None;
    loop {
        let is_asked = timeout(POLL_INTERVAL, hangups.recv()).await.is_ok();
        let now = seen.again().await;
        let is_retry = refusal.as_mut().is_some_and(|(_, polls)| {
            *polls += 1;
            *polls >= POLLS_BETWEEN_RETRIES
        });
        let is_new = is_asked || now != seen;
        if !is_new && !is_retry {
            continue;
        }
        if !is_asked {
            sleep(SETTLING_TIME).await;
            if now.again().await != now {
                continue;
            }
        }
        seen = now;
        match apply(&args, &mut seen, &proxy).await {
            Ok(()) => {
                refusal = None;
                tracing::info!("the configuration is reloaded");
            }
            Err(error) => {
                let error = error.to_string();
                if is_new || refusal.as_ref().is_none_or(|(told, _)| *told != error) {
                    tracing::error!(
                        error,
                        "the new configuration is refused, and the old one stays"
                    );
                }
                refusal = Some((error, 0));
            }
        }
    }
}

async fn apply(args: &Args, seen: &mut Snapshot, proxy: &Reloader) -> Result<()> {
    let args = args.clone();
    let read = spawn_blocking(move || args.config()).await?;
    if let Ok(config) = &read {
        *seen = seen.clone().with_others(config.files());
        config.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
    }
    Ok(proxy.apply(read).await?)
}
