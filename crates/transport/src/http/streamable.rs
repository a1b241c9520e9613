//! The streamable HTTP transport: one POST for each request, with JSON or an event stream in return.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{StreamExt, future::BoxFuture};
use gateway_net::{BodyError, EndpointRequest, EndpointResponse, is_event_stream};
use gateway_protocol::{
    MAX_RESPONSE_DEPTH, Message, ProtocolVersion, RawObject,
    call::{CallError, CallResult},
    headers, meta, serialize_notification, serialize_request, with_meta,
};
use http::{HeaderValue, Method, StatusCode};

use super::{
    McpHttpClient, SESSION_LOST_CAUSE, add_mirrored_headers, events::ENDPOINT_EVENT_NAME,
    parse_event_messages,
};
use crate::{
    STOPPED_CAUSE, Transport, TransportHandler, UpstreamRequest,
    multiplexer::{MessageWriter, Multiplexer, NOTIFICATION_TIMEOUT},
};

/// The delay before a stream is resumed, unless the server sends a `retry` field.
const DEFAULT_RETRY_DELAY: Duration = Duration::from_secs(1);
const MIN_RETRY_DELAY: Duration = Duration::from_millis(50);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(30);

pub struct StreamableHttpTransport {
    client: Arc<McpHttpClient>,
    multiplexer: Multiplexer<SessionWriter>,
    had_standalone_stream: AtomicBool,
}

/// Sends the requests that belong to a legacy session and not to one call.
struct SessionWriter {
    client: Arc<McpHttpClient>,
    /// Set by `notifications/initialized`.
    protocol_version: OnceLock<ProtocolVersion>,
}

impl SessionWriter {
    async fn send_best_effort_request(&self, request: EndpointRequest, timeout: Duration) {
        let version = self.protocol_version.get().unwrap_or(&ProtocolVersion::LATEST_LEGACY);
        self.client.send_best_effort_request(add_version_header(request, *version), timeout).await;
    }
}

impl MessageWriter for SessionWriter {
    fn write_message(&self, message: String, timeout: Duration) -> impl Future<Output = ()> + Send {
        self.send_best_effort_request(EndpointRequest::post_json(message), timeout)
    }
}

#[derive(Default)]
struct SseResumeState {
    last_event_id: Option<HeaderValue>,
    retry_delay: Option<Duration>,
}

/// An event stream ended without the response.
#[derive(Debug, thiserror::Error)]
enum StreamError {
    #[error("its stream ended before the response")]
    Ended,
    #[error(transparent)]
    Body(#[from] BodyError),
}

impl StreamableHttpTransport {
    pub fn new(client: Arc<McpHttpClient>, handler: Arc<dyn TransportHandler>) -> Self {
        let writer = SessionWriter { client: client.clone(), protocol_version: OnceLock::new() };
        let multiplexer = Multiplexer::new(writer, handler);
        Self { client, multiplexer, had_standalone_stream: AtomicBool::new(false) }
    }

    async fn post_request(
        &self,
        request: &UpstreamRequest<'_>,
    ) -> Result<EndpointResponse, CallError> {
        let post = EndpointRequest::post_json(request.to_json_string());
        // No version is negotiated yet, and older servers reject a version that they do not know.
        if request.method == "initialize" {
            return self.client.start_session(post).await;
        }
        let mut post = add_version_header(post, request.protocol_version);
        if request.protocol_version.is_modern() {
            add_mirrored_headers(&mut post, request.method, &request.params, request.param_headers);
        }
        self.client.send_request(post).await
    }

    /// The rare branches are boxed to keep this future small.
    async fn execute_request(&self, request: &UpstreamRequest<'_>) -> CallResult {
        let response = self.post_request(request).await?;
        let status = response.status();
        if status.is_success() && is_event_stream(&response) {
            return Box::pin(self.read_stream_until_response(response, request)).await;
        }
        let body = self.client.read_body(response).await?;
        if self.client.is_session_lost(status) {
            return Err(self.handle_session_loss());
        }
        if let Ok(Message::Response { id, result }) =
            Message::parse(body.clone(), MAX_RESPONSE_DEPTH)
            && id.decode() == Some(request.id)
        {
            return Ok(result?);
        }
        // Servers built from the TypeScript SDK's examples return 400 for an unknown session.
        if status == StatusCode::BAD_REQUEST
            && self.client.has_session()
            && Box::pin(self.is_ping_rejected(request)).await
        {
            return Err(self.handle_session_loss());
        }
        let cause = self.client.describe_error_response(status, &body, &*self.multiplexer.handler);
        if status.is_client_error() || status.is_redirection() {
            Err(CallError::NotRun(cause))
        } else {
            Err(CallError::Unknown(cause))
        }
    }

    /// Distinguishes a lost session from an invalid request.
    async fn is_ping_rejected(&self, rejected_request: &UpstreamRequest<'_>) -> bool {
        let id = format!("ping-{}", rejected_request.id).into();
        let ping = EndpointRequest::post_json(serialize_request(&id, "ping", &RawObject::new()));
        let ping = add_version_header(ping, rejected_request.protocol_version);
        self.client.send_request(ping).await.is_ok_and(|response| {
            matches!(response.status(), StatusCode::BAD_REQUEST | StatusCode::NOT_FOUND)
        })
    }

    /// Closes the connection, so that its owner opens a new one and retries the call.
    fn handle_session_loss(&self) -> CallError {
        self.multiplexer.handler.close(SESSION_LOST_CAUSE.into());
        CallError::NotRun(SESSION_LOST_CAUSE.into())
    }

