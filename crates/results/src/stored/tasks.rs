//! The results of tasks. A task's outcome is the preview, and the whole result is stored here.

use std::sync::Arc;

use gateway_core::{
    BoxFuture, Call, CallResult, Caller, Invocation, LayerStack, RawObject, StoredTaskResults,
    UserId,
};
use gateway_protocol::build_error_result;

use super::{
    StoredResults, loading::ReadError, preview::get_preview_result_id, queries::ResultQueries,
};

pub const GET_TASK_RESULT_TOOL_NAME: &str = "async_get_task_result";

impl StoredResults {
    /// Runs the tool that returns a task's outcome, and implements its parameter `full`.
    pub(super) fn call_task_tool(
        self: Arc<Self>,
        invocation: Invocation,
        inner: LayerStack,
    ) -> Call {
        let mut arguments = invocation.params.get_object("arguments").unwrap_or_default();
        let allows_preview = match arguments.take_flag("full") {
            Ok(is_full) => invocation.allows_preview && !is_full,
            Err(message) => return Call::from_result(Ok(build_error_result(&message))),
        };
        let caller = invocation.caller.clone();
        inner.call(invocation).then(move |result| async move {
            let result = self.resolve_task_result(&caller, result?, allows_preview).await;
            result.or_else(|error| Ok(build_error_result(&error.get_cause())))
        })
    }
}

impl StoredTaskResults for StoredResults {
    fn retain_task_result<'a>(
        &'a self,
        user: &'a UserId,
        result: &'a RawObject,
        expires_at: i64,
    ) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            if let Some(id) = get_preview_result_id(result)
                && let Err(error) = self.store.mark_task_result(user, &id, expires_at).await
            {
                tracing::warn!(%error, "could not extend the lifetime of a task's stored result");
            }
        })
    }

    fn resolve_task_result<'a>(
        &'a self,
        caller: &'a Caller,
        result: RawObject,
        allows_preview: bool,
    ) -> BoxFuture<'a, CallResult> {
        Box::pin(async move {
            let Some(id) = get_preview_result_id(&result) else { return Ok(result) };
            let stored = match self.open_result(caller, &id).await {
                // The preview is from a server that is itself a gateway.
                Err(ReadError::NotFound) => return Ok(result),
                stored => stored?,
            };
            Ok(if allows_preview { result } else { stored.load_whole_result().await? })
        })
    }
}
