//! The built-in tool `run_script`, which runs JavaScript that calls other tools.
//!
//! Each script has its own `engine`, a confined child process. `execution` makes the engine's calls
//! through the pipeline, and `report` builds the result.

mod admission;
mod engine;
mod execution;
mod messages;
mod process;
mod report;
mod settings;

use std::sync::{Arc, OnceLock, Weak};

use arc_swap::ArcSwap;
use gateway_base::{generate_random_hex, time::Millis};
use gateway_core::{
    BuiltinTool, BuiltinToolProvider, Call, CallError, CallResult, EventSender, RawObject,
    ToolInvoker, ToolListing, ToolRequest, audit::RejectionReason,
};
use gateway_protocol::{build_error_result, call::TimedCall};
use serde_json::json;
use tokio::sync::oneshot;

use self::{
    admission::EngineAdmission,
    execution::{ScriptContext, execute_script},
    messages::ScriptOutcome,
    report::SharedReport,
};
pub use self::{
    engine::run_engine_if_requested,
    settings::{ScriptLimits, ScriptSettings},
};

const TOOL_NAME: &str = "mcp__router__run_script";
/// It is part of every model request.
const TOOL_DESCRIPTION: &str = "Async JavaScript body to chain calls or filter data. \
    await tools.call(name, args) or results.get(id) gives parsed data; return the answer";
const MAX_CODE_BYTES: usize = 256 << 10;
/// The script's own timeout must expire before the pipeline's, because it reports the calls made.
const PIPELINE_TIMEOUT_MARGIN_MS: u64 = 60_000;

pub struct ScriptRunner {
    settings: ArcSwap<ScriptSettings>,
    admission: Arc<EngineAdmission>,
    invoker: OnceLock<Weak<dyn ToolInvoker>>,
}

impl ScriptRunner {
    pub fn new(settings: ScriptSettings) -> Arc<Self> {
        let settings = ArcSwap::from_pointee(settings);
        Arc::new(Self { settings, admission: Arc::default(), invoker: OnceLock::new() })
    }

    /// A script that is running keeps its settings.
    pub fn reconfigure(&self, settings: ScriptSettings) {
        self.settings.store(Arc::new(settings));
    }

    async fn run_script(
        self: Arc<Self>,
        request: ToolRequest,
        code: String,
        events: EventSender,
    ) -> CallResult {
        let ToolRequest { mut caller, is_progress_requested, .. } = request;
        let invoker = self.invoker.get().and_then(Weak::upgrade);
        let invoker = invoker.ok_or_else(|| CallError::NotRun("the gateway is stopping".into()))?;
        let script_id = generate_random_hex::<8>();
        caller.recorder.record_script_id(&script_id);
        caller.script_id = Some(script_id.into());

        let settings = self.settings.load_full();
        let timeout = settings.limits.timeout_ms;
        let report = SharedReport::default();
        let (outcome_sender, mut outcome_receiver) = oneshot::channel();
        let call = Call::with_events(|events| {
            let report = report.clone();
            async move {
                let _permit =
                    self.admission.acquire_permit(caller.get_user_id(), &settings.limits).await;
                let context = ScriptContext {
                    caller,
                    settings,
                    invoker,
                    report,
                    events,
                    is_progress_requested,
                };
                let _ = outcome_sender.send(execute_script(context, code).await);
                Ok(RawObject::new())
            }
        });
        // This timer is paused while an inner call waits for the user's input.
        TimedCall::new(call, events).run_with_timeout(timeout.get()).await;
        let outcome = outcome_receiver.try_recv().unwrap_or_else(|_| {
            ScriptOutcome::from_error(format!(
                "It did not end within {timeout} (`scripts.timeout_ms`)."
            ))
        });
        let report = std::mem::take(&mut *report.lock());
        Ok(report.into_result(outcome))
    }
}

impl BuiltinToolProvider for ScriptRunner {
    fn list_tools(&self) -> Vec<BuiltinTool> {
        let input_schema = json!({
            "type": "object",
            "properties": { "code": { "type": "string" }, "sync": { "type": "boolean" } },
            "required": ["code"],
        });
        vec![BuiltinTool {
            name: TOOL_NAME,
            description: TOOL_DESCRIPTION.into(),
            input_schema: input_schema.into(),
            read_only: false,
            listing: ToolListing::WithSearchTool,
        }]
    }

    fn call_builtin_tool(self: Arc<Self>, request: ToolRequest) -> Call {
        match read_code(&request) {
            Ok(code) => Call::with_events(|events| self.run_script(request, code, events)),
            Err(message) => {
                request.caller.recorder.record_rejection(RejectionReason::Invalid);
                Call::from_result(Ok(build_error_result(&message)))
            }
        }
    }

    fn get_timeout(&self, _tool_name: &str) -> Option<Millis> {
        let timeout = self.settings.load().limits.timeout_ms;
        Some(Millis(timeout.0.saturating_add(PIPELINE_TIMEOUT_MARGIN_MS)))
    }

    fn is_enabled(&self) -> bool {
        self.settings.load().limits.enabled
    }

    fn supports_read_only_mode(&self) -> bool {
        true
    }

    fn bind_invoker(&self, invoker: Weak<dyn ToolInvoker>) {
        self.invoker.get_or_init(|| invoker);
    }
}

fn read_code(request: &ToolRequest) -> Result<String, String> {
    // Nested scripts would multiply the limits, and could wait for their parent's engine permit.
    if request.caller.script_id.is_some() {
        return Err("A script cannot run another script.".into());
    }
    let arguments = request.get_arguments();
    arguments.check_keys(&["code"]).map_err(|error| format!("In `arguments`, {error}."))?;
    if arguments.get("code").is_some_and(|code| code.as_text().len() > MAX_CODE_BYTES) {
        return Err(format!("`code` exceeds {MAX_CODE_BYTES} bytes, counted as JSON."));
    }
    let code = arguments.decode_member("code");
    code.ok_or_else(|| "`code` must be a string: the body of an async JavaScript function.".into())
}
