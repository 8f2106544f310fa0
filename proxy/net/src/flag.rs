//! A rarely changed flag that thousands of streams watch between their chunks.
//!
//! A channel would take a lock for each chunk. A [`FlagWatch`] registers once, and then only reads
//! a counter.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, Waker};

use tokio::sync::Notify;
use tokio::sync::futures::OwnedNotified;

#[derive(Default)]
pub struct Flag {
    /// Odd while it is set.
    changes: AtomicU64,
    changed: Arc<Notify>,
}

impl Flag {
    pub fn is_set(&self) -> bool {
        self.changes.load(Ordering::Acquire) % 2 == 1
    }

    pub fn set(&self, value: bool) {
        let flip = |changes: u64| ((changes % 2 == 1) != value).then(|| changes + 1);
        if self.changes.try_update(Ordering::AcqRel, Ordering::Acquire, flip).is_ok() {
            self.changed.notify_waiters();
        }
    }
}

/// One task's registration with one flag.
#[derive(Default)]
pub struct FlagWatch(Option<Registration>);

struct Registration {
    changes: u64,
    waker: Waker,
    notified: Pin<Box<OwnedNotified>>,
}

impl FlagWatch {
    /// Ready for as long as `flag` is set.
    #[inline]
    pub fn poll_set(&mut self, flag: &Flag, cx: &mut Context<'_>) -> Poll<()> {
        let changes = flag.changes.load(Ordering::Acquire);
        match &self.0 {
            Some(it) if it.changes == changes && it.waker.will_wake(cx.waker()) => Poll::Pending,
            _ => self.register(flag, cx),
        }
    }

    #[cold]
    fn register(&mut self, flag: &Flag, cx: &mut Context<'_>) -> Poll<()> {
        loop {
            let changes = flag.changes.load(Ordering::Acquire);
            if changes % 2 == 1 {
                return Poll::Ready(());
            }

            let notified = Box::pin(Arc::clone(&flag.changed).notified_owned());
            let registration =
                self.0.insert(Registration { changes, waker: cx.waker().clone(), notified });
            if registration.notified.as_mut().poll(cx).is_ready() {
                self.0 = None;
            } else if flag.changes.load(Ordering::Acquire) == changes {
                return Poll::Pending;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::task::Wake;

    use super::*;

    #[derive(Default)]
    struct Task(AtomicU64);

    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Ordering::SeqCst);
        }
    }

    #[test]
    fn a_watcher_is_woken_each_time_though_it_missed_a_change() {
        let (flag, mut watch, task) =
            (Flag::default(), FlagWatch::default(), Arc::<Task>::default());
        let waker = Waker::from(Arc::clone(&task));
        let mut poll = || watch.poll_set(&flag, &mut Context::from_waker(&waker)).is_ready();
        assert!(!poll());
        flag.set(true);
        flag.set(false);
        assert!(!poll());
        flag.set(true);
        assert!(poll());
        assert_eq!(task.0.load(Ordering::SeqCst), 2);
    }
}
