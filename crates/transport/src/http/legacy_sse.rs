//! The HTTP+SSE transport of MCP 2024-11-05. All messages from the server arrive on one event
//! stream, whose `endpoint` event contains the URL for the client's POST requests.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, Stream, StreamExt, future::BoxFuture};
use gateway_net::{
    BodyError, EVENT_STREAM_MIME_TYPE, Endpoint, EndpointRequest, SseData, is_event_stream,
};
use gateway_protocol::{
    ProtocolVersion, RawObject,
    call::{CallError, CallResult},
    serialize_notification,
};
use gateway_scheduler::Share;
use http::{HeaderValue, Method, StatusCode, header};

use super::{
    McpHttpClient, McpSseEvent, SESSION_LOST_CAUSE, events::ENDPOINT_EVENT_NAME,
    parse_event_messages,
};
use crate::{
    STOPPED_CAUSE, Transport, TransportHandler, UpstreamRequest,
    multiplexer::{MessageWriter, Multiplexer, NOTIFICATION_TIMEOUT},
};

/// The stream of another transport may never send an event.
const ENDPOINT_EVENT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum LegacySseError {
    #[error("{}", .0.get_cause())]
    Request(CallError),
    #[error("it answered HTTP {0}, and not with a stream")]
    NotEventStream(StatusCode),
    #[error(transparent)]
    Body(#[from] BodyError),
    #[error("its stream named no endpoint")]
    EndpointTimeout,
    #[error("its stream ended before it named an endpoint")]
    EndpointMissing,
    #[error("its stream named an endpoint on another origin")]
    CrossOriginEndpoint,
}

impl LegacySseError {
    /// Whether the error is a missing or invalid `endpoint` event, as opposed to a failed request.
    pub(super) fn is_endpoint_error(&self) -> bool {
        matches!(self, Self::EndpointTimeout | Self::EndpointMissing | Self::CrossOriginEndpoint)
    }
}

pub struct LegacySseTransport {
    multiplexer: Arc<Multiplexer<PostWriter>>,
}

struct PostWriter {
    client: Arc<McpHttpClient>,
    post_endpoint: Endpoint,
    handler: Arc<dyn TransportHandler>,
}

impl LegacySseTransport {
    pub async fn open(
        client: Arc<McpHttpClient>,
        handler: Arc<dyn TransportHandler>,
    ) -> Result<Self, LegacySseError> {
        let opened = tokio::time::timeout(ENDPOINT_EVENT_TIMEOUT, open_stream(&client)).await;
        let (post_endpoint, events) = opened.map_err(|_| LegacySseError::EndpointTimeout)??;
        let writer = PostWriter { client, post_endpoint, handler: handler.clone() };
        let multiplexer = Arc::new(Multiplexer::new(writer, handler));
        tokio::spawn(Share::get_unlimited().schedule(run_read_loop(multiplexer.clone(), events)));
        Ok(Self { multiplexer })
    }
}

/// Returns the endpoint for POST requests, and the events that follow the `endpoint` event.
async fn open_stream(
    client: &McpHttpClient,
) -> Result<
    (Endpoint, impl Stream<Item = Result<McpSseEvent, BodyError>> + Send + Unpin + use<>),
    LegacySseError,
> {
    let request = EndpointRequest::new(Method::GET)
        .with_header(header::ACCEPT, HeaderValue::from_static(EVENT_STREAM_MIME_TYPE));
    let response =
        client.send_request_to(&client.endpoint, request).await.map_err(LegacySseError::Request)?;
    if !is_event_stream(&response) {
        return Err(LegacySseError::NotEventStream(response.status()));
    }
    let base_endpoint = client.endpoint.get_final_endpoint(&response).clone();
    let mut events = client.read_events(response);
    while let Some(event) = events.next().await.transpose()? {
        if event.name.as_deref() == Some(ENDPOINT_EVENT_NAME)
            && let Some(SseData::Complete(url)) = event.data
        {
            let post_endpoint = base_endpoint
                .resolve_same_origin_url(String::from_utf8_lossy(&url).trim())
                .ok_or(LegacySseError::CrossOriginEndpoint)?;
            return Ok((post_endpoint, events));
        }
    }
    Err(LegacySseError::EndpointMissing)
}

/// The session ends with the stream, and the stream with the session.
async fn run_read_loop(
    multiplexer: Arc<Multiplexer<PostWriter>>,
    mut events: impl Stream<Item = Result<McpSseEvent, BodyError>> + Unpin,
) {
    let handler = &multiplexer.handler;
    let dispatch_events = async {
        loop {
            let event = match events.next().await {
                Some(Ok(event)) => event,
                Some(Err(error)) => return error.to_string(),
                None => return "its stream ended".to_owned(),
            };
            for message in parse_event_messages(event) {
                multiplexer.dispatch_message(message, None).await;
            }
        }
    };
    tokio::select! {
        cause = dispatch_events => handler.close(cause),
        () = handler.wait_until_closed() => {}
    }
    multiplexer.close(handler.get_close_reason().unwrap_or_default().into());
}

impl PostWriter {
    async fn post_message(&self, message: String) -> Result<(), CallError> {
        let request = EndpointRequest::post_json(message);
        let response = self.client.send_request_to(&self.post_endpoint, request).await?;
        let status = response.status();
        let body = self.client.read_body(response).await.unwrap_or_default();
        if status.is_success() {
            return Ok(());
        }
        if status == StatusCode::NOT_FOUND {
            self.handler.close(SESSION_LOST_CAUSE.into());
        }
        let cause = self.client.describe_error_response(status, &body, &*self.handler);
        if status.is_server_error() {
            Err(CallError::Unknown(cause))
        } else {
            Err(CallError::NotRun(cause))
        }
    }
}

impl MessageWriter for PostWriter {
    async fn write_message(&self, message: String, timeout: Duration) {
        let _ = tokio::time::timeout(timeout, self.post_message(message)).await;
    }
}

impl Transport for LegacySseTransport {
    fn send_request<'a>(&'a self, request: UpstreamRequest<'a>) -> BoxFuture<'a, CallResult> {
        Box::pin(async move {
            // The read loop closes the multiplexer only after the handler has closed.
            if let Some(reason) = self.multiplexer.handler.get_close_reason() {
                return Err(CallError::NotRun(reason.into()));
            }
            let response = self.multiplexer.register_request(&request)?;
            let post = self.multiplexer.writer.post_message(request.to_json_string());
            let mut result = std::pin::pin!(response.wait_for_result());
            // Some servers complete the POST only after the call, so the result does not wait for it.
            tokio::select! {
                biased;
                Err(error) = post => result.now_or_never().filter(is_response).unwrap_or(Err(error)),
                result = &mut result => result,
            }
        })
    }

    fn send_notification<'a>(
        &'a self,
        _: ProtocolVersion,
        method: &'a str,
        params: RawObject,
    ) -> BoxFuture<'a, ()> {
        let message = serialize_notification(method, &params);
        Box::pin(self.multiplexer.writer.write_message(message, NOTIFICATION_TIMEOUT))
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        self.multiplexer.handler.close(STOPPED_CAUSE.into());
        Box::pin(async {})
    }
}

/// A response takes precedence over a failed POST, and a failed POST over a closed stream.
fn is_response(result: &CallResult) -> bool {
    matches!(result, Ok(_) | Err(CallError::Rpc(_)))
}
