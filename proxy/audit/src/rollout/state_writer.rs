//! Keeps the state file up to date, on a task of its own, so that no disk can hold up a decision.

use std::path::PathBuf;
use std::time::Duration;

use tokio::sync::watch;

use super::store::{self, Progress};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// How long a report of a decision waits for it to reach the disk.
const WRITE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct StateWriter {
    /// `None` without a `state_dir`.
    pub path: Option<PathBuf>,
    /// The latest progress, and its number.
    wanted: watch::Sender<(u64, Option<Progress>)>,
    /// The number last tried, and whether it was written.
    tried: watch::Sender<(u64, bool)>,
}

impl StateWriter {
    pub fn new(path: Option<PathBuf>) -> Self {
        Self { path, wanted: watch::Sender::new((0, None)), tried: watch::Sender::new((0, true)) }
    }

    pub fn keep(&self, progress: &Progress) {
        self.wanted.send_modify(|wanted| *wanted = (wanted.0 + 1, Some(progress.clone())));
    }

    /// What was last kept, by this process or by an earlier one.
    pub fn recall(&self) -> Result<Option<Progress>, String> {
        let kept = self.wanted.borrow().1.clone();
        match &self.path {
            Some(path) if kept.is_none() => store::read(path)
                .map_err(|error| format!("{} can't be read: {error}", path.display())),
            _ => Ok(kept),
        }
    }

    /// Whether a restart would find all that was kept.
    pub fn is_saved(&self) -> bool {
        let latest = self.wanted.borrow().0;
        self.path.is_some() && *self.tried.borrow() == (latest, true)
    }

    /// Waits, but not for long, until all that was kept has been written or has failed to be.
    pub async fn flush(&self) {
        let (latest, mut tried) = (self.wanted.borrow().0, self.tried.subscribe());
        if self.path.is_some() {
            let caught_up = tried.wait_for(|&(number, _)| number >= latest);
            let _ = tokio::time::timeout(WRITE_TIMEOUT, caught_up).await;
        }
    }

    /// Writes what is kept, for ever.
    pub async fn run(&self) {
        let Some(path) = &self.path else { return };
        let mut wanted = self.wanted.subscribe();
        loop {
            let (number, progress) = wanted.borrow_and_update().clone();
            if let Some(progress) = progress.filter(|_| *self.tried.borrow() != (number, true)) {
                let target = path.clone();
                let writing = tokio::task::spawn_blocking(move || store::write(&target, &progress));
                let result = writing.await.unwrap_or_else(|error| Err(error.into()));
                let (_, wrote_last_time) = self.tried.send_replace((number, result.is_ok()));
                if let (Err(error), true) = (result, wrote_last_time) {
                    tracing::warn!(
                        file = %path.display(),
                        %error,
                        "cannot save the rollout: it goes on, but a restart would forget this"
                    );
                }
            }
            let _ = tokio::time::timeout(RETRY_INTERVAL, wanted.changed()).await;
        }
    }
}
