//! The keys of a client's message that authorization and routing depend on, which must be unambiguous.

use super::{
    CANCELLED_METHOD, ErrorCode, Message, RpcError, meta, param_limits::check_param_lengths,
};
use crate::{
    RawObject,
    json::{AmbiguousKey, matches_case_folded},
};

const ENVELOPE_KEYS: &[&str] = &["jsonrpc", "id", "method", "params", "result", "error"];

/// The keys of `_meta` that the gateway sets or removes.
const META_KEYS: &[&str] = &[
    meta::PROTOCOL_VERSION,
    meta::CLIENT_CAPABILITIES,
    meta::CLIENT_INFO,
    meta::LOG_LEVEL,
    meta::RELATED_TASK,
    meta::SUBSCRIPTION_ID,
    "progressToken",
    "traceparent",
    "tracestate",
];

/// The keys of `params` by method, in addition to `_meta`.
const PARAM_KEYS: &[(&str, &[&str])] = &[
    ("tools/call", &["name", "arguments", "task", "requestState", "inputResponses"]),
    ("prompts/get", &["name", "arguments", "requestState", "inputResponses"]),
    ("resources/read", &["uri", "requestState", "inputResponses"]),
    ("resources/subscribe", &["uri"]),
    ("resources/unsubscribe", &["uri"]),
    ("completion/complete", &["ref"]),
    ("subscriptions/listen", &["notifications"]),
    ("tasks/get", &["taskId"]),
    ("tasks/result", &["taskId"]),
    ("tasks/cancel", &["taskId"]),
    ("tasks/update", &["taskId", "inputResponses"]),
    (CANCELLED_METHOD, &["requestId"]),
    ("tools/list", &[]),
    ("prompts/list", &[]),
    ("resources/list", &[]),
    ("resources/templates/list", &[]),
    ("tasks/list", &[]),
];

pub(super) fn check_envelope(envelope: &RawObject) -> Result<(), RpcError> {
    envelope.check_keys(ENVELOPE_KEYS).map_err(|error| {
        RpcError::new(ErrorCode::INVALID_REQUEST, format!("In the message, {error}."))
    })
}

pub(super) fn check_params(message: &Message) -> Result<(), RpcError> {
    let (Message::Request { method, params, .. } | Message::Notification { method, params }) =
        message
    else {
        return Ok(());
    };
    check_param_lengths(method, params)?;
    let to_rpc_error = |error| describe_ambiguity("params", &error);
    params.check_keys(get_param_keys(method)?).map_err(to_rpc_error)?;
    params.check_keys(&["_meta"]).map_err(to_rpc_error)?;
    check_member(params, "_meta", META_KEYS)?;
    match method.as_str() {
        "completion/complete" => check_member(params, "ref", &["type", "name", "uri"]),
        "subscriptions/listen" => {
            check_member(params, "notifications", &["resourceSubscriptions", "taskIds"])
        }
        _ => Ok(()),
    }
}

/// Rejects a case variant of a known method, which would be forwarded unchecked as an unknown one.
fn get_param_keys(method: &str) -> Result<&'static [&'static str], RpcError> {
    if let Some((_, keys)) = PARAM_KEYS.iter().find(|(known, _)| *known == method) {
        return Ok(keys);
    }
    if PARAM_KEYS.iter().any(|(known, _)| matches_case_folded(method, known)) {
        return Err(RpcError::method_not_found(method));
    }
    Ok(&[])
}

fn check_member(params: &RawObject, member: &str, keys: &[&str]) -> Result<(), RpcError> {
    let Some(value) = params.get(member).filter(|value| value.is_object()) else { return Ok(()) };
    // An object that cannot be opened would be forwarded with its keys unchecked.
    let object = value.as_object().ok_or_else(|| {
        RpcError::invalid_params(format!(
            "`{member}` must have at most 10,000 members, with keys that are valid Unicode."
        ))
    })?;
    object.check_keys(keys).map_err(|error| describe_ambiguity(member, &error))
}

fn describe_ambiguity(member: &str, error: &AmbiguousKey) -> RpcError {
    RpcError::invalid_params(format!("In `{member}`, {error}."))
}
