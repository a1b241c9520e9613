//! Fair sharing of CPU time, memory and connections between users.
//!
//! Each user has a [`Share`] of every [`Resource`]. A front end runs a request with
//! [`Share::schedule`], and any code that the request reaches can then use the functions of this
//! crate without knowing the user:
//!
//! - [`offload`] moves the request from the relay thread to a compute thread, until its next
//!   suspension. So one call at the point where a large payload arrives covers every layer that
//!   then reads it, and small payloads run the same code on the relay thread.
//! - [`acquire_permit`] and [`reserve_response_bytes`] wait for the user's turn at a resource.
//!
//! Outside a scheduled future, as in a command, they complete immediately.

mod context;
mod offload;
mod reservation;
mod scheduled;
mod semaphore;
mod share;
#[cfg(test)]
mod tests;

pub use offload::{
    offload, offload_if_large, offload_io, poll_offload, run_offloaded, spawn_background_loop,
};
pub use reservation::{
    build_within_reservation, hold_reservation, reserve_response_bytes, take_reservation,
};
pub use semaphore::{Limit, Permit};
pub use share::{Resource, Scheduler, SchedulerLimits, Share, acquire_permit};

/// A smaller payload normally stays on the relay thread, for at most about 0.3 ms. It is not counted
/// against the limits on bytes in flight.
pub const LARGE_PAYLOAD_BYTES: usize = 16 << 10;
