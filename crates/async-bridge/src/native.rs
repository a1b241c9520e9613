//! The `tasks/*` methods, whose legacy and modern forms differ in almost every field.

use std::time::Duration;

use gateway_base::time::format_rfc3339;
use gateway_core::{
    CallError, CallResult, Caller, EventSender, ProtocolVersion, RawJson, RawObject,
};
use gateway_protocol::{ErrorCode, RpcError, TASKS_EXTENSION_ID, meta, with_meta};
use serde_json::json;

use crate::{
    AsyncBridge, TaskOutcome, TaskRecord, TaskStatus,
    task_access::{TaskSnapshot, TaskWaiter, require_task},
};

const POLL_INTERVAL_MS: u64 = 1000;
/// An unbounded wait repeats polls of this duration.
const LONG_POLL_TIMEOUT: Duration = Duration::from_mins(10);
const STORE_RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Whether a `tools/call` asks for a task in the form of 2025-11-25.
pub fn is_task_requested(caller: &Caller, params: &RawObject) -> bool {
    caller.protocol_version == ProtocolVersion::V2025_11_25
        && params.get("task").is_some_and(RawJson::is_object)
}

impl AsyncBridge {
    /// Handles a `tasks/*` request.
    pub async fn handle_task_request(
        &self,
        caller: &Caller,
        method: &str,
        params: &RawObject,
        allows_preview: bool,
        event_sender: &EventSender,
    ) -> CallResult {
        let user = caller.get_user_id();
        let is_modern = caller.protocol_version.is_modern();
        let is_supported = match method {
            "tasks/get" | "tasks/cancel" => caller.protocol_version >= ProtocolVersion::V2025_11_25,
            "tasks/list" | "tasks/result" => {
                caller.protocol_version == ProtocolVersion::V2025_11_25
            }
            _ => method == "tasks/update" && is_modern,
        };
        if !is_supported {
            return Err(RpcError::method_not_found(method).into());
        }
        if is_modern && !caller.supports_tasks {
            return Err(build_extension_required_error().into());
        }
        if method == "tasks/list" {
            let (tasks, next_cursor) =
                self.list_task_page(user, false, params.get_str("cursor").as_deref()).await?;
            let build_snapshot = |task: TaskRecord| {
                self.get_local_task(user, &task.id).unwrap_or_else(|| TaskSnapshot::new(task, None))
            };
            let entries =
                tasks.into_iter().map(|task| render_legacy_task(&build_snapshot(task)).into());
            return Ok(RawObject::new()
                .with_member("tasks", RawJson::from_items(entries))
                .with_optional_member("nextCursor", next_cursor));
        }

        let id = params
            .get_str("taskId")
            .ok_or_else(|| RpcError::invalid_params("`taskId` must be a string."))?;
        let get_snapshot = async || require_task(&id, self.get_task(user, &id).await);
        let resolve_preview = |snapshot| self.resolve_preview(caller, snapshot, allows_preview);
        match (method, is_modern) {
            ("tasks/get", true) => {
                Ok(render_modern_task(resolve_preview(get_snapshot().await?).await?))
            }
            ("tasks/get", false) => Ok(render_legacy_task(&get_snapshot().await?)),
            ("tasks/cancel", _) => {
                match require_task(&id, self.cancel_task_if_active(user, &id).await)? {
                    _ if is_modern => Ok(RawObject::new()),
                    TaskSnapshot { outcome: None, .. } => {
                        Ok(render_legacy_task(&get_snapshot().await?))
                    }
                    TaskSnapshot { task, .. } => Err(RpcError::invalid_params(format!(
                        "The task is {} already.",
                        task.status.as_str()
                    ))
                    .into()),
                }
            }
            ("tasks/result", _) => {
                let waiter = TaskWaiter::new(caller, event_sender, Some(&id));
                let snapshot = self.wait_for_outcome(caller, &id, waiter).await?;
                match resolve_preview(snapshot).await?.outcome {
                    Some(TaskOutcome::Finished(outcome)) => Ok(with_meta(
                        outcome.or_else(CallError::into_tool_result)?,
                        meta::RELATED_TASK,
                        json!({ "taskId": id }),
                    )),
                    _ => Err(RpcError::invalid_params(
                        "The task was cancelled, so it has no result.",
                    )
                    .into()),
                }
            }
            // `tasks/update`, which ignores responses with unknown keys.
            _ => {
                let responses = params.get_object("inputResponses").unwrap_or_default();
                for input_request in get_snapshot().await?.input_requests {
                    if let Some(response) = responses.get_object(&input_request.key) {
                        input_request.send_response(Ok(response));
                    }
                }
                Ok(RawObject::new())
            }
        }
    }

