use std::sync::OnceLock;

use gateway_base::time::Millis;
use gateway_core::{
    BuiltinTool, CallResult, Invocation, ProtocolVersion, RawJson, ToolListing, caller::Principal,
};
use gateway_protocol::build_text_result;
use serde_json::json;
use tokio::sync::Semaphore;

use super::*;
use crate::{
    config::Config,
    gateway::{Gateway, ProcessRole},
};

/// `nested` calls the tool in its `tool` argument, and `blocked` waits for a permit of `gate`.
struct TestTools {
    invoker: OnceLock<Weak<dyn ToolInvoker>>,
    gate: Semaphore,
}

impl BuiltinToolProvider for TestTools {
    fn list_tools(&self) -> Vec<BuiltinTool> {
        let build_tool = |name| BuiltinTool {
            name,
            description: String::new(),
            input_schema: RawJson::EMPTY_OBJECT,
            read_only: name == "read",
            listing: ToolListing::ExceptSearch,
        };
        ["read", "write", "nested", "blocked", "timed"].map(build_tool).into()
    }

    fn call_builtin_tool(self: Arc<Self>, request: ToolRequest) -> Call {
        match request.name.as_str() {
            "nested" => {
                let name: String = request.get_arguments().decode_member("tool").unwrap();
                let invoker = self.invoker.get().unwrap().upgrade().unwrap();
                let origin = CallOrigin::BuiltinTool { is_read_only: true };
                invoker.invoke_tool(request.caller, &name, RawObject::new(), origin)
            }
            "blocked" | "timed" => Call::new(async move {
                self.gate.acquire().await.unwrap().forget();
                Ok(build_text_result("released"))
            }),
            name => Call::from_result(Ok(build_text_result(name))),
        }
    }

    fn get_timeout(&self, tool_name: &str) -> Option<Millis> {
        match tool_name {
            "blocked" => Some(Millis(3_600_000)),
            "timed" => Some(Millis(1)),
            _ => None,
        }
    }

    fn bind_invoker(&self, invoker: Weak<dyn ToolInvoker>) {
        self.invoker.set(invoker).unwrap();
    }
}

/// Awaits before and after the inner layers, and counts its passes in the result's `depth`.
struct DepthLayer;

impl Layer for DepthLayer {
    fn call(self: Arc<Self>, invocation: Invocation, inner: LayerStack) -> Call {
        let call = Call::from_deferred(async move {
            tokio::task::yield_now().await;
            inner.call(invocation)
        });
        call.then(async |result: CallResult| {
            tokio::task::yield_now().await;
            let result = result?;
            let depth: u64 = result.decode_member("depth").unwrap_or(0);
            Ok(result.with_member("depth", depth + 1))
        })
    }
}

struct TestHarness {
    pipeline: Arc<Pipeline>,
    tools: Arc<TestTools>,
    _directory: tempfile::TempDir,
}

impl TestHarness {
    async fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let mut config = Config::default();
        config.data_dir = directory.path().into();
        config.tasks.promote_after_ms = Millis(5);
        let lazy_settings = config.build_lazy_settings();
        let gateway = Gateway::new(config, ProcessRole::Bridge).await.unwrap();
        let tools = Arc::new(TestTools { invoker: OnceLock::new(), gate: Semaphore::new(0) });
        let providers: [Arc<dyn BuiltinToolProvider>; 2] = [tools.clone(), gateway.bridge.clone()];
        let registry = gateway.registry.clone();
        let lazy =
            LazyLayer::new(lazy_settings, registry.clone(), gateway.advisor.clone(), &providers);
        let mut layers =
            build_layers(&gateway.results, &Arc::default(), &gateway.advisor, &registry);
        layers.insert(0, Arc::new(DepthLayer));
        let admission = gateway.pipeline.admission.clone();
        let pipeline =
            Pipeline::new(admission, lazy, gateway.bridge.clone(), layers, registry, &providers);
        Self { pipeline, tools, _directory: directory }
    }

    async fn call_tool(&self, name: &str, arguments: serde_json::Value) -> CallResult {
        let caller = Caller::new(Principal::new_local_admin(), ProtocolVersion::MODERN);
        let caller = Caller { supports_tasks: true, ..caller };
        let params = RawObject::from_value(&json!({ "name": name, "arguments": arguments }));
        self.pipeline.call_tool(caller, params, false, &Exposure::Search, None).into_result().await
    }
}

#[tokio::test]
async fn layer_awaits_around_builtin_tool() {
    let result = TestHarness::new().await.call_tool("read", json!({})).await;
    assert_eq!(result, Ok(build_text_result("read").with_member("depth", 1_u64)));
}

#[tokio::test]
async fn builtin_tool_calls_other_tools_through_pipeline() {
    let harness = TestHarness::new().await;
    let result = harness.call_tool("nested", json!({ "tool": "read" })).await;
    assert_eq!(result, Ok(build_text_result("read").with_member("depth", 2_u64)));

    for (tool, expected) in
        [("write", "not marked read-only"), ("mcp__router__call_tool", "Unknown tool")]
    {
        let result = harness.call_tool("nested", json!({ "tool": tool })).await.unwrap().to_json();
        assert!(result.as_text().contains(expected), "{}", result.as_text());
    }
}

#[tokio::test]
async fn builtin_tool_with_timeout_times_out() {
    let error = TestHarness::new().await.call_tool("timed", json!({})).await.unwrap_err();
    assert!(matches!(error, CallError::Unknown(_)), "{error}");
}

#[tokio::test]
async fn builtin_tool_with_timeout_is_promoted() {
    let harness = TestHarness::new().await;
    let handle = harness.call_tool("blocked", json!({})).await.unwrap();
    let task_id: String = handle.decode_member("taskId").unwrap();
    harness.tools.gate.add_permits(1);
    let result = harness.call_tool("async_get_task_result", json!({ "taskId": task_id })).await;
    let result = result.unwrap().to_json();
    assert!(result.as_text().contains("released"), "{}", result.as_text());
}
