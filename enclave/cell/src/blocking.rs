//! Work that is too slow for the cell's one event loop.

use tokio::task;

use crate::failure::Failure;

/// Runs slow work on another thread, so that the tenant's other streams go on, and wipes its stack.
pub async fn run_blocking_and_scrub<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Failure> {
    #[inline(never)]
    fn in_own_frame<T>(work: impl FnOnce() -> T) -> Box<T> {
        Box::new(work())
    }
    let finished = task::spawn_blocking(|| {
        let outcome = in_own_frame(work);
        anchorite_wipe::scrub_stack();
        outcome
    });
    finished.await.map(|outcome| *outcome).map_err(|_| Failure::internal())
}
