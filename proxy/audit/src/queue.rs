//! Work that is left for later, and dropped when too much is waiting.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

const MAX_JOBS: usize = 256;
/// A job keeps its request's body alive.
const MAX_BYTES: usize = 256 << 20;
/// From a job's offer to its end. It leaves time for a reference to start, and then to score.
const MAX_AGE: Duration = Duration::from_secs(30 * 60);

pub struct Queue<T> {
    jobs: Mutex<VecDeque<Waiting<T>>>,
    arrived: Notify,
}

struct Waiting<T> {
    job: T,
    bytes: usize,
    deadline: Instant,
}

impl<T> Queue<T> {
    pub fn new() -> Self {
        Self { jobs: Mutex::default(), arrived: Notify::new() }
    }

    /// False if the queue is full. It never waits.
    pub fn offer(&self, job: T, bytes: usize) -> bool {
        let mut jobs = self.jobs.lock();
        let waiting: usize = jobs.iter().map(|waiting| waiting.bytes).sum();
        let fits = jobs.len() < MAX_JOBS && waiting + bytes <= MAX_BYTES;
        if fits {
            jobs.push_back(Waiting { job, bytes, deadline: Instant::now() + MAX_AGE });
            self.arrived.notify_one();
        }
        fits
    }

    /// Does the oldest job. False if it grew too old, and was dropped unfinished. No job behind it
    /// can be older, so none outstays [`MAX_AGE`].
    pub async fn work_on_next<F: Future>(&self, work: impl FnOnce(T) -> F) -> bool {
        let Waiting { job, deadline, .. } = self.oldest().await;
        Instant::now() < deadline && timeout_at(deadline, work(job)).await.is_ok()
    }

    async fn oldest(&self) -> Waiting<T> {
        loop {
            let first = self.jobs.lock().pop_front();
            match first {
                Some(waiting) => return waiting,
                None => self.arrived.notified().await,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_job_is_dropped_at_its_deadline_whether_it_waits_or_has_begun() {
        let queue = Queue::new();
        (0..3).for_each(|job| assert!(queue.offer(job, 1)));
        for waiting in queue.jobs.lock().iter_mut().take(2) {
            waiting.deadline = Instant::now() + Duration::from_millis(10);
        }
        assert!(!queue.work_on_next(|_| std::future::pending::<()>()).await);
        assert!(!queue.work_on_next(|_| async {}).await);
        assert!(queue.work_on_next(|_| async {}).await);
    }
}
