//! Configures OpenTelemetry from the standard `OTEL_*` variables. Its exporters have their own
//! threads and bounded queues, so an unavailable collector delays no call.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use gateway_async_bridge::AsyncBridge;
use gateway_base::run_blocking;
use gateway_core::registry::Registry;
use opentelemetry::{KeyValue, metrics::MeterProvider, trace::TracerProvider};
use opentelemetry_otlp::{MetricExporter, SpanExporter};
use opentelemetry_sdk::{
    Resource,
    metrics::{Instrument, SdkMeterProvider, Stream},
    trace::{SdkTracer, SdkTracerProvider},
};

use super::metrics::{DurationHistograms, register_gauges};

/// Beyond this many label sets, a metric aggregates the rest into one series.
const MAX_SERIES: usize = 10_000;
const SHUTDOWN_EXPORT_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Telemetry {
    pub(super) tracer: Option<SdkTracer>,
    pub(super) duration_histograms: DurationHistograms,
    prometheus_registry: prometheus::Registry,
    providers: (SdkMeterProvider, Option<SdkTracerProvider>),
}

fn get_otel_variable(name: &str) -> Option<String> {
    std::env::var(format!("OTEL_{name}"))
        .ok()
        .map(|value| value.trim().to_lowercase())
        .filter(|value| !value.is_empty())
}

/// Nothing is sent anywhere unless an endpoint is named.
fn is_export_enabled(signal: &str) -> anyhow::Result<bool> {
    let setting = |name| {
        get_otel_variable(&format!("EXPORTER_OTLP_{signal}_{name}"))
            .or_else(|| get_otel_variable(&format!("EXPORTER_OTLP_{name}")))
    };
    let is_enabled = setting("ENDPOINT").is_some()
        && get_otel_variable("SDK_DISABLED").is_none_or(|value| value != "true")
        && get_otel_variable(&format!("{signal}_EXPORTER"))
            .is_none_or(|exporters| exporters.contains("otlp"));
    ensure!(
        !is_enabled || setting("PROTOCOL").is_none_or(|protocol| protocol == "http/protobuf"),
        "OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf, which collectors take on port 4318"
    );
    Ok(is_enabled)
}

impl Telemetry {
    pub fn start(
        process_id: &str,
        registry: Arc<Registry>,
        bridge: Arc<AsyncBridge>,
    ) -> anyhow::Result<Self> {
        let has_service_name = get_otel_variable("SERVICE_NAME").is_some()
            || get_otel_variable("RESOURCE_ATTRIBUTES")
                .is_some_and(|attributes| attributes.contains("service.name="));
        let name = (!has_service_name).then(|| KeyValue::new("service.name", "gateway"));
        let attributes = [
            KeyValue::new("service.version", env!("CARGO_PKG_VERSION")),
            KeyValue::new("service.instance.id", process_id.to_owned()),
        ];
        let resource =
            Resource::builder().with_attributes(attributes.into_iter().chain(name)).build();

        let prometheus = prometheus::Registry::new();
        let prometheus_reader = opentelemetry_prometheus::exporter()
            .with_registry(prometheus.clone())
            .scope_info_enabled(false)
            .build()?;
        let limit_cardinality =
            |_: &Instrument| Stream::builder().with_cardinality_limit(MAX_SERIES).build().ok();
        let mut meters = SdkMeterProvider::builder()
            .with_resource(resource.clone())
            .with_reader(prometheus_reader)
            .with_view(limit_cardinality);
        if is_export_enabled("METRICS")? {
            meters = meters.with_periodic_exporter(
                MetricExporter::builder().with_http().build().context("OTLP metrics")?,
            );
        }
        let spans = is_export_enabled("TRACES")?
            .then(|| SpanExporter::builder().with_http().build())
            .transpose()
            .context("OTLP traces")?;
        let tracers = spans.map(|spans| {
            SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(spans).build()
        });

        let meters = meters.build();
        let tracer = tracers.as_ref().map(|tracers| tracers.tracer("gateway"));
        let meter = meters.meter("gateway");
        register_gauges(&meter, registry, bridge);
        Ok(Self {
            tracer,
            duration_histograms: DurationHistograms::new(&meter),
            prometheus_registry: prometheus,
            providers: (meters, tracers),
        })
    }

    pub async fn render_prometheus_metrics(&self) -> String {
        let registry = self.prometheus_registry.clone();
        run_blocking(move || {
            prometheus::TextEncoder::new().encode_to_string(&registry.gather()).unwrap_or_default()
        })
        .await
    }

    pub async fn shut_down(&self) {
        let (meters, tracers) = self.providers.clone();
        let flush = async {
            tokio::join!(
                run_blocking(move || meters.shutdown()),
                run_blocking(move || tracers.map(|provider| provider.shutdown()))
            )
        };
        let _ = tokio::time::timeout(SHUTDOWN_EXPORT_TIMEOUT, flush).await;
    }
}
