//! Lets streams go between the steps of work on bodies.
//!
//! No one step is long, but tasks run in the order in which they were woken. When hundreds of long
//! prompts arrive at once, a stream's next chunk would wait behind a step of each.

use tokio::sync::Semaphore;

/// Work on fewer bytes costs about what a few chunks do.
const STEP_BYTES: usize = 32 << 10;
/// The steps that may run between two looks at the sockets, which take about a millisecond together.
const STEPS_AT_ONCE: u32 = 32;

/// Waits until work on so many bytes may run, up to the caller's next wait.
pub async fn take_turn(bytes: usize) {
    static TURNS: Semaphore = Semaphore::const_new(STEPS_AT_ONCE as usize);
    let steps = (bytes / STEP_BYTES).min(STEPS_AT_ONCE as usize) as u32;
    if steps > 0 {
        let _turn = TURNS.acquire_many(steps).await;
        // It returns once the sockets have been polled, and what they woke has been queued.
        tokio::task::yield_now().await;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    #[tokio::test]
    async fn other_tasks_run_between_the_steps_of_a_burst() {
        let done = Arc::new(AtomicUsize::new(0));
        for done in vec![Arc::clone(&done); 200] {
            tokio::spawn(async move {
                take_turn(1 << 20).await;
                done.fetch_add(1, Relaxed);
            });
        }
        let watch = async move {
            let (mut seen, mut most) = (0, 0);
            while seen < 200 {
                tokio::task::yield_now().await;
                let before = std::mem::replace(&mut seen, done.load(Relaxed));
                most = most.max(seen - before);
            }
            most
        };
        assert!(tokio::spawn(watch).await.unwrap() <= 2);
    }
}
