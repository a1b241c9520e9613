//! The `tasks` table. A row is inserted as `working`, and its first result, error or cancellation
//! is final.
//!
//! An orphaned task's outcome is provisional, because its process may only be suspended. Such a row
//! keeps `outcome_bytes = 0`, like a working one, and every final outcome sets that column.

use gateway_base::time::get_unix_time_ms;
use gateway_core::UserId;
use gateway_scheduler::{
    LARGE_PAYLOAD_BYTES, offload_if_large, offload_io, reserve_response_bytes,
};
use gateway_store::{BatchDelete, QueryExecutor, Result, Store, get_heartbeat_cutoff};
use sqlx::{FromRow, Row, any::AnyRow};

use crate::task::{TaskOutcome, TaskRecord, TaskStatus, TaskUsage};

impl FromRow<'_, AnyRow> for TaskRecord {
    fn from_row(row: &AnyRow) -> sqlx::Result<Self> {
        let status = serde_json::from_value(row.try_get::<String, _>("status")?.into());
        Ok(Self {
            id: row.try_get("id")?,
            user: row.try_get::<String, _>("user_id")?.as_str().into(),
            server: row.try_get("server")?,
            tool: row.try_get("tool")?,
            status: status.map_err(|error| sqlx::Error::Decode(error.into()))?,
            is_tool_error: row.try_get::<i64, _>("is_tool_error")? != 0,
            created_at: row.try_get("created_at")?,
            updated_at: row.try_get("updated_at")?,
            expires_at: row.try_get("expires_at")?,
        })
    }
}

macro_rules! select_tasks {
    ($rest:literal) => {
        sqlx::query_as(concat!(
            "SELECT id, user_id, server, tool, status, is_tool_error, created_at, updated_at, expires_at FROM tasks ",
            $rest
        ))
    };
}

pub trait TaskQueries: QueryExecutor {
    async fn add_task(&self, task: &TaskRecord, process_id: &str) -> Result<()> {
        sqlx::query(
            "INSERT INTO tasks VALUES ($1, $2, $3, $4, $5, 'working', $6, $6, $7, 0, 0, '')",
        )
        .bind(&task.id)
        .bind(task.user.as_str())
        .bind(&task.server)
        .bind(&task.tool)
        .bind(process_id)
        .bind(task.created_at)
        .bind(task.expires_at)
        .execute(self.writer())
        .await?;
        Ok(())
    }

    /// Stores `outcome` for `ttl_ms`. Returns `false` if the task is missing or already has a final
    /// outcome.
    async fn end_task(&self, id: &str, outcome: &TaskOutcome, ttl_ms: i64) -> Result<bool> {
        let text = outcome.encode();
        let now = get_unix_time_ms();
        let update = sqlx::query(
            "UPDATE tasks SET status = $1, outcome = $2, outcome_bytes = $3, updated_at = $4, expires_at = $5,
             is_tool_error = $7
             WHERE id = $6 AND outcome_bytes = 0",
        )
        .bind(outcome.get_status().as_str())
        .bind(text.as_text())
        .bind(text.as_text().len() as i64)
        .bind(now)
        .bind(now + ttl_ms)
        .bind(id)
        .bind(i64::from(outcome.is_tool_error()));
        // The statement has its own copy.
        drop(text);
        Ok(offload_io(update.execute(self.writer())).await?.rows_affected() > 0)
    }

    async fn set_task_target(&self, id: &str, server: &str, tool: &str) -> Result<()> {
        let query = sqlx::query("UPDATE tasks SET server = $1, tool = $2 WHERE id = $3");
        query.bind(server).bind(tool).bind(id).execute(self.writer()).await?;
        Ok(())
    }

    async fn delete_task(&self, id: &str) -> Result<()> {
        sqlx::query("DELETE FROM tasks WHERE id = $1").bind(id).execute(self.writer()).await?;
        Ok(())
    }

    /// Returns the task, and its outcome unless it is working. One statement reads both, because a
    /// resumed process may replace an orphaned task's outcome at any time.
    async fn get_task(
        &self,
        user: &UserId,
        id: &str,
    ) -> Result<Option<(TaskRecord, Option<TaskOutcome>)>> {
        let fetch_row = |max_outcome_bytes: i64| {
            let query = sqlx::query(
                "SELECT id, user_id, server, tool, status, is_tool_error, created_at, updated_at, expires_at,
                 outcome_bytes, CASE WHEN outcome_bytes <= $4 THEN outcome ELSE '' END AS outcome
                 FROM tasks WHERE id = $1 AND user_id = $2 AND expires_at > $3",
            );
            let query = query.bind(id).bind(user.as_str()).bind(get_unix_time_ms());
            query.bind(max_outcome_bytes).fetch_optional(self.readers())
        };
        let Some(mut row) = fetch_row(LARGE_PAYLOAD_BYTES as i64).await? else { return Ok(None) };
        let outcome_bytes = row.try_get::<i64, _>("outcome_bytes")? as usize;
        // A large outcome is final, and is read once its user has room for it.
        if outcome_bytes > LARGE_PAYLOAD_BYTES {
            reserve_response_bytes(outcome_bytes).await;
            let Some(full_row) = offload_io(fetch_row(i64::MAX)).await? else { return Ok(None) };
            row = full_row;
            offload_if_large(outcome_bytes).await;
        }
        let task = TaskRecord::from_row(&row)?;
        if task.status == TaskStatus::Working {
            return Ok(Some((task, None)));
        }
        let outcome = TaskOutcome::decode(row.try_get("outcome")?)
            .ok_or_else(|| sqlx::Error::Decode("the task's `outcome` is corrupt".into()))?;
        Ok(Some((task, Some(outcome))))
    }

