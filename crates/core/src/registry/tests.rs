//! The registry on a paused clock, with in-memory servers.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use gateway_protocol::RpcError;
use gateway_sandbox::ProcessSettings;
use parking_lot::Mutex;
use serde_json::json;
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep},
};

use super::{CapacityLimits, Registry};
use crate::{
    BoxFuture, CallError, CallResult, Caller, ForwardedRequest, ProtocolVersion, RawObject,
    caller::Principal,
    server::{Isolation, ServerConfig, ServerSpec},
    upstream::{ConnectionState, Connector, StartOptions, Transport, UpstreamRequest},
};

const SERVER_NAME: &str = "mock";
const ONE_SECOND: Duration = Duration::from_secs(1);

/// Records each start. The command `failing` cannot start, and `hanging` never responds.
#[derive(Clone, Default)]
struct FakeConnector(Arc<Mutex<Vec<Arc<ConnectionState>>>>);

/// Lists one tool named after its command, returns that name for `identify`, and never responds
/// to `block`.
struct FakeTransport {
    command: String,
    state: Arc<ConnectionState>,
}

impl Connector for FakeConnector {
    fn open_transport<'a>(
        &'a self,
        options: &'a StartOptions,
        state: Arc<ConnectionState>,
    ) -> BoxFuture<'a, Result<Box<dyn Transport>, String>> {
        self.0.lock().push(state.clone());
        let command = options.server.get_program().unwrap().command.clone();
        Box::pin(async move {
            if command == "failing" {
                return Err("it exited".into());
            }
            Ok(Box::new(FakeTransport { command, state }) as Box<dyn Transport>)
        })
    }
}

impl Transport for FakeTransport {
    fn send_request<'a>(&'a self, request: UpstreamRequest<'a>) -> BoxFuture<'a, CallResult> {
        Box::pin(async move {
            if self.command == "hanging" || request.method == "block" {
                std::future::pending::<()>().await;
            }
            Ok(RawObject::from_value(&match request.method {
                "initialize" => json!({ "protocolVersion": "2025-11-25" }),
                "tools/list" => json!({ "tools": [{ "name": self.command, "inputSchema": {} }] }),
                "identify" => json!({ "command": self.command }),
                method => return Err(RpcError::method_not_found(method).into()),
            }))
        })
    }

    fn send_notification<'a>(
        &'a self,
        _: ProtocolVersion,
        _: &'a str,
        _: RawObject,
    ) -> BoxFuture<'a, ()> {
        Box::pin(async {})
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        Box::pin(async { self.state.close("it was stopped".into()) })
    }
}

#[derive(Clone)]
struct TestHarness {
    connector: FakeConnector,
    registry: Arc<Registry>,
    caller: Caller,
}

impl TestHarness {
    async fn new(command: &str) -> Self {
        let connector = FakeConnector::default();
        let mut settings = ProcessSettings::new("/nonexistent".into(), false);
        settings.get_available_memory = || None;
        let harness = Self {
            registry: Registry::new(Box::new(connector.clone()), settings, None),
            connector,
            caller: Caller::new(Principal::new_local_admin(), ProtocolVersion::LATEST_LEGACY),
        };
        harness.set_command(command).await;
        harness
    }

    async fn set_command(&self, command: &str) {
        let spec = ServerSpec {
            command: Some(command.into()),
            isolation: Isolation::Shared,
            ..ServerSpec::default()
        };
        let config = ServerConfig::from_spec(SERVER_NAME, spec);
        self.registry.configure(vec![config], CapacityLimits::default()).await;
    }

    /// Returns the command of the server that responded.
    async fn send_request(&self, method: &str) -> Result<String, CallError> {
        let request = ForwardedRequest {
            caller: self.caller.clone(),
            server: self.registry.get_server(SERVER_NAME).unwrap().config.load_full(),
            method: method.into(),
            params: RawObject::new(),
            is_progress_requested: false,
        };
        let result = self.registry.forward_request(request).into_result().await?;
        Ok(result.decode_member("command").unwrap())
    }

    /// Returns when the request can make no further progress without a timer.
    async fn spawn_request(&self, method: &'static str) -> JoinHandle<Result<String, CallError>> {
        let harness = self.clone();
        let request = tokio::spawn(async move { harness.send_request(method).await });
        sleep(ONE_SECOND).await;
        request
    }

    fn get_tool_name(&self) -> String {
        self.registry.get_snapshot().entries()[0].get_tools()[0].name.clone()
    }

    fn get_start_count(&self) -> usize {
        self.connector.0.lock().len()
    }
}

#[tokio::test(start_paused = true)]
async fn reload_moves_request_from_hanging_start_to_new_definition() {
    let harness = TestHarness::new("hanging").await;
    let request = harness.spawn_request("identify").await;
    let reloaded_at = Instant::now();
    harness.set_command("new").await;
    assert_eq!(harness.send_request("identify").await.unwrap(), "new");
    assert_eq!(request.await.unwrap().unwrap(), "new");
    assert!(reloaded_at.elapsed() < ONE_SECOND);
}

#[tokio::test(start_paused = true)]
async fn busy_predecessor_serves_requests_only_while_its_connection_is_open() {
    let harness = TestHarness::new("old").await;
    let _blocked_request = harness.spawn_request("block").await;
    harness.set_command("new").await;
    assert_eq!(harness.send_request("identify").await.unwrap(), "old");

    // The next request is routed before the supervisor has seen the closure.
    harness.connector.0.lock().last().unwrap().close("it exited".into());
    assert_eq!(harness.send_request("identify").await.unwrap(), "new");
}

#[tokio::test(start_paused = true)]
async fn predecessor_catalog_is_provisional_until_new_process_starts() {
    let harness = TestHarness::new("old").await;
    let blocked_request = harness.spawn_request("block").await;
    harness.set_command("new").await;
    let server = harness.registry.get_server(SERVER_NAME).unwrap();
    harness.registry.ensure_catalog(&harness.caller, SERVER_NAME).await.unwrap();
    assert_eq!(harness.get_tool_name(), "old");
    assert!(server.catalog.is_provisional.load(Relaxed) && !server.catalog.is_save_pending());

    blocked_request.abort();
    sleep(ONE_SECOND).await;
    assert_eq!(harness.get_tool_name(), "new");
    assert!(!server.catalog.is_provisional.load(Relaxed));
}

#[tokio::test(start_paused = true)]
async fn failed_start_is_retried_only_after_backoff() {
    let harness = TestHarness::new("failing").await;
    let error = harness.send_request("identify").await.unwrap_err();
    assert!(matches!(error, CallError::NotRun(_)), "{error}");
    let error = harness.send_request("identify").await.unwrap_err();
    assert!(error.to_string().contains("it could not start: it exited"), "{error}");
    assert_eq!(harness.get_start_count(), 1);

    sleep(2 * ONE_SECOND).await;
    harness.send_request("identify").await.unwrap_err();
    assert_eq!(harness.get_start_count(), 2);
}

#[tokio::test(start_paused = true)]
async fn instance_stops_after_warm_idle_timeout() {
    let harness = TestHarness::new("server").await;
    harness.send_request("identify").await.unwrap();
    let state = harness.connector.0.lock().last().unwrap().clone();
    let last_used_at = Instant::now();
    state.wait_until_closed().await;
    assert_eq!(last_used_at.elapsed(), ServerSpec::default().warm_idle_ms.get());
}
