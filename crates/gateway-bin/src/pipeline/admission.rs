//! The first two stages of every MCP request and tool call: audit and per-user limits.

use std::{sync::Arc, time::Duration};

use gateway_auth::RequestLimiter;
use gateway_core::{
    Call, CallError, Caller, RawObject,
    audit::{AuditLog, RejectionReason, RequestObserver, RequestRecorder},
};
use gateway_scheduler::Share;
use tokio::sync::OwnedSemaphorePermit;

/// Delays a rejection, so that a client that retries immediately cannot saturate the gateway.
const MIN_REJECTION_DELAY: Duration = Duration::from_millis(100);
/// Limits a user to 4,000 rejections a second, however many connections they have.
const REJECTION_DELAY_PER_CONNECTION: Duration = Duration::from_micros(250);

#[derive(Clone)]
pub struct AdmissionControl {
    pub audit: Arc<AuditLog>,
    pub observer: Arc<dyn RequestObserver>,
    pub limiter: Arc<RequestLimiter>,
}

impl AdmissionControl {
    /// Sets `caller.recorder`, and counts the request against its user's limits.
    pub fn admit_request(
        &self,
        caller: &mut Caller,
        method: &str,
        params: &RawObject,
    ) -> RequestAdmission {
        caller.recorder = self.create_recorder(caller, method, params);
        let permit = self.limiter.acquire_call_permit(caller.get_user_id());
        RequestAdmission { recorder: caller.recorder.clone(), permit }
    }

    pub fn create_recorder(
        &self,
        caller: &Caller,
        method: &str,
        params: &RawObject,
    ) -> RequestRecorder {
        let settings = **self.audit.settings.load();
        RequestRecorder::new(self.observer.clone(), settings, caller, method, params)
    }

    /// For a stream, a subscription, or a wait without a timeout.
    pub fn acquire_stream_permit(
        &self,
        caller: &Caller,
    ) -> Result<OwnedSemaphorePermit, CallError> {
        self.limiter.acquire_stream_permit(caller.get_user_id())
    }
}

/// A request that has a recorder and has been counted against its user's limits.
pub struct RequestAdmission {
    recorder: RequestRecorder,
    permit: Result<OwnedSemaphorePermit, CallError>,
}

impl RequestAdmission {
    /// Replaces the call permit with a stream permit, for a wait without a timeout.
    pub fn into_stream(self, permit: Result<OwnedSemaphorePermit, CallError>) -> Self {
        Self { permit: self.permit.and(permit), ..self }
    }

    /// Calls `start_call` unless a limit is exceeded, and records the result.
    pub fn run_call(self, start_call: impl FnOnce() -> Result<Call, CallError>) -> Call {
        let call = match self.permit {
            Ok(permit) => start_call()
                .unwrap_or_else(|error| Call::from_result(Err(error)))
                .with_guard(permit),
            Err(error) => {
                self.recorder.record_rejection(RejectionReason::Limit);
                Call::new(async {
                    let connection_count = Share::get_current_or_unlimited().count_connections();
                    let delay = REJECTION_DELAY_PER_CONNECTION * connection_count as u32;
                    tokio::time::sleep(delay.max(MIN_REJECTION_DELAY)).await;
                    Err(error)
                })
            }
        };
        self.recorder.instrument_call(call)
    }
}
