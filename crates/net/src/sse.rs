//! Decoding of server-sent events.
//!
//! The SSE libraries buffer an event without a limit, and can only be stopped by failing the
//! stream. This decoder passes oversized data to a sink, and continues with the next event.

use futures_util::{Stream, StreamExt, stream};
use gateway_scheduler::{offload_if_large, reserve_response_bytes};
use http::{Response, header};
use http_body_util::BodyExt;

use crate::{BodyError, EndpointResponse, body::MAX_UNRESERVED_BYTES, error::format_error_chain};

pub const EVENT_STREAM_MIME_TYPE: &str = "text/event-stream";

/// A longer line is ignored, unless it is a `data` field.
const MAX_FIELD_BYTES: usize = 64 << 10;

/// Receives the data of an event that is too large to buffer.
pub trait OversizedDataSink: Default {
    fn write_chunk(&mut self, chunk: &[u8]);
}

#[derive(Debug, Default, PartialEq)]
pub struct SseEvent<S> {
    pub name: Option<String>,
    pub id: Option<String>,
    pub retry_ms: Option<u64>,
    pub data: Option<SseData<S>>,
}

#[derive(Debug, PartialEq)]
pub enum SseData<S> {
    Complete(Vec<u8>),
    Oversized { sink: S, max_bytes: usize },
}

pub fn is_event_stream<B>(response: &Response<B>) -> bool {
    let content_type = response.headers().get(header::CONTENT_TYPE);
    content_type
        .is_some_and(|value| value.as_bytes().starts_with(EVENT_STREAM_MIME_TYPE.as_bytes()))
}

/// Data of more than `max_data_bytes` is written to a new `S` instead of being buffered.
pub fn decode_sse_events<S: OversizedDataSink + Send>(
    response: EndpointResponse,
    max_data_bytes: usize,
) -> impl Stream<Item = Result<SseEvent<S>, BodyError>> + Send + use<S> {
    let state = (response.into_data_stream(), SseDecoder::<S>::new(max_data_bytes));
    let batches = stream::unfold(state, move |(mut chunks, mut decoder)| async move {
        let events = match chunks.next().await? {
            Ok(chunk) => {
                let length = decoder.data.as_ref().map_or(0, Vec::len) + chunk.len();
                if length > MAX_UNRESERVED_BYTES {
                    reserve_response_bytes(max_data_bytes).await;
                    offload_if_large(length).await;
                }
                decoder.decode(&chunk).into_iter().map(Ok).collect()
            }
            Err(error) => vec![Err(BodyError::Interrupted(format_error_chain(&error)))],
        };
        Some((stream::iter(events), (chunks, decoder)))
    });
    batches.flatten().then(|event| async move {
        // One chunk can contain thousands of events, so yield to other tasks between them.
        tokio::task::coop::consume_budget().await;
        let length = match &event {
            Ok(SseEvent { data: Some(SseData::Complete(data)), .. }) => data.len(),
            _ => 0,
        };
        reserve_response_bytes(length).await;
        offload_if_large(length).await;
        event
    })
}

struct SseDecoder<S> {
    max_data_bytes: usize,
    /// The current line, up to the value if it is a `data` field.
    line: Vec<u8>,
    is_data_line: bool,
    is_after_carriage_return: bool,
    event: SseEvent<S>,
    data: Option<Vec<u8>>,
    /// Receives the data instead of `data` once it exceeds `max_data_bytes`.
    sink: Option<S>,
}

impl<S: OversizedDataSink> SseDecoder<S> {
    fn new(max_data_bytes: usize) -> Self {
        Self {
            max_data_bytes,
            line: Vec::new(),
            is_data_line: false,
            is_after_carriage_return: false,
            event: SseEvent::default(),
            data: None,
            sink: None,
        }
    }

    /// Returns the events that `chunk` completes.
    fn decode(&mut self, mut chunk: &[u8]) -> Vec<SseEvent<S>> {
        let mut events = Vec::new();
        while !chunk.is_empty() {
            if std::mem::take(&mut self.is_after_carriage_return) {
                chunk = chunk.strip_prefix(b"\n").unwrap_or(chunk);
            }
            let Some(line_end) = memchr::memchr2(b'\n', b'\r', chunk) else {
                self.append_to_line(chunk);
                break;
            };
            self.append_to_line(&chunk[..line_end]);
            events.extend(self.end_line());
            self.is_after_carriage_return = chunk[line_end] == b'\r';
            chunk = &chunk[line_end + 1..];
        }
        events
    }

