//! Per-request audit and trace state. Each layer records attributes, and completion turns them into
//! an entry.

use std::{
    borrow::Cow,
    fmt,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

pub use gateway_audit::*;
use gateway_base::time::get_unix_time_ms;
use parking_lot::Mutex;

use crate::{Call, CallError, CallResult, Caller, ProtocolVersion, RawObject, caller::Principal};

/// Names come from callers and servers, so they are truncated.
const MAX_NAME_BYTES: usize = 512;

impl AuditActor for Principal {
    fn get_user_name(&self) -> &str {
        &self.name
    }

    fn get_key_id(&self) -> &str {
        &self.key_id
    }
}

pub trait RequestObserver: Send + Sync + 'static {
    /// Returns `None` if the request is not traced.
    fn start_trace(&self, method: &str, params: &RawObject) -> Option<Box<dyn RequestTrace>>;
    fn observe_request(&self, request: &CompletedRequest<'_>);
}

pub trait RequestTrace: Send {
    /// Returns `params` with the trace context for the upstream server.
    fn start_upstream_span(&mut self, params: RawObject) -> RawObject;
    fn end_trace(&mut self, request: &CompletedRequest<'_>);
}

/// A completed request, or the completed task to which it was promoted.
pub struct CompletedRequest<'a> {
    pub principal: &'a Arc<Principal>,
    pub entry: AuditEntry<'a>,
    pub method: &'a str,
    pub protocol_version: ProtocolVersion,
    /// The target is a catalog or built-in tool, so its name has bounded cardinality.
    pub is_known_tool: bool,
    /// The exposure keeps tool definitions out of the model's context.
    pub is_lazy: bool,
    /// `None` if the request was not sent to a server.
    pub upstream_duration: Option<Duration>,
}

/// The default value records nothing.
#[derive(Clone, Default)]
pub struct RequestRecorder(Option<Arc<RecorderState>>);

struct RecorderState {
    observer: Arc<dyn RequestObserver>,
    principal: Arc<Principal>,
    client: Option<Arc<str>>,
    address: Option<IpAddr>,
    protocol_version: ProtocolVersion,
    started_at: Instant,
    started_at_unix_ms: i64,
    bytes_in: u64,
    settings: AuditSettings,
    attributes: Mutex<RequestAttributes>,
}

#[derive(Default)]
struct RequestAttributes {
    method: Cow<'static, str>,
    server: String,
    target: String,
    task: String,
    script_id: Option<Arc<str>>,
    arguments: String,
    rejection_reason: Option<RejectionReason>,
    is_promoted: bool,
    is_known_tool: bool,
    is_lazy: bool,
    sent_at: Option<Instant>,
    trace: Option<Box<dyn RequestTrace>>,
}

/// Records a call as cancelled if it is dropped before its result.
struct RecordOnDrop(Option<RequestRecorder>);

impl Drop for RecordOnDrop {
    fn drop(&mut self) {
        if let Some(recorder) = &self.0 {
            recorder.record_completion(None, false);
        }
    }
}

fn truncate_text(text: &str, max_bytes: usize) -> String {
    text[..text.floor_char_boundary(max_bytes)].into()
}

impl RequestRecorder {
    pub fn new(
        observer: Arc<dyn RequestObserver>,
        settings: AuditSettings,
        caller: &Caller,
        method: &str,
        params: &RawObject,
    ) -> Self {
        let trace = observer.start_trace(method, params);
        let method = if method == "tools/call" {
            "tools/call".into()
        } else {
            truncate_text(method, MAX_NAME_BYTES).into()
        };
        let script_id = caller.script_id.clone();
        Self(Some(Arc::new(RecorderState {
            observer,
            principal: caller.principal.clone(),
            client: caller.client.clone(),
            address: caller.address,
            protocol_version: caller.protocol_version,
            started_at: Instant::now(),
            started_at_unix_ms: get_unix_time_ms(),
            bytes_in: params.size_hint() as u64,
            settings,
            attributes: RequestAttributes {
                method,
                trace,
                script_id,
                ..RequestAttributes::default()
            }
            .into(),
        })))
    }

    fn update_attributes(&self, update: impl FnOnce(&mut RequestAttributes, &AuditSettings)) {
        if let Some(state) = &self.0 {
            update(&mut state.attributes.lock(), &state.settings);
        }
    }

    /// Records the resolved tool, prompt or resource. `server` is empty for built-in tools.
    pub fn record_target(&self, server: &str, target: &str, params: &RawObject) {
        self.update_attributes(|attributes, settings| {
            attributes.server = server.into();
            attributes.target = truncate_text(target, MAX_NAME_BYTES);
            if let Some(arguments) = params.get("arguments").filter(|_| settings.arguments) {
                attributes.arguments =
                    truncate_text(arguments.as_text(), settings.max_payload_bytes);
            }
        });
    }

    /// See [`CompletedRequest`].
    pub fn record_resolution(&self, is_known_tool: bool, is_lazy: bool) {
        self.update_attributes(|attributes, _| {
            attributes.is_known_tool = is_known_tool;
            attributes.is_lazy = is_lazy;
        });
    }

    /// Returns the params to send.
    pub fn record_upstream_start(&self, mut params: RawObject) -> RawObject {
        self.update_attributes(|attributes, _| {
            attributes.sent_at = Some(Instant::now());
            if let Some(trace) = &mut attributes.trace {
                params = trace.start_upstream_span(std::mem::take(&mut params));
            }
        });
        params
    }

    pub fn record_rejection(&self, reason: RejectionReason) {
        self.update_attributes(|attributes, _| attributes.rejection_reason = Some(reason));
    }

    pub fn record_task_id(&self, id: &str) {
        self.update_attributes(|attributes, _| attributes.task = truncate_text(id, MAX_NAME_BYTES));
    }

    /// For the call that runs a script. Its inner calls have [`Caller::script_id`].
    pub fn record_script_id(&self, id: &str) {
        self.update_attributes(|attributes, _| attributes.script_id = Some(id.into()));
    }

    /// Records that the call returns a task handle. [`Self::record_task_end`] must follow.
    pub fn record_promotion(&self, id: &str) {
        self.update_attributes(|attributes, _| {
            attributes.task = id.into();
            attributes.is_promoted = true;
        });
    }

    /// A `result` of `None` means that the task was cancelled.
    pub fn record_task_end(&self, result: Option<&CallResult>) {
        self.record_completion(result, true);
    }

    /// For a request that is not a [`Call`].
    pub fn record_result(&self, result: &CallResult) {
        self.record_completion(Some(result), false);
    }

    pub fn instrument_call(self, call: Call) -> Call {
        let mut guard = RecordOnDrop(Some(self));
        call.map(move |result| {
            if let Some(recorder) = guard.0.take() {
                recorder.record_completion(Some(&result), false);
            }
            drop(guard);
            result
        })
    }

    fn record_completion(&self, result: Option<&CallResult>, is_task_end: bool) {
        let Some(state) = &self.0 else { return };
        let mut attributes = state.attributes.lock();
        let settings = &state.settings;
        let mut trace = attributes.trace.take();
        // A server's error message may contain the arguments, so only its code is recorded.
        let (outcome, detail): (_, Cow<'_, str>) = match (attributes.rejection_reason, result) {
            (Some(reason), _) => (AuditOutcome::Refused, reason.as_str().into()),
            _ if attributes.is_promoted && !is_task_end => (AuditOutcome::Task, "".into()),
            (_, None) => (AuditOutcome::Cancelled, "".into()),
            (_, Some(Ok(result))) if result.is_true("isError") => {
                (AuditOutcome::ToolError, "".into())
            }
            (_, Some(Ok(_))) => (AuditOutcome::Ok, "".into()),
            (_, Some(Err(CallError::Rpc(error)))) => {
                (AuditOutcome::Error, error.get_code().map_or(0, |code| code.0).to_string().into())
            }
            (_, Some(Err(CallError::NotRun(_)))) => (AuditOutcome::NotRun, "".into()),
            (_, Some(Err(CallError::Unknown(_)))) => (AuditOutcome::Unknown, "".into()),
        };
        let result_text = result.filter(|_| settings.results).map(|result| match result {
            Ok(result) => truncate_text(result.to_json().as_text(), settings.max_payload_bytes),
            Err(error) => truncate_text(&error.to_string(), settings.max_payload_bytes),
        });
        let entry = AuditEntry {
            at: if is_task_end { get_unix_time_ms() } else { state.started_at_unix_ms },
            event: if is_task_end { "task.end" } else { &attributes.method }.into(),
            outcome,
            client: state.client.as_deref().unwrap_or_default().into(),
            server: (&attributes.server).into(),
            target: (&attributes.target).into(),
            task: (&attributes.task).into(),
            script: attributes.script_id.as_deref().unwrap_or_default().into(),
            micros: state.started_at.elapsed().as_micros() as u64,
            bytes_in: state.bytes_in,
            bytes_out: result
                .and_then(|result| result.as_ref().ok())
                .map_or(0, RawObject::size_hint) as u64,
            detail,
            arguments: (&attributes.arguments).into(),
            result: result_text.unwrap_or_default().into(),
            ..AuditEntry::default()
        };
        let request = CompletedRequest {
            principal: &state.principal,
            entry: entry.with_actor(&state.principal, state.address),
            method: &attributes.method,
            protocol_version: state.protocol_version,
            is_known_tool: attributes.is_known_tool,
            is_lazy: attributes.is_lazy,
            upstream_duration: attributes.sent_at.map(|sent_at| sent_at.elapsed()),
        };
        state.observer.observe_request(&request);
        if let Some(trace) = &mut trace {
            trace.end_trace(&request);
        }
        attributes.trace = trace;
    }
}

impl fmt::Debug for RequestRecorder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("RequestRecorder")
    }
}
