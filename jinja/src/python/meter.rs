//! Bounds a render's steps, memory and depth.
//!
//! Steps stand in for time, so that a request succeeds or fails the same way on a busy machine.
//! A render stays on one thread, which lets values give their memory back when they are dropped
//! without each carrying a pointer to the meter.

use std::cell::Cell;

use super::{Result, exception};

const MAX_MEMORY: isize = 256 << 20;
/// Python's own stack ends at about 200 nested macro calls; this allows those.
const MAX_DEPTH: usize = 2048;
const BYTES_PER_STEP: usize = 32;
/// The stack is checked once in this many levels, for room that suffices even in a debug build.
const LEVELS_PER_CHECK: usize = 64;
const STACK_RESERVE: usize = 1 << 20;
const STACK_SEGMENT: usize = 8 << 20;
/// A loop at just that depth could map a new segment at every turn.
const STEPS_PER_CHECK: usize = 500;

struct Meter {
    steps_left: Cell<usize>,
    memory: Cell<isize>,
    memory_ceiling: Cell<isize>,
    depth: Cell<usize>,
}

thread_local! {
    static METER: Meter = const {
        Meter {
            steps_left: Cell::new(usize::MAX),
            memory: Cell::new(0),
            memory_ceiling: Cell::new(isize::MAX),
            depth: Cell::new(0),
        }
    };
}

/// While one exists, this thread's work is limited.
pub struct Budget(());

impl Budget {
    pub fn new(steps: usize) -> Self {
        METER.with(|meter| {
            meter.steps_left.set(steps);
            meter.memory_ceiling.set(meter.memory.get().saturating_add(MAX_MEMORY));
        });
        Self(())
    }
}

impl Drop for Budget {
    fn drop(&mut self) {
        METER.with(|meter| {
            meter.steps_left.set(usize::MAX);
            meter.memory_ceiling.set(isize::MAX);
            meter.depth.set(0);
        });
    }
}

/// Pays for some work, and checks that memory is within its limit.
#[inline]
pub fn spend(steps: usize) -> Result<()> {
    METER.with(|meter| {
        let left = meter.steps_left.get().saturating_sub(steps);
        meter.steps_left.set(left);
        if left == 0 {
            Err(exception!("stopped: it takes too many steps"))
        } else if meter.memory.get() > meter.memory_ceiling.get() {
            Err(exception!("stopped: it needs more than {} MiB of memory", MAX_MEMORY >> 20))
        } else {
            Ok(())
        }
    })
}

/// Pays for copying or comparing bytes.
pub fn copy(bytes: usize) -> Result<()> {
    spend(1 + bytes / BYTES_PER_STEP)
}

/// Pays for looking at a text one character at a time.
pub fn scan(text: &str) -> Result<()> {
    copy(text.len() * 4)
}

/// Runs one level of a recursion. The stack grows if it must, so small threads are safe too.
/// Wrap a whole job in one call, so that it grows once.
#[inline]
pub fn nested<T>(inner: impl FnOnce() -> Result<T>) -> Result<T> {
    let depth = METER.with(|meter| meter.depth.get());
    let checks = depth.is_multiple_of(LEVELS_PER_CHECK);
    spend(if checks { STEPS_PER_CHECK } else { 1 })?;
    if depth >= MAX_DEPTH {
        return Err(exception!("stopped: it recurses too deeply"));
    }
    METER.with(|meter| meter.depth.set(depth + 1));
    let result =
        if checks { stacker::maybe_grow(STACK_RESERVE, STACK_SEGMENT, inner) } else { inner() };
    METER.with(|meter| meter.depth.set(depth));
    result
}

/// Memory that counts against the limit until this is dropped.
#[derive(Default)]
pub struct TrackedMemory(isize);

impl TrackedMemory {
    /// `bytes`, and what the allocator and a shared pointer add to them.
    pub fn new(bytes: usize) -> Self {
        let mut memory = Self(0);
        memory.set(bytes + 96);
        memory
    }

    pub fn set(&mut self, bytes: usize) {
        let change = bytes.cast_signed() - self.0;
        METER.with(|meter| meter.memory.set(meter.memory.get().wrapping_add(change)));
        self.0 += change;
    }
}

impl Drop for TrackedMemory {
    fn drop(&mut self) {
        self.set(0);
    }
}
