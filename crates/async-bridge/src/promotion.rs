//! The timer on every request: it finishes inline, is promoted to a task, or times out.

use std::{pin::pin, sync::Arc, time::Duration};

use gateway_base::{
    generate_random_hex,
    time::{Millis, get_unix_time_ms},
};
use gateway_core::{
    Call, CallError, CallResult, CallTarget, Caller, EventSender, Invocation, LayerStack,
    PendingInvocation, PromotionPolicy, RawObject, Resolution, server::ServerConfig,
};
use gateway_protocol::{ErrorCode, RpcError, call::TimedCall};
use gateway_scheduler::{Resource, Share};
use tokio::{sync::oneshot, time::timeout};

use crate::{AsyncBridge, TaskQueries, TaskRecord, TaskStatus, native, tools};

/// How long a call that must become a task waits for the insert, before its result may be
/// returned inline instead.
const TASK_INSERT_GRACE_PERIOD: Duration = Duration::from_secs(1);

/// The name and the time limits of a call's tool.
struct CallProfile {
    /// `None` for a built-in tool.
    server: Option<Arc<ServerConfig>>,
    tool_name: String,
    promotion_policy: PromotionPolicy,
    /// Overrides `async.promote_after_ms`.
    promote_after: Option<Millis>,
    timeout: Millis,
}

impl CallProfile {
    fn from_server(
        server: &Arc<ServerConfig>,
        tool_name: &str,
        promotion_policy: PromotionPolicy,
    ) -> Self {
        Self {
            server: Some(server.clone()),
            tool_name: tool_name.into(),
            promotion_policy,
            promote_after: server.get_promotion_delay(tool_name),
            timeout: server.get_call_timeout(tool_name),
        }
    }

    /// Returns `None` for a built-in tool without a timeout.
    fn from_invocation(invocation: &Invocation) -> Option<Self> {
        let promotion_policy = invocation.promotion_policy;
        Some(match &invocation.target {
            CallTarget::Upstream(target) => {
                Self::from_server(&target.server, &target.tool.name, promotion_policy)
            }
            CallTarget::Builtin(target) => Self {
                server: None,
                timeout: target.timeout?,
                tool_name: target.name.clone(),
                promotion_policy,
                promote_after: None,
            },
        })
    }

    /// Uses the most likely candidate, with the longest timeout of all candidates, so that the
    /// timeout of another server cannot cancel the call.
    fn from_pending(pending: &PendingInvocation) -> Option<Self> {
        let profiles = pending.candidates.iter().map(|(server, tool_name)| {
            Self::from_server(server, tool_name, pending.promotion_policy)
        });
        profiles.reduce(|first, other| Self { timeout: first.timeout.max(other.timeout), ..first })
    }

    fn get_server_name(&self) -> &str {
        self.server.as_ref().map_or("", |server| &server.name)
    }

    fn is_promotable(&self, caller: &Caller) -> bool {
        match self.promotion_policy {
            PromotionPolicy::Promote => true,
            PromotionPolicy::NativeOnly => caller.supports_tasks,
            PromotionPolicy::Sync | PromotionPolicy::Nested => false,
        }
    }
}

struct PromotionContext {
    caller: Caller,
    profile: CallProfile,
    /// While this is set, `profile` is a prediction, which the received profile replaces.
    resolved_profile: Option<oneshot::Receiver<CallProfile>>,
    /// A legacy client has requested a native task.
    is_task_requested: bool,
    /// A task keeps its request in memory.
    request_bytes: usize,
}

impl PromotionContext {
    fn new(caller: &Caller, params: &RawObject, profile: CallProfile) -> Self {
        Self {
            caller: caller.clone(),
            profile,
            resolved_profile: None,
            is_task_requested: native::is_task_requested(caller, params),
            request_bytes: params.size_hint(),
        }
    }
}

/// A stored task whose runner waits for the call.
struct StoredTask {
    record: TaskRecord,
    call_sender: oneshot::Sender<TimedCall>,
}

impl AsyncBridge {
    /// Runs a tool call through `inner` under its timeout, and promotes it if it is slow.
    pub fn promote_call(self: &Arc<Self>, resolution: Resolution, inner: &LayerStack) -> Call {
        match resolution {
            Resolution::Resolved(invocation) => self.start_resolved(invocation, inner.clone()),
            Resolution::Pending(pending) => self.start_pending(*pending, inner.clone()),
            Resolution::Rejected(call) => call,
        }
    }

