//! The gateway as an MCP server, independent of any transport: it dispatches each method.

use std::sync::Arc;

use gateway_async_bridge::is_task_requested;
use gateway_core::{
    Call, CallError, CallResult, Caller, RawJson, RawObject, catalog::CatalogItemKind,
};
use gateway_lazy::{Exposure, build_empty_completion};
use gateway_protocol::{self as protocol, RpcError};
use gateway_scheduler::build_within_reservation;

use super::{
    handles::McpHandles,
    initialize::{build_initialize_result, load_endpoint_catalog},
    notification_streams::NotificationStreams,
    request::McpRequest,
    resources::ResourceRouter,
    sessions::SessionRegistry,
    suspended_calls::SuspendedCalls,
    version_compat,
};
use crate::pipeline::RequestAdmission;

const LEGACY_ONLY_METHODS: &[&str] =
    &["initialize", "ping", "logging/setLevel", "resources/subscribe", "resources/unsubscribe"];
const MODERN_ONLY_METHODS: &[&str] = &["server/discover", "subscriptions/listen"];

pub struct McpServer {
    pub handles: Arc<McpHandles>,
    pub sessions: Arc<SessionRegistry>,
    pub streams: NotificationStreams,
    pub suspended_calls: SuspendedCalls,
    resources: ResourceRouter,
}

impl McpServer {
    pub fn new(handles: McpHandles) -> Arc<Self> {
        let handles = Arc::new(handles);
        let sessions = Arc::new(SessionRegistry::new());
        let resources = ResourceRouter { handles: handles.clone(), sessions: sessions.clone() };
        Arc::new(Self {
            streams: NotificationStreams {
                handles: handles.clone(),
                sessions: sessions.clone(),
                resources: resources.clone(),
            },
            suspended_calls: SuspendedCalls::new(handles.clone()),
            resources,
            sessions,
            handles,
        })
    }

    pub fn handle_request(self: &Arc<Self>, mut request: McpRequest) -> Call {
        request.exposure = request.exposure.resolve_for_caller(&request.caller);
        self.handles.registry.auto_start_user_instances(&request.caller);
        let admission = match request.method.as_str() {
            "tools/call" => return self.call_tool(request),
            "ping" if !request.caller.protocol_version.is_modern() => {
                return Call::from_result(Ok(RawObject::new()));
            }
            "tasks/result" | "subscriptions/listen" => {
                self.admit_request(&mut request).into_stream(
                    self.handles.pipeline.admission.acquire_stream_permit(&request.caller),
                )
            }
            _ => self.admit_request(&mut request),
        };
        admission.run_call(|| self.clone().dispatch_method(request))
    }

    pub fn admit_request(&self, request: &mut McpRequest) -> RequestAdmission {
        let McpRequest { caller, method, params, .. } = request;
        self.handles.pipeline.admission.admit_request(caller, method, params)
    }

    pub async fn handle_notification(
        &self,
        caller: &Caller,
        exposure: &Exposure,
        method: &str,
        params: RawObject,
    ) {
        let McpHandles { pipeline, registry, lazy, .. } = &*self.handles;
        let view = registry.get_view(caller);
        match method {
            protocol::CANCELLED_METHOD => {
                if let Some(id) = params.get("requestId") {
                    self.sessions.cancel_request(caller, id);
                }
            }
            "notifications/gateway/turn_end" => lazy.sessions.end_turn(caller),
            // These refer to the client's connection with the gateway, whose ids no server knows.
            "notifications/initialized"
            | "notifications/tasks/status"
            | protocol::PROGRESS_METHOD => {}
            protocol::ROOTS_CHANGED_METHOD => {
                for entry in view.list_servers().filter(|entry| entry.server.relay_roots) {
                    registry
                        .send_notification(caller, &entry.server.name, method, RawObject::new())
                        .await;
                }
            }
            // A request without an id must not bypass authorization as a notification.
            _ if !method.starts_with("notifications/") => {}
            _ => {
                if let Some(entry) =
                    exposure.get_single_server().and_then(|name| view.find_server(name))
                    && view.has_full_access(&entry.server)
                    && pipeline.admission.limiter.acquire_call_permit(caller.get_user_id()).is_ok()
                {
                    registry.send_notification(caller, &entry.server.name, method, params).await;
                }
            }
        }
    }

    pub fn end_session(&self, caller: &Caller) {
        self.handles.lazy.sessions.end_session(caller);
        self.sessions.end_session(caller);
    }

