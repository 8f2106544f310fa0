//! Counts the bytes of all the bodies that are held in memory.
//!
//! A body is charged as its bytes arrive, never for what `Content-Length` promises, so a promise
//! takes nothing from anyone else.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use plumbline_config::Limits;

#[derive(Default)]
pub struct Budget(AtomicU64);

/// One body's part of the budget, given back when it is dropped.
pub struct Charge {
    budget: Arc<Budget>,
    bytes: u64,
}

struct Charged {
    bytes: Bytes,
    _charge: Charge,
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Budget {
    /// How full a body of this size may make the budget. The last eighth is kept for small ones,
    /// so that a few large uploads can't shut out ordinary requests.
    fn ceiling(size: u64, limit: u64) -> u64 {
        if size <= limit / 1024 { limit } else { limit - limit / 8 }
    }

    /// The largest body that could ever be held.
    pub fn largest_body(limits: &Limits) -> u64 {
        limits.body_size.min(Self::ceiling(u64::MAX, limits.buffered_size))
    }

    /// Whether a body of this size would fit just now.
    pub fn has_room(&self, size: u64, limit: u64) -> bool {
        self.0.load(Ordering::Relaxed).saturating_add(size) <= Self::ceiling(size, limit)
    }

    pub fn charge(self: &Arc<Self>) -> Charge {
        Charge { budget: Arc::clone(self), bytes: 0 }
    }

    /// Charges for a finished answer, room or no room: it is new requests that have to wait.
    pub fn hold(self: &Arc<Self>, answer: Bytes) -> Bytes {
        let bytes = answer.len() as u64;
        self.0.fetch_add(bytes, Ordering::Relaxed);
        Charge { budget: Arc::clone(self), bytes }.attach(answer)
    }
}

impl Charge {
    /// False, and no change, if there is no room.
    pub fn grow(&mut self, more: u64, limit: u64) -> bool {
        let ceiling = Budget::ceiling(self.bytes + more, limit);
        let add = |held: u64| Some(held + more).filter(|&held| held <= ceiling);
        let fits = self.budget.0.try_update(Ordering::Relaxed, Ordering::Relaxed, add).is_ok();
        self.bytes += if fits { more } else { 0 };
        fits
    }

    /// The same bytes, charged until the last slice of them is dropped.
    pub fn attach(self, bytes: Bytes) -> Bytes {
        Bytes::from_owner(Charged { bytes, _charge: self })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
