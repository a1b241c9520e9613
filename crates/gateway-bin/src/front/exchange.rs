//! One request of a client, as the sequence of messages that are sent back.

use std::{sync::Arc, time::Duration};

use futures_util::future::OptionFuture;
use gateway_core::{
    Call, CallError, CallEvent, CallResult, CallUpdate, Caller, InputRequest, ProtocolVersion,
    RawJson, RawObject, caller::Principal,
};
use gateway_lazy::Exposure;
use gateway_protocol::{self as protocol, ErrorCode, call::InputRequestBatch};
use tokio::time::{Instant, timeout_at};

use super::{
    input_channel::InputRequestChannel, request::McpRequest, server::McpServer,
    sessions::CancellationHandle, suspended_calls::OriginalRequest, version_compat,
};

/// A legacy server sends input requests one by one. Those within this window share a round trip.
const INPUT_BATCH_WINDOW: Duration = Duration::from_millis(20);

pub struct RequestExchange {
    mcp: Arc<McpServer>,
    principal: Arc<Principal>,
    /// Null for a notification stream, which has no response.
    id: RawJson,
    protocol_version: ProtocolVersion,
    progress_token: Option<RawJson>,
    is_cacheable: bool,
    call: Call,
    input_delivery: InputDelivery,
}

/// How a server's input requests reach the client.
enum InputDelivery {
    Requests(InputRequestChannel),
    RoundTrip { request: Box<OriginalRequest>, batch: InputRequestBatch, deadline: Instant },
}

pub enum OutgoingMessage {
    /// A notification, or a server's request.
    Interim(String),
    /// The last message, with its code if it is an error.
    Response(String, Option<ErrorCode>),
}

impl OutgoingMessage {
    pub fn as_text(&self) -> &str {
        let (Self::Interim(text) | Self::Response(text, _)) = self;
        text
    }
}

impl RequestExchange {
    pub fn begin(mcp: &Arc<McpServer>, mut request: McpRequest) -> Self {
        request.caller.log_level = mcp.sessions.get_log_level(&request.caller);
        let principal = request.caller.principal.clone();
        let id = request.id.clone();
        let protocol_version = request.caller.protocol_version;
        let progress_token = request.progress_token.clone();
        let is_cacheable = version_compat::is_cacheable(&request.method);
        let (call, input_delivery) = if protocol_version.is_modern() {
            start_modern_call(mcp, request)
        } else {
            let session = mcp.sessions.get_or_create_session(&request.caller);
            let channel = InputRequestChannel::new(mcp.sessions.clone(), session);
            (mcp.handle_request(request), InputDelivery::Requests(channel))
        };
        let mcp = mcp.clone();
        Self {
            mcp,
            principal,
            id,
            protocol_version,
            progress_token,
            is_cacheable,
            call,
            input_delivery,
        }
    }

    /// Opens the stream of a legacy session's notifications that belong to no request.
    pub fn open_notification_stream(
        mcp: &Arc<McpServer>,
        caller: Caller,
        exposure: Exposure,
    ) -> Result<Self, CallError> {
        Ok(Self {
            mcp: mcp.clone(),
            principal: caller.principal.clone(),
            id: RawJson::NULL,
            protocol_version: caller.protocol_version,
            progress_token: None,
            is_cacheable: false,
            call: mcp.streams.open_legacy_stream(caller, &exposure)?,
            input_delivery: InputDelivery::Requests(InputRequestChannel::new(
                mcp.sessions.clone(),
                None,
            )),
        })
    }

    /// In the legacy protocol a disconnect is not a cancellation, so a write runs to completion.
    pub fn should_continue_after_disconnect(&self) -> bool {
        !self.protocol_version.is_modern() && !self.call.is_wait_only()
    }

    /// Rejects all open and future input requests.
    pub fn disconnect(&mut self) {
        if let InputDelivery::Requests(channel) = &mut self.input_delivery {
            channel.disconnect();
        }
    }

    /// Returns `None` once the client has cancelled the request. A revoked key ends it too.
    pub async fn next_unless_cancelled(
        &mut self,
        cancellation: Option<&CancellationHandle>,
    ) -> Option<OutgoingMessage> {
        let principal = self.principal.clone();
        let cancelled =
            OptionFuture::from(cancellation.map(CancellationHandle::wait_until_cancelled));
        tokio::select! {
            biased;
            Some(()) = cancelled => None,
            () = principal.revoked.cancelled() => {
                let reason = "the key is no longer valid, so the request was cancelled";
                self.build_response(Err(CallError::Unknown(reason.into())))
            }
            message = self.next() => message,
        }
    }

