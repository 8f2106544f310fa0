//! A thread pool for work that comes in bursts of tens of microseconds.
//!
//! Decoding one token is a few hundred such bursts. Pools that wait for every thread at the end of
//! each, or that yield while they wait, lose a whole time slice per burst once cores are shared.
//! Here the caller works too, and waits only for helpers that really joined in: when none gets a
//! core, the speed is that of one thread.

use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// How long a thread spins before it sleeps: about what falling asleep and waking would cost.
const SPIN: Duration = Duration::from_micros(30);

pub struct ThreadPool {
    shared: Arc<Shared>,
    helpers: Vec<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    /// Counts the jobs posted, so that helpers can watch for one without the lock.
    posted: AtomicUsize,
    /// Helpers inside the job. It changes only under the lock.
    working: AtomicUsize,
    all_left: Condvar,
}

#[derive(Default)]
struct State {
    /// The job that helpers may still join.
    job: Option<&'static (dyn Fn() + Sync)>,
    helper_panicked: bool,
    closing: bool,
}

impl ThreadPool {
    /// Starts a pool of `threads`, the caller's among them.
    pub fn new(threads: usize) -> io::Result<Self> {
        let mut pool = Self { shared: Arc::default(), helpers: Vec::new() };
        for _ in 1..threads {
            let shared = Arc::clone(&pool.shared);
            pool.helpers
                .push(thread::Builder::new().name("cpu".into()).spawn(move || shared.help())?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.helpers.len() + 1
    }

    /// Calls `work` once for each item, on whichever thread is free.
    pub fn for_each<I>(&mut self, items: I, work: impl Fn(I::Item) + Sync)
    where
        I: IntoIterator<IntoIter: ExactSizeIterator + Send>,
    {
        let items = items.into_iter();
        let helpers = items.len().saturating_sub(1).min(self.helpers.len());
        if helpers == 0 {
            return items.for_each(work);
        }
        let items = Mutex::new(items);
        let next = || lock(&items).next();
        self.share(helpers, &|| {
            while let Some(item) = next() {
                work(item);
            }
        });
    }

    #[expect(unsafe_code)]
    fn share(&mut self, helpers: usize, job: &(dyn Fn() + Sync)) {
        // SAFETY: only the lifetime changes. Before this function returns or unwinds, it withdraws
        // the job and waits until every helper that took it has left it.
        let erased: &'static (dyn Fn() + Sync) = unsafe { std::mem::transmute(job) };
        lock(&self.shared.state).job = Some(erased);
        self.wake(helpers);
        let outcome = panic::catch_unwind(AssertUnwindSafe(job));
        let helper_panicked = self.shared.withdraw();
        if let Err(payload) = outcome {
            panic::resume_unwind(payload);
        }
        assert!(!helper_panicked, "a kernel panicked on a helper thread");
    }

    fn wake(&self, helpers: usize) {
        self.shared.posted.fetch_add(1, Ordering::Release);
        self.helpers[..helpers].iter().for_each(|helper| helper.thread().unpark());
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        lock(&self.shared.state).closing = true;
        self.wake(self.helpers.len());
        for helper in self.helpers.drain(..) {
            // A helper catches its job's panics, so it has none of its own to report.
            let _ = helper.join();
        }
    }
}

impl Shared {
    fn help(&self) {
        let mut seen = 0;
        loop {
            let posted = || self.posted.load(Ordering::Acquire);
            spin_until(|| posted() != seen);
            while posted() == seen {
                thread::park();
            }
            seen = posted();

            let state = lock(&self.state);
            if state.closing {
                return;
            }
            let Some(job) = state.job else { continue };
            self.working.fetch_add(1, Ordering::Relaxed);
            drop(state);

            let panicked = panic::catch_unwind(AssertUnwindSafe(job)).is_err();

            let mut state = lock(&self.state);
            state.helper_panicked |= panicked;
            if self.working.fetch_sub(1, Ordering::Relaxed) == 1 {
                self.all_left.notify_one();
            }
        }
    }

    /// Closes the job, waits for the helpers inside it, and says whether any panicked.
    fn withdraw(&self) -> bool {
        let all_left = || self.working.load(Ordering::Relaxed) == 0;
        lock(&self.state).job = None;
        spin_until(all_left);
        let state = self.all_left.wait_while(lock(&self.state), |_| !all_left());
        std::mem::take(&mut state.unwrap_or_else(PoisonError::into_inner).helper_panicked)
    }
}

fn spin_until(ready: impl Fn() -> bool) {
    let start = Instant::now();
    while !ready() && start.elapsed() < SPIN {
        std::hint::spin_loop();
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_item_is_done_once_before_the_call_returns() {
        let mut pool = ThreadPool::new(5).unwrap();
        let mut counts = [0; 13];
        for round in 1..3000 {
            pool.for_each(&mut counts, |count| *count += 1);
            assert_eq!(counts, [round; 13]);
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_goes_on() {
        let mut pool = ThreadPool::new(3).unwrap();
        let failing = AssertUnwindSafe(|| pool.for_each(0..8, |item| assert_ne!(item, 5)));
        assert!(panic::catch_unwind(failing).is_err());
        let mut done = [false; 8];
        pool.for_each(&mut done, |done| *done = true);
        assert_eq!(done, [true; 8]);
    }
}
