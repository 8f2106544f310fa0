//! Keeps work on large bodies away from the threads that carry streams.

use tokio::sync::Semaphore;
use tokio::task::JoinHandle;

const BACKGROUND_THREADS: usize = 2;
/// A larger body takes over a millisecond to scan or copy, which other streams would feel.
const LARGEST_INLINE_BYTES: usize = 1 << 20;

pub fn is_large(bytes: usize) -> bool {
    bytes > LARGEST_INLINE_BYTES
}

/// Runs `work`, whose cost follows `bytes`, here if that is small and else on a thread of its own.
pub async fn offload<T: Send + 'static>(
    bytes: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    if !is_large(bytes) {
        return work();
    }
    joined(tokio::task::spawn_blocking(work)).await
}

/// Runs work that many requests may have at once, so that only a few threads compete with streams.
pub async fn in_background(work: impl FnOnce() + Send + 'static) {
    static THREADS: Semaphore = Semaphore::const_new(BACKGROUND_THREADS);
    // A task of its own holds the permit, since a slow client can keep the caller from being polled.
    let task = tokio::spawn(async {
        let _permit = THREADS.acquire().await;
        joined(tokio::task::spawn_blocking(work)).await
    });
    joined(task).await
}

async fn joined<T>(task: JoinHandle<T>) -> T {
    match task.await.map_err(|error| error.try_into_panic()) {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop this task too.
        Err(Err(_)) => std::future::pending().await,
    }
}
