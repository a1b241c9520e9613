//! Forwards a modern server's `inputRequests` to the caller.

use gateway_protocol::{
    ErrorCode, RawJson, RawObject, RpcError,
    call::{CallError, CallEvent, InputRequest, InputRequestBatch},
};

use super::router::{CallContext, MAX_PENDING_INPUT_REQUESTS, RelaySettings};

type KeyedInputResponse = Result<(String, RawJson), CallError>;

/// Returns one future for each member of `requests`, in order. The modern protocol cannot reject
/// an input request, so a rejection fails the call.
pub(super) fn forward_input_requests(
    settings: &RelaySettings,
    context: &CallContext,
    requests: &RawObject,
    extra_fields: RawObject,
) -> Result<Vec<impl Future<Output = KeyedInputResponse> + use<>>, CallError> {
    if requests.iter().count() > MAX_PENDING_INPUT_REQUESTS {
        let cause = format!("it asked for more than {MAX_PENDING_INPUT_REQUESTS} inputs at once");
        return Err(CallError::Unknown(cause));
    }
    let caller = &context.caller;
    let timeout = settings.input_timeout;
    let mut input_requests = Vec::new();
    let mut responses = Vec::new();
    for (key, request) in requests.iter() {
        let request = request.as_object().unwrap_or_default();
        let method = request.get_str("method").unwrap_or_default();
        settings.check_relay_enabled(&method).map_err(to_call_error)?;
        if let Err(error) = caller.capabilities.check_request_support(&request) {
            let is_forwardable = caller.protocol_version.is_modern()
                && error.get_code() == Some(ErrorCode::MISSING_REQUIRED_CLIENT_CAPABILITY);
            return Err(if is_forwardable { error.into() } else { to_call_error(error) });
        }
        let key = key.to_owned();
        let (input_request, pending_input) = InputRequest::new(key.clone(), request);
        input_requests.push(input_request);
        responses.push(async move {
            let response = pending_input.wait_for_response(timeout).await.map_err(to_call_error)?;
            Ok((key, response.into()))
        });
    }
    if !input_requests.is_empty() {
        let batch = InputRequestBatch { requests: input_requests, extra_fields };
        context.emitter.emit(CallEvent::InputRequired(batch));
    }
    Ok(responses)
}

fn to_call_error(error: RpcError) -> CallError {
    CallError::Unknown(format!("it stopped to ask for input. {}", error.get_message()))
}
