//! The `Mcp-*` headers of the modern protocol. A proxy may route by them, so they must match the
//! body.

use gateway_core::catalog::Tool;
use gateway_protocol::{ErrorCode, ProtocolVersion, RawObject, RpcError, headers};
use http::{HeaderMap, HeaderName};

pub fn check_mirrored_headers(
    request_headers: &HeaderMap,
    version: ProtocolVersion,
    method: &str,
    params: &RawObject,
) -> Result<(), RpcError> {
    let name = headers::get_target_name(method, params);
    let standard_headers = [
        (headers::PROTOCOL_VERSION_HEADER, Some(version.as_str())),
        (headers::METHOD_HEADER, Some(method)),
        (headers::NAME_HEADER, name.as_deref()),
    ];
    for (header, expected) in standard_headers {
        if expected.is_some()
            && request_headers.get(&header).and_then(headers::decode_value).as_deref() != expected
        {
            return Err(build_mismatch_error(&header));
        }
    }
    Ok(())
}

/// Checks the `Mcp-Param-*` headers that `tool` declares.
pub fn check_param_headers(
    request_headers: &HeaderMap,
    tool: &Tool,
    params: &RawObject,
) -> Result<(), RpcError> {
    match tool.param_headers.iter().find(|header| !header.matches_params(request_headers, params)) {
        Some(header) => Err(build_mismatch_error(&header.name)),
        None => Ok(()),
    }
}

/// A proxy may have read another value of a repeated header than the gateway does.
pub fn check_duplicate_headers(request_headers: &HeaderMap) -> Result<(), RpcError> {
    if request_headers.len() == request_headers.keys_len() {
        return Ok(());
    }
    for (name, value) in request_headers {
        if name.as_str().starts_with("mcp-") && request_headers[name] != *value {
            let message = format!("The header `{name}` is repeated with different values.");
            return Err(RpcError::new(ErrorCode::HEADER_MISMATCH, message));
        }
    }
    Ok(())
}

pub fn build_mismatch_error(header: &HeaderName) -> RpcError {
    RpcError::new(
        ErrorCode::HEADER_MISMATCH,
        format!("The header `{header}` is missing, or differs from the body."),
    )
}