    fn call_tool(&self, request: McpRequest) -> Call {
        let McpRequest { caller, exposure, params, progress_token, validator, .. } = request;
        let is_task_requested = is_task_requested(&caller, &params);
        self.handles
            .pipeline
            .call_tool(caller, params, progress_token.is_some(), &exposure, validator)
            .map(move |result| to_tool_result(result, is_task_requested))
    }

    fn dispatch_method(self: Arc<Self>, request: McpRequest) -> Result<Call, CallError> {
        let McpRequest { caller, exposure, method, .. } = &request;
        // A method of the other protocol mode must not be forwarded as an unknown method.
        let unsupported_methods = if caller.protocol_version.is_modern() {
            LEGACY_ONLY_METHODS
        } else {
            MODERN_ONLY_METHODS
        };
        if unsupported_methods.contains(&method.as_str()) {
            return Err(RpcError::method_not_found(method).into());
        }
        if let Some(kind) = CatalogItemKind::from_list_method(method) {
            return self.resources.list_items(request, kind);
        }
        Ok(match method.as_str() {
            "initialize" | "server/discover" => Call::new(async move {
                Ok(build_initialize_result(&self.handles, &request.caller, &request.exposure).await)
            }),
            "tools/list" => Call::new(async move { self.list_tools(&request).await }),
            "subscriptions/listen" => self.streams.open_modern_stream(request)?,
            "tasks/result" => self.handle_task_request(request).into_wait_only(),
            method if method.starts_with("tasks/") => self.handle_task_request(request),
            "logging/setLevel" => Call::new(async move { self.set_log_level(request).await }),
            "resources/read" => self.resources.read_resource(request)?,
            "resources/subscribe" => {
                Call::new(async move { self.resources.add_subscription(&request).await })
            }
            "resources/unsubscribe" => {
                Call::from_result(self.resources.remove_subscription(&request))
            }
            "completion/complete" if self.resources.is_builtin_completion(&request) => {
                Call::from_result(build_empty_completion())
            }
            _ => self.handles.pipeline.forward_request(request.to_item_request(), exposure)?,
        })
    }

    /// Returns one page, because many clients do not paginate.
    async fn list_tools(&self, request: &McpRequest) -> CallResult {
        let McpRequest { caller, exposure, params, .. } = request;
        let McpHandles { registry, lazy, .. } = &*self.handles;
        if params.get_str("cursor").is_some_and(|cursor| !cursor.is_empty()) {
            return Err(RpcError::invalid_params("This cursor is not valid.").into());
        }
        let catalog = load_endpoint_catalog(registry, caller, exposure).await?;
        registry.fetch_missing_user_catalogs(caller, exposure.get_single_server()).await;
        let tools = build_within_reservation(
            || {
                let tools = lazy.list_tools(&registry.get_view(caller), caller, exposure);
                RawJson::from_items(tools.into_iter().map(RawJson::from))
            },
            |tools| tools.as_text().len(),
        )
        .await;
        let extra_fields = catalog
            .iter()
            .flat_map(|catalog| catalog.extra_list_fields.iter())
            .map(|(key, value)| (key, value.clone()));
        Ok([("tools", tools)].into_iter().chain(extra_fields).collect())
    }

    fn handle_task_request(&self, request: McpRequest) -> Call {
        let McpRequest { caller, exposure, method, params, .. } = request;
        if let Some(task_id) = params.get_str("taskId") {
            caller.recorder.record_task_id(&task_id);
        }
        let bridge = self.handles.bridge.clone();
        Call::with_events(|events| async move {
            let allows_preview = exposure.has_search_tool();
            bridge.handle_task_request(&caller, &method, &params, allows_preview, &events).await
        })
    }

    async fn set_log_level(&self, request: McpRequest) -> CallResult {
        let McpRequest { mut caller, exposure, params, .. } = request;
        let level = version_compat::parse_log_level(params.get("level").unwrap_or(&RawJson::NULL))?;
        self.sessions.set_log_level(&caller, level);
        caller.log_level = Some(level);
        if let Some(server_name) = exposure.get_single_server() {
            self.handles.registry.apply_log_level(&caller, server_name).await;
        }
        Ok(RawObject::new())
    }
}

fn to_tool_result(result: CallResult, is_task_requested: bool) -> CallResult {
    let result = result.or_else(CallError::into_tool_result)?;
    // A client that requested a task accepts only a task or a JSON-RPC error.
    if is_task_requested && result.is_true("isError") {
        let blocks = result.get_objects("content");
        let message = blocks.first().and_then(|block| block.decode_member::<String>("text"));
        return Err(RpcError::invalid_params(message.unwrap_or_default()).into());
    }
    Ok(result)
}
