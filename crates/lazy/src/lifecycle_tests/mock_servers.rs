//! In-memory servers, for tests with a paused clock. They record invariant violations.

use std::{collections::HashMap, sync::Arc, time::Duration};

use gateway_core::{
    BoxFuture, CallError, CallResult, ProtocolVersion, RawObject,
    upstream::{ConnectionState, Connector, StartOptions, Transport, UpstreamRequest},
};
use gateway_protocol::{RpcError, build_text_result};
use parking_lot::Mutex;
use rand::prelude::*;
use serde_json::json;
use tokio::time::sleep;

/// A server's name, the `command` of its config, and an instance's directory.
type FakeProcessKey = (String, String, String);

pub struct FakeConnectorState {
    pub rng: StdRng,
    pub running: HashMap<FakeProcessKey, Arc<ConnectionState>>,
    /// Each server has one tool beside `work`, named after this number.
    pub catalog_versions: HashMap<String, u32>,
    pub start_count: usize,
    pub peak_process_count: usize,
    pub failure_rate: f64,
    pub invariant_violations: Vec<String>,
}

#[derive(Clone)]
pub struct FakeConnector(pub Arc<Mutex<FakeConnectorState>>);

impl FakeConnector {
    pub fn new(seed: u64) -> Self {
        let (running, catalog_versions, invariant_violations) = Default::default();
        let rng = StdRng::seed_from_u64(seed);
        Self(Arc::new(Mutex::new(FakeConnectorState {
            rng,
            running,
            catalog_versions,
            start_count: 0,
            peak_process_count: 0,
            failure_rate: 0.0,
            invariant_violations,
        })))
    }

    async fn sleep_random(&self) {
        let ms = self.0.lock().rng.random_range(1..400);
        sleep(Duration::from_millis(ms)).await;
    }

    pub fn crash_server(&self, server: &str) {
        for (_, connection_state) in
            self.0.lock().running.extract_if(|(name, ..), _| name == server)
        {
            connection_state.close("it crashed".into());
        }
    }

    pub fn change_tools(&self, server: &str) {
        let mut state = self.0.lock();
        *state.catalog_versions.entry(server.into()).or_default() += 1;
        for (_, connection_state) in state.running.iter().filter(|((name, ..), _)| name == server) {
            connection_state.handle_notification(
                "notifications/tools/list_changed".into(),
                RawObject::new(),
                None,
            );
        }
    }
}

impl Connector for FakeConnector {
    fn open_transport<'a>(
        &'a self,
        options: &'a StartOptions,
        connection_state: Arc<ConnectionState>,
    ) -> BoxFuture<'a, Result<Box<dyn Transport>, String>> {
        let key = (
            options.server.name.clone(),
            options.server.get_program().unwrap().command.clone(),
            options.directory_name.clone(),
        );
        let state = &mut *self.0.lock();
        state.start_count += 1;
        if state.rng.random_bool(state.failure_rate) {
            return Box::pin(async { Err("it failed".into()) });
        }
        let uses_directory = |other: &FakeProcessKey| other.0 == key.0 && other.2 == key.2;
        if state.running.keys().any(uses_directory) {
            state
                .invariant_violations
                .push(format!("a second process in the directory of {key:?}"));
        }
        state.running.insert(key.clone(), connection_state.clone());
        state.peak_process_count = state.peak_process_count.max(state.running.len());
        let process = FakeProcess { connector: self.clone(), key, connection_state };
        Box::pin(async { Ok(Box::new(process) as Box<dyn Transport>) })
    }
}

struct FakeProcess {
    connector: FakeConnector,
    key: FakeProcessKey,
    connection_state: Arc<ConnectionState>,
}

impl Transport for FakeProcess {
    fn send_request<'a>(&'a self, request: UpstreamRequest<'a>) -> BoxFuture<'a, CallResult> {
        Box::pin(async move {
            if let Some(reason) = self.connection_state.get_close_reason() {
                return Err(CallError::NotRun(reason.into()));
            }
            // Read before the delay, so that a slow response can be stale.
            let catalog_version =
                self.connector.0.lock().catalog_versions.get(&self.key.0).copied().unwrap_or(0);
            tokio::select! {
                biased;
                () = self.connection_state.wait_until_closed() => {
                    let reason = self.connection_state.get_close_reason().unwrap();
                    if request.method == "tools/call" && reason != "it crashed" {
                        self.connector.0.lock().invariant_violations.push(format!("{:?} was stopped during a call", self.key));
                    }
                    return Err(CallError::Unknown(reason.into()));
                }
                () = self.connector.sleep_random() => {}
            }
            let tools = ["work".into(), format!("edition{catalog_version}")]
                .map(|name: String| json!({ "name": name, "inputSchema": {} }));
            match request.method {
                "initialize" => {
                    Ok(RawObject::from_value(&json!({ "protocolVersion": "2025-11-25" })))
                }
                "tools/list" => Ok(RawObject::from_value(&json!({ "tools": tools }))),
                "tools/call" => Ok(build_text_result(&self.key.2)),
                other => Err(RpcError::method_not_found(other).into()),
            }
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
        Box::pin(async {
            self.connector.sleep_random().await;
            self.connector.0.lock().running.retain(|_, connection_state| {
                !Arc::ptr_eq(connection_state, &self.connection_state)
            });
            self.connection_state.close("it was stopped".into());
        })
    }
}