    /// The tasks of `user`, oldest first. `after` is the exclusive cursor `(created_at, id)`.
    async fn list_user_tasks(
        &self,
        user: &UserId,
        only_working: bool,
        after: (i64, &str),
        limit: i64,
    ) -> Result<Vec<TaskRecord>> {
        let query = select_tasks!(
            "WHERE user_id = $1 AND (created_at, id) > ($2, $3) AND expires_at > $4 AND status LIKE $5
             ORDER BY created_at, id LIMIT $6"
        );
        let query = query.bind(user.as_str()).bind(after.0).bind(after.1).bind(get_unix_time_ms());
        let rows = query
            .bind(if only_working { "working" } else { "%" })
            .bind(limit)
            .fetch_all(self.readers())
            .await?;
        Ok(rows)
    }

    /// Up to `limit` working tasks and then up to `limit` finished ones, of all users, newest
    /// first.
    async fn list_latest_tasks(&self, limit: i64) -> Result<Vec<TaskRecord>> {
        let working =
            select_tasks!("WHERE status = 'working' ORDER BY created_at DESC LIMIT $1").bind(limit);
        let finished = select_tasks!(
            "WHERE status <> 'working' AND expires_at > $2 ORDER BY expires_at DESC LIMIT $1"
        );
        let mut rows = working.fetch_all(self.readers()).await?;
        rows.extend(finished.bind(limit).bind(get_unix_time_ms()).fetch_all(self.readers()).await?);
        Ok(rows)
    }

    /// The ids of the tasks of `process_id` that any process cancelled at or after `since`.
    async fn list_cancelled_task_ids(&self, process_id: &str, since: i64) -> Result<Vec<String>> {
        let query = sqlx::query_scalar(
            "SELECT id FROM tasks WHERE status = 'cancelled' AND process_id = $1 AND updated_at >= $2",
        );
        Ok(query.bind(process_id).bind(since).fetch_all(self.readers()).await?)
    }

    /// Provisionally ends the tasks whose process has no recent heartbeat, and returns their count.
    async fn end_orphaned_tasks(&self, outcome: &TaskOutcome, ttl_ms: i64) -> Result<u64> {
        let now = get_unix_time_ms();
        let result = sqlx::query(
            "UPDATE tasks SET status = $1, outcome = $2, updated_at = $3, expires_at = $4 WHERE status = 'working'
             AND process_id NOT IN (SELECT id FROM processes WHERE heartbeat_at >= $5)",
        )
        .bind(outcome.get_status().as_str())
        .bind(outcome.encode().as_text())
        .bind(now)
        .bind(now + ttl_ms)
        .bind(get_heartbeat_cutoff())
        .execute(self.writer())
        .await?;
        Ok(result.rows_affected())
    }

    /// The ids of the tasks of `process_id` that were orphaned, or passed `expires_at` while
    /// working.
    async fn find_resumable_tasks(&self, process_id: &str) -> Result<Vec<String>> {
        let query = sqlx::query_scalar(
            "SELECT id FROM tasks WHERE status IN ('working', 'failed') AND process_id = $1
             AND outcome_bytes = 0 AND (status = 'failed' OR expires_at <= $2)",
        );
        Ok(query.bind(process_id).bind(get_unix_time_ms()).fetch_all(self.readers()).await?)
    }

    /// Marks the task as working again, unless it has a final outcome.
    async fn resume_task(&self, id: &str, ttl_ms: i64) -> Result<()> {
        let now = get_unix_time_ms();
        let update = sqlx::query(
            "UPDATE tasks SET status = 'working', outcome = '', updated_at = $1, expires_at = $2
             WHERE id = $3 AND outcome_bytes = 0",
        );
        update.bind(now).bind(now + ttl_ms).bind(id).execute(self.writer()).await?;
        Ok(())
    }

    /// Keeps working tasks, which pass `expires_at` if their machine sleeps for long enough.
    async fn delete_expired_tasks(&self) -> Result<()> {
        let delete = build_task_delete("expires_at <= $1 AND status <> 'working'");
        let now = get_unix_time_ms();
        while !self.delete_batch(delete.build_statement().bind(now)).await?.is_empty() {}
        Ok(())
    }

    async fn list_task_usage(&self) -> Result<Vec<(UserId, TaskUsage)>> {
        let rows: Vec<(String, i64, i64)> =
            sqlx::query_as("SELECT user_id, COUNT(*), CAST(SUM(outcome_bytes) AS BIGINT) FROM tasks GROUP BY user_id")
                .fetch_all(self.readers())
                .await?;
        Ok(rows
            .into_iter()
            .map(|(user, task_count, bytes)| {
                (user.as_str().into(), TaskUsage { task_count, bytes })
            })
            .collect())
    }

    /// For `gateway bridge`, whose user id in format 1 was a prefix of its server's fingerprint.
    async fn reassign_tasks(&self, old_user: &UserId, new_user: &UserId) -> Result<()> {
        let update = sqlx::query("UPDATE tasks SET user_id = $1 WHERE user_id = $2");
        update.bind(new_user.as_str()).bind(old_user.as_str()).execute(self.writer()).await?;
        Ok(())
    }
}

impl TaskQueries for Store {}

fn build_task_delete(condition: &'static str) -> BatchDelete {
    BatchDelete { table: "tasks", size_column: "outcome_bytes", condition, returning: "id" }
}
