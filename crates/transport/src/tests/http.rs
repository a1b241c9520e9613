use std::convert::Infallible;

use ::http::{HeaderMap, Method, Response, StatusCode, Uri};
use axum::body::Body;
use futures_util::{future::BoxFuture, stream};
use gateway_base::Secret;
use gateway_protocol::call::{CallError, CallResult};
use tokio::{
    net::TcpListener,
    sync::{mpsc, oneshot},
    task::JoinHandle,
};

use super::*;
use crate::{
    FallbackTransport, HttpOptions, McpHttpClient, StreamableHttpTransport, TokenProvider,
    Transport,
};

/// A request that the mock server has received, and not yet responded to.
struct ReceivedRequest {
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Value,
    response_sender: oneshot::Sender<Response<Body>>,
}

impl ReceivedRequest {
    fn send_response(self, status: StatusCode, body: Value) {
        let response = Response::builder().status(status).header("mcp-session-id", "session-1");
        let _ = self.response_sender.send(response.body(body.to_string().into()).unwrap());
    }

    /// The stream ends when the returned sender is dropped.
    fn start_event_stream(self, first_events: String) -> mpsc::UnboundedSender<String> {
        let (sender, mut receiver) = mpsc::unbounded_channel();
        sender.send(first_events).unwrap();
        let chunks = stream::poll_fn(move |context| {
            receiver.poll_recv(context).map(|chunk| chunk.map(Ok::<String, Infallible>))
        });
        let response = Response::builder().header("content-type", "text/event-stream");
        let _ = self.response_sender.send(response.body(Body::from_stream(chunks)).unwrap());
        sender
    }
}

struct TestHarness {
    transport: Arc<dyn Transport>,
    handler: Arc<RecordingHandler>,
    requests: mpsc::UnboundedReceiver<ReceivedRequest>,
}

impl TestHarness {
    async fn start<T: Transport + 'static>(
        create_transport: fn(Arc<McpHttpClient>, Arc<dyn TransportHandler>) -> T,
        token_provider: Option<Box<dyn TokenProvider>>,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/mcp", listener.local_addr().unwrap()).parse().unwrap();
        let (sender, requests) = mpsc::unbounded_channel();
        let handle_request = move |method: Method, uri: Uri, headers: HeaderMap, body: String| {
            let (response_sender, response) = oneshot::channel();
            let body = serde_json::from_str(&body).unwrap_or_default();
            let _ = sender.send(ReceivedRequest { method, uri, headers, body, response_sender });
            async { response.await.unwrap_or_default() }
        };
        let router = axum::Router::new().fallback(handle_request);
        tokio::spawn(axum::serve(listener, router).into_future());

        let client = McpHttpClient::open(HttpOptions {
            url,
            headers: HeaderMap::new(),
            ca_file: None,
            token_provider,
            max_message_bytes: MAX_MESSAGE_BYTES,
        });
        let handler = create_handler();
        let transport = Arc::new(create_transport(Arc::new(client.unwrap()), handler.clone()));
        Self { transport, handler, requests }
    }

    async fn start_session() -> Self {
        let mut harness = Self::start(StreamableHttpTransport::new, None).await;
        let result = harness.spawn_request(build_request(1, "initialize"));
        let request = harness.receive_request().await;
        assert!(!request.headers.contains_key("mcp-protocol-version"));
        request.send_response(StatusCode::OK, build_response(1));
        result.await.unwrap().unwrap();
        harness
    }

    /// Returns the result of `initialize`, and the GET request that follows its rejection.
    async fn reject_initialize(&mut self) -> (JoinHandle<CallResult>, ReceivedRequest) {
        let result = self.spawn_request(build_request(1, "initialize"));
        self.receive_request().await.send_response(StatusCode::METHOD_NOT_ALLOWED, Value::Null);
        (result, self.receive_request().await)
    }

    fn spawn_request(&self, request: UpstreamRequest<'static>) -> JoinHandle<CallResult> {
        let transport = self.transport.clone();
        tokio::spawn(async move { transport.send_request(request).await })
    }

    async fn receive_request(&mut self) -> ReceivedRequest {
        self.requests.recv().await.unwrap()
    }
}

#[tokio::test]
async fn status_404_in_session_closes_connection_and_fails_request_as_not_run() {
    let mut harness = TestHarness::start_session().await;
    let result = harness.spawn_request(build_request(2, "tools/call"));
    let request = harness.receive_request().await;
    assert_eq!(request.headers["mcp-session-id"], "session-1");
    request.send_response(StatusCode::NOT_FOUND, Value::Null);
    assert!(matches!(result.await.unwrap(), Err(CallError::NotRun(_))));
    assert!(harness.handler.get_close_reason().is_some());
}

#[tokio::test]
async fn status_500_fails_modern_request_as_unknown() {
    let mut harness = TestHarness::start(StreamableHttpTransport::new, None).await;
    let result = harness.spawn_request(UpstreamRequest {
        params: RawObject::new().with_member("name", "echo"),
        protocol_version: ProtocolVersion::MODERN,
        ..build_request(1, "tools/call")
    });
    let request = harness.receive_request().await;
    assert_eq!(request.headers["mcp-method"], "tools/call");
    assert_eq!(request.headers["mcp-name"], "echo");
    request.send_response(StatusCode::INTERNAL_SERVER_ERROR, Value::Null);
    assert!(matches!(result.await.unwrap(), Err(CallError::Unknown(_))));
}

