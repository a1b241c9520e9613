//! The MCP endpoint: streamable HTTP for legacy and modern clients.

use std::{net::IpAddr, sync::Arc};

use arc_swap::ArcSwap;
use axum::{
    Router,
    extract::{Request as HttpRequest, State},
    response::{IntoResponse, Response},
    routing::post,
};
use bytes::Bytes;
use gateway_auth::{HttpError, RequestLimiter};
use gateway_core::{
    Caller,
    audit::{AuditEntry, AuditLog, AuditOutcome, AuditPartition, RejectionReason},
    caller::Principal,
    registry::Registry,
};
use gateway_lazy::{Exposure, LazyLayer, ToolLookup};
use gateway_protocol::{
    JsonRpcPayload, Message, MessageError, ProtocolVersion, RawJson, RawObject, headers, with_meta,
};
use gateway_scheduler::{Share, offload, offload_if_large};
use http::{HeaderMap, HeaderValue, Method, StatusCode, request::Parts};
use tokio_util::task::TaskTracker;

use super::{
    authentication::BearerAuthenticator,
    body::read_json,
    connections::ConnectionState,
    mirrored_headers,
    replicas::ReplicaRouter,
    response::{PendingResponse, build_sse_response, respond_to_batch},
    session::SessionManager,
};
use crate::{
    config::Config,
    front::{
        McpServer, RequestExchange,
        request::{IncomingRequest, McpRequest, TransportContext},
        version_compat,
    },
};

type EndpointResult = Result<Response, HttpError>;

const TRACE_HEADERS: [&str; 2] = ["traceparent", "tracestate"];
const MAX_WORKSPACE_BYTES: usize = 4096;

pub struct HttpState {
    pub config: Arc<ArcSwap<Config>>,
    pub registry: Arc<Registry>,
    pub lazy: Arc<LazyLayer>,
    pub audit: Arc<AuditLog>,
    pub limiter: Arc<RequestLimiter>,
    pub(in crate::front) mcp: Arc<McpServer>,
    pub authenticator: BearerAuthenticator,
    /// `None` in a standalone gateway.
    pub replicas: Option<Arc<ReplicaRouter>>,
    pub sessions: SessionManager,
    /// Calls that continue after their client has disconnected.
    pub detached_tasks: TaskTracker,
}

/// An authenticated request without its body.
struct RequestParts {
    state: Arc<HttpState>,
    principal: Arc<Principal>,
    share: Share,
    address: IpAddr,
    exposure: Exposure,
    headers: HeaderMap,
}

struct StartedRequest {
    response: PendingResponse,
    is_modern: bool,
    new_session_id: Option<HeaderValue>,
}

pub fn build_mcp_routes(state: HttpState) -> Router {
    let handlers = post(handle_mcp_request).get(handle_mcp_request).delete(handle_mcp_request);
    Router::new()
        .route("/mcp", handlers.clone())
        .route("/mcp/", handlers.clone())
        .route("/mcp/search", handlers.clone())
        .route("/mcp/activate", handlers.clone())
        .route("/mcp/direct", handlers.clone())
        .route("/servers/{name}/mcp", handlers)
        .with_state(Arc::new(state))
}

async fn handle_mcp_request(
    State(state): State<Arc<HttpState>>,
    request: HttpRequest,
) -> EndpointResult {
    let (request, body) = request.into_parts();
    let address = state.authenticator.policy.get_client_address(&request);
    let principal = state.authenticator.authenticate_request(&request, address).await?;
    let share = state.limiter.get_share(&principal.user);
    if let Some(connection) = request.extensions.get::<Arc<ConnectionState>>() {
        connection.assign_to_user(&share)?;
    }
    let body = match request.method {
        Method::POST => {
            let max_bytes = state.config.load().max_message_bytes.get();
            read_json(&request.headers, body, max_bytes, &share).await?
        }
        _ => Bytes::new(),
    };
    if let Some(replicas) = &state.replicas
        && let Some(response) =
            Box::pin(replicas.forward_request(&principal.user, &request, address, &body)).await?
    {
        return Ok(response);
    }
    let Parts { method, headers, uri, .. } = request;
    let parts = RequestParts::new(state, principal, share.clone(), address, uri.path(), headers)?;
    match method {
        Method::POST => share.schedule(parts.handle_post(body)).await,
        Method::DELETE => parts.end_session(),
        _ => share.schedule(parts.open_stream()).await,
    }
}

