//! The JSON-RPC envelope: the only part of a message that the relay must understand.

use bytes::Bytes;

use super::{
    Envelope, ErrorCode, MAX_REQUEST_DEPTH, MessageKind, URL_ELICITATION_REQUIRED, client_keys,
};
use crate::json::{JsonError, RawJson, RawObject, write_string};

/// Ids are echoed and used as map keys, so they are kept short.
pub(super) const MAX_ID_BYTES: usize = 1024;

/// The answers to a batch wait in memory for the last of them.
const MAX_BATCH_MESSAGES: usize = 100;

/// What one body, line or event holds. Batches are of revision 2025-03-26.
#[derive(Debug)]
pub enum JsonRpcPayload {
    Single(Message),
    Batch(Vec<Result<Message, MessageError>>),
}

impl JsonRpcPayload {
    pub fn parse(bytes: Bytes, max_depth: usize) -> Result<Self, MessageError> {
        Self::parse_with(bytes, |message| Message::parse(message, max_depth))
    }

    /// Also rejects duplicates and case variants of the keys that authorization depends on.
    pub fn parse_from_client(bytes: Bytes) -> Result<Self, MessageError> {
        Self::parse_with(bytes, Message::parse_from_client)
    }

    fn parse_with(
        bytes: Bytes,
        parse_message: impl Fn(Bytes) -> Result<Message, MessageError>,
    ) -> Result<Self, MessageError> {
        if !bytes.trim_ascii_start().starts_with(b"[") {
            return parse_message(bytes).map(Self::Single);
        }
        let items = RawJson::parse_array(bytes, MAX_BATCH_MESSAGES).map_err(RpcError::from)?;
        let items = items.filter(|items| !items.is_empty()).ok_or_else(|| {
            RpcError::new(ErrorCode::INVALID_REQUEST, "a batch has 1 to 100 messages")
        })?;
        Ok(Self::Batch(items.into_iter().map(RawJson::into_bytes).map(parse_message).collect()))
    }

    /// Yields each message of a parsed packet, or the error if the packet is invalid as a whole.
    pub fn flatten(
        packet: Result<Self, MessageError>,
    ) -> impl Iterator<Item = Result<Message, MessageError>> {
        let (single, batch) = match packet {
            Ok(Self::Single(message)) => (Some(Ok(message)), Vec::new()),
            Ok(Self::Batch(batch)) => (None, batch),
            Err(error) => (Some(Err(error)), Vec::new()),
        };
        single.into_iter().chain(batch)
    }
}

#[derive(Debug)]
pub enum Message {
    Request {
        id: RawJson,
        method: String,
        params: RawObject,
    },
    Notification {
        method: String,
        params: RawObject,
    },
    /// An error that answers no particular request has a null id.
    Response {
        id: RawJson,
        result: Result<RawObject, RpcError>,
    },
}

/// Why bytes are not a message, and what could be read of its envelope.
#[derive(Debug)]
pub struct MessageError {
    pub envelope: Envelope,
    pub error: RpcError,
}

impl MessageError {
    pub fn from_oversized(envelope: Envelope, max_bytes: usize) -> Self {
        let message = format!("the message is larger than `max_message_bytes` ({max_bytes})");
        Self { envelope, error: RpcError::new(ErrorCode::INVALID_REQUEST, message) }
    }

    /// If the invalid message is a response, returns an error response that ends its request in its place.
    pub fn to_error_response(&self) -> Option<Message> {
        (self.envelope.kind == MessageKind::Response).then(|| {
            let message = format!("The response could not be read: {}", self.error.get_message());
            let error = RpcError::new(ErrorCode::INTERNAL_ERROR, message);
            Message::Response { id: self.envelope.id.clone(), result: Err(error) }
        })
    }
}

impl From<RpcError> for MessageError {
    fn from(error: RpcError) -> Self {
        Self { envelope: Envelope::UNKNOWN, error }
    }
}

impl From<JsonError> for RpcError {
    fn from(error: JsonError) -> Self {
        let code = match error {
            JsonError::Encoding | JsonError::Syntax(_) => ErrorCode::PARSE_ERROR,
            JsonError::TooDeep(_) | JsonError::NotAnObject => ErrorCode::INVALID_REQUEST,
        };
        Self::new(code, error.to_string())
    }
}

