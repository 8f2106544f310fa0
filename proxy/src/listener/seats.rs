//! Counts a listener's connections and HTTP/2 streams, and the file descriptors that they need.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::lock::lock;

/// Kept for the admin listener, refusals, probes and files.
const RESERVED_FILES: usize = 256;
/// macOS calls its hard limit infinite, and refuses more than this.
const MACOS_MAX_FILES: u64 = 10_240;

#[derive(Default)]
pub struct Seats {
    taken: Mutex<Taken>,
    max_files: Option<usize>,
}

#[derive(Default)]
struct Taken {
    seats: usize,
    files: usize,
}

pub struct Seat {
    seats: Arc<Seats>,
    files: usize,
}

impl Seats {
    /// Raises the process's soft limit on files, and stays within it: a proxy that runs out can't
    /// reach its backends, and would take them for dead.
    pub fn within_file_limit(connections: usize) -> Self {
        let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
        let higher = [maximum, Some(MACOS_MAX_FILES)].into_iter().filter(|&files| {
            current.is_some_and(|current| files.is_none_or(|files| files > current))
        });
        let mut raised =
            higher.map(|current| setrlimit(Resource::Nofile, Rlimit { current, maximum }));
        raised.find(Result::is_ok);

        let files = getrlimit(Resource::Nofile).current.and_then(|files| files.try_into().ok());
        let max_files = files.map(|files: usize| files - RESERVED_FILES.min(files / 2));
        if let Some(fit) = max_files.map(|files| files / 2).filter(|&fit| fit < connections) {
            tracing::info!(
                "the limit on open files (ulimit -Hn) leaves room for {fit} connections"
            );
        }
        Self { taken: Mutex::default(), max_files }
    }

    /// It needs a socket toward the client and one toward a backend.
    pub fn for_connection(self: &Arc<Self>, limit: usize) -> Option<Seat> {
        self.take(limit, 2)
    }

    pub fn for_stream(self: &Arc<Self>, limit: usize) -> Option<Seat> {
        self.take(limit, 1)
    }

    fn take(self: &Arc<Self>, limit: usize, files: usize) -> Option<Seat> {
        let mut taken = self.lock();
        let fits =
            taken.seats < limit && self.max_files.is_none_or(|max| taken.files + files <= max);
        fits.then(|| {
            taken.seats += 1;
            taken.files += files;
            Seat { seats: Arc::clone(self), files }
        })
    }

    pub fn taken(&self) -> usize {
        self.lock().seats
    }

    pub async fn emptied(&self) {
        while self.taken() > 0 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    fn lock(&self) -> MutexGuard<'_, Taken> {
        lock(&self.taken)
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut taken = self.seats.lock();
        taken.seats -= 1;
        taken.files -= self.files;
    }
}
