//! The primitives on which features build their queries.

use sqlx::{
    Any, AssertSqlSafe,
    any::{AnyArguments, AnyRow},
    query::Query,
};
use tokio::time::{Instant, sleep};

use crate::{Result, Store, StorePool, StoreTransaction};

const DELETE_BATCH_ROWS: u32 = 500;
const DELETE_BATCH_BYTES: u32 = 4 << 20;
pub(crate) const INCREMENT_ACCESS_VERSION: &str = "UPDATE access_version SET version = version + 1";

pub type Statement<'a> = Query<'a, Any, AnyArguments>;

/// A feature extends this trait with its queries as provided methods, and implements the extension
/// for [`Store`] with an empty block.
pub trait QueryExecutor {
    fn readers(&self) -> &StorePool;

    fn writer(&self) -> &StorePool;

    /// Begins a transaction that increments the access version. The lock on that row serializes all
    /// such transactions.
    async fn begin_access_transaction(&self) -> Result<StoreTransaction> {
        let mut transaction = self.writer().begin().await?;
        sqlx::query(INCREMENT_ACCESS_VERSION).execute(&mut *transaction).await?;
        Ok(transaction)
    }

    /// Runs `statement` in an access transaction, and returns whether it changed a row.
    async fn execute_access_change(&self, statement: Statement<'_>) -> Result<bool> {
        let mut transaction = self.begin_access_transaction().await?;
        let result = statement.execute(&mut *transaction).await?;
        transaction.commit().await?;
        Ok(result.rows_affected() > 0)
    }

    /// Runs one statement of a [`BatchDelete`]. An empty result means that no matching row is left.
    async fn delete_batch(&self, statement: Statement<'_>) -> Result<Vec<AnyRow>> {
        let started_at = Instant::now();
        let rows = statement.fetch_all(self.writer()).await?;
        if !rows.is_empty() {
            yield_write_lock(started_at).await;
        }
        Ok(rows)
    }
}

impl QueryExecutor for Store {
    fn readers(&self) -> &StorePool {
        &self.readers
    }

    fn writer(&self) -> &StorePool {
        &self.writer
    }
}

/// Selects the rows for [`QueryExecutor::delete_batch`]. All fields are SQL, and the table's key is `id`.
pub struct BatchDelete {
    pub table: &'static str,
    pub size_column: &'static str,
    pub condition: &'static str,
    pub returning: &'static str,
}

impl BatchDelete {
    /// The statement has the parameters of `condition`, and deletes at least one matching row.
    pub fn build_statement(&self) -> Statement<'static> {
        let Self { table, size_column, condition, returning } = self;
        sqlx::query(AssertSqlSafe(format!(
            "DELETE FROM {table} WHERE id IN (SELECT id FROM
                 (SELECT id, SUM({size_column}) OVER (ORDER BY id) - {size_column} AS preceding_bytes FROM
                     (SELECT id, {size_column} FROM {table} WHERE {condition} LIMIT {DELETE_BATCH_ROWS}) candidates
                 ) sums WHERE preceding_bytes < {DELETE_BATCH_BYTES})
             AND {condition} RETURNING {returning}"
        )))
    }
}

/// Sleeps for as long as the last batch took. Other processes poll for SQLite's lock, and would
/// starve between back-to-back batches.
pub(crate) async fn yield_write_lock(batch_started_at: Instant) {
    sleep(batch_started_at.elapsed()).await;
}
