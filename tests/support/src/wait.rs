//! Waiting for a condition, so that no test has to guess how long something takes.

use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};

/// Only a broken test waits this long.
pub const TIMEOUT: Duration = Duration::from_secs(60);

#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    assert!(comes_true(condition), "waited in vain until {what}");
}

/// Tries again for as long as `attempt` gives `None`.
#[track_caller]
pub fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let mut found = None;
    wait_until(what, || {
        found = attempt();
        found.is_some()
    });
    found.unwrap()
}

pub(crate) fn comes_true(mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + TIMEOUT;
    while !condition() {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    true
}

/// Shut until it is opened, and then open for good.
#[derive(Default)]
pub(crate) struct Gate(Mutex<bool>, Condvar);

impl Gate {
    pub fn open(&self) {
        *self.0.lock().unwrap() = true;
        self.1.notify_all();
    }

    pub fn opens_within(&self, time: Duration) -> bool {
        *self.1.wait_timeout_while(self.0.lock().unwrap(), time, |is_open| !*is_open).unwrap().0
    }
}
