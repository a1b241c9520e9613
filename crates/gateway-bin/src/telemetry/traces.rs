//! A request's server span, and its client span for the upstream request.
//!
//! The context is propagated in `params._meta`, as the MCP conventions specify, so it works over
//! stdio too.

use std::collections::HashMap;

use gateway_core::{
    RawObject,
    audit::{AuditOutcome, CompletedRequest, RequestTrace},
};
use gateway_protocol::with_meta;
use opentelemetry::{
    Context, KeyValue,
    propagation::TextMapPropagator,
    trace::{SpanKind, Status, TraceContextExt, Tracer},
};
use opentelemetry_sdk::{propagation::TraceContextPropagator, trace::SdkTracer};

use super::metrics::{build_labels, get_error_type, get_method_label};

const TRACE_CONTEXT_KEYS: [&str; 2] = ["traceparent", "tracestate"];

pub struct RequestSpans {
    tracer: SdkTracer,
    server_context: Context,
    client_context: Option<Context>,
}

impl RequestSpans {
    pub fn start(tracer: SdkTracer, method: &str, params: &RawObject) -> Self {
        let meta = params.get_object("_meta").unwrap_or_default();
        let carrier = TRACE_CONTEXT_KEYS
            .into_iter()
            .filter_map(|key| Some((key.into(), format!("{:.512}", meta.get_str(key)?))));
        let parent = TraceContextPropagator::new()
            .extract_with_context(&Context::new(), &carrier.collect::<HashMap<String, _>>());
        let span = tracer
            .span_builder(get_method_label(method))
            .with_kind(SpanKind::Server)
            .start_with_context(&tracer, &parent);
        Self { tracer, server_context: parent.with_span(span), client_context: None }
    }
}

impl RequestTrace for RequestSpans {
    fn start_upstream_span(&mut self, params: RawObject) -> RawObject {
        let span = self
            .tracer
            .span_builder("request")
            .with_kind(SpanKind::Client)
            .start_with_context(&self.tracer, &self.server_context);
        let mut carrier = HashMap::new();
        TraceContextPropagator::new().inject_context(
            self.client_context.insert(self.server_context.with_span(span)),
            &mut carrier,
        );
        TRACE_CONTEXT_KEYS.into_iter().fold(params, |params, key| {
            match carrier.remove(key).filter(|value| !value.is_empty()) {
                Some(value) => with_meta(params, key, value),
                None => params,
            }
        })
    }

    fn end_trace(&mut self, request: &CompletedRequest<'_>) {
        let entry = &request.entry;
        // A task's upstream request outlasts the response to its client.
        let ending_contexts = [
            (entry.event != "task.end").then_some(&self.server_context),
            self.client_context.as_ref().filter(|_| entry.outcome != AuditOutcome::Task),
        ];
        for span in ending_contexts.into_iter().flatten().map(Context::span) {
            let method = get_method_label(request.method);
            span.update_name(if request.is_known_tool {
                format!("{method} {}", entry.target)
            } else {
                method.into()
            });
            span.set_attributes(build_labels(request));
            span.set_attributes([
                KeyValue::new("mcp.protocol.version", request.protocol_version.as_str()),
                KeyValue::new("user.id", request.principal.user.as_str().to_owned()),
            ]);
            span.set_attributes(
                (method == "tools/call")
                    .then(|| KeyValue::new("gen_ai.operation.name", "execute_tool")),
            );
            span.set_attributes(
                (method == "prompts/get" && entry.outcome == AuditOutcome::Ok)
                    .then(|| KeyValue::new("gen_ai.prompt.name", entry.target.to_string())),
            );
            span.set_attributes(
                (!entry.task.is_empty())
                    .then(|| KeyValue::new("gateway.task", entry.task.to_string())),
            );
            span.set_status(get_error_type(request).map_or(Status::Unset, Status::error));
            span.end();
        }
    }
}
