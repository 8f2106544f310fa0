//! Keeps rescues from doubling the load on a fleet that is already sick.

use std::sync::atomic::{AtomicU64, Ordering};

use plumbline_config::Guard;

/// One rescue, in the units that the balance is kept in.
const RESCUE: u64 = 1000;

/// Each request earns a fraction of a rescue, and each attempt at one spends a whole one.
///
/// An answer that was saved gets its rescue back: the work moved, and wasn't doubled. So one bad
/// backend beside a good one never runs the budget dry, and a fleet where rescues fail soon does.
pub struct RetryBudget {
    balance: AtomicU64,
    earning: u64,
    most: u64,
}

impl RetryBudget {
    pub fn new(guard: &Guard) -> Self {
        let most = u64::from(guard.retry_burst) * RESCUE;
        let earning = (guard.retry_budget.get() * RESCUE as f64).round() as u64;
        Self { balance: AtomicU64::new(most), earning, most }
    }

    pub(super) fn earn(&self) {
        self.add(self.earning);
    }

    pub(super) fn spend(&self) -> bool {
        self.update(|balance| balance.checked_sub(RESCUE))
    }

    pub(super) fn refund(&self) {
        self.add(RESCUE);
    }

    fn add(&self, amount: u64) {
        self.update(|balance| (balance < self.most).then(|| self.most.min(balance + amount)));
    }

    fn update(&self, change: impl FnMut(u64) -> Option<u64>) -> bool {
        self.balance.fetch_update(Ordering::Relaxed, Ordering::Relaxed, change).is_ok()
    }
}
