//! JSON-RPC messages in server-sent events.

use gateway_net::{OversizedDataSink, SseData, SseEvent};
use gateway_protocol::{
    EnvelopeScanner, JsonRpcPayload, MAX_RESPONSE_DEPTH, Message, MessageError,
};

/// The name of the first event of the HTTP+SSE transport.
pub(super) const ENDPOINT_EVENT_NAME: &str = "endpoint";

pub type McpSseEvent = SseEvent<OversizedMessage>;

/// Extracts the id of an oversized message, so that only its own request fails.
#[derive(Default)]
pub struct OversizedMessage(EnvelopeScanner);

impl OversizedDataSink for OversizedMessage {
    fn write_chunk(&mut self, chunk: &[u8]) {
        self.0.scan_bytes(chunk);
    }
}

/// An event without data yields no messages, and a batch yields several.
pub fn parse_event_messages(
    event: McpSseEvent,
) -> impl Iterator<Item = Result<Message, MessageError>> {
    let payload = event.data.map(|data| match data {
        SseData::Complete(bytes) => JsonRpcPayload::parse(bytes.into(), MAX_RESPONSE_DEPTH),
        SseData::Oversized { sink, max_bytes } => {
            Err(MessageError::from_oversized(sink.0.finish(), max_bytes))
        }
    });
    payload.into_iter().flat_map(JsonRpcPayload::flatten)
}
