//! `gateway stdio --url`: forwards a stdio client's messages to a running gateway over HTTP.

use std::{collections::HashMap, pin::pin, sync::Arc, time::Duration};

use anyhow::Context;
use futures_util::StreamExt;
use gateway_base::time::compute_backoff;
use gateway_net::{EndpointRequest, EndpointResponse, is_event_stream};
use gateway_protocol::{
    CANCELLED_METHOD, ErrorCode, MAX_RESPONSE_DEPTH, Message, RawJson, RawObject, RpcError,
    call::CallError,
    headers::{self, ParamHeader},
    meta, serialize_notification, serialize_request, serialize_response,
};
use gateway_transport::{HttpOptions, McpHttpClient, add_mirrored_headers, parse_event_messages};
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use url::Url;

use crate::front::{
    in_flight::InFlightRequests,
    lines::{StdoutWriter, read_stdin_payloads},
};

/// The remote gateway enforces its own, lower limit.
const MAX_MESSAGE_BYTES: usize = 256 << 20;
/// Limits each message that has no response, and the flush of stdout at exit.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);
const MIN_RECONNECT_DELAY: Duration = Duration::from_millis(250);
const MAX_RECONNECT_DELAY: Duration = Duration::from_secs(10);

enum ProxyError {
    Unreachable(String),
    NoResponse(String),
    ConnectionLost(String),
    NotMcpEndpoint(StatusCode),
}

impl ProxyError {
    fn into_rpc_error(self) -> RpcError {
        let message = match self {
            Self::Unreachable(cause) => {
                format!("The call did not run: the gateway could not be reached ({cause}).")
            }
            Self::NoResponse(cause) => {
                format!("The outcome is unknown: the gateway did not answer ({cause}).")
            }
            Self::ConnectionLost(cause) => {
                format!("The outcome is unknown: the connection to the gateway was lost ({cause}).")
            }
            Self::NotMcpEndpoint(status) => {
                format!("The gateway's URL answered HTTP {status}, and not as an MCP endpoint.")
            }
        };
        RpcError::new(ErrorCode::INTERNAL_ERROR, message)
    }
}

impl From<CallError> for ProxyError {
    fn from(error: CallError) -> Self {
        match error {
            CallError::NotRun(cause) => Self::Unreachable(cause),
            error => Self::NoResponse(error.get_cause()),
        }
    }
}

struct StdioProxy {
    client: McpHttpClient,
    /// The params of the client's `initialize`, which is repeated if the session is lost.
    initialize_params: Mutex<Option<RawObject>>,
    /// By tool name. A stdio client sends no headers, so they are derived from `tools/list`.
    param_headers: Mutex<HashMap<String, Vec<ParamHeader>>>,
}