impl RequestParts {
    fn new(
        state: Arc<HttpState>,
        principal: Arc<Principal>,
        share: Share,
        address: IpAddr,
        path: &str,
        headers: HeaderMap,
    ) -> Result<Self, HttpError> {
        if headers
            .get(headers::WORKSPACE_HEADER)
            .is_some_and(|workspace| workspace.len() > MAX_WORKSPACE_BYTES)
        {
            return Err(HttpError::new(
                StatusCode::BAD_REQUEST,
                "`Gateway-Workspace` is longer than 4,096 bytes.",
            ));
        }
        mirrored_headers::check_duplicate_headers(&headers)?;
        let exposure = match path {
            "/mcp" | "/mcp/" => state.config.load().exposure.into(),
            "/mcp/search" => Exposure::Search,
            "/mcp/activate" => Exposure::Activate,
            "/mcp/direct" => Exposure::Direct,
            path => {
                let name = path.split('/').nth(2).unwrap_or_default();
                let view = state
                    .registry
                    .get_view(&Caller::new(principal.clone(), ProtocolVersion::MODERN));
                view.find_server(name).ok_or_else(|| {
                    let entry = AuditEntry {
                        server: format!("{name:.64}").into(),
                        ..AuditEntry::new("endpoint", AuditOutcome::Refused)
                    };
                    let entry = entry
                        .with_actor(&principal, Some(address))
                        .with_detail(RejectionReason::ForbiddenOrUnknown.as_str());
                    state.audit.record_entry(AuditPartition::User(&principal.user), &entry);
                    HttpError::new(
                        StatusCode::NOT_FOUND,
                        format!("No server is named `{name:.64}`."),
                    )
                })?;
                Exposure::Server(name.into())
            }
        };
        Ok(Self { state, principal, share, address, exposure, headers })
    }

    async fn handle_post(self, body: Bytes) -> EndpointResult {
        offload_if_large(body.len()).await;
        match JsonRpcPayload::parse_from_client(body).map_err(|error| self.reject_message(error))? {
            JsonRpcPayload::Single(message) => Ok(match self.handle_message(message).await? {
                Some(StartedRequest { response, is_modern, new_session_id }) => {
                    let mut response = response.into_http_response(is_modern).await;
                    response
                        .headers_mut()
                        .extend(new_session_id.map(|id| (headers::SESSION_ID_HEADER, id)));
                    response
                }
                None => StatusCode::ACCEPTED.into_response(),
            }),
            JsonRpcPayload::Batch(messages) => Box::pin(self.handle_batch(messages)).await,
        }
    }

    async fn open_stream(self) -> EndpointResult {
        // A new stream computes a digest of its lists.
        offload().await;
        let exchange = RequestExchange::open_notification_stream(
            &self.state.mcp,
            self.require_session_caller()?,
            self.exposure,
        )?;
        let response = PendingResponse {
            exchange: Some(exchange),
            cancellation: None,
            detached_tasks: None,
            share: self.share.clone(),
        };
        Ok(build_sse_response(self.share, response.into_message_stream()))
    }

    fn end_session(&self) -> EndpointResult {
        let caller = self.require_session_caller()?;
        self.state.sessions.end_session(&caller);
        self.state.mcp.end_session(&caller);
        Ok(StatusCode::NO_CONTENT.into_response())
    }

    /// Returns `None` unless `message` is a request.
    async fn handle_message(&self, message: Message) -> Result<Option<StartedRequest>, HttpError> {
        let mcp = &self.state.mcp;
        match message {
            Message::Request { id, method, params } => {
                if self.reads_whole_catalog(&method) {
                    offload().await;
                }
                return self
                    .start_request(id.clone(), method, params)
                    .map(Some)
                    .map_err(|error| error.with_request_id(&id));
            }
            Message::Notification { method, params } => {
                Box::pin(mcp.handle_notification(
                    &self.resolve_legacy_caller()?,
                    &self.exposure,
                    &method,
                    params,
                ))
                .await
            }
            Message::Response { id, result } => {
                mcp.sessions.deliver_response(&self.resolve_legacy_caller()?, &id, result)
            }
        }
        Ok(None)
    }

    /// Whether the synchronous part of a request takes time in proportion to the catalog.
    fn reads_whole_catalog(&self, method: &str) -> bool {
        let caller = || Caller::new(self.principal.clone(), ProtocolVersion::MODERN);
        method == "subscriptions/listen" || self.state.lazy.resolver.is_index_missing(&caller())
    }

    /// An invalid response fails the corresponding request of the upstream server.
    fn reject_message(&self, error: MessageError) -> HttpError {
        let Some(Message::Response { id, result }) = error.to_error_response() else {
            return error.into();
        };
        if let Ok(caller) = self.resolve_legacy_caller() {
            self.state.mcp.sessions.deliver_response(&caller, &id, result);
        }
        // With the id, the client could mistake this for the response to its own request.
        error.error.into()
    }

    async fn handle_batch(&self, messages: Vec<Result<Message, MessageError>>) -> EndpointResult {
        version_compat::check_batch_support(self.resolve_legacy_caller()?.protocol_version)?;
        let mut error_responses = Vec::new();
        let mut pending_responses = Vec::new();
        for message in messages {
            let result = match message {
                Ok(Message::Request { id, method, .. }) if method == "initialize" => {
                    Err(HttpError::new(
                        StatusCode::BAD_REQUEST,
                        "`initialize` cannot be part of a batch.",
                    )
                    .with_request_id(&id))
                }
                Ok(message) => self.handle_message(message).await,
                Err(error) => Err(self.reject_message(error)),
            };
            match result {
                Ok(started) => pending_responses.extend(started.map(|started| started.response)),
                Err(error) => error_responses.push(error.to_response_body()),
            }
        }
        Ok(respond_to_batch(self.share.clone(), error_responses, pending_responses).await)
    }

