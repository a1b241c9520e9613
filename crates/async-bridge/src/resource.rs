//! Tasks as `task://<taskId>` resources.

use gateway_core::{CallError, CallResult, Caller, RawJson, RawObject};
use gateway_protocol::ErrorCode;
use gateway_scheduler::take_reservation;
use serde_json::json;

use crate::{
    AsyncBridge, TaskRecord, native,
    task_access::{TaskSnapshot, require_task},
};

pub const TASK_URI_PREFIX: &str = "task://";

pub(crate) fn build_task_resource(task: &TaskRecord) -> RawObject {
    RawObject::from_value(
        &json!({ "uri": format!("{TASK_URI_PREFIX}{}", task.id), "name": task.tool, "mimeType": "application/json" }),
    )
}

impl AsyncBridge {
    pub fn build_resource_template() -> RawJson {
        let description = "A task's status, and its result once it has one";
        json!({ "uriTemplate": "task://{taskId}", "name": "task", "description": description, "mimeType": "application/json" }).into()
    }

    /// A page of the caller's running tasks, and the cursor of the next.
    pub async fn list_resources(
        &self,
        caller: &Caller,
        cursor: Option<&str>,
    ) -> Result<(Vec<RawJson>, Option<String>), CallError> {
        let (tasks, next_cursor) = self.list_task_page(caller.get_user_id(), true, cursor).await?;
        Ok((tasks.iter().map(|task| build_task_resource(task).into()).collect(), next_cursor))
    }

    pub async fn read_resource(&self, caller: &Caller, uri: &str) -> CallResult {
        let snapshot = self.get_task_by_uri(caller, uri).await?;
        let snapshot = self.resolve_preview(caller, snapshot, true).await?;
        let text = native::render_task_details(snapshot).to_json();
        let contents = RawObject::new()
            .with_member("uri", uri)
            .with_member("mimeType", "application/json")
            .with_member("text", text.as_text());
        Ok(RawObject::new().with_member("contents", RawJson::from_items([contents.into()])))
    }

    /// The id of the caller's task at `uri`.
    pub async fn resolve_task_id(&self, caller: &Caller, uri: &str) -> Result<String, CallError> {
        let task = self.get_task_by_uri(caller, uri).await?.task;
        // The result is discarded, and the caller may be a stream that stays open.
        drop(take_reservation());
        Ok(task.id)
    }

    async fn get_task_by_uri(&self, caller: &Caller, uri: &str) -> Result<TaskSnapshot, CallError> {
        let snapshot = self
            .get_task(caller.get_user_id(), uri.strip_prefix(TASK_URI_PREFIX).unwrap_or_default())
            .await;
        let is_missing = matches!(snapshot, Ok(None));
        require_task(uri, snapshot).map_err(|error| match error {
            CallError::Rpc(error) if is_missing => error
                .with_member("code", RawJson::from_value(&ErrorCode::RESOURCE_NOT_FOUND))
                .into(),
            other => other,
        })
    }
}
