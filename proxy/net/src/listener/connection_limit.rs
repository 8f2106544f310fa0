//! Counts a listener's connections and HTTP/2 streams, and the file descriptors that they need.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Kept for rescues, the admin listener, refusals, probes and files.
const RESERVED_FILES: usize = 256;
/// macOS calls its hard limit infinite, and refuses more than this.
const MACOS_MAX_FILES: u64 = 10_240;

#[derive(Default)]
pub struct ConnectionLimit {
    taken: Mutex<Taken>,
    max_files: Option<usize>,
}

#[derive(Default)]
struct Taken {
    connections: usize,
    files: usize,
}

pub struct Permit {
    connections: Arc<ConnectionLimit>,
    files: usize,
}

impl ConnectionLimit {
    /// Raises the process's soft limit on files, and stays within it: a proxy that runs out has to
    /// wait before it can reach a backend.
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
    pub fn for_connection(self: &Arc<Self>, limit: usize) -> Option<Permit> {
        self.take(limit, 2)
    }

    pub fn for_stream(self: &Arc<Self>, limit: usize) -> Option<Permit> {
        self.take(limit, 1)
    }

    fn take(self: &Arc<Self>, limit: usize, files: usize) -> Option<Permit> {
        let mut taken = self.taken.lock();
        let fits = taken.connections < limit
            && self.max_files.is_none_or(|max| taken.files + files <= max);
        fits.then(|| {
            taken.connections += 1;
            taken.files += files;
            Permit { connections: Arc::clone(self), files }
        })
    }

    pub fn taken(&self) -> usize {
        self.taken.lock().connections
    }

    pub async fn emptied(&self) {
        while self.taken() > 0 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut taken = self.connections.taken.lock();
        taken.connections -= 1;
        taken.files -= self.files;
    }
}
