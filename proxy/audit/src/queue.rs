//! Work that is left for later, and dropped when too much is waiting.

use std::collections::VecDeque;

use parking_lot::Mutex;
use tokio::sync::Notify;

const MAX_JOBS: usize = 256;
/// A job keeps its request's body alive.
const MAX_BYTES: usize = 256 << 20;

pub struct Queue<T> {
    jobs: Mutex<VecDeque<(T, usize)>>,
    arrived: Notify,
}

impl<T> Queue<T> {
    pub fn new() -> Self {
        Self { jobs: Mutex::default(), arrived: Notify::new() }
    }

    /// False if the queue is full. It never waits.
    pub fn offer(&self, job: T, bytes: usize) -> bool {
        let mut jobs = self.jobs.lock();
        let waiting: usize = jobs.iter().map(|(_, bytes)| bytes).sum();
        let fits = jobs.len() < MAX_JOBS && waiting + bytes <= MAX_BYTES;
        if fits {
            jobs.push_back((job, bytes));
            self.arrived.notify_one();
        }
        fits
    }

    pub async fn next(&self) -> T {
        loop {
            let first = self.jobs.lock().pop_front();
            match first {
                Some((job, _)) => return job,
                None => self.arrived.notified().await,
            }
        }
    }
}