    /// A legacy server may end a stream early, and send the remainder to a GET with `Last-Event-ID`.
    async fn read_stream_until_response(
        &self,
        mut response: EndpointResponse,
        request: &UpstreamRequest<'_>,
    ) -> CallResult {
        let mut resume_state = SseResumeState::default();
        loop {
            let error =
                match self.read_event_stream(response, Some(request), &mut resume_state).await {
                    Ok(result) => return result,
                    Err(error) => CallError::Unknown(error.to_string()),
                };
            if resume_state.last_event_id.is_none() || request.protocol_version.is_modern() {
                return Err(error);
            }
            let delay = resume_state.retry_delay.unwrap_or(DEFAULT_RETRY_DELAY);
            tokio::time::sleep(delay.clamp(MIN_RETRY_DELAY, MAX_RETRY_DELAY)).await;
            let resume_request = EndpointRequest::new(Method::GET)
                .with_header(headers::LAST_EVENT_ID_HEADER, resume_state.last_event_id.clone());
            let resume_request = add_version_header(resume_request, request.protocol_version);
            response = match self.client.send_request(resume_request).await {
                Ok(response) if is_event_stream(&response) => response,
                _ => return Err(error),
            };
        }
    }

    /// Dispatches the messages of a stream, up to the response to `stream_owner`.
    async fn read_event_stream(
        &self,
        response: EndpointResponse,
        stream_owner: Option<&UpstreamRequest<'_>>,
        resume_state: &mut SseResumeState,
    ) -> Result<CallResult, StreamError> {
        let mut events = self.client.read_events(response);
        while let Some(event) = events.next().await {
            let event = event?;
            if event.name.as_deref() == Some(ENDPOINT_EVENT_NAME) {
                return Ok(Err(CallError::NotRun("it uses the legacy HTTP+SSE transport".into())));
            }
            if let Some(Ok(id)) = event.id.as_deref().map(HeaderValue::from_str) {
                resume_state.last_event_id = Some(id);
            }
            if let Some(retry_ms) = event.retry_ms {
                resume_state.retry_delay = Some(Duration::from_millis(retry_ms));
            }
            for message in parse_event_messages(event) {
                if let Some(result) = self.multiplexer.dispatch_message(message, stream_owner).await
                {
                    // A connection returns to the pool only when its body is read to the end.
                    tokio::spawn(tokio::time::timeout(NOTIFICATION_TIMEOUT, events.count()));
                    return Ok(result);
                }
            }
        }
        Err(StreamError::Ended)
    }

    async fn read_standalone_stream(&self, protocol_version: ProtocolVersion) -> bool {
        let request = add_version_header(EndpointRequest::new(Method::GET), protocol_version);
        let Ok(response) = self.client.send_request(request).await else {
            return true;
        };
        if !is_event_stream(&response) {
            let had_stream = self.had_standalone_stream.load(Relaxed);
            // Without an earlier stream, a 404 may only mean that the server does not route GET.
            if had_stream && self.client.is_session_lost(response.status()) {
                self.handle_session_loss();
            }
            return had_stream || response.status().is_server_error();
        }
        self.had_standalone_stream.store(true, Relaxed);
        self.multiplexer.handler.mark_listening();
        let _ = self.read_event_stream(response, None, &mut SseResumeState::default()).await;
        true
    }
}

impl Transport for StreamableHttpTransport {
    fn send_request<'a>(&'a self, request: UpstreamRequest<'a>) -> BoxFuture<'a, CallResult> {
        Box::pin(async move {
            // A modern server treats the closed stream as the cancellation.
            let guard = (!request.protocol_version.is_modern())
                .then(|| self.multiplexer.create_cancel_guard(&request));
            let result = self.execute_request(&request).await;
            if let Some(guard) = guard {
                guard.disarm();
            }
            result
        })
    }

    fn send_notification<'a>(
        &'a self,
        protocol_version: ProtocolVersion,
        method: &'a str,
        mut params: RawObject,
    ) -> BoxFuture<'a, ()> {
        let _ = self.multiplexer.writer.protocol_version.set(protocol_version);
        let mut method_header = None;
        if protocol_version.is_modern() {
            params = with_meta(params, meta::PROTOCOL_VERSION, protocol_version.as_str());
            method_header = Some(headers::encode_value(method));
        }
        let request = EndpointRequest::post_json(serialize_notification(method, &params))
            .with_header(headers::METHOD_HEADER, method_header);
        let request = add_version_header(request, protocol_version);
        Box::pin(self.client.send_best_effort_request(request, NOTIFICATION_TIMEOUT))
    }

    fn receive_server_messages(&self, protocol_version: ProtocolVersion) -> BoxFuture<'_, bool> {
        Box::pin(self.read_standalone_stream(protocol_version))
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            let Multiplexer { writer, handler, .. } = &self.multiplexer;
            if self.client.has_session() && handler.get_close_reason().is_none() {
                let request = EndpointRequest::new(Method::DELETE);
                writer.send_best_effort_request(request, NOTIFICATION_TIMEOUT).await;
            }
            handler.close(STOPPED_CAUSE.into());
        })
    }

    fn is_stateful(&self) -> bool {
        self.client.has_session()
    }
}

fn add_version_header(request: EndpointRequest, version: ProtocolVersion) -> EndpointRequest {
    request
        .with_header(headers::PROTOCOL_VERSION_HEADER, HeaderValue::from_static(version.as_str()))
}
