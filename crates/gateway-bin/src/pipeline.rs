//! The request pipeline, which is the only way to call a tool: for MCP, the command line, the
//! playground and built-in tools.
//!
//! ```text
//! audit → limits → resolve and authorize → promote → truncate → rewrite URIs → learn → registry | built-in tool
//! ```

mod admission;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Weak};

use gateway_advisor::Advisor;
use gateway_async_bridge::{AsyncBridge, apply_timeout};
use gateway_core::{
    BuiltinToolProvider, Call, CallError, CallOrigin, Caller, Layer, LayerStack, RawObject,
    Resolution, ToolInvoker, ToolRequest, registry::Registry,
};
use gateway_lazy::{
    ArgumentErrorLayer, Exposure, ItemRequest, LazyLayer, ParamsValidator, UriRewriteLayer,
};
use gateway_results::{LastResultShapes, stored::StoredResults};

pub use self::admission::{AdmissionControl, RequestAdmission};

pub struct Pipeline {
    pub admission: AdmissionControl,
    lazy: Arc<LazyLayer>,
    bridge: Arc<AsyncBridge>,
    layers: LayerStack,
    registry: Arc<Registry>,
}

/// Returns the stages after promotion, outermost first. They also apply to a call that is a task.
pub fn build_layers(
    results: &Arc<StoredResults>,
    result_shapes: &Arc<LastResultShapes>,
    advisor: &Arc<Advisor>,
    registry: &Arc<Registry>,
) -> Vec<Arc<dyn Layer>> {
    vec![
        // Add the schema to an argument error.
        Arc::new(ArgumentErrorLayer),
        // Replace a large result with a preview.
        results.clone(),
        // Rewrite URIs.
        Arc::new(UriRewriteLayer),
        // Learn from successful calls.
        advisor.create_feedback_layer(),
        result_shapes.clone(),
        // Send the call to its server. A built-in tool is run instead.
        registry.clone(),
    ]
}

impl Pipeline {
    /// `resolve` resolves the request's name and authorizes the call.
    fn run_tool_call(
        &self,
        mut caller: Caller,
        params: RawObject,
        is_progress_requested: bool,
        resolve: impl FnOnce(ToolRequest) -> Resolution,
    ) -> Call {
        // Audit, then limits.
        self.admission.admit_request(&mut caller, "tools/call", &params).run_call(|| {
            let turn_guard = self.lazy.sessions.track_call(&caller);
            // Resolve and authorize.
            let resolution = resolve(ToolRequest::new(caller, params, is_progress_requested)?);
            // Promote, then the remaining layers.
            Ok(self.bridge.promote_call(resolution, &self.layers).with_guard(turn_guard))
        })
    }

    pub fn new(
        admission: AdmissionControl,
        lazy: Arc<LazyLayer>,
        bridge: Arc<AsyncBridge>,
        layers: Vec<Arc<dyn Layer>>,
        registry: Arc<Registry>,
        tool_providers: &[Arc<dyn BuiltinToolProvider>],
    ) -> Arc<Self> {
        let layers = LayerStack::new(layers);
        let pipeline = Arc::new(Self { admission, lazy, bridge, layers, registry });
        let invoker: Weak<Self> = Arc::downgrade(&pipeline);
        for provider in tool_providers {
            provider.bind_invoker(invoker.clone());
        }
        pipeline
    }

    /// Handles an MCP `tools/call`.
    pub fn call_tool(
        &self,
        caller: Caller,
        params: RawObject,
        is_progress_requested: bool,
        exposure: &Exposure,
        validator: Option<ParamsValidator>,
    ) -> Call {
        self.run_tool_call(caller, params, is_progress_requested, |request| {
            self.lazy.resolver.resolve_call(request, exposure, validator)
        })
    }

    /// Sends a prompt, resource or other request that `admission` has admitted to its server.
    /// It has the timeout of a tool call, and is never promoted.
    pub fn forward_request(
        &self,
        request: ItemRequest,
        exposure: &Exposure,
    ) -> Result<Call, CallError> {
        self.lazy.items.route_request(request, exposure, |request| {
            let server = request.server.clone();
            apply_timeout(self.registry.forward_request(request), server.tool_call_timeout_ms)
                .map(move |result| result.map_err(|error| error.with_server_name(&server.name)))
        })
    }
}

impl ToolInvoker for Pipeline {
    fn invoke_tool(
        &self,
        caller: Caller,
        name: &str,
        arguments: RawObject,
        origin: CallOrigin,
    ) -> Call {
        let params = RawObject::new().with_member("name", name).with_member("arguments", arguments);
        self.run_tool_call(caller, params, false, |request| {
            self.lazy.resolver.resolve_internal_call(request, origin)
        })
        .with_own_reservation()
    }
}
