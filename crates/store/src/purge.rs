//! Deleting one user's rows from every table. It is here, and not with each feature, because it
//! must be one transaction.

use crate::{BatchDelete, QueryExecutor, Result, Store};

const PURGE_STATEMENTS: &[&str] = &[
    "DELETE FROM keys WHERE user_id = $1",
    "DELETE FROM credentials WHERE user_id = $1",
    "DELETE FROM pending_secrets WHERE user_id = $1",
    "DELETE FROM catalogs WHERE scope = $1",
    "DELETE FROM search_feedback WHERE user_id = $1",
    "DELETE FROM replica_assignments WHERE user_id = $1",
    "DELETE FROM form_submissions WHERE user_id = $1",
];

/// Tables that may hold gigabytes, with their size columns. Their rows are deleted in batches after
/// the transaction.
const LARGE_TABLES: [(&str, &str); 2] = [("tasks", "outcome_bytes"), ("results", "bytes")];

impl Store {
    /// Deletes the rows of `user_id`, except the one in `users` and the audit entries.
    pub async fn purge_user(&self, user_id: &str) -> Result<()> {
        let mut transaction = self.begin_access_transaction().await?;
        for statement in PURGE_STATEMENTS {
            sqlx::query(*statement).bind(user_id).execute(&mut *transaction).await?;
        }
        // These rows may derive from the user's catalogs. Those still needed are generated again.
        let delete_examples = sqlx::query("DELETE FROM generated_examples WHERE is_personal = 1");
        delete_examples.execute(&mut *transaction).await?;
        transaction.commit().await?;
        for (table, size_column) in LARGE_TABLES {
            let delete =
                BatchDelete { table, size_column, condition: "user_id = $1", returning: "id" };
            while !self.delete_batch(delete.build_statement().bind(user_id)).await?.is_empty() {}
        }
        Ok(())
    }
}
