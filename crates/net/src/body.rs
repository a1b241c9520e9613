//! Reading a response body with a size limit.

use std::error::Error;

use bytes::{Bytes, BytesMut};
use futures_util::StreamExt;
use gateway_scheduler::{offload_if_large, reserve_response_bytes};
use http::Response;
use http_body_util::BodyExt;
use hyper::body::Body;

use crate::error::format_error_chain;

/// Past this, a body or an event of unknown length reserves the largest size that it may have.
pub(crate) const MAX_UNRESERVED_BYTES: usize = 1 << 20;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum BodyError {
    #[error("its response is larger than {max_bytes} bytes")]
    TooLarge { max_bytes: usize },
    /// The connection failed before the end of the body.
    #[error("{0}")]
    Interrupted(String),
}

/// A large body waits for its user's limit on bytes in flight, and is returned off the relay thread.
pub async fn read_body<B>(
    response: impl Into<Response<B>>,
    max_bytes: usize,
) -> Result<Bytes, BodyError>
where
    B: Body<Data = Bytes, Error: Error> + Unpin,
{
    let body = response.into().into_body();
    let declared_length = body.size_hint().lower().min(max_bytes as u64) as usize;
    reserve_response_bytes(declared_length).await;
    let mut bytes = BytesMut::with_capacity(declared_length);
    let mut chunks = body.into_data_stream();
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|error| BodyError::Interrupted(format_error_chain(&error)))?;
        let length = bytes.len() + chunk.len();
        if length > max_bytes {
            return Err(BodyError::TooLarge { max_bytes });
        }
        if length > bytes.capacity().max(MAX_UNRESERVED_BYTES) {
            reserve_response_bytes(max_bytes).await;
            // Growing the buffer copies it.
            offload_if_large(length).await;
        }
        bytes.extend_from_slice(&chunk);
    }
    reserve_response_bytes(bytes.len()).await;
    offload_if_large(bytes.len()).await;
    Ok(bytes.freeze())
}
