//! The built-in task tools, which work in every client.

use std::{sync::Arc, time::Duration};

use gateway_base::time::format_rfc3339;
use gateway_core::{
    BuiltinTool, BuiltinToolProvider, Call, CallError, CallResult, EventSender, ProtocolVersion,
    RawJson, RawObject, ToolListing, ToolRequest,
};
use gateway_protocol::{
    MAX_NAME_BYTES, RpcError, build_error_result, build_text_block, build_text_result,
};
use serde_json::json;

use crate::{
    AsyncBridge, TaskOutcome, TaskRecord,
    resource::{TASK_URI_PREFIX, build_task_resource},
    task_access::{TaskSnapshot, TaskWaiter, require_task},
};

const ARGUMENT_LIMITS: &[(&str, usize)] =
    &[("taskId", MAX_NAME_BYTES), ("cursor", MAX_NAME_BYTES), ("waitMs", MAX_NAME_BYTES)];
const GET_RESULT_TOOL_NAME: &str = "async_get_task_result";
const LIST_TASKS_TOOL_NAME: &str = "async_list_pending_tasks";
const CANCEL_TASK_TOOL_NAME: &str = "async_cancel_task";
const MAX_WAIT_TIMEOUT: Duration = Duration::from_mins(10);

impl BuiltinToolProvider for AsyncBridge {
    fn list_tools(&self) -> Vec<BuiltinTool> {
        let string_schema = json!({ "type": "string" });
        let integer_schema = json!({ "type": "integer" });
        let build_task_schema = |properties| json!({ "type": "object", "properties": properties, "required": ["taskId"] });
        let tools = [
            (
                GET_RESULT_TOOL_NAME,
                "Wait for a task and return its result.",
                build_task_schema(json!({ "taskId": string_schema, "waitMs": integer_schema })),
            ),
            (
                LIST_TASKS_TOOL_NAME,
                "List your tasks that are still running.",
                json!({ "type": "object", "properties": { "cursor": string_schema } }),
            ),
            (
                CANCEL_TASK_TOOL_NAME,
                "Cancel a running task.",
                build_task_schema(json!({ "taskId": string_schema })),
            ),
        ];
        let build_tool = |(name, description, schema): (_, &str, serde_json::Value)| BuiltinTool {
            name,
            description: description.into(),
            input_schema: schema.into(),
            read_only: name != CANCEL_TASK_TOOL_NAME,
            listing: match name {
                GET_RESULT_TOOL_NAME => ToolListing::Always,
                _ => ToolListing::ExceptSearch,
            },
        };
        tools.map(build_tool).into()
    }

    fn call_builtin_tool(self: Arc<Self>, request: ToolRequest) -> Call {
        // A failure of the task tool becomes an error result, which the model can read. The task's
        // own error passes through unchanged.
        let to_tool_result = |result: Result<CallResult, CallError>| {
            result.unwrap_or_else(|error| Ok(build_error_result(&error.get_cause())))
        };
        if let Err(error) = request.get_arguments().check_lengths(ARGUMENT_LIMITS) {
            return Call::from_result(Ok(build_error_result(&error.to_string())));
        }
        match request.name.as_str() {
            LIST_TASKS_TOOL_NAME => {
                Call::new(
                    async move { to_tool_result(self.list_pending_tasks(&request).await.map(Ok)) },
                )
            }
            CANCEL_TASK_TOOL_NAME => {
                Call::new(async move { to_tool_result(self.cancel_task(&request).await.map(Ok)) })
            }
            _ => Call::with_events(|event_sender| async move {
                to_tool_result(self.get_task_result(&request, event_sender).await)
            })
            .into_wait_only(),
        }
    }
}

fn parse_task_id(request: &ToolRequest) -> Result<String, RpcError> {
    let id = request
        .get_arguments()
        .decode_member::<String>("taskId")
        .ok_or_else(|| RpcError::invalid_params("`taskId` must be a string."))?;
    Ok(id.trim().trim_start_matches(TASK_URI_PREFIX).into())
}

