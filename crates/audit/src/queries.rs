//! The `audit` table. A row holds a batch, because one insert per entry would cost more than the
//! call that it records.

use gateway_store::{BatchDelete, QueryExecutor, Result, Store};
use sqlx::{FromRow, Row, any::AnyRow};

#[derive(Default)]
pub struct AuditBatch {
    pub id: String,
    /// See [`crate::AuditPartition`].
    pub partition: String,
    pub first_at: i64,
    pub last_at: i64,
    pub entry_count: i64,
    /// JSON Lines.
    pub entries: String,
}

impl FromRow<'_, AnyRow> for AuditBatch {
    fn from_row(row: &AnyRow) -> sqlx::Result<Self> {
        Ok(Self {
            id: row.try_get("id")?,
            partition: row.try_get("partition_key")?,
            first_at: row.try_get("first_at")?,
            last_at: row.try_get("last_at")?,
            entry_count: row.try_get("entry_count")?,
            entries: row.try_get("entries")?,
        })
    }
}

pub trait AuditQueries: QueryExecutor {
    /// Idempotent, so it can be retried.
    async fn insert_audit_batches(&self, batches: &[AuditBatch]) -> Result<()> {
        let mut transaction = self.writer().begin().await?;
        for AuditBatch { id, partition, first_at, last_at, entry_count, entries } in batches {
            let insert = sqlx::query(
                "INSERT INTO audit VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT DO NOTHING",
            );
            let insert =
                insert.bind(id).bind(partition).bind(first_at).bind(last_at).bind(entry_count);
            insert.bind(entries.len() as i64).bind(entries).execute(&mut *transaction).await?;
        }
        Ok(transaction.commit().await?)
    }

    /// The batches that overlap `time_range`, newest first. `cursor` is the exclusive `(last_at,
    /// id)`. Two empty `partitions` match all.
    async fn list_audit_batches(
        &self,
        time_range: (i64, i64),
        partitions: [&str; 2],
        cursor: (i64, &str),
        limit: i64,
    ) -> Result<Vec<AuditBatch>> {
        let query = sqlx::query_as(
            "SELECT id, partition_key, first_at, last_at, entry_count, entries FROM audit
             WHERE (last_at, id) < ($1, $2) AND last_at >= $3 AND first_at <= $4 AND ($5 = '' OR partition_key IN ($5, $6))
             ORDER BY last_at DESC, id DESC LIMIT $7",
        );
        let query = query.bind(cursor.0).bind(cursor.1).bind(time_range.0).bind(time_range.1);
        let query = query.bind(partitions[0]).bind(partitions[1]).bind(limit);
        Ok(query.fetch_all(self.readers()).await?)
    }

    /// Each partition's key and size in bytes.
    async fn get_audit_partition_sizes(&self) -> Result<Vec<(String, i64)>> {
        let query = sqlx::query_as(
            "SELECT partition_key, CAST(SUM(bytes) AS BIGINT) FROM audit GROUP BY partition_key",
        );
        Ok(query.fetch_all(self.readers()).await?)
    }

    async fn delete_expired_audit_batches(&self, cutoff: i64) -> Result<()> {
        let delete = build_audit_delete("last_at < $1");
        while !self.delete_batch(delete.build_statement().bind(cutoff)).await?.is_empty() {}
        Ok(())
    }

    /// Deletes the oldest batches of `partition` until it fits in `max_bytes`. Returns the
    /// `entry_count` and `last_at` of each deleted batch.
    async fn trim_audit_partition(
        &self,
        partition: &str,
        max_bytes: i64,
    ) -> Result<Vec<(i64, i64)>> {
        let cutoff_query = sqlx::query_scalar(
            "SELECT last_at FROM
                 (SELECT last_at, SUM(bytes) OVER (ORDER BY last_at DESC) AS newer FROM audit WHERE partition_key = $1) sums
             WHERE newer > $2 ORDER BY last_at DESC LIMIT 1",
        );
        let cutoff: Option<i64> =
            cutoff_query.bind(partition).bind(max_bytes).fetch_optional(self.readers()).await?;
        let Some(cutoff) = cutoff else { return Ok(Vec::new()) };
        let delete = build_audit_delete("partition_key = $1 AND last_at <= $2");
        let mut removed = Vec::new();
        loop {
            let statement = delete.build_statement().bind(partition).bind(cutoff);
            let rows = match self.delete_batch(statement).await {
                Ok(rows) if !rows.is_empty() => rows,
                Err(error) if removed.is_empty() => return Err(error),
                // Even after an error, the caller must record the gap that earlier batches left.
                _ => return Ok(removed),
            };
            for row in rows {
                removed.push((row.try_get("entry_count")?, row.try_get("last_at")?));
            }
        }
    }
}

impl AuditQueries for Store {}

fn build_audit_delete(condition: &'static str) -> BatchDelete {
    BatchDelete {
        table: "audit",
        size_column: "bytes",
        condition,
        returning: "entry_count, last_at",
    }
}
