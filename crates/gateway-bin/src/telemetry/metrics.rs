//! The metrics, named by the semantic conventions for MCP. No label's value comes from a caller.

use std::sync::Arc;

use gateway_async_bridge::AsyncBridge;
use gateway_core::{
    audit::{AuditOutcome, CompletedRequest},
    registry::{Registry, ServerState, ServerStatus},
};
use opentelemetry::{
    KeyValue,
    metrics::{Histogram, Meter},
};

/// The conventions' bounds, and two below them, since a relayed call often takes less than their first.
const BUCKET_BOUNDS_SECONDS: [f64; 16] =
    [0.001, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0];
#[rustfmt::skip]
const KNOWN_METHODS: [&str; 20] = [
    "tools/call", "tools/list", "initialize", "server/discover", "prompts/get", "prompts/list", "resources/read",
    "resources/list", "resources/templates/list", "resources/subscribe", "resources/unsubscribe", "completion/complete",
    "logging/setLevel", "tasks/get", "tasks/list", "tasks/result", "tasks/cancel", "tasks/update",
    "subscriptions/listen", OTHER_LABEL,
];
const OTHER_LABEL: &str = "_OTHER";

pub(super) struct DurationHistograms {
    /// Measures the gateway as an MCP server.
    server_histogram: Histogram<f64>,
    /// Measures the gateway as an MCP client of its upstream servers.
    client_histogram: Histogram<f64>,
}

pub(super) fn get_method_label(method: &str) -> &'static str {
    KNOWN_METHODS.into_iter().find(|known| *known == method).unwrap_or(OTHER_LABEL)
}

/// `None` for a success.
pub(super) fn get_error_type(request: &CompletedRequest<'_>) -> Option<String> {
    match (request.entry.outcome, &*request.entry.detail) {
        (AuditOutcome::Ok | AuditOutcome::Task, _) => None,
        // The protocol reserves these codes. Any other is a server's own choice.
        (AuditOutcome::Error, code) => Some(
            if code.parse().is_ok_and(|code: i32| (-32768..=-32000).contains(&code)) {
                code
            } else {
                OTHER_LABEL
            }
            .into(),
        ),
        (outcome, _) => Some(outcome.as_str().into()),
    }
}

pub(super) fn build_labels(request: &CompletedRequest<'_>) -> Vec<KeyValue> {
    let entry = &request.entry;
    let mut labels = Vec::with_capacity(4);
    labels.extend(get_error_type(request).map(|kind| KeyValue::new("error.type", kind)));
    labels.extend(
        (!entry.server.is_empty())
            .then(|| KeyValue::new("gateway.server", entry.server.to_string())),
    );
    labels.extend(
        request.is_known_tool.then(|| KeyValue::new("gen_ai.tool.name", entry.target.to_string())),
    );
    labels.push(KeyValue::new("mcp.method.name", get_method_label(request.method)));
    labels
}

impl DurationHistograms {
    pub fn new(meter: &Meter) -> Self {
        let histogram = |name, description| {
            meter
                .f64_histogram(name)
                .with_unit("s")
                .with_description(description)
                .with_boundaries(BUCKET_BOUNDS_SECONDS.into())
                .build()
        };
        Self {
            server_histogram: histogram(
                "mcp.server.operation.duration",
                "From a client's request to the gateway's answer, which may be a task's handle",
            ),
            client_histogram: histogram(
                "mcp.client.operation.duration",
                "From a request to a server, its start included, to the final result",
            ),
        }
    }

    pub fn record_request(&self, request: &CompletedRequest<'_>) {
        let labels = build_labels(request);
        let entry = &request.entry;
        if entry.event != "task.end" {
            self.server_histogram.record(entry.micros as f64 / 1e6, &labels);
        }
        if let Some(duration) =
            request.upstream_duration.filter(|_| entry.outcome != AuditOutcome::Task)
        {
            self.client_histogram.record(duration.as_secs_f64(), &labels);
        }
    }
}

pub(super) fn register_gauges(meter: &Meter, registry: Arc<Registry>, bridge: Arc<AsyncBridge>) {
    let register_server_gauge = |name, description, get_value: fn(&ServerStatus) -> u64| {
        let registry = registry.clone();
        meter
            .u64_observable_gauge(name)
            .with_description(description)
            .with_callback(move |gauge| {
                for server in registry.get_status() {
                    gauge.observe(
                        get_value(&server),
                        &[KeyValue::new("gateway.server", server.name)],
                    );
                }
            })
            .build()
    };
    register_server_gauge(
        "gateway.instances",
        "Instances that are running or starting",
        |server| server.instances.len() as u64,
    );
    register_server_gauge(
        "gateway.server.failing",
        "1 while a server's latest start or reading has failed",
        |server| (server.state == ServerState::Failing).into(),
    );
    let tasks = meter
        .u64_observable_gauge("gateway.tasks.running")
        .with_description("Tasks that are running in this process");
    tasks
        .with_callback(move |gauge| gauge.observe(bridge.count_running_tasks() as u64, &[]))
        .build();
}
