//! Recovers the id and the kind of a message that is too large or too malformed to parse.
//!
//! Each side numbers its own requests, so an id alone does not tell a response from a request.

use serde_json::value::RawValue;

use super::message::{MAX_ID_BYTES, is_valid_id};
use crate::RawJson;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MessageKind {
    /// A request, or a notification if it has no id.
    Request,
    Response,
    /// It has none of `method`, `params`, `result` and `error`.
    Unknown,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Envelope {
    /// Null if the message has no valid id.
    pub id: RawJson,
    pub kind: MessageKind,
    /// Whether it has the key `jsonrpc`. A JSON log line may have an `id` too.
    pub is_json_rpc: bool,
}

impl Envelope {
    pub const UNKNOWN: Self =
        Self { id: RawJson::NULL, kind: MessageKind::Unknown, is_json_rpc: false };

    pub fn scan(message: &[u8]) -> Self {
        let mut scanner = EnvelopeScanner::default();
        scanner.scan_bytes(message);
        scanner.finish()
    }
}

/// Reads the top-level members of one JSON object incrementally, in bounded memory and without validation.
#[derive(Default)]
pub struct EnvelopeScanner {
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
    is_finished: bool,
    /// The current top-level key or value, truncated to one byte more than `MAX_ID_BYTES`.
    token: Vec<u8>,
    is_id_value: bool,
    id: Option<RawJson>,
    has_version: bool,
    has_method: bool,
    has_params: bool,
    has_result_or_error: bool,
}

impl EnvelopeScanner {
    pub fn scan_bytes(&mut self, mut bytes: &[u8]) {
        while !self.is_finished {
            if self.is_in_string && !self.is_escaped {
                let length = memchr::memchr2(b'"', b'\\', bytes).unwrap_or(bytes.len());
                self.append_to_token(&bytes[..length]);
                bytes = &bytes[length..];
            }
            let Some(byte) = bytes.split_off_first() else { return };
            self.scan_byte(*byte);
        }
    }

    pub fn finish(self) -> Envelope {
        let kind = if self.has_method {
            MessageKind::Request
        } else if self.has_result_or_error {
            MessageKind::Response
        } else if self.has_params {
            MessageKind::Request
        } else {
            MessageKind::Unknown
        };
        Envelope { id: self.id.unwrap_or(RawJson::NULL), kind, is_json_rpc: self.has_version }
    }

    fn scan_byte(&mut self, byte: u8) {
        if self.is_in_string {
            self.is_in_string = self.is_escaped || byte != b'"';
            self.is_escaped = !self.is_escaped && byte == b'\\';
            return self.append_to_token(&[byte]);
        }
        match (self.depth, byte) {
            (0, b'{') => self.depth = 1,
            (0, _) => self.is_finished = !byte.is_ascii_whitespace(),
            (1, b':') => self.end_key(),
            (1, b',') => self.end_value(),
            (1, b'}' | b']') => {
                self.end_value();
                self.is_finished = true;
            }
            (_, b'{' | b'[') => self.depth += 1,
            (_, b'}' | b']') => self.depth -= 1,
            _ => {
                self.is_in_string = byte == b'"';
                self.append_to_token(&[byte]);
            }
        }
    }

    fn append_to_token(&mut self, bytes: &[u8]) {
        if self.depth == 1 {
            let capacity = MAX_ID_BYTES + 1 - self.token.len();
            self.token.extend_from_slice(&bytes[..bytes.len().min(capacity)]);
        }
    }

    fn end_key(&mut self) {
        let key: String = serde_json::from_slice(&self.token).unwrap_or_default();
        self.token.clear();
        self.is_id_value = key == "id";
        match key.to_ascii_lowercase().as_str() {
            "jsonrpc" => self.has_version = true,
            "method" => self.has_method = true,
            "params" => self.has_params = true,
            "result" | "error" => self.has_result_or_error = true,
            _ => {}
        }
    }

    fn end_value(&mut self) {
        if std::mem::take(&mut self.is_id_value) && self.token.len() <= MAX_ID_BYTES {
            let value = serde_json::from_slice::<&RawValue>(&self.token).ok();
            self.id = value.map(RawJson::from_value).filter(is_valid_id);
        }
        self.token.clear();
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn envelope_is_independent_of_member_order_and_chunk_size() {
        let payload =
            format!(r#"{{"id":0,"method":"m","result":["{}"]}}"#, r#"\"},\\"#.repeat(400));
        let mut rng = StdRng::seed_from_u64(5);
        for (kind, keys) in [
            (MessageKind::Request, &["method", "params"][..]),
            (MessageKind::Request, &["params"]),
            (MessageKind::Response, &["result"]),
            (MessageKind::Response, &["error"]),
            (MessageKind::Unknown, &[]),
        ] {
            let mut members = vec![r#""jsonrpc":"2.0""#.to_owned(), r#" "id" : "a,\"}" "#.into()];
            members
                .extend(keys.iter().chain(&["other"]).map(|key| format!(r#""{key}":{payload}"#)));
            for _ in 0..50 {
                members.shuffle(&mut rng);
                let message = format!(" {{{}}}\r", members.join(","));
                let mut scanner = EnvelopeScanner::default();
                for chunk in message.as_bytes().chunks(rng.random_range(1..100)) {
                    scanner.scan_bytes(chunk);
                }
                let expected = Envelope { id: "a,\"}".into(), kind, is_json_rpc: true };
                assert_eq!(scanner.finish(), expected);
            }
        }
    }

    #[test]
    fn id_must_be_complete_string_or_number() {
        let oversized_id = format!(r#"{{"id":{}}}"#, "1".repeat(MAX_ID_BYTES + 1));
        let messages = [r#"{"id":true}"#, r#"{"id":[1]}"#, r#"{"id":12"#, r#"log {"id":1}"#];
        for message in messages.into_iter().chain([oversized_id.as_str()]) {
            assert_eq!(Envelope::scan(message.as_bytes()), Envelope::UNKNOWN, "{message}");
        }
    }
}
