//! One running script in the gateway: it makes the engine's calls, and enforces their limits.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use gateway_base::time::Millis;
use gateway_core::{
    CallEvent, CallOrigin, CallResult, Caller, EventSender, RawObject, ToolInvoker,
};
use gateway_protocol::framing::Frame;
use gateway_sandbox::worker::is_cpu_limit_exit;
use gateway_scheduler::offload_if_large;
use tokio::time::{Instant, sleep_until};

use super::{
    ScriptSettings,
    messages::{
        EngineConfig, EngineMessage, GatewayMessage, LOG_LINE_OVERHEAD_BYTES, MAX_LOG_BYTES,
        ScriptOutcome, describe_cpu_limit,
    },
    process::{EngineEvent, EngineProcess},
    report::{CallRecord, CallStatus, SharedReport},
};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

/// Why the gateway ends a script.
#[derive(Debug, thiserror::Error)]
enum ExecutionError {
    #[error("Its engine could not be started: {0}.")]
    Spawn(std::io::Error),
    #[error("{}", describe_cpu_limit(*.0))]
    CpuLimit(Millis),
    #[error("Its engine crashed ({0}).")]
    Crash(String),
    #[error("Its engine sent an invalid message: {0}.")]
    InvalidMessage(String),
    #[error("Its return value or a call's arguments exceed {0} bytes (`max_message_bytes`).")]
    MessageTooLarge(usize),
    #[error("Your key was revoked or your permissions changed, so it may make no further calls.")]
    AccessChanged,
}

pub struct ScriptContext {
    pub caller: Caller,
    pub settings: Arc<ScriptSettings>,
    pub invoker: Arc<dyn ToolInvoker>,
    pub report: SharedReport,
    pub events: EventSender,
    pub is_progress_requested: bool,
}

struct CompletedCall {
    call_index: usize,
    result: CallResult,
}

struct ScriptExecution {
    context: ScriptContext,
    engine: EngineProcess,
    running_calls: FuturesUnordered<BoxFuture<'static, CompletedCall>>,
    timer_deadline: Option<Instant>,
    progress_sent_at: Instant,
    completed_call_count: u64,
    log_bytes: usize,
}

/// Dropping the future kills the engine and cancels its calls.
pub async fn execute_script(context: ScriptContext, code: String) -> ScriptOutcome {
    let execution = async { ScriptExecution::start(context, code).await?.run_to_end().await };
    execution.await.unwrap_or_else(|error| ScriptOutcome::from_error(error.to_string()))
}

impl ScriptExecution {
    async fn start(context: ScriptContext, code: String) -> Result<Self, ExecutionError> {
        let ScriptContext { settings, caller, .. } = &context;
        let config = EngineConfig {
            code,
            cpu_ms: settings.limits.cpu_ms.get().as_millis() as u64,
            max_memory_bytes: settings.limits.max_memory_bytes.get(),
            max_calls: settings.limits.max_calls.get(),
            concurrent_calls: settings.limits.concurrent_calls.get(),
            requires_sandbox: settings.requires_sandbox && !caller.principal.permissions.is_admin(),
            search_tool_name: settings.search_tool_name.clone(),
            read_result_tool_name: settings.read_result_tool_name.clone(),
        };
        let engine = EngineProcess::spawn(config, settings.max_message_bytes).await;
        Ok(Self {
            context,
            engine: engine.map_err(ExecutionError::Spawn)?,
            running_calls: FuturesUnordered::new(),
            timer_deadline: None,
            progress_sent_at: Instant::now(),
            completed_call_count: 0,
            log_bytes: 0,
        })
    }

    async fn run_to_end(mut self) -> Result<ScriptOutcome, ExecutionError> {
        loop {
            let timer_deadline = self.timer_deadline;
            let timer = async {
                sleep_until(timer_deadline?).await;
                Some(())
            };
            // While a busy engine does not read, further results stay in their calls, where they
            // count against the user's limit on bytes in flight.
            let is_ready = self.engine.is_ready_for_input();
            tokio::select! {
                biased;
                Some(call) = self.running_calls.next(), if is_ready => self.complete_call(call),
                Some(()) = timer, if is_ready => {
                    self.timer_deadline = None;
                    self.engine.set_input(GatewayMessage::TimerExpired.into_line());
                }
                event = self.engine.wait_for_event() => match event {
                    EngineEvent::InputWritten => {}
                    EngineEvent::OutputClosed => return Err(self.find_exit_cause().await),
                    EngineEvent::Frame(frame) => {
                        let message = parse_frame(frame, &self.context.settings).await?;
                        if let Some(outcome) = self.handle_message(message)? {
                            return Ok(outcome);
                        }
                    }
                },
            }
        }
    }

