//! Keeps the wake-ups between parts of one task away from the scheduler.
//!
//! A connection and the body that it feeds are polled by the same task, and wake each other for
//! every chunk. Tokio takes a task that wakes itself for one that yields: it queues the task and
//! rouses another thread, which costs more than relaying the chunk.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::task::AtomicWaker;

const WAITING: u8 = 0;
const POLLING: u8 = 1;
const WOKEN: u8 = 2;
/// Work that wakes itself more often than this means to yield.
const MAX_ROUNDS: usize = 4;

/// Stands between a task and one piece of its work. The work is polled again at once if it is
/// woken during its poll, and not at all if nothing has woken it.
pub struct WakeFilter {
    shared: Arc<WakeState>,
    waker: Waker,
}

struct WakeState {
    state: AtomicU8,
    task: AtomicWaker,
}

impl Wake for WakeState {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.swap(WOKEN, Ordering::AcqRel) == WAITING {
            self.task.wake();
        }
    }
}

impl WakeFilter {
    pub fn new() -> Self {
        let shared = Arc::new(WakeState { state: AtomicU8::new(WOKEN), task: AtomicWaker::new() });
        Self { waker: Arc::clone(&shared).into(), shared }
    }

    /// After `Ready` no task is woken until the next call, which always polls.
    pub fn poll<T>(
        &self,
        cx: &Context<'_>,
        mut work: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        let WakeState { state, task } = &*self.shared;
        task.register(cx.waker());
        if state.load(Ordering::Acquire) == WAITING {
            return Poll::Pending;
        }
        for _ in 0..MAX_ROUNDS {
            state.swap(POLLING, Ordering::AcqRel);
            let poll = work(&mut Context::from_waker(&self.waker));
            let rests = || {
                state
                    .compare_exchange(POLLING, WAITING, Ordering::AcqRel, Ordering::Acquire)
                    .is_ok()
            };
            if poll.is_ready() || rests() {
                return poll;
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Polls once on no task's behalf, and forgets the last task: the work is about to be put by.
    pub fn poll_detached<T>(&self, work: impl FnOnce(&mut Context<'_>) -> T) -> T {
        self.shared.state.swap(WOKEN, Ordering::AcqRel);
        self.shared.task.take();
        work(&mut Context::from_waker(&self.waker))
    }

    pub async fn run<F: Future>(&self, future: F) -> F::Output {
        let mut future = pin!(future);
        self.poll_detached(|_| ());
        std::future::poll_fn(|cx| self.poll(cx, |cx| future.as_mut().poll(cx))).await
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use super::*;

    #[derive(Default)]
    struct Task(AtomicUsize);

    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Ordering::SeqCst);
        }
    }

    #[test]
    fn only_a_wake_from_outside_or_a_yield_reaches_the_task() {
        let (wakes, task) = (WakeFilter::new(), Arc::new(Task::default()));
        let waker = Waker::from(Arc::clone(&task));
        let mut outside = Waker::noop().clone();
        // Gives how often the work was polled, and how often the task has been woken.
        let poll = |own_wakes: usize, outside: &mut Waker| {
            let mut polls = 0;
            let _ = wakes.poll::<()>(&Context::from_waker(&waker), |cx| {
                polls += 1;
                outside.clone_from(cx.waker());
                if polls <= own_wakes {
                    cx.waker().wake_by_ref();
                }
                Poll::Pending
            });
            (polls, task.0.load(Ordering::SeqCst))
        };
        assert_eq!(poll(1, &mut outside), (2, 0));
        assert_eq!(poll(0, &mut outside), (0, 0));
        outside.wake_by_ref();
        assert_eq!(poll(usize::MAX, &mut outside), (MAX_ROUNDS, 2));
        assert_eq!(poll(0, &mut outside), (1, 2));
    }
}