    pub(crate) async fn wait_for_outcome(
        &self,
        caller: &Caller,
        id: &str,
        waiter: TaskWaiter<'_>,
    ) -> Result<TaskSnapshot, CallError> {
        loop {
            match self
                .wait_for_task(
                    caller.get_user_id(),
                    id,
                    tokio::time::sleep(LONG_POLL_TIMEOUT),
                    Some(&waiter),
                )
                .await
            {
                Ok(Some(TaskSnapshot { outcome: None, .. })) => {}
                Err(_) => tokio::time::sleep(STORE_RETRY_INTERVAL).await,
                result => return require_task(id, result),
            }
        }
    }
}

pub fn build_extension_required_error() -> RpcError {
    let required = json!({ "requiredCapabilities": { "extensions": { TASKS_EXTENSION_ID: {} } } });
    RpcError::new(
        ErrorCode::MISSING_REQUIRED_CLIENT_CAPABILITY,
        "This request needs the tasks extension.",
    )
    .with_member("data", required)
}

pub(crate) fn build_legacy_handle(task: &TaskRecord) -> RawObject {
    RawObject::new().with_member("task", build_task_summary(task, None, false))
}

pub(crate) fn build_modern_handle(task: &TaskRecord) -> RawObject {
    build_task_summary(task, None, true).with_member("resultType", "task")
}

fn build_task_summary(task: &TaskRecord, message: Option<String>, is_modern: bool) -> RawObject {
    // A tool's error makes a legacy task `failed`, and leaves a modern one `completed`.
    let status = if task.is_tool_error && !is_modern { TaskStatus::Failed } else { task.status };
    let ttl_key = if is_modern { "ttlMs" } else { "ttl" };
    let poll_interval_key = if is_modern { "pollIntervalMs" } else { "pollInterval" };
    RawObject::new()
        .with_member("taskId", task.id.as_str())
        .with_member("status", status.as_str())
        .with_optional_member("statusMessage", message)
        .with_member("createdAt", format_rfc3339(task.created_at))
        .with_member("lastUpdatedAt", format_rfc3339(task.updated_at))
        .with_member(ttl_key, (task.expires_at - task.created_at).unsigned_abs())
        .with_member(poll_interval_key, POLL_INTERVAL_MS)
}

fn get_status_message(snapshot: &TaskSnapshot) -> Option<String> {
    match &snapshot.outcome {
        Some(TaskOutcome::Finished(Err(error))) => Some(error.to_string()),
        _ => snapshot.progress.clone(),
    }
}

/// The store has only `working`. Only the process that runs a task can report `input_required`.
fn render_task_status(snapshot: &TaskSnapshot, is_modern: bool) -> RawObject {
    build_task_summary(&snapshot.task, get_status_message(snapshot), is_modern)
        .with_optional_member(
            "status",
            (!snapshot.input_requests.is_empty()).then_some("input_required"),
        )
}

fn render_legacy_task(snapshot: &TaskSnapshot) -> RawObject {
    render_task_status(snapshot, false)
}

/// The embedded result must be in the modern form too, whatever the server's protocol version.
pub(crate) fn render_modern_task(mut snapshot: TaskSnapshot) -> RawObject {
    if let Some(TaskOutcome::Finished(Ok(result))) = &mut snapshot.outcome {
        result.set("resultType", "complete");
    }
    render_task_details(snapshot)
}

/// Renders the task with its result or error.
pub(crate) fn render_task_details(snapshot: TaskSnapshot) -> RawObject {
    let requests: RawObject = snapshot
        .input_requests
        .iter()
        .map(|input| (input.key.as_str(), input.request.to_json()))
        .collect();
    let task = render_task_status(&snapshot, true)
        .with_optional_member("inputRequests", (!requests.is_empty()).then_some(requests));
    match snapshot.outcome {
        Some(TaskOutcome::Finished(Ok(result))) => task.with_member("result", result),
        Some(TaskOutcome::Finished(Err(error))) => {
            task.with_member("error", error.into_rpc_error().into_modern_error().0)
        }
        _ => task,
    }
}