/// Runs until stdin ends or `shutdown` resolves.
pub async fn run_stdio_proxy(
    url: Url,
    key: Option<String>,
    workspace: &str,
    shutdown: impl Future,
) -> anyhow::Result<()> {
    let proxy = Arc::new(StdioProxy::open(url, key, workspace)?);
    let (stdout, writer_task) = StdoutWriter::open();
    let in_flight = InFlightRequests::default();
    let mut notification_task = None;

    let mut payloads = pin!(read_stdin_payloads(MAX_MESSAGE_BYTES).take_until(shutdown));
    while let Some(payload) = payloads.next().await {
        let (messages, writer) = stdout.split_payload(payload);
        for message in messages {
            match message {
                Ok(Message::Request { id, method, params }) if method == "initialize" => {
                    *proxy.initialize_params.lock() = Some(params.clone());
                    // Not spawned, since later messages need the session id.
                    proxy.forward_request(&id, &method, &params, &writer).await;
                    if notification_task.is_none() {
                        let notification_loop = proxy.clone().run_notification_loop(stdout.clone());
                        notification_task = Some(tokio::spawn(notification_loop));
                    }
                }
                Ok(Message::Request { id, method, params }) => {
                    let proxy = proxy.clone();
                    let writer = writer.clone();
                    let cancellation = in_flight.register_request("".into(), &id);
                    tokio::spawn(async move {
                        // Closing the connection is what cancels a modern request.
                        tokio::select! {
                            () = proxy.forward_request(&id, &method, &params, &writer) => {}
                            () = cancellation.wait_until_cancelled() => {}
                        }
                    });
                }
                Ok(Message::Notification { method, params }) => {
                    proxy.send_one_way_message(serialize_notification(&method, &params)).await;
                    if method == CANCELLED_METHOD
                        && let Some(id) = params.get("requestId")
                    {
                        in_flight.cancel_request("".into(), id.clone());
                    }
                }
                Ok(Message::Response { id, result }) => {
                    proxy.send_one_way_message(serialize_response(&id, result.as_ref())).await;
                }
                Err(invalid) => writer.send_error(&invalid.envelope.id, &invalid.error).await,
            }
        }
    }
    if let Some(task) = notification_task {
        task.abort();
    }
    drop(stdout);
    let _ = timeout(FLUSH_TIMEOUT, writer_task).await;
    proxy
        .client
        .send_best_effort_request(EndpointRequest::new(Method::DELETE), FLUSH_TIMEOUT)
        .await;
    Ok(())
}

impl StdioProxy {
    fn open(url: Url, key: Option<String>, workspace: &str) -> anyhow::Result<Self> {
        let mut headers = HeaderMap::new();
        let workspace = HeaderValue::from_str(workspace).context("--workspace")?;
        headers.insert(headers::WORKSPACE_HEADER, workspace);
        if let Some(key) = key {
            let authorization =
                format!("Bearer {}", key.trim()).try_into().context("GATEWAY_KEY")?;
            headers.insert(header::AUTHORIZATION, authorization);
        }
        let client = McpHttpClient::open(HttpOptions {
            url,
            headers,
            ca_file: None,
            token_provider: None,
            max_message_bytes: MAX_MESSAGE_BYTES,
        })?;
        Ok(Self { client, initialize_params: Mutex::default(), param_headers: Mutex::default() })
    }

    async fn send_one_way_message(&self, message: String) {
        self.client
            .send_best_effort_request(EndpointRequest::post_json(message), FLUSH_TIMEOUT)
            .await;
    }

    /// Always writes a response, which is an error if the gateway sent none.
    async fn forward_request(
        &self,
        id: &RawJson,
        method: &str,
        params: &RawObject,
        writer: &StdoutWriter,
    ) {
        if let Err(error) = self.try_forward_request(id, method, params, writer).await {
            writer.send_error(id, &error.into_rpc_error()).await;
        }
    }

    async fn try_forward_request(
        &self,
        id: &RawJson,
        method: &str,
        params: &RawObject,
        writer: &StdoutWriter,
    ) -> Result<(), ProxyError> {
        let mut response = self.post_request(id, method, params).await?;
        if method != "initialize" && self.client.is_session_lost(response.status()) {
            let initialize_params = self.initialize_params.lock().clone().unwrap_or_default();
            self.post_request(id, "initialize", &initialize_params).await?;
            response = self.post_request(id, method, params).await?;
        }
        // The call has not run, and the likeliest cause is a missing parameter header.
        if response.status() == StatusCode::BAD_REQUEST
            && method == "tools/call"
            && self.refresh_param_headers(id, params).await
        {
            response = self.post_request(id, method, params).await?;
        }
        if is_event_stream(&response) {
            return self.forward_event_stream(response, writer).await;
        }
        let status = response.status();
        let body = self.client.read_body(response).await;
        let body = body.map_err(|error| ProxyError::ConnectionLost(error.get_cause()))?;
        let Ok(Message::Response { result, .. }) = Message::parse(body, MAX_RESPONSE_DEPTH) else {
            return Err(ProxyError::NotMcpEndpoint(status));
        };
        // The response has no id if the gateway rejected the request before reading its body.
        writer.send_response(serialize_response(id, result.as_ref())).await;
        Ok(())
    }

