//! Resolves the name in a `tools/call` to an authorized target.

use std::sync::Arc;

use gateway_core::{
    BuiltinTarget, Call, CallError, CallOrigin, CallResult, CallTarget, Caller, Invocation,
    PendingInvocation, PromotionPolicy, RawJson, RawObject, Resolution, ToolListing, ToolRequest,
    audit::RejectionReason,
    catalog::{CatalogView, Tool, ToolSource, ToolTarget},
    server::ServerConfig,
};
use gateway_protocol::{RpcError, build_error_result};

use crate::{
    Exposure, NameTable,
    activation::ActivationSessions,
    argument_errors::describe_schema,
    arguments,
    context::LazyContext,
    meta_tools::{MetaTool, MetaTools},
    names::ActivationTool,
    unresolved, uris,
};

/// A transport's check of the params against a tool that was not resolvable on arrival.
pub type ParamsValidator = Box<dyn Fn(&Tool, &RawObject) -> Result<(), RpcError> + Send + Sync>;

/// What a listed name refers to in the catalogs that are loaded.
pub enum ToolLookup {
    Upstream(ToolTarget),
    Builtin,
    Unresolved,
}

/// How the caller named the tool.
#[derive(Clone, Copy, PartialEq)]
enum CallRoute {
    /// As the `name` of the request.
    Direct,
    /// Through the generic call tool, or from a built-in tool.
    CallTool,
    /// The same, restricted to read-only tools.
    CallReadOnly,
    /// See [`CallOrigin::Person`].
    Person,
}

/// A request whose `name` is the requested tool, and no longer a generic call tool.
struct RoutedRequest {
    request: ToolRequest,
    route: CallRoute,
    /// The arguments of the generic call tool without `name`, until they are unwrapped.
    wrapper: Option<RawObject>,
    is_sync: bool,
    /// The result must be whole, whatever its size.
    is_full: bool,
    validator: Option<ParamsValidator>,
}

enum Callee {
    Upstream(ToolTarget),
    /// An index into [`LazyContext::builtin_tools`].
    Builtin(usize),
    Meta(MetaTool),
}

#[derive(Clone)]
pub struct CallResolver {
    pub(crate) context: Arc<LazyContext>,
    pub(crate) sessions: Arc<ActivationSessions>,
    pub(crate) meta_tools: Arc<MetaTools>,
}

impl CallResolver {
    /// Resolves an MCP `tools/call`.
    pub fn resolve_call(
        &self,
        request: ToolRequest,
        exposure: &Exposure,
        validator: Option<ParamsValidator>,
    ) -> Resolution {
        let route = CallRoute::Direct;
        let routed = RoutedRequest {
            request,
            route,
            wrapper: None,
            is_sync: false,
            is_full: false,
            validator,
        };
        self.resolve_request(routed, exposure)
    }

    /// Resolves a synchronous call from inside the gateway.
    pub fn resolve_internal_call(&self, request: ToolRequest, origin: CallOrigin) -> Resolution {
        let route = match origin {
            CallOrigin::Person => CallRoute::Person,
            CallOrigin::BuiltinTool { is_read_only: false } => CallRoute::CallTool,
            CallOrigin::BuiltinTool { is_read_only: true } => CallRoute::CallReadOnly,
        };
        let routed = RoutedRequest {
            request,
            route,
            wrapper: None,
            is_sync: true,
            is_full: true,
            validator: None,
        };
        self.resolve_request(routed, &Exposure::Search)
    }

    /// Whether resolving a name for `caller` would first have to index a changed catalog.
    pub fn is_index_missing(&self, caller: &Caller) -> bool {
        self.context.is_name_table_missing(&self.context.registry.get_view(caller))
    }

    pub fn look_up_tool(&self, caller: &Caller, exposure: &Exposure, name: &str) -> ToolLookup {
        let view = self.context.registry.get_view(caller);
        let names = self.context.get_name_table(&view);
        match self.find_callee(&names, &view, exposure, name, CallRoute::Direct) {
            Some(Callee::Upstream(target)) => ToolLookup::Upstream(target),
            None if find_generic_route(&names, exposure, name).is_none() => ToolLookup::Unresolved,
            _ => ToolLookup::Builtin,
        }
    }

    fn resolve_request(&self, mut routed: RoutedRequest, exposure: &Exposure) -> Resolution {
        let view = self.context.registry.get_view(&routed.request.caller);
        let names = self.context.get_name_table(&view);
        if let Err(response) = routed.unwrap_tool_name(&names, exposure) {
            return Resolution::Rejected(Call::from_result(response));
        }
        let name = &routed.request.name;
        if let Some(callee) = self.find_callee(&names, &view, exposure, name, routed.route) {
            return match self.build_invocation(routed, callee, &names, view, exposure) {
                Ok(invocation) => Resolution::Resolved(invocation),
                Err(response) => Resolution::Rejected(Call::from_result(response)),
            };
        }
        let candidates = unresolved::find_candidates(&names, &view, exposure, name);
        if candidates.is_empty() {
            let rejection = routed.reject_unknown_tool(names, view, exposure.clone());
            return Resolution::Rejected(Call::new(rejection));
        }
        Resolution::Pending(Box::new(self.defer_resolution(routed, candidates, exposure)))
    }

