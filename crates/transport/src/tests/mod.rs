//! The transports against mock servers. Each mock blocks until the test responds, so no test
//! depends on timing.

mod http;
mod multiplexer;
mod stdio;

use std::sync::{Arc, OnceLock};

use gateway_protocol::{ProtocolVersion, RawJson, RawObject, serialize_response};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::sync::{CancellationToken, WaitForCancellationFuture};

use crate::{ServerRequestReply, TransportHandler, UpstreamRequest};

const CALL_ID: u64 = 77;
const MAX_MESSAGE_BYTES: usize = 1024;

/// Records notifications. It responds to `ping` immediately, and defers other responses.
#[derive(Default)]
struct RecordingHandler {
    /// The method and call id of each notification.
    notifications: Mutex<Vec<(String, Option<u64>)>>,
    close_reason: OnceLock<String>,
    close_token: CancellationToken,
}

impl TransportHandler for RecordingHandler {
    fn handle_notification(&self, method: String, _: RawObject, call_id: Option<u64>) {
        self.notifications.lock().push((method, call_id));
    }

    fn handle_request(
        &self,
        id: RawJson,
        method: &str,
        _: RawObject,
        _: Option<u64>,
    ) -> ServerRequestReply {
        let response = serialize_response(&id, Ok(&RawObject::new()));
        match method {
            "ping" => ServerRequestReply::Immediate(response),
            _ => ServerRequestReply::Deferred(Box::pin(async { Some(response) })),
        }
    }

    fn mark_listening(&self) {}

    fn close(&self, cause: String) {
        let _ = self.close_reason.set(cause);
        self.close_token.cancel();
    }

    fn get_close_reason(&self) -> Option<&str> {
        self.close_reason.get().map(String::as_str)
    }

    fn wait_until_closed(&self) -> WaitForCancellationFuture<'_> {
        self.close_token.cancelled()
    }

    fn sanitize_output(&self, output: &[u8]) -> String {
        String::from_utf8_lossy(output).into()
    }
}

fn create_handler() -> Arc<RecordingHandler> {
    Arc::default()
}

fn build_request(id: u64, method: &'static str) -> UpstreamRequest<'static> {
    UpstreamRequest {
        id,
        method,
        params: RawObject::new(),
        protocol_version: ProtocolVersion::LATEST_LEGACY,
        param_headers: &[],
        call_id: Some(CALL_ID),
    }
}

fn build_result(id: u64) -> RawObject {
    RawObject::new().with_member("request", id)
}

/// Returns the response whose result is [`build_result`] of the same `id`.
fn build_response(id: u64) -> Value {
    json!({ "jsonrpc": "2.0", "id": id, "result": { "request": id } })
}

fn build_cancellation(id: u64) -> Value {
    json!({ "jsonrpc": "2.0", "method": "notifications/cancelled", "params": { "requestId": id } })
}
