//! Reports each completed request to the audit log, metrics, traces and usage statistics.

mod export;
mod metrics;
mod traces;
pub mod usage;

use std::sync::{Arc, OnceLock};

pub use export::Telemetry;
use gateway_core::{
    RawObject,
    audit::{AuditLog, AuditPartition, CompletedRequest, RequestObserver, RequestTrace},
};

use self::usage::UsageCollector;

pub struct RequestObservers {
    audit: Arc<AuditLog>,
    pub usage: Arc<UsageCollector>,
    /// Set only in a long-running gateway.
    pub telemetry: OnceLock<Telemetry>,
}

impl RequestObservers {
    pub fn new(audit: Arc<AuditLog>) -> Arc<Self> {
        Arc::new(Self { audit, usage: Arc::default(), telemetry: OnceLock::new() })
    }
}

impl RequestObserver for RequestObservers {
    fn start_trace(&self, method: &str, params: &RawObject) -> Option<Box<dyn RequestTrace>> {
        Some(Box::new(traces::RequestSpans::start(
            self.telemetry.get()?.tracer.clone()?,
            method,
            params,
        )))
    }

    fn observe_request(&self, request: &CompletedRequest<'_>) {
        if self.audit.settings.load().calls {
            self.audit.record_entry(AuditPartition::User(&request.principal.user), &request.entry);
        }
        if let Some(telemetry) = self.telemetry.get() {
            telemetry.duration_histograms.record_request(request);
            self.usage.record_request(request);
        }
    }
}