    fn start_resolved(self: &Arc<Self>, mut invocation: Invocation, inner: LayerStack) -> Call {
        let Some(profile) = CallProfile::from_invocation(&invocation) else {
            return inner.call(invocation);
        };
        let context = PromotionContext::new(&invocation.caller, &invocation.params, profile);
        prepare_invocation(&mut invocation, &context.profile);
        Call::with_events(|events| {
            self.clone().run_call(context, events, || inner.call(invocation))
        })
    }

    fn start_pending(self: &Arc<Self>, pending: PendingInvocation, inner: LayerStack) -> Call {
        let profile = CallProfile::from_pending(&pending).expect("`candidates` is not empty");
        let PendingInvocation { request, invocation, .. } = pending;
        let (profile_sender, profile_receiver) = oneshot::channel();
        let mut context = PromotionContext::new(&request.caller, &request.params, profile);
        context.resolved_profile = Some(profile_receiver);
        let call = Call::from_deferred(async move {
            let mut invocation = match invocation.await {
                Ok(invocation) => invocation,
                Err(response) => return Call::from_result(response),
            };
            if let Some(profile) = CallProfile::from_invocation(&invocation) {
                prepare_invocation(&mut invocation, &profile);
                let _ = profile_sender.send(profile);
            }
            inner.call(invocation)
        });
        Call::with_events(|events| self.clone().run_call(context, events, || call))
    }

    async fn run_call(
        self: Arc<Self>,
        mut context: PromotionContext,
        events: EventSender,
        start_call: impl FnOnce() -> Call,
    ) -> CallResult {
        if context.is_task_requested {
            let task = Box::pin(self.store_task(&context)).await.ok_or_else(|| {
                RpcError::new(
                    ErrorCode::INTERNAL_ERROR,
                    "No task can be stored now, so the call did not run. Call without `task`.",
                )
            })?;
            let call = TimedCall::new(start_call(), events);
            let record = self.start_task(task, call, &context.caller, context.resolved_profile);
            return Ok(native::build_legacy_handle(&record));
        }

        let mut call = TimedCall::new(start_call(), events);
        let mut resolved_profile = context.resolved_profile.take();
        // The limits are measured from the start of the call, also after they are replaced.
        loop {
            tokio::select! {
                biased;
                Some(profile) = receive_profile(&mut resolved_profile) => context.profile = profile,
                result = self.run_until_promotion(&context, &mut call) => match result {
                    Some(result) => return result,
                    None => break,
                },
            }
        }
        // A new profile must not restart the insert, which has already used the task quota.
        // Boxed, because few calls get here and every call's future would carry its size.
        let task = match Box::pin(self.run_during_insert(&context, &mut call)).await {
            InsertOutcome::CallFinished(result) => return result,
            InsertOutcome::Stored(task) => task,
            InsertOutcome::NotStored => loop {
                tokio::select! {
                    biased;
                    Some(profile) = receive_profile(&mut resolved_profile) => context.profile = profile,
                    result = run_until_timeout(&mut call, context.profile.timeout) => return result,
                }
            },
        };
        let caller = &context.caller;
        let record = self.start_task(task, call, caller, resolved_profile);
        Ok(if caller.supports_tasks {
            native::build_modern_handle(&record)
        } else {
            tools::build_task_handle(&record, caller.protocol_version)
        })
    }

    fn get_promotion_delay(&self, profile: &CallProfile) -> Millis {
        profile.promote_after.unwrap_or_else(|| self.settings.load().promote_after_ms)
    }

    /// Returns `None` when `call` must become a task. Cancel safe.
    async fn run_until_promotion(
        &self,
        context: &PromotionContext,
        call: &mut TimedCall,
    ) -> Option<CallResult> {
        let PromotionContext { caller, profile, .. } = context;
        let delay = self.get_promotion_delay(profile);
        // Outside a script this call would become a task, to which the timeout does not apply.
        if profile.promotion_policy == PromotionPolicy::Nested && delay < profile.timeout {
            return Some(run_until_timeout(call, Millis(u64::MAX)).await);
        }
        if !profile.is_promotable(caller) || delay >= profile.timeout {
            return Some(run_until_timeout(call, profile.timeout).await);
        }
        call.run_until(delay.get(), |call| is_task_required(caller, call, delay)).await
    }

    /// Stores the task of `call`, which keeps running meanwhile.
    async fn run_during_insert(
        self: &Arc<Self>,
        context: &PromotionContext,
        call: &mut TimedCall,
    ) -> InsertOutcome {
        let PromotionContext { caller, profile, .. } = context;
        let mut insert = pin!(self.store_task(context));
        let task = if is_task_required(caller, call, self.get_promotion_delay(profile))
            && let Ok(task) = timeout(TASK_INSERT_GRACE_PERIOD, &mut insert).await
        {
            task
        } else {
            tokio::select! {
                biased;
                result = run_until_timeout(call, profile.timeout) => {
                    return InsertOutcome::CallFinished(result);
                }
                task = insert => task,
            }
        };
        task.map_or(InsertOutcome::NotStored, InsertOutcome::Stored)
    }

