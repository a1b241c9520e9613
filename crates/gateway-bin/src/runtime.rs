//! The async runtime that relays calls.

use std::{io, num::NonZeroUsize, thread::available_parallelism};

use tokio::runtime::{Builder, Runtime};

use crate::config::MAX_WORKER_THREADS;

pub fn build_runtime(worker_threads: Option<NonZeroUsize>) -> io::Result<Runtime> {
    // The servers and the embedding model need CPUs too, and each further worker costs wake-ups.
    let half_of_cpus = || available_parallelism().map_or(1, |count| count.get().div_ceil(2));
    match worker_threads.map_or_else(half_of_cpus, NonZeroUsize::get).min(MAX_WORKER_THREADS) {
        // A pool with one worker costs up to 50% more CPU: it runs each woken task at once, whereas
        // this scheduler keeps their order and so batches many calls in each step.
        1 => Builder::new_current_thread().enable_all().build(),
        count => Builder::new_multi_thread().worker_threads(count).enable_all().build(),
    }
}