    fn defer_resolution(
        &self,
        routed: RoutedRequest,
        candidates: Vec<(Arc<ServerConfig>, String)>,
        exposure: &Exposure,
    ) -> PendingInvocation {
        let request = routed.request.clone();
        let (server, tool_name) = &candidates[0];
        request.caller.recorder.record_target(&server.name, tool_name, &RawObject::new());
        let accepts_sync = routed.wrapper.is_some() || exposure.has_sync_parameter();
        let is_sync = routed.is_sync
            || (accepts_sync && request.get_arguments().take_flag("sync") == Ok(true));
        let server_names = candidates.iter().map(|(server, _)| server.name.clone()).collect();
        let invocation = self.clone().fetch_and_resolve(routed, server_names, exposure.clone());
        PendingInvocation {
            promotion_policy: select_promotion_policy(&request.caller, exposure, is_sync),
            request,
            candidates,
            invocation: Box::pin(invocation),
        }
    }

    /// Fetches the catalogs of `server_names` in order, until the name resolves.
    async fn fetch_and_resolve(
        self,
        routed: RoutedRequest,
        server_names: Vec<String>,
        exposure: Exposure,
    ) -> Result<Invocation, CallResult> {
        let registry = &self.context.registry;
        let ToolRequest { caller, name, .. } = &routed.request;
        let mut first_error = None;
        for server_name in &server_names {
            if let Err(error) = registry.ensure_catalog(caller, server_name).await {
                let error = CallError::NotRun(error.to_string()).with_server_name(server_name);
                first_error.get_or_insert(error);
                continue;
            }
            let view = registry.get_view(caller);
            let names = self.context.get_name_table(&view);
            if let Some(callee) = self.find_callee(&names, &view, &exposure, name, routed.route) {
                return self.build_invocation(routed, callee, &names, view, &exposure);
            }
        }
        if let Some(error) = first_error {
            return Err(Err(error));
        }
        let view = registry.get_view(caller);
        let names = self.context.get_name_table(&view);
        Err(routed.reject_unknown_tool(names, view, exposure).await)
    }

    fn find_callee(
        &self,
        names: &NameTable,
        view: &CatalogView,
        exposure: &Exposure,
        name: &str,
        route: CallRoute,
    ) -> Option<Callee> {
        if let Exposure::Server(server) = exposure {
            let target = view.find_target_including_app_only(server, name);
            return target
                .or_else(|| view.resolve_unlisted_target(server, name))
                .map(Callee::Upstream);
        }
        if let Some(index) = names.builtin_names.iter().position(|builtin| builtin == name) {
            let (tool, provider) = &self.context.builtin_tools[index];
            let is_denied =
                tool.listing == ToolListing::WithUserDirectory && is_user_directory_denied(view);
            return (provider.is_enabled() && !is_denied).then_some(Callee::Builtin(index));
        }
        if let Exposure::Bridge(server) = exposure {
            return view.find_target_including_app_only(server, name).map(Callee::Upstream);
        }
        if name == names.search {
            return Some(Callee::Meta(MetaTool::Search));
        }
        if let Some((server, tool)) = names.get_upstream_name(name) {
            let target = view.find_target_including_app_only(server, tool)?;
            let is_visible = !target.tool.is_app_only || route == CallRoute::Person;
            return is_visible.then_some(Callee::Upstream(target));
        }
        let (tool, server) = names.resolve_activation_tool(view, name)?;
        Some(Callee::Meta(match tool {
            ActivationTool::Activate => MetaTool::Activate(server),
            ActivationTool::Deactivate => MetaTool::Deactivate(server),
        }))
    }

