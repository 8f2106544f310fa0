//! Counts the bytes of all the bodies that are held in memory.
//!
//! A body counts as its bytes arrive, never for what `Content-Length` promises, so a promise
//! takes nothing from anyone else.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use plumbline_config::Limits;

#[derive(Default)]
pub struct MemoryBudget(AtomicU64);

/// One body's part of the budget, given back when it is dropped.
pub struct Reservation {
    budget: Arc<MemoryBudget>,
    bytes: u64,
}

struct Reserved {
    bytes: Bytes,
    _reservation: Reservation,
}

impl AsRef<[u8]> for Reserved {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl MemoryBudget {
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

    pub fn reserve(self: &Arc<Self>) -> Reservation {
        Reservation { budget: Arc::clone(self), bytes: 0 }
    }

    /// Counts an answer, room or no room: it is new requests that have to wait.
    pub fn count(self: &Arc<Self>, answer: Bytes) -> Bytes {
        let mut reservation = self.reserve();
        reservation.force(answer.len());
        reservation.attach(answer)
    }
}

impl Reservation {
    /// False, and no change, if there is no room.
    pub fn grow(&mut self, more: u64, limit: u64) -> bool {
        let ceiling = MemoryBudget::ceiling(self.bytes + more, limit);
        let add = |held: u64| Some(held + more).filter(|&held| held <= ceiling);
        let fits = self.budget.0.try_update(Ordering::Relaxed, Ordering::Relaxed, add).is_ok();
        self.bytes += if fits { more } else { 0 };
        fits
    }

    /// Grows, room or no room.
    pub fn force(&mut self, more: usize) {
        self.budget.0.fetch_add(more as u64, Ordering::Relaxed);
        self.bytes += more as u64;
    }

    /// The same bytes, counted until the last slice of them is dropped.
    pub fn attach(self, bytes: Bytes) -> Bytes {
        Bytes::from_owner(Reserved { bytes, _reservation: self })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
