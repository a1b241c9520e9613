//! The built-in tools that control the gateway: search, activate, deactivate and connect.

use std::sync::Arc;

use gateway_core::{
    BuiltinTarget, Call, CallError, CallResult, CallTarget, Caller, EventSender, RawObject,
    ToolRequest, catalog::CatalogView, server::ServerConfig,
};
use gateway_protocol::{ListKind, build_error_result, build_text_result};

use crate::{
    Exposure, NameTable, SearchRequest,
    activation::{ActivationSession, ActivationSessions},
    context::LazyContext,
    search::ToolSearch,
    search_response::render_search_response,
};

pub enum MetaTool {
    Search,
    Activate(Arc<ServerConfig>),
    Deactivate(Arc<ServerConfig>),
    /// The only tool of a server that the user has not connected.
    Connect(Arc<ServerConfig>),
}

impl MetaTool {
    pub fn is_read_only(&self) -> bool {
        matches!(self, Self::Search | Self::Activate(_))
    }
}

pub struct MetaTools {
    pub context: Arc<LazyContext>,
    pub sessions: Arc<ActivationSessions>,
    pub search: ToolSearch,
}

impl MetaTools {
    /// These tools bound their own duration, so the target has no timeout.
    pub fn build_target(
        self: &Arc<Self>,
        tool: MetaTool,
        name: String,
        view: CatalogView,
        exposure: &Exposure,
    ) -> CallTarget {
        let tools = self.clone();
        let exposure = exposure.clone();
        let handler = move |request: ToolRequest| match tool {
            MetaTool::Search => Call::with_events(|events| {
                tools.search_and_activate(request, view, exposure, events)
            })
            .into_wait_only(),
            MetaTool::Activate(server) => Call::with_events(|events| {
                tools.activate_server(request.caller, server, exposure, events)
            }),
            MetaTool::Deactivate(server) => {
                Call::with_events(|events| tools.deactivate_server(request.caller, server, events))
            }
            MetaTool::Connect(server) => Call::new(tools.connect_server(request.caller, server)),
        };
        CallTarget::Builtin(BuiltinTarget { name, timeout: None, handler: Box::new(handler) })
    }

    async fn search_and_activate(
        self: Arc<Self>,
        request: ToolRequest,
        mut view: CatalogView,
        exposure: Exposure,
        events: EventSender,
    ) -> CallResult {
        let registry = &self.context.registry;
        let caller = &request.caller;
        if registry.fetch_missing_user_catalogs(caller, None).await {
            view = registry.get_view(caller);
        }
        let search = async {
            let search_request = SearchRequest::from_arguments(&request.get_arguments())?;
            self.search.search_tools(&view, &search_request).await
        };
        let result = match search.await {
            Ok(result) => result,
            Err(error) => return Ok(build_error_result(&error.to_string())),
        };
        self.search.ranker.record_search(caller.get_user_id(), &result.ranking);
        if let Some(entry) = result.server.as_ref().and_then(|name| view.find_server(name)) {
            let server = &entry.server;
            registry.prewarm_instance(caller, &server.name);
            if exposure == Exposure::Activate
                && let Some(session) = self.sessions.get_or_create_session(caller)
                && self.sessions.acquire_lease(&session, caller, server).is_ok()
                && session.mark_server_listed(&server.name)
            {
                notify_tools_changed(&session, &events).await;
            }
        }
        Ok(build_text_result(&render_search_response(&self.context, &view, result).await))
    }

    async fn activate_server(
        self: Arc<Self>,
        caller: Caller,
        server: Arc<ServerConfig>,
        exposure: Exposure,
        events: EventSender,
    ) -> CallResult {
        let session = self
            .sessions
            .get_or_create_session(&caller)
            .filter(|_| exposure == Exposure::Activate || !server.release_on_turn_end);
        let _call_guard = session.clone().map(ActivationSession::track_call);
        let start = self.start_server(&caller, &server, session.as_ref());
        let start_result = tokio::time::timeout(server.tool_call_timeout_ms.get(), start).await;
        if let Err(reason) = start_result.unwrap_or_else(|_| Err("it is still starting".into())) {
            if let Some(session) = session
                && !session.is_server_listed(&server.name)
            {
                session.release_leases(|name, _| name == server.name);
            }
            return Err(CallError::NotRun(reason).with_server_name(&server.name));
        }

        let view = self.context.registry.get_view(&caller);
        if exposure == Exposure::Activate
            && let Some(session) = session
            && session.mark_server_listed(&server.name)
        {
            notify_tools_changed(&session, &events).await;
        }
        let tool_count = view.with_server_filter(&server.name).list_targets().count();
        let names = self.context.get_name_table(&view);
        let mut message = format_activation_message(&names, &server.name, tool_count, &exposure);
        let catalog = view.find_server(&server.name).and_then(|entry| entry.catalog.as_ref());
        if let Some(instructions) = catalog.and_then(|catalog| catalog.get_instructions()) {
            message += &format!("\n\nIts instructions:\n{instructions}");
        }
        Ok(build_text_result(&message))
    }

    async fn start_server(
        &self,
        caller: &Caller,
        server: &ServerConfig,
        session: Option<&Arc<ActivationSession>>,
    ) -> Result<(), String> {
        let registry = &self.context.registry;
        registry.ensure_catalog(caller, &server.name).await.map_err(|error| error.to_string())?;
        let lease = match session {
            Some(session) => self.sessions.acquire_lease(session, caller, server)?,
            None => registry
                .acquire_activation_lease(caller, &server.name)
                .map_err(|error| error.to_string())?,
        };
        lease.start_instance().await.map_err(|error| error.to_string())
    }

    /// Until the user has connected `server`, the error contains the URL to do so.
    async fn connect_server(
        self: Arc<Self>,
        caller: Caller,
        server: Arc<ServerConfig>,
    ) -> CallResult {
        let name = &server.name;
        if let Err(error) = self.context.registry.ensure_catalog(&caller, name).await {
            return Err(CallError::NotRun(error.to_string()).with_server_name(name));
        }
        Ok(build_text_result(&format!("`{name}` is connected, and its tools can now be found.")))
    }

    async fn deactivate_server(
        self: Arc<Self>,
        caller: Caller,
        server: Arc<ServerConfig>,
        events: EventSender,
    ) -> CallResult {
        let session = self.sessions.find_session(&caller);
        let is_list_changed = session
            .as_ref()
            .is_some_and(|session| session.release_leases(|name, _| name == server.name));
        self.context.registry.stop_when_idle(&caller, &server.name);
        if is_list_changed && let Some(session) = session {
            notify_tools_changed(&session, &events).await;
        }
        let name = &server.name;
        Ok(build_text_result(&format!(
            "`{name}` is deactivated. It stops unless it is still in use."
        )))
    }
}

/// Some clients never repeat `tools/list`, so the message also names the generic tools.
pub fn format_activation_message(
    names: &NameTable,
    server_name: &str,
    tool_count: usize,
    exposure: &Exposure,
) -> String {
    if *exposure == Exposure::Direct {
        return format!("`{server_name}` is running, with {tool_count} tools.");
    }
    format!(
        "`{server_name}` is active, with {tool_count} tools. If they are not in your list, use {} \
         and {}.",
        names.search, names.call_tool
    )
}

/// A session without an open stream gets the notification on the call that changed the list.
async fn notify_tools_changed(session: &ActivationSession, events: &EventSender) {
    if session.tools_changed.receiver_count() == 0 {
        events.send_notification(ListKind::Tools.get_notification_method(), RawObject::new()).await;
    }
}