    /// Cancel safe. It must not be called again after it returns the response or `None`.
    async fn next(&mut self) -> Option<OutgoingMessage> {
        loop {
            let update = match &mut self.input_delivery {
                InputDelivery::Requests(channel) => tokio::select! {
                    biased;
                    message = channel.next() => return Some(OutgoingMessage::Interim(message)),
                    update = self.call.next() => update,
                },
                InputDelivery::RoundTrip { batch, .. } if batch.requests.is_empty() => {
                    self.call.next().await
                }
                InputDelivery::RoundTrip { request, batch, deadline } => {
                    let update = if *deadline > Instant::now() {
                        timeout_at(*deadline, self.call.next()).await.ok()
                    } else {
                        None
                    };
                    batch.requests.retain(InputRequest::is_open);
                    match update {
                        Some(update) => update,
                        None if batch.requests.is_empty() => continue,
                        None => {
                            let placeholder = Call::from_result(Ok(RawObject::new()));
                            let call = std::mem::replace(&mut self.call, placeholder);
                            let request = OriginalRequest::clone(request);
                            let batch = std::mem::take(batch);
                            CallUpdate::Done(
                                self.mcp.suspended_calls.suspend_call(request, batch, call),
                            )
                        }
                    }
                }
            };
            match update {
                CallUpdate::Done(result) => return self.build_response(result),
                CallUpdate::Event(event) => {
                    if let Some(notification) = self.handle_event(event) {
                        return Some(OutgoingMessage::Interim(notification));
                    }
                }
            }
        }
    }

    /// Returns the serialized notification for `event`, if the client is to receive one.
    fn handle_event(&mut self, event: CallEvent) -> Option<String> {
        match event {
            CallEvent::Progress(params) => {
                let params = params.with_member("progressToken", self.progress_token.clone()?);
                Some(protocol::serialize_notification(protocol::PROGRESS_METHOD, &params))
            }
            CallEvent::Notification { method, params } => {
                let is_supported = method != protocol::ELICITATION_COMPLETE_METHOD
                    || !self.protocol_version.is_modern();
                is_supported.then(|| protocol::serialize_notification(&method, &params))
            }
            CallEvent::InputRequired(batch) => {
                self.input_delivery.enqueue_requests(batch);
                None
            }
            CallEvent::TaskCreated => None,
        }
    }

    /// Returns `None` for a notification stream.
    fn build_response(&self, result: CallResult) -> Option<OutgoingMessage> {
        if self.id.is_null() {
            return None;
        }
        let result =
            result.map_err(CallError::into_rpc_error).or_else(|error| match &self.input_delivery {
                InputDelivery::RoundTrip { request, .. } => request
                    .build_input_required_result(&error)
                    .ok_or_else(|| error.into_modern_error()),
                InputDelivery::Requests(channel) => {
                    channel.record_url_elicitations(&error);
                    Err(error)
                }
            });
        let has_sign_in = self.mcp.handles.has_sign_in;
        let result = result.map(|result| {
            version_compat::adapt_result_to_version(
                self.protocol_version,
                self.is_cacheable,
                has_sign_in,
                result,
            )
        });
        let code = result.as_ref().err().and_then(|error| error.get_code());
        Some(OutgoingMessage::Response(
            protocol::serialize_response(&self.id, result.as_ref()),
            code,
        ))
    }
}

/// Resumes the suspended call that `requestState` names, or starts a new call.
fn start_modern_call(mcp: &Arc<McpServer>, mut request: McpRequest) -> (Call, InputDelivery) {
    let original_request = Box::new(OriginalRequest {
        caller: request.caller.clone(),
        method: request.method.clone(),
        params: request.params.clone(),
    });
    let request_state = request.params.get("requestState").filter(|state| !state.is_null());
    let (call, batch) = match request_state
        .map(|state| mcp.suspended_calls.resume_call(state, &original_request))
    {
        Some(Ok(resumed)) => resumed,
        Some(Err(error)) => {
            let admission = mcp.admit_request(&mut request);
            (admission.run_call(|| Err(error.into())), InputRequestBatch::default())
        }
        None => (mcp.handle_request(request), InputRequestBatch::default()),
    };
    (call, InputDelivery::RoundTrip { request: original_request, batch, deadline: Instant::now() })
}

impl InputDelivery {
    fn enqueue_requests(
        &mut self,
        InputRequestBatch { requests, extra_fields }: InputRequestBatch,
    ) {
        match self {
            Self::Requests(channel) => channel.enqueue_requests(requests),
            Self::RoundTrip { request, .. } if !request.supports_round_trips() => {
                for input_request in requests {
                    input_request.reject("This client cannot be asked during such a request.");
                }
            }
            Self::RoundTrip { batch, deadline, .. } => {
                if batch.requests.is_empty() {
                    // Only a modern server sets `extra_fields`, and its batch is complete.
                    let window =
                        if extra_fields.is_empty() { INPUT_BATCH_WINDOW } else { Duration::ZERO };
                    *deadline = Instant::now() + window;
                    batch.extra_fields = extra_fields;
                }
                batch.requests.extend(requests);
            }
        }
    }
}