    async fn find_exit_cause(&mut self) -> ExecutionError {
        match self.engine.wait_for_exit().await {
            Ok(status) if is_cpu_limit_exit(status) => {
                ExecutionError::CpuLimit(self.context.settings.limits.cpu_ms)
            }
            Ok(status) => ExecutionError::Crash(status.to_string()),
            Err(error) => ExecutionError::Crash(error.to_string()),
        }
    }

    /// Returns the script's outcome if `message` is the last one.
    fn handle_message(
        &mut self,
        message: EngineMessage,
    ) -> Result<Option<ScriptOutcome>, ExecutionError> {
        match message {
            EngineMessage::Call { name, arguments } => self.start_call(&name, arguments)?,
            EngineMessage::SetTimer(delay) => self.timer_deadline = Some(Instant::now() + delay),
            EngineMessage::Log(line) => {
                self.log_bytes += line.len() + LOG_LINE_OVERHEAD_BYTES;
                if self.log_bytes > MAX_LOG_BYTES {
                    return Err(ExecutionError::InvalidMessage("the log is too long".into()));
                }
                self.context.report.lock().log_lines.push(line);
            }
            EngineMessage::Unawaited { call_index } => {
                if let Some(call) = self.context.report.lock().calls.get_mut(call_index) {
                    call.is_unawaited = true;
                }
            }
            EngineMessage::Finished(outcome) => return Ok(Some(outcome)),
        }
        Ok(None)
    }

    fn start_call(&mut self, name: &str, arguments: RawObject) -> Result<(), ExecutionError> {
        let ScriptContext { caller, settings, invoker, report, events, .. } = &self.context;
        // A task outlives its key, and `caller` has the permissions from when the script started.
        if caller.principal.outdated.is_cancelled() {
            return Err(ExecutionError::AccessChanged);
        }
        // The engine applies both limits itself, where a script can catch the error or wait.
        let call_index = report.lock().calls.len();
        if call_index >= settings.limits.max_calls.get()
            || self.running_calls.len() >= settings.limits.concurrent_calls.get()
        {
            return Err(ExecutionError::InvalidMessage("too many calls".into()));
        }
        report.lock().calls.push(CallRecord::new(name, &arguments));

        let origin = CallOrigin::BuiltinTool { is_read_only: caller.is_read_only };
        let mut call = invoker.invoke_tool(caller.clone(), name, arguments, origin);
        let events = events.clone();
        self.running_calls.push(Box::pin(async move {
            let result = call.run_to_completion(|event| forward_event(event, &events)).await;
            CompletedCall { call_index, result }
        }));
        Ok(())
    }

    fn complete_call(&mut self, CompletedCall { call_index, result }: CompletedCall) {
        self.context.report.lock().calls[call_index].status = CallStatus::from_result(&result);
        let result = result.map_err(|error| error.to_string());
        self.engine.set_input(GatewayMessage::Response { call_index, result }.into_line());
        self.completed_call_count += 1;
        if self.context.is_progress_requested && self.progress_sent_at.elapsed() > PROGRESS_INTERVAL
        {
            self.progress_sent_at = Instant::now();
            let count = self.completed_call_count;
            let progress = RawObject::new()
                .with_member("progress", count)
                .with_member("message", format!("Calls completed: {count}"));
            self.context.events.emit(CallEvent::Progress(progress));
        }
    }
}

/// The progress and the upstream task of one inner call say nothing about the script.
fn forward_event(event: CallEvent, events: &EventSender) {
    match event {
        CallEvent::InputRequired(_) | CallEvent::Notification { .. } => events.emit(event),
        CallEvent::Progress(_) | CallEvent::TaskCreated => {}
    }
}

async fn parse_frame(
    frame: Frame,
    settings: &ScriptSettings,
) -> Result<EngineMessage, ExecutionError> {
    let Frame::Line(line) = frame else {
        return Err(ExecutionError::MessageTooLarge(settings.max_message_bytes));
    };
    offload_if_large(line.len()).await;
    EngineMessage::parse(line).map_err(|error| ExecutionError::InvalidMessage(error.to_string()))
}
