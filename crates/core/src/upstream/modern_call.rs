//! A call to a modern server, which is repeated with the caller's responses while it needs input.

use std::sync::Arc;

use futures_util::future::try_join_all;
use gateway_protocol::{
    ErrorCode, RawJson, RawObject, RpcError,
    call::{CallError, CallResult},
};

use super::{
    input_requests::forward_input_requests, router::InFlightCall, rpc_client::RpcClient,
    tasks::wait_for_task,
};
use crate::catalog::Tool;

const MAX_ROUND_TRIPS: usize = 100;

pub(super) async fn execute_modern_call(
    client: &Arc<RpcClient>,
    call: &InFlightCall<'_>,
    method: &str,
    mut params: RawObject,
    tool: Option<&Tool>,
) -> CallResult {
    for round_trip in 0..MAX_ROUND_TRIPS {
        let mut result = match client.send_call_request(call, method, params.clone(), tool).await {
            Ok(result) => result,
            Err(CallError::Rpc(error)) => return Err(to_legacy_error(method, error).into()),
            Err(error) if round_trip > 0 => return Err(error.into_unknown_outcome()),
            Err(error) => return Err(error),
        };
        match result.get_str("resultType").as_deref() {
            Some("task") => return Box::pin(wait_for_task(client, call, result)).await,
            Some("input_required") => {}
            _ => return Ok(result),
        }
        let request_state = result.remove("requestState");
        let requests = result.remove("inputRequests").and_then(|requests| requests.as_object());
        let settings = &client.router.settings;
        let responses =
            forward_input_requests(settings, call.context, &requests.unwrap_or_default(), result)?;
        let responses = Box::pin(try_join_all(responses)).await?;
        params.remove("requestState");
        params.remove("inputResponses");
        if !responses.is_empty() {
            params.set("inputResponses", RawObject::from_iter(responses));
        }
        params = params.with_optional_member("requestState", request_state);
    }
    Err(CallError::Unknown(format!("it did not finish in {MAX_ROUND_TRIPS} round trips")))
}

/// Internally a missing resource has the more specific legacy code. The front end converts it back
/// for a modern client.
fn to_legacy_error(method: &str, error: RpcError) -> RpcError {
    let is_missing_resource = method == "resources/read"
        && error.get_code() == Some(ErrorCode::INVALID_PARAMS)
        && error.get_data().is_some_and(|data| data.get("uri").is_some());
    if is_missing_resource {
        error.with_member("code", RawJson::from_value(&ErrorCode::RESOURCE_NOT_FOUND))
    } else {
        error
    }
}
