//! The sending side of a connection: it adds `_meta` to each request, and redacts each response.

use std::sync::{Arc, LazyLock};

use gateway_protocol::{
    LogLevel, ProtocolVersion, RawJson, RawObject, TASKS_EXTENSION_ID, build_implementation_info,
    call::CallResult, meta,
};
use gateway_scheduler::{offload_if_large, take_reservation};
use gateway_transport::{Transport, UpstreamRequest};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::router::{CallContext, InFlightCall, MessageRouter};
use crate::{
    Caller,
    catalog::Tool,
    redaction::messages::{ResultKind, redact_call_result},
    server::ServerConfig,
};

pub(super) struct RpcClient {
    pub transport: Box<dyn Transport>,
    pub server: Arc<ServerConfig>,
    pub router: Arc<MessageRouter>,
    pub close_token: CancellationToken,
    /// The client capabilities of requests that belong to no caller.
    pub gateway_capabilities: RawObject,
    /// The handshake sets this field and the next.
    pub protocol_version: ProtocolVersion,
    pub supports_logging: bool,
}

impl RpcClient {
    pub fn new(
        transport: Box<dyn Transport>,
        server: Arc<ServerConfig>,
        router: Arc<MessageRouter>,
        close_token: CancellationToken,
    ) -> Self {
        // A session outlives its callers, so it declares every capability that one of them may have.
        let mut gateway_capabilities = RawObject::new();
        if server.relay_questions {
            gateway_capabilities.set("elicitation", json!({ "form": {}, "url": {} }));
            gateway_capabilities.set("sampling", json!({ "tools": {} }));
        }
        if server.relay_roots {
            gateway_capabilities.set("roots", json!({ "listChanged": true }));
        }
        Self {
            transport,
            server,
            router,
            close_token,
            gateway_capabilities,
            protocol_version: ProtocolVersion::LATEST_LEGACY,
            supports_logging: false,
        }
    }

    /// Sends a request that belongs to no call.
    pub async fn send_request(&self, method: &str, params: RawObject) -> CallResult {
        self.dispatch_request(self.build_request(method, params), None).await
    }

    /// Sends one of the requests of `call`.
    pub fn send_call_request<'a>(
        &'a self,
        call: &'a InFlightCall<'a>,
        method: &'a str,
        params: RawObject,
        tool: Option<&'a Tool>,
    ) -> impl Future<Output = CallResult> + 'a {
        let mut request = self.build_request(method, params);
        if let Some(tool) = tool {
            request.param_headers = &tool.param_headers;
        }
        self.dispatch_request(request, Some(call))
    }

    pub async fn send_notification(&self, method: &str, params: RawObject) {
        self.transport.send_notification(self.protocol_version, method, params).await;
    }

    pub fn build_request<'a>(&self, method: &'a str, params: RawObject) -> UpstreamRequest<'a> {
        UpstreamRequest {
            id: self.router.allocate_id(),
            method,
            params,
            protocol_version: self.protocol_version,
            param_headers: &[],
            call_id: None,
        }
    }

    /// Every request passes through here, so every response is redacted.
    pub async fn dispatch_request(
        &self,
        mut request: UpstreamRequest<'_>,
        call: Option<&InFlightCall<'_>>,
    ) -> CallResult {
        // An earlier response of this call must not hold bytes while the next one waits for them.
        drop(take_reservation());
        offload_if_large(request.params.size_hint()).await;
        self.add_request_meta(&mut request, call);
        request.call_id = call.map(|call| call.id);
        let result_kind = ResultKind::from_request(request.method, &request.params);
        let result = self.transport.send_request(request).await;
        redact_call_result(&self.server.redactor, result_kind, result)
    }

    fn add_request_meta(&self, request: &mut UpstreamRequest<'_>, call: Option<&InFlightCall<'_>>) {
        static CLIENT_INFO: LazyLock<RawJson> = LazyLock::new(build_implementation_info);
        let mut request_meta = request.params.get_object("_meta").unwrap_or_default();
        if let Some(call) = call
            && call.context.is_progress_requested
            && !request.method.starts_with("tasks/")
        {
            request_meta.set("progressToken", call.id);
        }
        if request.protocol_version.is_modern() {
            let context = call.map(|call| call.context);
            let log_level = context.and_then(|context| self.get_log_level(&context.caller));
            request_meta = request_meta
                .with_member(meta::PROTOCOL_VERSION, request.protocol_version.as_str())
                .with_member(meta::CLIENT_CAPABILITIES, self.get_client_capabilities(context))
                .with_member(meta::CLIENT_INFO, CLIENT_INFO.clone())
                .with_optional_member(meta::LOG_LEVEL, log_level);
        }
        if !request_meta.is_empty() {
            request.params.set("_meta", request_meta);
        }
    }

    /// Returns the caller's capabilities, without those that the server's config does not relay.
    fn get_client_capabilities(&self, context: Option<&CallContext>) -> RawObject {
        let mut capabilities = match context {
            Some(context) => context.caller.capabilities.to_object(),
            None => self.gateway_capabilities.clone(),
        };
        for name in ["elicitation", "sampling", "roots"] {
            if self.gateway_capabilities.get(name).is_none() {
                capabilities.remove(name);
            }
        }
        if let Some(context) = context
            && context.verbatim
            && context.caller.protocol_version.is_modern()
        {
            return capabilities;
        }
        let mut extensions = capabilities.get_object("extensions").unwrap_or_default();
        extensions.set(TASKS_EXTENSION_ID, RawJson::EMPTY_OBJECT);
        capabilities.with_member("extensions", extensions)
    }

    /// A legacy client that has set no level expects log messages by default.
    fn get_log_level(&self, caller: &Caller) -> Option<RawJson> {
        let has_default = self.supports_logging && !caller.protocol_version.is_modern();
        let level = caller.log_level.or(has_default.then_some(LogLevel::Info))?;
        Some(RawJson::from_value(&level))
    }
}
