//! The current request's part of `Resource::ResponseBytes`.
//!
//! A request has at most one reservation, and releases it before it waits for another. So requests
//! cannot deadlock on each other's bytes. The front end takes the reservation with the response,
//! and holds it until the client has read that.

use crate::{LARGE_PAYLOAD_BYTES, Permit, Resource, Share, context::with_context, offload};

/// Sets the reservation to `bytes`. Call it before a large response is read or built.
pub async fn reserve_response_bytes(bytes: usize) {
    let reservation = take_reservation();
    if bytes < LARGE_PAYLOAD_BYTES {
        return;
    }
    let Some(share) = Share::get_current() else { return };
    let bytes = bytes.min(share.get_capacity(Resource::ResponseBytes));
    match reservation.filter(|permit| permit.get_amount() >= bytes) {
        Some(mut permit) => {
            permit.shrink_to(bytes);
            hold_reservation(permit);
        }
        None => hold_reservation(share.acquire(Resource::ResponseBytes, bytes).await),
    }
}

/// Builds a response whose size is unknown beforehand on a compute thread, and reserves that size.
/// If there is no room, it discards the response while it waits, and calls `build` again.
pub async fn build_within_reservation<T>(build: impl Fn() -> T, get_size: fn(&T) -> usize) -> T {
    drop(take_reservation());
    offload().await;
    let response = build();
    let bytes = get_size(&response);
    let Some(share) = Share::get_current().filter(|_| bytes >= LARGE_PAYLOAD_BYTES) else {
        return response;
    };
    if let Some(permit) = share.try_acquire(Resource::ResponseBytes, bytes) {
        hold_reservation(permit);
        return response;
    }
    drop(response);
    reserve_response_bytes(bytes).await;
    offload().await;
    build()
}

/// Replaces the reservation with one that another task has acquired for this request.
pub fn hold_reservation(permit: Permit) {
    let previous_permit = with_context(|context| context.reservation.replace(permit));
    drop(previous_permit);
}

pub fn take_reservation() -> Option<Permit> {
    with_context(|context| context.reservation.take()).flatten()
}
