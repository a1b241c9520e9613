//! The interface that every transport implements.

use futures_util::future::BoxFuture;
use gateway_protocol::{
    ProtocolVersion, RawObject, call::CallResult, headers::ParamHeader, serialize_request,
};

/// The close reason of a connection that the gateway itself closed.
pub const STOPPED_CAUSE: &str = "it was stopped";

pub struct UpstreamRequest<'a> {
    /// Allocated by the gateway, so that the ids of different callers cannot collide.
    pub id: u64,
    pub method: &'a str,
    pub params: RawObject,
    pub protocol_version: ProtocolVersion,
    /// The tool parameters that HTTP mirrors in headers.
    pub param_headers: &'a [ParamHeader],
    /// The call that receives the other messages on this request's response stream.
    pub call_id: Option<u64>,
}

impl UpstreamRequest<'_> {
    pub(crate) fn to_json_string(&self) -> String {
        serialize_request(&self.id.into(), self.method, &self.params)
    }

    /// MCP forbids cancelling `initialize`, and a legacy server does not know `server/discover`.
    pub(crate) fn is_cancellable(&self) -> bool {
        !matches!(self.method, "initialize" | "server/discover")
    }
}

pub trait Transport: Send + Sync {
    /// Dropping the future cancels the request at the server.
    fn send_request<'a>(&'a self, request: UpstreamRequest<'a>) -> BoxFuture<'a, CallResult>;

    fn send_notification<'a>(
        &'a self,
        protocol_version: ProtocolVersion,
        method: &'a str,
        params: RawObject,
    ) -> BoxFuture<'a, ()>;

    /// Reads a legacy server's standalone stream until it ends, if the transport has one.
    /// Returns `true` if the caller should reopen it.
    fn receive_server_messages(&self, _protocol_version: ProtocolVersion) -> BoxFuture<'_, bool> {
        Box::pin(async { false })
    }

    /// Terminates the process or session, and waits until it has ended.
    fn close(&self) -> BoxFuture<'_, ()>;

    /// Whether a process or session may retain state between calls.
    fn is_stateful(&self) -> bool {
        true
    }

    fn get_pid(&self) -> Option<u32> {
        None
    }
}