#[tokio::test]
async fn dropped_legacy_request_is_cancelled_in_its_session() {
    let mut harness = TestHarness::start_session().await;
    let result = harness.spawn_request(build_request(2, "tools/call"));
    let _blocked_request = harness.receive_request().await;
    result.abort();
    let cancellation = harness.receive_request().await;
    assert_eq!(cancellation.body, build_cancellation(2));
    assert_eq!(cancellation.headers["mcp-session-id"], "session-1");
}

#[tokio::test]
async fn interrupted_stream_resumes_from_last_event_id() {
    let mut harness = TestHarness::start_session().await;
    let result = harness.spawn_request(build_request(2, "tools/call"));
    let notification = json!({ "jsonrpc": "2.0", "method": "notifications/message" });
    let events = format!("id: event-1\nretry: 1\ndata: {notification}\n\n");
    harness.receive_request().await.start_event_stream(events);

    let resume_request = harness.receive_request().await;
    assert_eq!(resume_request.method, Method::GET);
    assert_eq!(resume_request.headers["last-event-id"], "event-1");
    resume_request.start_event_stream(format!("data: {}\n\n", build_response(2)));
    assert_eq!(result.await.unwrap(), Ok(build_result(2)));
    let expected = [("notifications/message".to_owned(), Some(CALL_ID))];
    assert_eq!(*harness.handler.notifications.lock(), expected);
}

#[tokio::test]
async fn oversized_event_fails_its_request_before_stream_ends() {
    let mut harness = TestHarness::start_session().await;
    let result = harness.spawn_request(build_request(2, "tools/call"));
    let text = "x".repeat(MAX_MESSAGE_BYTES);
    let response = json!({ "jsonrpc": "2.0", "result": { "text": text }, "id": 2 });
    let _stream =
        harness.receive_request().await.start_event_stream(format!("data: {response}\n\n"));
    assert!(matches!(result.await.unwrap(), Err(CallError::Unknown(_))));
}

struct RenewingTokenProvider;

impl TokenProvider for RenewingTokenProvider {
    fn get_token<'a>(
        &'a self,
        rejected_token: Option<&'a Secret>,
    ) -> BoxFuture<'a, Result<Option<Secret>, CallError>> {
        let token = if rejected_token.is_some() { "renewed" } else { "expired" };
        Box::pin(async move { Ok(Some(token.to_owned().into())) })
    }

    fn get_reconnect_hint(&self) -> Option<String> {
        None
    }
}

#[tokio::test]
async fn status_401_is_retried_once_and_its_body_is_not_reported() {
    let token_provider = Box::new(RenewingTokenProvider);
    let mut harness = TestHarness::start(StreamableHttpTransport::new, Some(token_provider)).await;
    let result = harness.spawn_request(build_request(1, "tools/call"));
    for expected in ["Bearer expired", "Bearer renewed"] {
        let request = harness.receive_request().await;
        assert_eq!(request.headers["authorization"], expected);
        request.send_response(StatusCode::UNAUTHORIZED, expected.into());
    }
    let expected = CallError::NotRun("it refused the gateway's token".into());
    assert_eq!(result.await.unwrap(), Err(expected));
}

#[tokio::test]
async fn fallback_uses_legacy_sse_until_stream_ends() {
    let mut harness = TestHarness::start(FallbackTransport::new, None).await;
    let (result, stream_request) = harness.reject_initialize().await;
    let stream = stream_request.start_event_stream("event: endpoint\ndata: /messages\n\n".into());
    // The response on the stream must not wait for the POST to complete.
    let blocked_post = harness.receive_request().await;
    assert_eq!(blocked_post.uri, "/messages");
    stream.send(format!("data: {}\n\n", build_response(1))).unwrap();
    assert_eq!(result.await.unwrap(), Ok(build_result(1)));

    let result = harness.spawn_request(build_request(2, "tools/call"));
    harness.receive_request().await.send_response(StatusCode::ACCEPTED, Value::Null);
    drop(stream);
    assert_eq!(result.await.unwrap(), Err(CallError::Unknown("its stream ended".into())));
    let result = harness.spawn_request(build_request(3, "tools/call"));
    assert_eq!(result.await.unwrap(), Err(CallError::NotRun("its stream ended".into())));
}

#[tokio::test]
async fn fallback_rejects_cross_origin_endpoint() {
    let mut harness = TestHarness::start(FallbackTransport::new, None).await;
    let other_listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let other_address = other_listener.local_addr().unwrap();
    let (result, stream_request) = harness.reject_initialize().await;
    stream_request
        .start_event_stream(format!("event: endpoint\ndata: http://{other_address}/\n\n"));
    let expected = CallError::NotRun("its stream named an endpoint on another origin".into());
    assert_eq!(result.await.unwrap(), Err(expected));
}

#[tokio::test]
async fn fallback_without_event_stream_reports_original_rejection() {
    let mut harness = TestHarness::start(FallbackTransport::new, None).await;
    let (result, stream_request) = harness.reject_initialize().await;
    stream_request.send_response(StatusCode::NOT_FOUND, Value::Null);
    assert!(result.await.unwrap().unwrap_err().get_cause().contains("HTTP 405"));
}
