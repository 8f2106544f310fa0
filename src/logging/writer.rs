//! Writes lines to stderr on a thread of its own. If nobody reads them, only that thread waits.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use tracing::Level;

use super::line::{Line, Style};
use super::throttle::{Throttle, WINDOW};

/// Past this new lines are dropped and counted.
const MAX_QUEUED_LINES: usize = 2048;
/// How long an exit waits for the reader.
const LAST_WAIT: Duration = Duration::from_secs(2);

pub struct LogWriter {
    pub throttle: Throttle,
    queue: SyncSender<Job>,
    dropped: AtomicU64,
}

enum Job {
    Write(String),
    /// Report what was left out, and then answer.
    Finish(Sender<()>),
}

impl LogWriter {
    pub fn start(style: Style) -> io::Result<Arc<Self>> {
        // A copy of the descriptor, so that a blocked write doesn't hold the lock of `io::stderr`.
        let stderr = File::from(io::stderr().as_fd().try_clone_to_owned()?);
        let (queue, jobs) = mpsc::sync_channel(MAX_QUEUED_LINES);
        let writer = Arc::new(Self { throttle: Throttle::default(), queue, dropped: 0.into() });
        let own = Arc::clone(&writer);
        thread::Builder::new().name("log".into()).spawn(move || own.work(&jobs, stderr, style))?;
        Ok(writer)
    }

    pub fn push(&self, line: String) {
        if self.queue.try_send(Job::Write(line)).is_err() {
            self.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Waits a little for all that has been pushed to be written.
    pub fn finish(&self) {
        let (done, wait) = mpsc::channel();
        if self.queue.try_send(Job::Finish(done.clone())).is_ok() {
            let _ = wait.recv_timeout(LAST_WAIT);
        }
    }

    fn work(&self, jobs: &Receiver<Job>, mut stderr: File, style: Style) {
        let mut write = |line: String| {
            if stderr.write_all(line.as_bytes()).is_err() {
                self.dropped.fetch_add(1, Ordering::Relaxed);
            }
        };
        let mut window = Instant::now();
        loop {
            let waiter = match jobs.recv_timeout(WINDOW.saturating_sub(window.elapsed())) {
                Ok(Job::Write(line)) => {
                    write(line);
                    None
                }
                Ok(Job::Finish(waiter)) => Some(waiter),
                Err(_) => None,
            };
            if waiter.is_some() || window.elapsed() >= WINDOW {
                window = Instant::now();
                self.losses().for_each(|line| write(line.render(style)));
            }
            if let Some(waiter) = waiter {
                let _ = waiter.send(());
            }
        }
    }

    fn losses(&self) -> impl Iterator<Item = Line> {
        let dropped = self.dropped.swap(0, Ordering::Relaxed);
        let notice = Line::new(Level::WARN, "log lines were dropped because stderr took no more");
        self.throttle.renew().chain((dropped > 0).then(|| notice.with("lines", dropped)))
    }
}