impl AsyncBridge {
    async fn get_task_result(
        &self,
        request: &ToolRequest,
        event_sender: EventSender,
    ) -> Result<CallResult, CallError> {
        let caller = &request.caller;
        let id = parse_task_id(request)?;
        let wait_ms =
            request.get_arguments().get_number("waitMs").map_err(RpcError::invalid_params)?;
        let timeout = wait_ms.map_or_else(
            || self.settings.load().wait_ms.get(),
            |ms| Duration::from_millis(ms).min(MAX_WAIT_TIMEOUT),
        );
        let wait = self.timeout_estimator.start_wait(caller, timeout);
        let snapshot = self
            .wait_for_task(
                caller.get_user_id(),
                &id,
                wait.wait_for_timeout(),
                Some(&TaskWaiter::new(caller, &event_sender, None)),
            )
            .await;
        wait.mark_finished();
        let TaskSnapshot { task, progress, outcome, input_requests } = require_task(&id, snapshot)?;
        Ok(match outcome {
            Some(TaskOutcome::Finished(result)) => result,
            Some(TaskOutcome::Cancelled) => Ok(build_error_result(
                "The task was cancelled. What it had done until then may remain.",
            )),
            None => {
                let progress =
                    progress.map_or_default(|progress| format!(" Progress: {progress}."));
                let input_note = if input_requests.is_empty() {
                    ""
                } else {
                    " It waits for input that this client cannot give."
                };
                Ok(build_pending_result(
                    &task,
                    &format!("{progress}{input_note} {CANCEL_TASK_TOOL_NAME} would cancel it."),
                    caller.protocol_version,
                ))
            }
        })
    }

    async fn list_pending_tasks(&self, request: &ToolRequest) -> CallResult {
        let (tasks, next_cursor) = self
            .list_task_page(
                request.caller.get_user_id(),
                true,
                request.get_arguments().get_str("cursor").as_deref(),
            )
            .await?;
        let entries = tasks.iter().map(|task| {
            let entry = json!({
                "taskId": task.id,
                "server": task.server,
                "tool": task.tool,
                "status": task.status,
                "createdAt": format_rfc3339(task.created_at),
            });
            let snapshot = self.get_local_task(&task.user, &task.id);
            let progress = snapshot.and_then(|snapshot| snapshot.progress);
            RawObject::from_value(&entry).with_optional_member("progress", progress).into()
        });
        Ok(build_text_result(
            RawObject::new()
                .with_member("tasks", RawJson::from_items(entries))
                .with_optional_member("nextCursor", next_cursor)
                .to_json()
                .as_text(),
        ))
    }

    async fn cancel_task(&self, request: &ToolRequest) -> CallResult {
        let id = parse_task_id(request)?;
        let snapshot = self.cancel_task_if_active(request.caller.get_user_id(), &id).await;
        Ok(match require_task(&id, snapshot)?.outcome {
            None | Some(TaskOutcome::Cancelled) => {
                build_text_result("The task is cancelled. What it had done until then may remain.")
            }
            Some(TaskOutcome::Finished(_)) => build_error_result(&format!(
                "The task had already ended. {GET_RESULT_TOOL_NAME} has its result."
            )),
        })
    }
}

/// Replaces a promoted call's result for a client without native task support.
pub(crate) fn build_task_handle(task: &TaskRecord, protocol_version: ProtocolVersion) -> RawObject {
    build_pending_result(task, "", protocol_version)
}

fn build_pending_result(
    task: &TaskRecord,
    details: &str,
    protocol_version: ProtocolVersion,
) -> RawObject {
    let text = format!(
        "The work is not done yet: it is still running as a task, so do not call the tool again.{details} \
         To wait for its result, call {GET_RESULT_TOOL_NAME} with {}",
        json!({ "taskId": task.id }),
    );
    let link = (protocol_version >= ProtocolVersion::V2025_06_18)
        .then(|| build_task_resource(task).with_member("type", "resource_link").into());
    RawObject::new().with_member(
        "content",
        RawJson::from_items([build_text_block(&text)].into_iter().chain(link)),
    )
}
