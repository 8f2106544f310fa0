//! The latest requests that each backend got wrong, kept for a peer to try.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

const MAX_PER_BACKEND: usize = 4;
/// For all backends together.
const MAX_BYTES: usize = 64 << 20;
/// Longer than the exams that come between a conviction and its confirmation.
const MAX_AGE: Duration = Duration::from_secs(3600);

/// Oldest first. At either cap the oldest make room.
pub struct FailedRequests<T>(Mutex<VecDeque<Failed<T>>>);

struct Failed<T> {
    backend_id: usize,
    request: T,
    bytes: usize,
    kept_at: Instant,
}

impl<T> FailedRequests<T> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    pub fn keep(&self, backend_id: usize, request: T, bytes: usize) {
        if bytes > MAX_BYTES {
            return;
        }
        let mut all = self.0.lock();
        let is_own = |failed: &Failed<T>| failed.backend_id == backend_id;
        if all.iter().filter(|failed| is_own(failed)).count() == MAX_PER_BACKEND
            && let Some(oldest) = all.iter().position(is_own)
        {
            all.remove(oldest);
        }
        all.push_back(Failed { backend_id, request, bytes, kept_at: Instant::now() });
        while all.iter().map(|failed| failed.bytes).sum::<usize>() > MAX_BYTES {
            all.pop_front();
        }
    }

    /// Removes one backend's.
    pub fn take(&self, backend_id: usize) -> Vec<T> {
        let mut all = self.0.lock();
        let (own, others) = all.drain(..).partition(|failed| failed.backend_id == backend_id);
        *all = others;
        own.into_iter().map(|failed: Failed<T>| failed.request).collect()
    }

    /// Drops those that are too old, and those whose backend has left the configuration.
    pub fn expire(&self, now: Instant, is_configured: impl Fn(usize) -> bool) {
        self.0.lock().retain(|it| now < it.kept_at + MAX_AGE && is_configured(it.backend_id));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_make_room_at_either_cap() {
        let failed = FailedRequests::new();
        failed.keep(1, 0, 1);
        (1..=6).for_each(|request| failed.keep(0, request, 1));
        assert_eq!((failed.take(0), failed.take(1)), (vec![3, 4, 5, 6], vec![0]));

        for (request, bytes) in [(1, MAX_BYTES / 2), (2, MAX_BYTES / 2), (3, 1), (4, MAX_BYTES + 1)]
        {
            failed.keep(0, request, bytes);
        }
        assert_eq!(failed.take(0), [2, 3]);
    }

    #[test]
    fn they_go_with_age_and_with_their_backend() {
        let (failed, start) = (FailedRequests::new(), Instant::now());
        (0..3).for_each(|backend_id| failed.keep(backend_id, (), 1));
        failed.expire(start, |backend_id| backend_id != 0);
        assert_eq!((failed.take(0).len(), failed.take(1).len()), (0, 1));
        failed.expire(Instant::now() + MAX_AGE, |_| true);
        assert!(failed.take(2).is_empty());
    }
}
