//! Work that must not run on the threads that relay calls.

use tokio::task::JoinError;

/// Runs `work` on the blocking thread pool, and propagates its panic.
pub async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    unwrap_join_result(tokio::task::spawn_blocking(work).await).await
}

/// Propagates the panic of a task that nothing aborts while it is awaited.
pub async fn unwrap_join_result<T>(result: Result<T, JoinError>) -> T {
    match result {
        Ok(value) => value,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and is about to drop this task too.
        Err(_) => std::future::pending().await,
    }
}
