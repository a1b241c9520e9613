//! JSON and JSON-RPC: parsing matches serde_json, and serialization loses nothing.

#![no_main]

use std::collections::BTreeMap;

use bytes::Bytes;
use gateway_protocol::{
    Envelope, ErrorCode, JsonRpcPayload, Message, MessageError, RawJson, RawObject,
    serialize_notification, serialize_request, serialize_response,
};
use serde_json::value::RawValue;

const MAX_DEPTH: usize = 6;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let bytes = Bytes::copy_from_slice(input);
    check_object(&bytes);
    let items = serde_json::from_slice::<Vec<&RawValue>>(input).ok();
    let items = items.filter(|items| (1..=100).contains(&items.len()));
    match (JsonRpcPayload::parse(bytes, MAX_DEPTH), items) {
        (Ok(JsonRpcPayload::Batch(batch)), Some(items)) => {
            assert_eq!(batch.len(), items.len());
            for (message, item) in batch.into_iter().zip(items) {
                check_message(item.get().as_bytes(), message);
            }
        }
        (Ok(JsonRpcPayload::Single(message)), None) => check_message(input, Ok(message)),
        (Err(error), None) => check_message(input, Err(error)),
        (payload, items) => panic!("{items:?} was parsed as {payload:?}"),
    }
});

fn check_object(bytes: &Bytes) {
    let expected = parse_members(bytes).filter(|_| compact_and_measure_depth(bytes).1 <= MAX_DEPTH);
    let parsed = RawObject::parse(bytes.clone(), MAX_DEPTH);
    assert_eq!(parsed.is_ok(), expected.is_some(), "{parsed:?}");
    let (Ok(object), Some(expected)) = (parsed, expected) else { return };

    assert!(object.iter().all(|(key, _)| expected.contains_key(key)));
    for (key, text) in &expected {
        let value = object.get(key).unwrap();
        assert_eq!(value.as_text(), *text);
        assert_eq!(value.as_str().map(String::from), serde_json::from_str(text).ok());
        assert_eq!(
            value.to_compact().as_text().as_bytes(),
            compact_and_measure_depth(text.as_bytes()).0
        );
    }
    assert_eq!(RawObject::parse(object.to_json().into_bytes(), MAX_DEPTH).unwrap(), object);

    let modified = object.with_member("id", RawJson::NULL);
    assert_eq!(modified.iter().filter(|(key, _)| *key == "id").count(), 1);
}

fn check_message(bytes: &[u8], parsed: Result<Message, MessageError>) {
    let serialized = match parsed {
        Ok(message) => serialize_message(&message),
        Err(MessageError { envelope: Envelope { id, .. }, error }) => {
            let codes = [ErrorCode::PARSE_ERROR, ErrorCode::INVALID_REQUEST];
            assert!(codes.contains(&error.get_code().unwrap()));
            if let Some(members) = parse_members(bytes).filter(|_| !id.is_null()) {
                assert_eq!(members["id"], id.as_text());
            }
            Message::parse(serialize_response(&id, Err(&error)).into(), MAX_DEPTH).unwrap();
            return;
        }
    };
    assert_eq!(
        serialize_message(&Message::parse(serialized.clone().into(), MAX_DEPTH).unwrap()),
        serialized
    );

    let input_members = parse_members(bytes).unwrap();
    for (key, actual) in parse_members(serialized.as_bytes()).unwrap() {
        let expected =
            input_members.get(&key).copied().filter(|text| *text != "null").unwrap_or("{}");
        // Members that the gateway parses may be serialized with different escapes.
        match key.as_str() {
            "id" | "error" => assert_eq!(actual, expected),
            "params" | "result" => {
                assert_eq!(parse_members(actual.as_bytes()), parse_members(expected.as_bytes()));
            }
            _ => {
                let decode_string = |text| serde_json::from_str::<String>(text).unwrap();
                assert_eq!(decode_string(actual), decode_string(expected));
            }
        }
    }
}

fn serialize_message(message: &Message) -> String {
    match message {
        Message::Request { id, method, params } => serialize_request(id, method, params),
        Message::Notification { method, params } => serialize_notification(method, params),
        Message::Response { id, result } => serialize_response(id, result.as_ref()),
    }
}

/// Returns the raw text of each member, as parsed by serde_json.
fn parse_members(bytes: &[u8]) -> Option<BTreeMap<String, &str>> {
    let members: BTreeMap<String, &RawValue> = serde_json::from_slice(bytes).ok()?;
    Some(members.into_iter().map(|(key, value)| (key, value.get())).collect())
}

/// Returns `json` without whitespace, and its nesting depth. This reference implementation scans
/// each byte, whereas the gateway searches for quotes.
fn compact_and_measure_depth(json: &[u8]) -> (Vec<u8>, usize) {
    let mut compact = Vec::new();
    let mut depth = 0;
    let mut max_depth = 0;
    let mut in_string = false;
    let mut is_escaped = false;
    for &byte in json {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = true,
            b'"' => in_string = !in_string,
            _ if in_string => {}
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth -= 1,
            b' ' | b'\t' | b'\r' | b'\n' => continue,
            _ => {}
        }
        max_depth = max_depth.max(depth);
        compact.push(byte);
    }
    (compact, max_depth)
}