    async fn post_request(
        &self,
        id: &RawJson,
        method: &str,
        params: &RawObject,
    ) -> Result<EndpointResponse, CallError> {
        let mut request = EndpointRequest::post_json(serialize_request(id, method, params));
        let request_meta = params.get_object("_meta").unwrap_or_default();
        if let Some(version) = request_meta.get_str(meta::PROTOCOL_VERSION) {
            let version = headers::encode_value(&version);
            request = request.with_header(headers::PROTOCOL_VERSION_HEADER, version);
            let tool_name = params.get_str("name").filter(|_| method == "tools/call");
            let headers_by_tool = self.param_headers.lock();
            let param_headers = tool_name.and_then(|name| headers_by_tool.get(&*name));
            add_mirrored_headers(
                &mut request,
                method,
                params,
                param_headers.map_or(&[], Vec::as_slice),
            );
        }
        if method == "initialize" {
            self.client.start_session(request).await
        } else {
            self.client.send_request(request).await
        }
    }

    /// Returns `true` if the parameter headers of the called tool have changed.
    async fn refresh_param_headers(&self, id: &RawJson, call_params: &RawObject) -> bool {
        let Some(tool_name) = call_params.get_str("name") else { return false };
        let Some(declared_headers) = self.fetch_param_headers(id, call_params).await else {
            return false;
        };
        let mut headers_by_tool = self.param_headers.lock();
        let cached_headers = headers_by_tool.entry(tool_name.into_owned()).or_default();
        let has_changed = *cached_headers != declared_headers;
        *cached_headers = declared_headers;
        has_changed
    }

    async fn fetch_param_headers(
        &self,
        id: &RawJson,
        call_params: &RawObject,
    ) -> Option<Vec<ParamHeader>> {
        let params = RawObject::new().with_member("_meta", call_params.get("_meta")?.clone());
        let response = self.post_request(id, "tools/list", &params).await.ok()?;
        let body = self.client.read_body(response).await.ok()?;
        let result = RawObject::parse(body, MAX_RESPONSE_DEPTH).ok()?.get_object("result")?;
        let tools = result.get_objects("tools");
        let tool = tools.iter().find(|tool| tool.get_str("name") == call_params.get_str("name"))?;
        Some(ParamHeader::collect_from_schema(&tool.decode_member("inputSchema")?))
    }

    /// Keeps the session's standalone stream open, across restarts of the gateway.
    async fn run_notification_loop(self: Arc<Self>, writer: StdoutWriter) {
        for attempt in 1..=u32::MAX {
            if let Ok(response) = self.client.send_request(EndpointRequest::new(Method::GET)).await
                && is_event_stream(&response)
            {
                let _ = self.forward_event_stream(response, &writer).await;
            }
            sleep(compute_backoff(attempt, MIN_RECONNECT_DELAY, MAX_RECONNECT_DELAY)).await;
        }
    }

    /// Writes the messages of an event stream, up to and including the first response.
    async fn forward_event_stream(
        &self,
        response: EndpointResponse,
        writer: &StdoutWriter,
    ) -> Result<(), ProxyError> {
        let mut events = self.client.read_events(response);
        while let Some(event) = events.next().await {
            let event = event.map_err(|error| ProxyError::ConnectionLost(error.to_string()))?;
            for message in parse_event_messages(event).flatten() {
                match message {
                    Message::Notification { method, params } => {
                        writer.send_message(serialize_notification(&method, &params)).await;
                    }
                    Message::Request { id, method, params } => {
                        writer.send_message(serialize_request(&id, &method, &params)).await;
                    }
                    Message::Response { id, result } => {
                        writer.send_response(serialize_response(&id, result.as_ref())).await;
                        return Ok(());
                    }
                }
            }
        }
        Err(ProxyError::ConnectionLost("its stream ended early".into()))
    }
}
