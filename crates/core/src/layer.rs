//! The types that the stages of the pipeline exchange.

use std::sync::{Arc, Weak};

use gateway_base::time::Millis;
use gateway_protocol::RpcError;

use crate::{
    BoxFuture, Call, CallError, CallResult, Caller, RawJson, RawObject, ToolInvoker,
    catalog::{Catalog, ToolTarget},
    server::ServerConfig,
};

/// A `tools/call` before its name is resolved, or the input of a built-in tool.
#[derive(Clone)]
pub struct ToolRequest {
    pub caller: Caller,
    pub name: String,
    /// All params of the request, so that fields unknown to the gateway are forwarded.
    pub params: RawObject,
    pub is_progress_requested: bool,
}

impl ToolRequest {
    pub fn new(
        caller: Caller,
        params: RawObject,
        is_progress_requested: bool,
    ) -> Result<Self, RpcError> {
        let name = params
            .get_str("name")
            .ok_or_else(|| RpcError::invalid_params("`name` must be a string"))?;
        Ok(Self { caller, name: name.into_owned(), params, is_progress_requested })
    }

    pub fn get_arguments(&self) -> RawObject {
        self.params.get_object("arguments").unwrap_or_default()
    }
}

/// The output of name resolution and authorization.
pub enum Resolution {
    Resolved(Invocation),
    /// The name can only be resolved after a catalog is fetched.
    Pending(Box<PendingInvocation>),
    /// The call is rejected. The [`Call`] produces the error, and runs no tool.
    Rejected(Call),
}

/// A call whose tool is resolved and authorized.
pub struct Invocation {
    pub caller: Caller,
    pub target: CallTarget,
    /// For an upstream tool, `name` is the server's name for it.
    pub params: RawObject,
    pub is_progress_requested: bool,
    pub promotion_policy: PromotionPolicy,
    /// Relays the server unchanged: the gateway appends no text and hides no upstream task.
    pub verbatim: bool,
    /// A large result may be replaced with a preview.
    pub allows_preview: bool,
    /// The call came through a generic call tool, so the model may not have seen the tool's schema.
    pub is_generic_call: bool,
    /// The server's catalog, if the endpoint qualifies that server's resource URIs.
    pub resource_catalog: Option<Arc<Catalog>>,
}

/// A call that waits for a catalog. The wait counts toward its timeout and its promotion.
pub struct PendingInvocation {
    pub request: ToolRequest,
    pub promotion_policy: PromotionPolicy,
    /// Each server that may have the tool, with the predicted tool name. The first is the most
    /// likely, and there is at least one.
    pub candidates: Vec<(Arc<ServerConfig>, String)>,
    /// Fetches the catalogs and resolves the call. `Err` holds the response to a rejected call.
    pub invocation: BoxFuture<'static, Result<Invocation, CallResult>>,
}

pub enum CallTarget {
    Upstream(ToolTarget),
    Builtin(BuiltinTarget),
}

/// A call to a tool that the gateway itself provides.
pub struct BuiltinTarget {
    pub name: String,
    /// Without a timeout, the tool bounds its own duration and is never promoted to a task.
    pub timeout: Option<Millis>,
    pub handler: Box<dyn FnOnce(ToolRequest) -> Call + Send>,
}

/// A resolved and authorized request for one server, other than `tools/call`.
pub struct ForwardedRequest {
    pub caller: Caller,
    pub server: Arc<ServerConfig>,
    pub method: String,
    pub params: RawObject,
    pub is_progress_requested: bool,
}

/// Whether a slow call becomes a task.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PromotionPolicy {
    Promote,
    /// Only for a client that supports native tasks.
    NativeOnly,
    Sync,
    /// A script's call, which ends with its script and not at the timeout of a synchronous call.
    Nested,
}

/// A stage of the pipeline after promotion.
///
/// To await before the inner layers, use [`Call::from_deferred`]. To await after them, use
/// [`Call::then`].
pub trait Layer: Send + Sync + 'static {
    fn call(self: Arc<Self>, invocation: Invocation, inner: LayerStack) -> Call;
}

/// The layers that a call has yet to pass. After the last one, a built-in target is run.
#[derive(Clone)]
pub struct LayerStack {
    layers: Arc<[Arc<dyn Layer>]>,
    index: usize,
}

impl LayerStack {
    /// `layers` has the outermost layer first.
    pub fn new(layers: Vec<Arc<dyn Layer>>) -> Self {
        Self { layers: layers.into(), index: 0 }
    }

    pub fn call(mut self, invocation: Invocation) -> Call {
        if let Some(layer) = self.layers.get(self.index).cloned() {
            self.index += 1;
            return layer.call(invocation, self);
        }
        let Invocation { caller, target, params, is_progress_requested, .. } = invocation;
        match target {
            CallTarget::Builtin(BuiltinTarget { name, handler, .. }) => {
                handler(ToolRequest { caller, name, params, is_progress_requested })
            }
            CallTarget::Upstream(_) => {
                Call::from_result(Err(CallError::NotRun("the pipeline has no registry".into())))
            }
        }
    }
}

/// The definition of a tool that the gateway itself provides.
pub struct BuiltinTool {
    /// In a name that starts with [`ROUTER_TOOL_PREFIX`], callers see their `tool_prefix` in place
    /// of `mcp__`. The provider always receives this name.
    pub name: &'static str,
    pub description: String,
    pub input_schema: RawJson,
    pub read_only: bool,
    pub listing: ToolListing,
}

pub const ROUTER_TOOL_PREFIX: &str = "mcp__router__";

/// The exposures whose `tools/list` has a built-in tool. An unlisted tool can still be called.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ToolListing {
    Always,
    /// All but `search`, which minimizes the tool list.
    ExceptSearch,
    /// Those that have the search tool: `search` and `activate`.
    WithSearchTool,
    /// Like `ExceptSearch`, if one of the caller's servers uses `${user_dir}`.
    WithUserDirectory,
    Never,
}

impl BuiltinTool {
    pub fn to_definition(&self) -> RawObject {
        let annotations =
            self.read_only.then(|| RawObject::new().with_member("readOnlyHint", true));
        RawObject::new()
            .with_member("name", self.name)
            .with_member("description", self.description.as_str())
            .with_member("inputSchema", self.input_schema.clone())
            .with_optional_member("annotations", annotations)
    }
}

/// Lets a crate provide built-in tools without a dependency from `lazy` on it.
pub trait BuiltinToolProvider: Send + Sync + 'static {
    fn list_tools(&self) -> Vec<BuiltinTool>;

    fn call_builtin_tool(self: Arc<Self>, request: ToolRequest) -> Call;

    /// A tool with a timeout is promoted and cancelled like an upstream tool.
    fn get_timeout(&self, _tool_name: &str) -> Option<Millis> {
        None
    }

    /// While this is false, the tools are neither listed nor resolved.
    fn is_enabled(&self) -> bool {
        true
    }

    /// Whether its tools obey [`Caller::is_read_only`], so that `call_read_only` may call them.
    fn supports_read_only_mode(&self) -> bool {
        false
    }

    /// Called once, when the pipeline exists. The reference is weak because the pipeline owns
    /// the provider.
    fn bind_invoker(&self, _invoker: Weak<dyn ToolInvoker>) {}

    /// Returns text about these tools for a search response without a match.
    fn get_no_match_hint(&self) -> Option<String> {
        None
    }
}