    /// Authorizes the call. `Err` holds the response to a rejected call.
    fn build_invocation(
        &self,
        mut routed: RoutedRequest,
        callee: Callee,
        names: &NameTable,
        view: CatalogView,
        exposure: &Exposure,
    ) -> Result<Invocation, CallResult> {
        let (upstream, is_read_only) = match &callee {
            Callee::Upstream(target) => (Some(target), target.tool.read_only),
            Callee::Builtin(index) => {
                let (tool, provider) = &self.context.builtin_tools[*index];
                (None, tool.read_only || provider.supports_read_only_mode())
            }
            Callee::Meta(tool) => (None, tool.is_read_only()),
        };
        let is_generic_call = routed.wrapper.is_some();
        routed.authorize_call(upstream, is_read_only, names, exposure)?;
        if matches!(callee, Callee::Builtin(_)) {
            routed.read_builtin_sync_flag()?;
        }
        let RoutedRequest { request, route, is_sync, is_full, .. } = routed;
        let ToolRequest { mut caller, name, mut params, is_progress_requested } = request;
        caller.is_read_only = route == CallRoute::CallReadOnly;
        let mut verbatim = matches!(exposure, Exposure::Server(_));
        let mut allows_preview = exposure.has_search_tool() && !is_full;
        let mut resource_catalog = None;
        let target = match callee {
            Callee::Upstream(target) if target.tool.source == ToolSource::ConnectPlaceholder => {
                self.meta_tools.build_target(MetaTool::Connect(target.server), name, view, exposure)
            }
            Callee::Upstream(target) => {
                let ToolTarget { server, tool, .. } = &target;
                // A person gets these tools as their server's endpoint serves them.
                verbatim |= route == CallRoute::Person
                    && (tool.is_app_only || server.requires_confirmation(&tool.name));
                // The client passes the result of a listed tool to its MCP App, which needs all of it.
                allows_preview &= !(route == CallRoute::Direct && uris::has_app(&tool.definition));
                if !verbatim && exposure.get_single_server().is_none() {
                    let entry = view.snapshot().find_entry(&server.name);
                    let catalog = entry.and_then(|entry| entry.catalog.as_ref());
                    // Only the URIs of a server with resources can be read through the gateway.
                    resource_catalog = catalog.filter(|catalog| catalog.has_resources).cloned();
                }
                self.sessions.renew_lease(&caller, server);
                params.set("name", tool.name.as_str());
                CallTarget::Upstream(target)
            }
            Callee::Builtin(index) => {
                let (tool, provider) = &self.context.builtin_tools[index];
                let provider = provider.clone();
                let name = tool.name.to_owned();
                let timeout = provider.get_timeout(&name);
                let handler = Box::new(move |request| provider.call_builtin_tool(request));
                CallTarget::Builtin(BuiltinTarget { name, timeout, handler })
            }
            Callee::Meta(tool) => self.meta_tools.build_target(tool, name, view, exposure),
        };
        Ok(Invocation {
            promotion_policy: select_promotion_policy(&caller, exposure, is_sync),
            caller,
            target,
            params,
            is_progress_requested,
            verbatim,
            allows_preview,
            is_generic_call,
            resource_catalog,
        })
    }
}

impl RoutedRequest {
    /// Replaces the name of a generic call tool with the name in its arguments.
    fn unwrap_tool_name(
        &mut self,
        names: &NameTable,
        exposure: &Exposure,
    ) -> Result<(), CallResult> {
        // A built-in tool must not leave its route by naming a generic call tool.
        if !matches!(self.route, CallRoute::Direct | CallRoute::Person) {
            return Ok(());
        }
        let Some(route) = find_generic_route(names, exposure, &self.request.name) else {
            return Ok(());
        };
        let mut wrapper = self.request.get_arguments();
        arguments::check_wrapper_keys(&wrapper)
            .map_err(|message| self.reject_call(RejectionReason::Invalid, &message))?;
        self.is_full |= wrapper
            .take_flag("full")
            .map_err(|message| self.reject_call(RejectionReason::Invalid, &message))?;
        let name = wrapper.remove("name");
        let name = name.as_ref().and_then(RawJson::as_str).ok_or_else(|| {
            self.reject_call(
                RejectionReason::Invalid,
                "`name` must be the name of a tool that a search found.",
            )
        })?;
        self.request.name = name.into_owned();
        self.route = route;
        self.wrapper = Some(wrapper);
        Ok(())
    }

    /// Unwraps the arguments, records the target, and applies the rules of the route.
    fn authorize_call(
        &mut self,
        upstream: Option<&ToolTarget>,
        is_read_only: bool,
        names: &NameTable,
        exposure: &Exposure,
    ) -> Result<(), CallResult> {
        let tool = upstream.map(|target| &*target.tool);
        let validation = match (&self.validator, tool) {
            (Some(validator), Some(tool)) => validator(tool, &self.request.params),
            _ => Ok(()),
        };
        let sync_flag = self.unwrap_arguments(tool, exposure);
        self.record_target(upstream, exposure);
        if let Err(error) = validation {
            self.request.caller.recorder.record_rejection(RejectionReason::Invalid);
            return Err(Err(error.into()));
        }
        let name = &self.request.name;
        if matches!(self.route, CallRoute::CallTool | CallRoute::CallReadOnly)
            && upstream.is_some_and(|target| target.server.requires_confirmation(&target.tool.name))
        {
            let message = format!(
                "`{name}` needs the user's own approval. It is in your list of tools: call it by \
                 that name."
            );
            return Err(self.reject_call(RejectionReason::Confirm, &message));
        }
        if self.route == CallRoute::CallReadOnly && !is_read_only {
            let message =
                format!("`{name}` is not marked read-only. Call it with {}.", names.call_tool);
            return Err(self.reject_call(RejectionReason::NotReadOnly, &message));
        }
        match arguments::check_argument_keys(&self.request.params, tool).and(sync_flag) {
            Ok(is_sync) => self.is_sync |= is_sync,
            Err(message) => {
                let schema = tool.map_or_default(|tool| format!(" {}", describe_schema(tool)));
                return Err(self.reject_call(RejectionReason::Invalid, &(message + &schema)));
            }
        }
        Ok(())
    }

