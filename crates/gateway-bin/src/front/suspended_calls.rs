//! Sends a server's input requests to a modern client as a round trip. The call is suspended here
//! until the client retries its request.

use std::{sync::Arc, task::Poll, time::Duration};

use dashmap::DashMap;
use futures_util::future::join_all;
use gateway_base::generate_random_hex;
use gateway_core::{Call, CallResult, Caller, InputRequest, RawJson, RawObject};
use gateway_protocol::{
    ELICITATION_METHOD, RpcError, URL_ELICITATION_REQUIRED, call::InputRequestBatch,
};
use parking_lot::Mutex;
use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;

use super::handles::McpHandles;

/// How long a call waits for the retry after its input requests were withdrawn or timed out.
const SUSPENDED_CALL_RETENTION: Duration = Duration::from_mins(1);

pub struct SuspendedCalls {
    handles: Arc<McpHandles>,
    /// Keyed by `requestState`, which is random and too long to guess.
    calls: Arc<DashMap<String, SuspendedCall>>,
}

struct SuspendedCall {
    original_request: OriginalRequest,
    batch: InputRequestBatch,
    call: Arc<Mutex<Option<Call>>>,
    _poll_task: AbortOnDropHandle<()>,
}

/// The parts of a request that its retry must repeat.
#[derive(Clone)]
pub struct OriginalRequest {
    pub caller: Caller,
    pub method: String,
    pub params: RawObject,
}

impl OriginalRequest {
    /// The protocol forbids round trips on list methods and completion.
    pub fn supports_round_trips(&self) -> bool {
        !self.method.ends_with("/list") && self.method != "completion/complete"
    }

    fn matches_retry(&self, retry: &Self) -> bool {
        // An empty object is equivalent to an absent param.
        let decode_param = |request: &Self, key| {
            let value: Option<Value> = request.params.decode_member(key);
            value.filter(|value| !value.as_object().is_some_and(|object| object.is_empty()))
        };
        let is_param_equal = |key| {
            self.params.get(key) == retry.params.get(key)
                || decode_param(self, key) == decode_param(retry, key)
        };
        self.caller.get_user_id() == retry.caller.get_user_id()
            && self.method == retry.method
            && ["name", "uri", "arguments"].into_iter().all(is_param_equal)
    }

    /// Converts a legacy server's URL elicitation error to a round trip, which suspends no call.
    pub fn build_input_required_result(&self, error: &RpcError) -> Option<RawObject> {
        let responses = self.params.get_object("inputResponses").unwrap_or_default();
        let is_declined = responses
            .iter()
            .filter_map(|(_, response)| response.as_object())
            .any(|response| response.get_str("action").as_deref() != Some("accept"));
        if error.get_code() != Some(URL_ELICITATION_REQUIRED)
            || is_declined
            || !self.supports_round_trips()
        {
            return None;
        }
        let elicitations = error.get_data()?.get_objects("elicitations");
        let requests = elicitations.into_iter().enumerate().map(|(index, params)| {
            let request = RawObject::new()
                .with_member("method", ELICITATION_METHOD)
                .with_member("params", params);
            self.caller.capabilities.check_request_support(&request).ok()?;
            Some((format!("page-{index}"), RawJson::from(request)))
        });
        let requests =
            requests.collect::<Option<RawObject>>().filter(|requests| !requests.is_empty())?;
        Some(
            RawObject::new()
                .with_member("resultType", "input_required")
                .with_member("inputRequests", requests),
        )
    }
}

impl SuspendedCalls {
    pub fn new(handles: Arc<McpHandles>) -> Self {
        Self { handles, calls: Arc::default() }
    }

    /// Returns the `input_required` result.
    pub fn suspend_call(
        &self,
        original_request: OriginalRequest,
        batch: InputRequestBatch,
        call: Call,
    ) -> CallResult {
        let permit =
            self.handles.pipeline.admission.acquire_stream_permit(&original_request.caller)?;
        let request_state = generate_random_hex::<16>();
        let input_requests: RawObject = batch
            .requests
            .iter()
            .map(|input| (input.key.as_str(), input.request.to_json()))
            .collect();
        let result = batch
            .extra_fields
            .clone()
            .with_member("resultType", "input_required")
            .with_member("inputRequests", input_requests)
            .with_member("requestState", request_state.as_str());

        let call = Arc::new(Mutex::new(Some(call)));
        let polled_call = call.clone();
        let calls = self.calls.clone();
        let key = request_state.clone();
        let shutdown_token = self.handles.shutdown_token.clone();
        let principal = original_request.caller.principal.clone();
        let close_signals: Vec<_> =
            batch.requests.iter().map(|input| input.get_close_token().cancelled_owned()).collect();
        let poll_task = async move {
            // The call must be polled to observe that its server has withdrawn a request.
            let poll_call = std::future::poll_fn(|context| {
                if let Some(call) = &mut *polled_call.lock() {
                    let _ = call.poll_completion(context);
                }
                Poll::<()>::Pending
            });
            let expiry = async {
                join_all(close_signals).await;
                tokio::time::sleep(SUSPENDED_CALL_RETENTION).await;
            };
            tokio::select! {
                () = poll_call => {}
                () = expiry => {}
                () = shutdown_token.cancelled() => {}
                () = principal.revoked.cancelled() => {}
            }
            calls.remove(&key);
            drop(permit);
        };
        self.calls.entry(request_state).or_insert_with(|| SuspendedCall {
            original_request,
            batch,
            call,
            _poll_task: AbortOnDropHandle::new(tokio::spawn(poll_task)),
        });
        Ok(result)
    }

    /// Delivers the responses in `retry`, and returns the call with its open input requests.
    pub fn resume_call(
        &self,
        request_state: &RawJson,
        retry: &OriginalRequest,
    ) -> Result<(Call, InputRequestBatch), RpcError> {
        let build_error = || {
            RpcError::invalid_params(
                "This `requestState` is not of this request, or was used, or has expired. The \
                 call may have done part of its work.",
            )
        };
        let key = request_state.as_str().ok_or_else(build_error)?;
        let (_, SuspendedCall { mut batch, call, .. }) = self
            .calls
            .remove_if(&*key, |_, suspended| suspended.original_request.matches_retry(retry))
            .ok_or_else(build_error)?;
        let call = call.lock().take().ok_or_else(build_error)?;
        let responses = retry.params.get_object("inputResponses").unwrap_or_default();
        for request in &batch.requests {
            if let Some(response) = responses.get_object(&request.key) {
                request.send_response(Ok(response));
            }
        }
        batch.requests.retain(InputRequest::is_open);
        Ok((call, batch))
    }
}
