//! Keeps work on large bodies away from the threads that carry streams.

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
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop this task too.
        Err(Err(_)) => std::future::pending().await,
    }
}