    /// Returns `None` if the task cannot be stored, in which case the call stays inline.
    ///
    /// The task's runner performs the insert. So a call that finishes meanwhile does not wait for
    /// it, and the runner deletes the row when it receives no call.
    async fn store_task(self: &Arc<Self>, context: &PromotionContext) -> Option<StoredTask> {
        let PromotionContext { caller, profile, request_bytes, .. } = context;
        let settings = self.settings.load_full();
        let share = Share::get_current_or_unlimited();
        let memory_permit = share.try_acquire(Resource::TaskRequestBytes, *request_bytes)?;
        if self.shutdown.is_cancelled()
            || !self.quota.try_admit_task(caller.get_user_id(), &settings)
        {
            return None;
        }
        let now = get_unix_time_ms();
        let record = TaskRecord {
            id: generate_random_hex::<16>(),
            user: caller.get_user_id().clone(),
            server: profile.get_server_name().into(),
            tool: sanitize_tool_name(&profile.tool_name),
            status: TaskStatus::Working,
            is_tool_error: false,
            created_at: now,
            updated_at: now,
            expires_at: now + settings.task_timeout_ms.as_i64() + settings.result_ttl_ms.as_i64(),
        };
        let (stored_sender, stored_receiver) = oneshot::channel();
        let runner = self.clone().run_task(record.clone(), caller.recorder.clone(), stored_sender);
        self.runners.spawn(share.schedule(async move {
            runner.await;
            drop(memory_permit);
        }));
        Some(StoredTask { record, call_sender: stored_receiver.await.ok()? })
    }

    /// Moves `call` to the task's runner.
    fn start_task(
        self: &Arc<Self>,
        StoredTask { record, call_sender }: StoredTask,
        call: TimedCall,
        caller: &Caller,
        resolved_profile: Option<oneshot::Receiver<CallProfile>>,
    ) -> TaskRecord {
        caller.recorder.record_promotion(&record.id);
        let _ = call_sender.send(call);
        if let Some(receiver) = resolved_profile {
            self.runners.spawn(self.clone().update_task_target(record.clone(), receiver));
        }
        record
    }

    /// Replaces the predicted server and tool of a stored task with the resolved ones.
    async fn update_task_target(
        self: Arc<Self>,
        task: TaskRecord,
        resolved_profile: oneshot::Receiver<CallProfile>,
    ) {
        let Ok(profile) = resolved_profile.await else { return };
        let server_name = profile.get_server_name();
        let tool_name = sanitize_tool_name(&profile.tool_name);
        if (server_name != task.server || tool_name != task.tool)
            && let Err(error) = self.store.set_task_target(&task.id, server_name, &tool_name).await
        {
            tracing::warn!(task = task.id, %error, "could not update the tool name of a task");
        }
    }
}

enum InsertOutcome {
    CallFinished(CallResult),
    Stored(StoredTask),
    NotStored,
}

/// A client with native tasks gets one as soon as the server or the config requires it.
fn is_task_required(caller: &Caller, call: &TimedCall, promotion_delay: Millis) -> bool {
    caller.supports_tasks && (call.is_upstream_task || promotion_delay.0 == 0)
}

/// Applies the tool calls' timer to a request that is never promoted, such as `resources/read`.
pub fn apply_timeout(call: Call, timeout: Millis) -> Call {
    Call::with_events(|events| async move {
        run_until_timeout(&mut TimedCall::new(call, events), timeout).await
    })
}

async fn run_until_timeout(call: &mut TimedCall, timeout: Millis) -> CallResult {
    let result = call.run_with_timeout(timeout.get()).await;
    result.unwrap_or_else(|| Err(CallError::from_timeout("tool_call_timeout_ms", timeout)))
}

fn prepare_invocation(invocation: &mut Invocation, profile: &CallProfile) {
    // A task reports its latest progress, whether or not the client requested any.
    invocation.is_progress_requested |= profile.is_promotable(&invocation.caller)
        || native::is_task_requested(&invocation.caller, &invocation.params);
    // The `task` param is addressed to the gateway.
    invocation.params.remove("task");
}

/// Clears `receiver` when it completes. Cancel safe.
async fn receive_profile(
    receiver: &mut Option<oneshot::Receiver<CallProfile>>,
) -> Option<CallProfile> {
    let profile = receiver.as_mut()?.await.ok();
    *receiver = None;
    profile
}

fn sanitize_tool_name(name: &str) -> String {
    name.replace(char::is_control, " ")
}