    /// A built-in tool that can become a task has `sync` among its own arguments.
    fn read_builtin_sync_flag(&mut self) -> Result<(), CallResult> {
        let sync_flag = self.request.get_arguments().take_flag("sync");
        self.is_sync |=
            sync_flag.map_err(|message| self.reject_call(RejectionReason::Invalid, &message))?;
        Ok(())
    }

    /// Leaves only the tool's arguments in the params, and returns the `sync` flag.
    fn unwrap_arguments(
        &mut self,
        tool: Option<&Tool>,
        exposure: &Exposure,
    ) -> Result<bool, String> {
        let ToolRequest { name, params, .. } = &mut self.request;
        match (self.wrapper.take(), tool) {
            (Some(wrapper), _) => arguments::unwrap_generic_arguments(params, wrapper, name, tool),
            (None, Some(tool)) if exposure.has_sync_parameter() => {
                let allows_nesting = matches!(exposure, Exposure::Bridge(_));
                arguments::unwrap_listed_arguments(params, tool, allows_nesting)
            }
            (None, _) => Ok(false),
        }
    }

    fn record_target(&self, upstream: Option<&ToolTarget>, exposure: &Exposure) {
        let ToolRequest { caller, name, params, .. } = &self.request;
        let recorder = &caller.recorder;
        let is_known_tool =
            upstream.is_none_or(|target| target.tool.source != ToolSource::Unlisted);
        // A script's call is no model request, so it saves no tokens of definitions.
        let is_lazy = exposure.has_search_tool() && caller.script_id.is_none();
        recorder.record_resolution(is_known_tool, is_lazy);
        if let Some(target) = upstream {
            recorder.record_target(&target.server.name, &target.tool.name, params);
            return;
        }
        recorder.record_target("", name, params);
        if let Some(task_id) = self.request.get_arguments().get_str("taskId") {
            recorder.record_task_id(&task_id);
        }
    }

    fn reject_call(&self, reason: RejectionReason, message: &str) -> CallResult {
        self.request.caller.recorder.record_rejection(reason);
        Ok(build_error_result(message))
    }

    /// A forbidden tool gets the same response as an unknown one.
    fn reject_unknown_tool(
        self,
        names: Arc<NameTable>,
        view: CatalogView,
        exposure: Exposure,
    ) -> impl Future<Output = CallResult> + use<> {
        let is_direct = self.route == CallRoute::Direct;
        let ToolRequest { caller, name, .. } = self.request;
        unresolved::record_unknown_tool(&caller, &names, &view, &exposure, &name);
        async move {
            let message = unresolved::describe_unknown_tool(names, view, exposure, name).await;
            if is_direct {
                return Err(RpcError::invalid_params(message).into());
            }
            Ok(build_error_result(&message))
        }
    }
}

/// Whether servers use `${user_dir}`, and the caller may use none of them.
fn is_user_directory_denied(view: &CatalogView) -> bool {
    view.snapshot().entries().iter().any(|entry| entry.server.uses_user_directory())
        && !view.list_servers().any(|entry| entry.server.uses_user_directory())
}

/// Returns `None` unless `name` is one of the generic call tools.
fn find_generic_route(names: &NameTable, exposure: &Exposure, name: &str) -> Option<CallRoute> {
    if exposure.get_single_server().is_some() {
        None
    } else if name == names.call_tool {
        Some(CallRoute::CallTool)
    } else {
        (name == names.call_read_only).then_some(CallRoute::CallReadOnly)
    }
}

fn select_promotion_policy(caller: &Caller, exposure: &Exposure, is_sync: bool) -> PromotionPolicy {
    match exposure {
        _ if caller.script_id.is_some() => PromotionPolicy::Nested,
        _ if is_sync => PromotionPolicy::Sync,
        Exposure::Server(_) => PromotionPolicy::NativeOnly,
        _ => PromotionPolicy::Promote,
    }
}
