//! The `results` and `result_chunks` tables. Deleting a result deletes its chunks.

use std::ops::Range;

use gateway_base::time::get_unix_time_ms;
use gateway_core::UserId;
use gateway_store::{BatchDelete, QueryExecutor, Result, Store};
use sqlx::{AssertSqlSafe, FromRow, Row, any::AnyRow};

pub struct ResultRecord {
    pub id: String,
    /// Empty for a built-in tool.
    pub server: String,
    pub tool: String,
    pub bytes: i64,
    /// A `Layout` as JSON.
    pub layout: String,
}

impl FromRow<'_, AnyRow> for ResultRecord {
    fn from_row(row: &AnyRow) -> sqlx::Result<Self> {
        Ok(Self {
            id: row.try_get("id")?,
            server: row.try_get("server")?,
            tool: row.try_get("tool")?,
            bytes: row.try_get("bytes")?,
            layout: row.try_get("layout")?,
        })
    }
}

pub struct ResultQuota {
    pub max_bytes: i64,
    pub max_bytes_per_user: i64,
}

pub trait ResultQueries: QueryExecutor {
    /// Returns `false` if the result would exceed `quota`.
    async fn add_result(
        &self,
        user: &UserId,
        record: &ResultRecord,
        ttl_ms: i64,
        quota: &ResultQuota,
    ) -> Result<bool> {
        let insert = sqlx::query(
            "INSERT INTO results SELECT $1, $2, $3, $4, $5, 0, $6, $7
             WHERE (SELECT COALESCE(SUM(bytes), 0) FROM results WHERE user_id = $2) + $6 <= $8
             AND (SELECT COALESCE(SUM(bytes), 0) FROM results) + $6 <= $9",
        )
        .bind(&record.id)
        .bind(user.as_str())
        .bind(&record.server)
        .bind(&record.tool)
        .bind(get_unix_time_ms() + ttl_ms)
        .bind(record.bytes)
        .bind(&record.layout)
        .bind(quota.max_bytes_per_user)
        .bind(quota.max_bytes);
        Ok(insert.execute(self.writer()).await?.rows_affected() > 0)
    }

    async fn add_result_chunks(
        &self,
        id: &str,
        first_index: usize,
        chunks: &[Vec<u8>],
    ) -> Result<()> {
        let rows: Vec<_> =
            (0..chunks.len()).map(|index| format!("($1, $2 + {index}, ${})", index + 3)).collect();
        let statement = format!("INSERT INTO result_chunks VALUES {}", rows.join(", "));
        let insert = sqlx::query(AssertSqlSafe(statement)).bind(id).bind(first_index as i64);
        let insert = chunks.iter().fold(insert, |insert, chunk| insert.bind(chunk.as_slice()));
        insert.execute(self.writer()).await?;
        Ok(())
    }

    async fn get_result(&self, user: &UserId, id: &str) -> Result<Option<ResultRecord>> {
        let query = sqlx::query_as(
            "SELECT id, server, tool, bytes, layout FROM results
             WHERE id = $1 AND user_id = $2 AND expires_at > $3",
        );
        let query = query.bind(id).bind(user.as_str()).bind(get_unix_time_ms());
        Ok(query.fetch_optional(self.readers()).await?)
    }

    async fn get_result_chunks(&self, id: &str, indices: Range<usize>) -> Result<Vec<Vec<u8>>> {
        let query = sqlx::query_scalar(
            "SELECT data FROM result_chunks WHERE result_id = $1 AND chunk_index >= $2
             AND chunk_index < $3 ORDER BY chunk_index",
        );
        let query = query.bind(id).bind(indices.start as i64).bind(indices.end as i64);
        Ok(query.fetch_all(self.readers()).await?)
    }

    async fn renew_result(&self, id: &str, ttl_ms: i64) -> Result<()> {
        let update =
            sqlx::query("UPDATE results SET expires_at = $1 WHERE id = $2 AND is_task_result = 0");
        update.bind(get_unix_time_ms() + ttl_ms).bind(id).execute(self.writer()).await?;
        Ok(())
    }

    async fn mark_task_result(&self, user: &UserId, id: &str, expires_at: i64) -> Result<()> {
        let update = sqlx::query(
            "UPDATE results SET expires_at = $1, is_task_result = 1 WHERE id = $2 AND user_id = $3",
        );
        update.bind(expires_at).bind(id).bind(user.as_str()).execute(self.writer()).await?;
        Ok(())
    }

    /// Returns the bytes that `user` has stored, and those that all users have.
    async fn get_result_usage(&self, user: &UserId) -> Result<(i64, i64)> {
        let query = sqlx::query_as(
            "SELECT CAST(COALESCE(SUM(CASE WHEN user_id = $1 THEN bytes END), 0) AS BIGINT),
             CAST(COALESCE(SUM(bytes), 0) AS BIGINT) FROM results",
        );
        Ok(query.bind(user.as_str()).fetch_one(self.readers()).await?)
    }

    /// Returns the id and the size of each result of `user` that no task refers to, least recently
    /// read first, up to the one that reaches `required_bytes`.
    async fn list_evictable_results(
        &self,
        user: &UserId,
        required_bytes: i64,
    ) -> Result<Vec<(String, i64)>> {
        let query = sqlx::query_as(
            "SELECT id, bytes FROM
                 (SELECT id, bytes, SUM(bytes) OVER (ORDER BY expires_at, id) - bytes AS preceding_bytes
                  FROM results WHERE user_id = $1 AND is_task_result = 0) sums
             WHERE preceding_bytes < $2",
        );
        Ok(query.bind(user.as_str()).bind(required_bytes).fetch_all(self.readers()).await?)
    }

    async fn delete_result(&self, id: &str) -> Result<()> {
        sqlx::query("DELETE FROM results WHERE id = $1").bind(id).execute(self.writer()).await?;
        Ok(())
    }

    async fn delete_expired_results(&self) -> Result<()> {
        let delete = BatchDelete {
            table: "results",
            size_column: "bytes",
            condition: "expires_at <= $1",
            returning: "id",
        };
        let now = get_unix_time_ms();
        while !self.delete_batch(delete.build_statement().bind(now)).await?.is_empty() {}
        Ok(())
    }
}

impl ResultQueries for Store {}