    fn start_request(
        &self,
        id: RawJson,
        method: String,
        params: RawObject,
    ) -> Result<StartedRequest, HttpError> {
        let state = &*self.state;
        let mut request = IncomingRequest::new(id, method, params);
        if self.headers.contains_key(TRACE_HEADERS[0]) {
            request.params = self.with_trace_context(request.params);
        }
        let header_version = self.headers.get(headers::PROTOCOL_VERSION_HEADER);
        let has_modern_header =
            header_version.is_some_and(|version| version == ProtocolVersion::MODERN.as_str());
        if let (Some(header), Some(body)) = (header_version, &request.meta.version)
            && header != body
        {
            return Err(
                mirrored_headers::build_mismatch_error(&headers::PROTOCOL_VERSION_HEADER).into()
            );
        }

        let context = TransportContext {
            principal: self.principal.clone(),
            exposure: self.exposure.clone(),
            workspace: self.get_workspace(),
            address: Some(self.address),
            is_modern_declared: has_modern_header,
        };
        let mut request = request.identify_caller(context, || self.resolve_legacy_caller())?;
        let is_modern = request.caller.protocol_version.is_modern();
        if is_modern {
            self.check_mirrored_headers(&mut request)?;
        }
        let new_session_id =
            request.is_session_start().then(|| state.sessions.encode_session_id(&request.caller));
        let cancellation = state.mcp.sessions.register_request(&request.caller, &request.id);
        let exchange = RequestExchange::begin(&state.mcp, request);
        let detached_tasks =
            exchange.should_continue_after_disconnect().then(|| state.detached_tasks.clone());
        Ok(StartedRequest {
            response: PendingResponse {
                exchange: Some(exchange),
                cancellation,
                detached_tasks,
                share: self.share.clone(),
            },
            is_modern,
            new_session_id,
        })
    }

    /// If the tool's catalog is not loaded, `request.validator` checks its param headers later.
    fn check_mirrored_headers(&self, request: &mut McpRequest) -> Result<(), HttpError> {
        let McpRequest { caller, exposure, method, params, validator, .. } = request;
        mirrored_headers::check_mirrored_headers(
            &self.headers,
            caller.protocol_version,
            method,
            params,
        )?;
        let Some(name) = params.get_str("name").filter(|_| method == "tools/call") else {
            return Ok(());
        };
        match self.state.lazy.resolver.look_up_tool(caller, exposure, &name) {
            ToolLookup::Upstream(target) => {
                mirrored_headers::check_param_headers(&self.headers, &target.tool, params)?
            }
            ToolLookup::Unresolved => {
                let headers = self.headers.clone();
                *validator = Some(Box::new(move |tool, params| {
                    mirrored_headers::check_param_headers(&headers, tool, params)
                }));
            }
            ToolLookup::Builtin => {}
        }
        Ok(())
    }

    /// Copies the trace headers into `_meta`, for clients that instrument only their HTTP library.
    fn with_trace_context(&self, params: RawObject) -> RawObject {
        if params.get_object("_meta").is_some_and(|meta| meta.get(TRACE_HEADERS[0]).is_some()) {
            return params;
        }
        let trace_headers = TRACE_HEADERS
            .into_iter()
            .filter_map(|name| Some((name, self.headers.get(name)?.to_str().ok()?)));
        trace_headers.fold(params, |params, (name, value)| with_meta(params, name, value))
    }

    fn get_workspace(&self) -> Option<Arc<str>> {
        let workspace =
            self.headers.get(headers::WORKSPACE_HEADER).filter(|value| !value.is_empty())?;
        Some(workspace.as_bytes().escape_ascii().to_string().into())
    }

    /// A session is optional.
    fn resolve_legacy_caller(&self) -> Result<Caller, HttpError> {
        let header_version = self
            .headers
            .get(headers::PROTOCOL_VERSION_HEADER)
            .map(|version| version.to_str().unwrap_or_default());
        // The header was introduced in 2025-06-18, so a client that omits it is older.
        let version = header_version
            .map_or(Ok(ProtocolVersion::V2025_03_26), version_compat::parse_protocol_version)?;
        let caller = match self.headers.get(headers::SESSION_ID_HEADER) {
            Some(id) => self.state.sessions.resume_session(self.principal.clone(), id),
            None => Some(Caller::new(self.principal.clone(), version)),
        };
        let build_error = || {
            HttpError::new(
                StatusCode::NOT_FOUND,
                "This session is unknown. Send `initialize` again.",
            )
        };
        let caller = caller.ok_or_else(build_error)?;
        Ok(Caller { workspace: self.get_workspace(), address: Some(self.address), ..caller })
    }

    fn require_session_caller(&self) -> Result<Caller, HttpError> {
        let build_error = || {
            HttpError::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "This is an MCP endpoint. Give its URL to an MCP client.",
            )
            .with_header(http::header::ALLOW, "POST")
        };
        Some(self.resolve_legacy_caller()?)
            .filter(|caller| caller.session.is_some())
            .ok_or_else(build_error)
    }
}
