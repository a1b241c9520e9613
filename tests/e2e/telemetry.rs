//! Metrics and traces, and the probes of an orchestrator.

use std::sync::Arc;

use axum::{Router, body::Bytes, routing::post};
use opentelemetry_proto::tonic::{
    collector::{metrics::v1::ExportMetricsServiceRequest, trace::v1::ExportTraceServiceRequest},
    trace::v1::{Span, span::SpanKind},
};
use parking_lot::Mutex;
use prost::Message;
use serde_json::{Value, json};

use crate::support::*;

/// An OTLP receiver.
#[derive(Default)]
pub struct MockOtlpCollector {
    pub spans: Mutex<Vec<Span>>,
    metric_names: Mutex<Vec<String>>,
}

impl MockOtlpCollector {
    pub async fn start(environment: &mut TestEnvironment) -> Arc<Self> {
        let collector = Arc::new(Self::default());
        let trace_collector = collector.clone();
        let metric_collector = collector.clone();
        let traces = async move |body: Bytes| {
            let resources = ExportTraceServiceRequest::decode(body).unwrap().resource_spans;
            let scopes = resources.into_iter().flat_map(|item| item.scope_spans);
            trace_collector.spans.lock().extend(scopes.flat_map(|item| item.spans));
        };
        let metrics = async move |body: Bytes| {
            let resources = ExportMetricsServiceRequest::decode(body).unwrap().resource_metrics;
            let metrics = resources
                .into_iter()
                .flat_map(|item| item.scope_metrics)
                .flat_map(|item| item.metrics);
            metric_collector.metric_names.lock().extend(metrics.map(|item| item.name));
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        environment.set_env(
            "OTEL_EXPORTER_OTLP_ENDPOINT",
            &format!("http://{}", listener.local_addr().unwrap()),
        );
        let routes =
            Router::new().route("/v1/traces", post(traces)).route("/v1/metrics", post(metrics));
        tokio::spawn(axum::serve(listener, routes).into_future());
        collector
    }
}

pub async fn fetch_metrics(gateway: &Gateway, key: &str) -> (u16, String) {
    let client = Client::new(&gateway.build_url("/metrics"), key, ProtocolMode::Legacy);
    let response = client.build_http_request(http::Method::GET).send().await.unwrap();
    (response.status().as_u16(), response.text().await.unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn one_trace_spans_client_gateway_and_upstream() {
    let mut environment = TestEnvironment::new(&build_fixture_table("mock", "")).await;
    let collector = MockOtlpCollector::start(&mut environment).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client_span_id = "b7ad6b7169203331";
    let mut received = Vec::new();
    for (protocol_mode, trace) in
        ProtocolMode::ALL.into_iter().zip(["1a", "2b"].map(|digits| digits.repeat(16)))
    {
        let client = gateway.connect_client(protocol_mode).await;
        let context = format!("00-{trace}-{client_span_id}-01");
        let mut call = json!({ "name": "mcp__mock__inspect" });
        let client = match protocol_mode {
            ProtocolMode::Legacy => client.with_header("traceparent", &context),
            ProtocolMode::Modern => {
                call["_meta"] = json!({ "traceparent": context });
                client
            }
        };
        let observed: Value =
            serde_json::from_str(get_result_text(&client.request_result("tools/call", call).await))
                .unwrap();
        received.push((trace, observed["_meta"]["traceparent"].clone()));
    }
    gateway.stop();

    let spans = collector.spans.lock();
    for (trace, upstream_context) in received {
        let [server_span, client_span] = [SpanKind::Server, SpanKind::Client].map(|kind| {
            let mut trace_spans = spans.iter().filter(|span| hex::encode(&span.trace_id) == trace);
            trace_spans
                .find(|span| span.kind() == kind && span.name == "tools/call inspect")
                .unwrap()
        });
        assert_eq!(hex::encode(&server_span.parent_span_id), client_span_id);
        assert_eq!(client_span.parent_span_id, server_span.span_id);
        assert_eq!(
            upstream_context,
            format!("00-{trace}-{}-01", hex::encode(&client_span.span_id))
        );
    }
    assert!(collector.metric_names.lock().contains(&"mcp.server.operation.duration".into()));
}

#[tokio::test]
async fn labels_exclude_caller_input_and_unresponsive_collector_does_not_block() {
    let mut environment = TestEnvironment::new(
        &("limits.calls_per_second = 100000".to_owned() + &build_fixture_table("mock", "")),
    )
    .await;
    let unresponsive_listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    environment.set_env(
        "OTEL_EXPORTER_OTLP_ENDPOINT",
        &format!("http://{}", unresponsive_listener.local_addr().unwrap()),
    );
    environment.set_env("OTEL_EXPORTER_OTLP_TIMEOUT", "600000");
    environment.set_env("OTEL_BSP_MAX_QUEUE_SIZE", "8");
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    for index in 0..50 {
        client.call_tool_text("mock__count", json!({})).await;
        client.call_via_router(&format!("mock__invented{index}"), json!({})).await;
        client
            .with_path("/servers/mock/mcp")
            .send_request("tools/call", json!({ "name": format!("invented{index}") }))
            .await;
        client
            .with_path("/servers/mock/mcp")
            .send_request(&format!("invented/{index}"), json!({}))
            .await;
    }
    let (_, text) = fetch_metrics(&gateway, &gateway.key).await;
    let labels = r#"{gateway_server="mock",gen_ai_tool_name="count",mcp_method_name="tools/call"}"#;
    assert_contains(&text, &format!("mcp_server_operation_duration_seconds_count{labels} 50"));
    assert!(!text.contains("invented"));
    assert!(gateway.stop().success());
}

#[tokio::test]
async fn failing_server_does_not_affect_readiness_and_idle_shutdown_skips_grace_period() {
    let broken = build_fixture_table("broken", "--fail-while ${config_dir}/logs");
    let environment = TestEnvironment::new(&format!("shutdown_grace_ms = 3600000\n{broken}")).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let _listening = client.build_http_request(http::Method::GET).send().await.unwrap();
    assert_eq!(Browser::default().get(&gateway.build_url("/readyz")).await.status, 200);
    assert_contains(
        fetch_metrics(&gateway, &gateway.key).await.1,
        r#"gateway_server_failing{gateway_server="broken"} 1"#,
    );
    assert_eq!(gateway.stop().code(), Some(0));
}
