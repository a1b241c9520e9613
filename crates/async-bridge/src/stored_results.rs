//! Tasks whose outcome is the preview of a stored result.

use std::sync::Arc;

use gateway_core::{CallError, Caller, StoredTaskResults, UserId};

use crate::{AsyncBridge, TaskOutcome, task_access::TaskSnapshot};

impl AsyncBridge {
    pub fn bind_stored_results(&self, stored_results: Arc<dyn StoredTaskResults>) {
        self.stored_results.get_or_init(|| stored_results);
    }

    pub(crate) async fn retain_stored_result(
        &self,
        user: &UserId,
        outcome: &TaskOutcome,
        expires_at: i64,
    ) {
        if let TaskOutcome::Finished(Ok(result)) = outcome
            && let Some(stored_results) = self.stored_results.get()
        {
            stored_results.retain_task_result(user, result, expires_at).await;
        }
    }

    /// See [`StoredTaskResults::resolve_task_result`].
    pub(crate) async fn resolve_preview(
        &self,
        caller: &Caller,
        mut snapshot: TaskSnapshot,
        allows_preview: bool,
    ) -> Result<TaskSnapshot, CallError> {
        if let Some(TaskOutcome::Finished(Ok(result))) = &mut snapshot.outcome
            && let Some(stored_results) = self.stored_results.get()
        {
            let preview = std::mem::take(result);
            *result = stored_results.resolve_task_result(caller, preview, allows_preview).await?;
        }
        Ok(snapshot)
    }
}
