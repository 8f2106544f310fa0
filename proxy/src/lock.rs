//! Locking that can't fail.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// The proxy's locks guard plain values, which no panic can leave half written.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
