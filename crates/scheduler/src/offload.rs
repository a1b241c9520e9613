//! Moving the current request off the relay thread.

use std::{
    future::poll_fn,
    pin::pin,
    task::{Context, Poll, ready},
};

use gateway_base::run_blocking;

use crate::{
    LARGE_PAYLOAD_BYTES, Share,
    context::{Placement, with_context},
};

/// A smaller payload costs less than the change of threads.
const MIN_OFFLOADED_BYTES: usize = 1 << 10;
/// What one user's simultaneous requests may put on the relay thread, which takes about 20 ms.
const MAX_RELAY_BURST_BYTES: usize = 1 << 20;

/// Waits for the user's turn, and continues on a compute thread until the next suspension.
///
/// The wait may be long, so hold nothing that other users need, such as a store connection.
pub async fn offload() {
    poll_fn(poll_offload).await;
}

/// A user with many connections can send many requests at once, so for them a smaller payload
/// counts as large.
pub async fn offload_if_large(payload_bytes: usize) {
    if payload_bytes < MIN_OFFLOADED_BYTES {
        return;
    }
    let connection_count = with_context(|context| context.share.count_connections());
    let burst_bytes = payload_bytes.saturating_mul(connection_count.unwrap_or_default());
    if payload_bytes >= LARGE_PAYLOAD_BYTES || burst_bytes > MAX_RELAY_BURST_BYTES {
        offload().await;
    }
}

/// The form of [`offload`] for a poll function.
pub fn poll_offload(cx: &mut Context<'_>) -> Poll<()> {
    poll_placement(Placement::Compute, cx)
}

/// For CPU-bound `work` that background tasks and commands reach too, which have no current share.
pub async fn run_offloaded<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    if Share::get_current().is_none() {
        return run_blocking(work).await;
    }
    offload().await;
    work()
}

/// Runs every poll of `future` on a blocking thread, without waiting for the user's turn. It is for
/// I/O that copies large buffers while it holds a shared connection.
pub async fn offload_io<F: Future>(future: F) -> F::Output {
    let mut future = pin!(future);
    poll_fn(|cx| {
        ready!(poll_placement(Placement::Io, cx));
        future.as_mut().poll(cx)
    })
    .await
}

/// Spawns a loop that belongs to no user, and never runs on the relay thread. So it may read files
/// and walk long lists.
pub fn spawn_background_loop(future: impl Future<Output: Send + 'static> + Send + 'static) {
    tokio::spawn(Share::get_unlimited().schedule(offload_io(future)));
}

fn poll_placement(placement: Placement, cx: &mut Context<'_>) -> Poll<()> {
    let is_placed = with_context(|context| {
        if context.placement < placement {
            context.requested_placement = context.requested_placement.max(placement);
        }
        context.placement >= placement
    });
    if is_placed.unwrap_or(true) {
        return Poll::Ready(());
    }
    // A combinator such as `FuturesUnordered` polls only the children that were woken.
    cx.waker().wake_by_ref();
    Poll::Pending
}