impl Message {
    pub fn parse(bytes: Bytes, max_depth: usize) -> Result<Self, MessageError> {
        Self::parse_with(bytes, max_depth, Self::from_envelope)
    }

    fn parse_from_client(bytes: Bytes) -> Result<Self, MessageError> {
        Self::parse_with(bytes, MAX_REQUEST_DEPTH, |envelope| {
            client_keys::check_envelope(&envelope)?;
            let message = Self::from_envelope(envelope)?;
            client_keys::check_params(&message)?;
            Ok(message)
        })
    }

    fn parse_with(
        bytes: Bytes,
        max_depth: usize,
        convert: impl FnOnce(RawObject) -> Result<Self, RpcError>,
    ) -> Result<Self, MessageError> {
        RawObject::parse(bytes.clone(), max_depth)
            .map_err(RpcError::from)
            .and_then(convert)
            .map_err(|error| MessageError { envelope: Envelope::scan(&bytes), error })
    }

    fn from_envelope(mut envelope: RawObject) -> Result<Self, RpcError> {
        let id = envelope.remove("id");
        let valid_id = id.clone().filter(is_valid_id);
        let invalid = |reason: &str| RpcError::new(ErrorCode::INVALID_REQUEST, reason);
        if envelope.get_str("jsonrpc").as_deref() != Some("2.0") {
            return Err(invalid(r#"`jsonrpc` must be "2.0""#));
        }

        let Some(method) = envelope.get("method") else {
            let result = match (envelope.remove("error"), envelope.get("result")) {
                (Some(error), _) if error.is_object() => Err(RpcError(error)),
                (_, Some(result)) => {
                    Ok(result.as_object().ok_or_else(|| invalid("`result` must be an object"))?)
                }
                _ => return Err(invalid("a message needs `method`, `result` or `error`")),
            };
            return Ok(Self::Response { id: valid_id.unwrap_or(RawJson::NULL), result });
        };
        let method =
            method.as_str().ok_or_else(|| invalid("`method` must be a string"))?.into_owned();
        let params = match envelope.get("params").filter(|params| !params.is_null()) {
            Some(params) => params
                .as_object()
                .ok_or_else(|| invalid("`params` must be an object of at most 10,000 members"))?,
            None => RawObject::new(),
        };
        match id {
            None => Ok(Self::Notification { method, params }),
            Some(id) if valid_id.is_some() => Ok(Self::Request { id, method, params }),
            Some(_) => Err(invalid("`id` must be a string or a number, of at most 1,024 bytes")),
        }
    }
}

pub(super) fn is_valid_id(id: &RawJson) -> bool {
    id.as_text().len() <= MAX_ID_BYTES
        && id.as_text().starts_with(|c| matches!(c, '"' | '-' | '0'..='9'))
}

/// A JSON-RPC error object. An upstream's is kept as it was sent.
#[derive(Clone, Debug, PartialEq)]
pub struct RpcError(pub RawJson);

impl RpcError {
    pub fn new(code: ErrorCode, message: impl AsRef<str>) -> Self {
        Self(
            RawObject::new()
                .with_member("code", RawJson::from_value(&code))
                .with_member("message", message.as_ref())
                .into(),
        )
    }

    pub fn invalid_params(message: impl AsRef<str>) -> Self {
        Self::new(ErrorCode::INVALID_PARAMS, message)
    }

    pub fn method_not_found(method: &str) -> Self {
        Self::new(ErrorCode::METHOD_NOT_FOUND, format!("Method not found: {method:.128}"))
    }

    #[must_use]
    pub fn with_member(self, key: &'static str, value: impl Into<RawJson>) -> Self {
        Self(self.to_object().with_member(key, value).into())
    }

    pub fn get_code(&self) -> Option<ErrorCode> {
        self.to_object().decode_member("code")
    }

    pub fn get_message(&self) -> String {
        self.to_object().get_str("message").unwrap_or_default().into_owned()
    }

    pub fn get_data(&self) -> Option<RawObject> {
        self.to_object().get_object("data")
    }

    /// The legacy code, which a modern client must never see.
    pub fn resource_not_found(uri: &str) -> Self {
        Self::new(ErrorCode::RESOURCE_NOT_FOUND, "Resource not found")
            .with_member("data", RawObject::new().with_member("uri", format!("{uri:.2048}")))
    }

    /// Without the codes that the modern protocol has retired.
    #[must_use]
    pub fn into_modern_error(self) -> Self {
        match self.get_code() {
            Some(ErrorCode::RESOURCE_NOT_FOUND) => {
                self.with_member("code", RawJson::from_value(&ErrorCode::INVALID_PARAMS))
            }
            Some(URL_ELICITATION_REQUIRED) => {
                self.with_member("code", RawJson::from_value(&ErrorCode::INTERNAL_ERROR))
            }
            _ => self,
        }
    }

    fn to_object(&self) -> RawObject {
        self.0.as_object().unwrap_or_default()
    }
}

pub fn serialize_request(id: &RawJson, method: &str, params: &RawObject) -> String {
    append_method_and_params(serialize_envelope_prefix(id, params.size_hint()), method, params)
}

pub fn serialize_notification(method: &str, params: &RawObject) -> String {
    append_method_and_params(
        serialize_envelope_prefix(&RawJson::NULL, params.size_hint()),
        method,
        params,
    )
}

pub fn serialize_response(id: &RawJson, result: Result<&RawObject, &RpcError>) -> String {
    let mut text = serialize_envelope_prefix(id, result.map_or(0, RawObject::size_hint));
    match result {
        Ok(result) => {
            text.push_str(r#","result":"#);
            result.write_json(&mut text);
        }
        Err(RpcError(error)) => text.extend([r#","error":"#, error.as_text()]),
    }
    text + "}"
}

/// MCP leaves out an id that is unknown, where plain JSON-RPC would write null.
fn serialize_envelope_prefix(id: &RawJson, payload_size: usize) -> String {
    let mut text = String::with_capacity(payload_size + id.as_text().len() + 96);
    text.push_str(r#"{"jsonrpc":"2.0""#);
    if !id.is_null() {
        text.extend([r#","id":"#, id.as_text()]);
    }
    text
}

fn append_method_and_params(mut text: String, method: &str, params: &RawObject) -> String {
    text.push_str(r#","method":"#);
    write_string(&mut text, method);
    text.push_str(r#","params":"#);
    params.write_json(&mut text);
    text + "}"
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_message(text: &'static str) -> Result<Message, MessageError> {
        Message::parse(text.into(), 8)
    }

    #[test]
    fn request_round_trips_unchanged() {
        let text =
            r#"{"jsonrpc":"2.0","id":90071992547409931,"method":"a/b","params":{"b":1.0,"a":[]}}"#;
        let Ok(Message::Request { id, method, params }) = parse_message(text) else { panic!() };
        assert_eq!(serialize_request(&id, &method, &params), text);
    }

    #[test]
    fn invalid_message_reports_error_code_and_id() {
        for (text, code, id) in [
            (r#"{"jsonrpc":"2.0","id":1,"#, -32700, "1"),
            ("[]", -32600, "null"),
            (r#"{"a":[[[[[[[[]]]]]]]]}"#, -32600, "null"),
            (r#"{"id":1,"method":"a"}"#, -32600, "1"),
            (r#"{"jsonrpc":"2.0","id":"x","method":7}"#, -32600, r#""x""#),
            (r#"{"jsonrpc":"2.0","id":2,"method":"a","params":[]}"#, -32600, "2"),
            (r#"{"jsonrpc":"2.0","id":null,"method":"a"}"#, -32600, "null"),
            (r#"{"jsonrpc":"2.0","id":3,"result":4}"#, -32600, "3"),
        ] {
            let fault = parse_message(text).unwrap_err();
            assert_eq!(
                (fault.error.get_code(), fault.envelope.id.as_text()),
                (Some(ErrorCode(code)), id),
                "{text}"
            );
        }
    }
}
