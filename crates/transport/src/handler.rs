//! The callbacks from a transport to its owner.

use futures_util::future::BoxFuture;
use gateway_protocol::{RawJson, RawObject};
use tokio_util::sync::WaitForCancellationFuture;

/// The serialized response to a server's request.
pub enum ServerRequestReply {
    Immediate(String),
    /// Resolves to `None` if the server cancels its request.
    Deferred(BoxFuture<'static, Option<String>>),
}

/// Receives a server's requests and notifications, and records when the connection closes.
///
/// `call_id` is the [`crate::UpstreamRequest::call_id`] of the request on whose response stream a
/// message arrived.
pub trait TransportHandler: Send + Sync + 'static {
    fn handle_notification(&self, method: String, params: RawObject, call_id: Option<u64>);

    fn handle_request(
        &self,
        id: RawJson,
        method: &str,
        params: RawObject,
        call_id: Option<u64>,
    ) -> ServerRequestReply;

    /// Called when the server's standalone stream has opened.
    fn mark_listening(&self);

    /// Only the first `cause` is recorded.
    fn close(&self, cause: String);

    fn get_close_reason(&self) -> Option<&str>;

    fn wait_until_closed(&self) -> WaitForCancellationFuture<'_>;

    /// Truncates a server's `output`, and removes secrets and control characters from it.
    fn sanitize_output(&self, output: &[u8]) -> String;
}
