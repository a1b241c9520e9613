//! Request and response bodies that count against their user's limit on bytes in flight.

use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use bytes::Bytes;
use futures_util::StreamExt;
use gateway_auth::{BODY_TIMEOUT, HttpError};
use gateway_protocol::{call::CallError, headers::JSON_MIME_TYPE};
use gateway_scheduler::{LARGE_PAYLOAD_BYTES, Permit, Resource, Share};
use http::{HeaderMap, StatusCode, header};
use tokio::time::timeout;

/// A rejected body is drained for this long, because many clients read no response until they have
/// sent the whole request.
const BODY_DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a request waits for its user's earlier requests to release their bytes.
const RESERVATION_TIMEOUT: Duration = Duration::from_secs(30);

/// `permit` is released when the last slice of the result is dropped, which may be long after the
/// request if it becomes a task.
pub fn attach_permit(buffer: Vec<u8>, permit: Option<Permit>) -> Bytes {
    struct ReservedBuffer {
        buffer: Vec<u8>,
        _permit: Permit,
    }

    impl AsRef<[u8]> for ReservedBuffer {
        fn as_ref(&self) -> &[u8] {
            &self.buffer
        }
    }

    match permit {
        Some(permit) => Bytes::from_owner(ReservedBuffer { buffer, _permit: permit }),
        None => buffer.into(),
    }
}

pub async fn read_json(
    headers: &HeaderMap,
    body: Body,
    max_bytes: usize,
    share: &Share,
) -> Result<Bytes, HttpError> {
    // Browsers post some other media types across origins without a CORS preflight.
    let media_type =
        headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
    if !media_type.is_some_and(|media_type| media_type.trim().eq_ignore_ascii_case(JSON_MIME_TYPE))
    {
        let message = "Send `Content-Type: application/json`.";
        return Err(HttpError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
    }
    let declared_length =
        body.size_hint().exact().map(|length| usize::try_from(length).unwrap_or(usize::MAX));
    let mut chunks = body.into_data_stream();
    let read = read_chunks(&mut chunks, declared_length, max_bytes, share);
    let result = timeout(BODY_TIMEOUT, read).await.map_err(|_| build_incomplete_error())?;
    if result.is_err() {
        discard_chunks(chunks);
    }
    result
}

fn discard_chunks(chunks: BodyDataStream) {
    let drain = chunks.take_while(|chunk| std::future::ready(chunk.is_ok())).count();
    tokio::spawn(timeout(BODY_DRAIN_TIMEOUT, drain));
}

async fn read_chunks(
    chunks: &mut BodyDataStream,
    declared_length: Option<usize>,
    max_bytes: usize,
    share: &Share,
) -> Result<Bytes, HttpError> {
    let mut buffer = Vec::new();
    let mut permit = None;
    let mut chunk = Bytes::new();
    loop {
        let length = declared_length.unwrap_or(buffer.len() + chunk.len());
        if length > max_bytes {
            let message = format!("The request is larger than `max_message_bytes` ({max_bytes}).");
            return Err(HttpError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        if length >= LARGE_PAYLOAD_BYTES && permit.is_none() {
            // Requests that reserved their bytes in steps could wait for each other.
            permit = Some(reserve_bytes(share, declared_length.unwrap_or(max_bytes)).await?);
        }
        // Without the copy, a task would retain the whole read buffer of the connection.
        buffer.reserve(length - buffer.len());
        buffer.extend_from_slice(&chunk);
        match chunks.next().await {
            Some(next_chunk) => chunk = next_chunk.map_err(|_| build_incomplete_error())?,
            None => break,
        }
    }
    if let Some(permit) = &mut permit {
        permit.shrink_to(buffer.len());
    }
    Ok(attach_permit(buffer, permit))
}

async fn reserve_bytes(share: &Share, bytes: usize) -> Result<Permit, CallError> {
    let reservation = Box::pin(share.acquire(Resource::RequestBytes, bytes));
    timeout(RESERVATION_TIMEOUT, reservation).await.map_err(|_| {
        CallError::NotRun(
            "over `limits.bytes_in_flight_per_user` or `limits.bytes_in_flight`, so the call did \
             not run. Try again when a large call has completed."
                .into(),
        )
    })
}

fn build_incomplete_error() -> HttpError {
    HttpError::new(StatusCode::REQUEST_TIMEOUT, "The request body is incomplete.")
}