    fn append_to_line(&mut self, mut bytes: &[u8]) {
        while !self.is_data_line && self.line.len() <= MAX_FIELD_BYTES {
            let Some(byte) = bytes.split_off_first() else { return };
            self.line.push(*byte);
            match self.line[..] {
                // A byte order mark.
                [0xef, 0xbb, 0xbf] => self.line.clear(),
                [b'd', b'a', b't', b'a', b':', first_byte] => self.start_data_line(first_byte),
                _ => {}
            }
        }
        if self.is_data_line {
            self.append_to_data(bytes);
        }
    }

    fn start_data_line(&mut self, first_byte: u8) {
        self.is_data_line = true;
        if self.data.is_some() || self.sink.is_some() {
            self.append_to_data(b"\n");
        }
        if first_byte != b' ' {
            self.append_to_data(&[first_byte]);
        }
    }

    fn append_to_data(&mut self, bytes: &[u8]) {
        if let Some(sink) = &mut self.sink {
            return sink.write_chunk(bytes);
        }
        let data = self.data.get_or_insert_default();
        if data.len() + bytes.len() <= self.max_data_bytes {
            return data.extend_from_slice(bytes);
        }
        let sink = self.sink.insert(S::default());
        sink.write_chunk(data);
        sink.write_chunk(bytes);
        self.data = None;
    }

    fn end_line(&mut self) -> Option<SseEvent<S>> {
        if self.line.is_empty() {
            return self.end_event();
        }
        if !std::mem::take(&mut self.is_data_line) && self.line.len() <= MAX_FIELD_BYTES {
            let line = String::from_utf8_lossy(&self.line);
            let (field, value) = line.split_once(':').unwrap_or((&line, ""));
            let value = value.trim_prefix(' ');
            match field {
                "event" => self.event.name = Some(value.into()),
                "id" => self.event.id = Some(value.into()),
                "retry" => self.event.retry_ms = value.trim().parse().ok(),
                _ => {}
            }
        }
        self.line.clear();
        None
    }

    fn end_event(&mut self) -> Option<SseEvent<S>> {
        let mut event = std::mem::take(&mut self.event);
        event.data = match self.sink.take() {
            Some(sink) => Some(SseData::Oversized { sink, max_bytes: self.max_data_bytes }),
            None => self.data.take().map(SseData::Complete),
        };
        let has_fields = event.name.is_some() || event.id.is_some() || event.retry_ms.is_some();
        (has_fields || event.data.is_some()).then_some(event)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl OversizedDataSink for Vec<u8> {
        fn write_chunk(&mut self, chunk: &[u8]) {
            self.extend_from_slice(chunk);
        }
    }

    #[test]
    fn events_do_not_depend_on_line_endings_or_chunk_size() {
        let oversized = "x".repeat(100);
        let stream = format!(
            "\u{feff}event: endpoint\ndata: /a:b\n\n: comment\n\nid: 1\nretry: 50\ndata:\n\n\
             data:{{\nunknown\ndata: }}\n\ndata: {oversized}\nid:2\n\ndata: 文\n\ndata: incomplete\n"
        );
        let create_event = |text: &str| SseEvent {
            data: Some(SseData::Complete(text.into())),
            ..SseEvent::default()
        };
        let sink = Vec::from(oversized);
        let expected = [
            SseEvent { name: Some("endpoint".into()), ..create_event("/a:b") },
            SseEvent { id: Some("1".into()), retry_ms: Some(50), ..SseEvent::default() },
            create_event("{\n}"),
            SseEvent {
                id: Some("2".into()),
                data: Some(SseData::Oversized { sink, max_bytes: 64 }),
                ..SseEvent::default()
            },
            create_event("文"),
        ];
        for line_ending in ["\n", "\r\n", "\r"] {
            let stream = stream.replace('\n', line_ending);
            for chunk_size in 1..=stream.len() {
                let mut decoder = SseDecoder::<Vec<u8>>::new(64);
                let chunks = stream.as_bytes().chunks(chunk_size);
                let events: Vec<_> = chunks.flat_map(|chunk| decoder.decode(chunk)).collect();
                assert_eq!(events, expected, "{line_ending:?} in chunks of {chunk_size}");
            }
        }
    }

    #[test]
    fn unterminated_lines_use_bounded_memory() {
        for prefix in ["data: ", "id: ", ":"] {
            let mut decoder = SseDecoder::<Vec<u8>>::new(64);
            decoder.decode(prefix.as_bytes());
            decoder.decode(&vec![b'x'; 4 * MAX_FIELD_BYTES]);
            assert!(decoder.line.len() <= MAX_FIELD_BYTES + 1 && decoder.data.is_none());
        }
    }
}
