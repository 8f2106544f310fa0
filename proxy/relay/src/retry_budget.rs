//! Keeps rescues from doubling the load on a fleet that is already sick.

use std::sync::atomic::{AtomicU64, Ordering};

use plumbline_config::Guard;

/// One attempt, in the units that the balance is kept in.
const ATTEMPT: u64 = 1000;

/// Each request earns a fraction of an attempt, and a rescue that fails pays for those that it made.
///
/// One that works costs nothing, however many run at once: the work moved, and wasn't doubled. So a
/// bad backend beside a good one never runs the budget dry, and a fleet where rescues fail soon does.
pub struct RetryBudget {
    balance: AtomicU64,
    earning: u64,
    most: u64,
}

impl RetryBudget {
    pub fn new(guard: &Guard) -> Self {
        let most = u64::from(guard.retry_burst) * ATTEMPT;
        let earning = (guard.retry_budget.get() * ATTEMPT as f64).round() as u64;
        Self { balance: AtomicU64::new(most), earning, most }
    }

    pub fn is_set_as(&self, other: &Self) -> bool {
        (self.earning, self.most) == (other.earning, other.most)
    }

    pub fn earn(&self) {
        self.update(|balance| (balance < self.most).then(|| self.most.min(balance + self.earning)));
    }

    pub fn allows_attempt(&self) -> bool {
        self.balance.load(Ordering::Relaxed) >= ATTEMPT
    }

    pub fn pay(&self, attempts: u64) {
        self.update(|balance| (attempts > 0).then(|| balance.saturating_sub(attempts * ATTEMPT)));
    }

    fn update(&self, change: impl FnMut(u64) -> Option<u64>) {
        let _ = self.balance.try_update(Ordering::Relaxed, Ordering::Relaxed, change);
    }
}
