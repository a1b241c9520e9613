//! The `credentials` and `pending_secrets` tables, which hold only ciphertext. Each write increases
//! a credential's version.

use gateway_base::time::get_unix_time_ms;
use gateway_store::{QueryExecutor, Result, Store, UserId};
use sqlx::{FromRow, Row, any::AnyRow};

#[derive(Clone)]
pub struct CredentialRecord {
    pub user: UserId,
    pub server: String,
    pub encrypted: String,
    pub version: i64,
}

impl FromRow<'_, AnyRow> for CredentialRecord {
    fn from_row(row: &AnyRow) -> sqlx::Result<Self> {
        Ok(Self {
            user: row.try_get::<String, _>("user_id")?.as_str().into(),
            server: row.try_get("server")?,
            encrypted: row.try_get("encrypted")?,
            version: row.try_get("version")?,
        })
    }
}

pub trait CredentialQueries: QueryExecutor {
    async fn list_credentials(&self) -> Result<Vec<CredentialRecord>> {
        let query = sqlx::query_as("SELECT user_id, server, encrypted, version FROM credentials");
        Ok(query.fetch_all(self.readers()).await?)
    }

    /// Returns the ciphertext and the version.
    async fn get_credential(&self, user: &UserId, server: &str) -> Result<Option<(String, i64)>> {
        let query = sqlx::query_as(
            "SELECT encrypted, version FROM credentials WHERE user_id = $1 AND server = $2",
        );
        Ok(query.bind(user.as_str()).bind(server).fetch_optional(self.readers()).await?)
    }

    /// Stores `replacement` (ciphertext and version), or deletes the credential if it is `None`.
    /// Also deletes the user's catalogs and pending secrets for `server`.
    async fn replace_credential(
        &self,
        user: &UserId,
        server: &str,
        replacement: Option<(&str, i64)>,
    ) -> Result<()> {
        let mut transaction = self.begin_access_transaction().await?;
        for statement in [
            "DELETE FROM credentials WHERE user_id = $1 AND server = $2",
            "DELETE FROM catalogs WHERE scope = $1 AND server = $2",
            "DELETE FROM pending_secrets WHERE user_id = $1 AND server = $2",
        ] {
            sqlx::query(statement)
                .bind(user.as_str())
                .bind(server)
                .execute(&mut *transaction)
                .await?;
        }
        if let Some((encrypted, version)) = replacement {
            let insert = sqlx::query("INSERT INTO credentials VALUES ($1, $2, $3, $4, 0)");
            let insert = insert.bind(user.as_str()).bind(server).bind(encrypted).bind(version);
            insert.execute(&mut *transaction).await?;
        }
        Ok(transaction.commit().await?)
    }

    /// Replaces the user's pending secrets for `server`, and deletes everyone's expired ones.
    async fn save_pending_secrets(
        &self,
        user: &UserId,
        server: &str,
        encrypted: &str,
        expires_at: i64,
    ) -> Result<()> {
        let prune = sqlx::query("DELETE FROM pending_secrets WHERE expires_at <= $1");
        prune.bind(get_unix_time_ms()).execute(self.writer()).await?;
        let upsert = sqlx::query(
            "INSERT INTO pending_secrets VALUES ($1, $2, $3, $4)
             ON CONFLICT (user_id, server) DO UPDATE SET encrypted = $3, expires_at = $4",
        );
        let upsert = upsert.bind(user.as_str()).bind(server).bind(encrypted).bind(expires_at);
        upsert.execute(self.writer()).await?;
        Ok(())
    }

    async fn get_pending_secrets(&self, user: &UserId, server: &str) -> Result<Option<String>> {
        let query = sqlx::query_scalar(
            "SELECT encrypted FROM pending_secrets WHERE user_id = $1 AND server = $2",
        );
        Ok(query.bind(user.as_str()).bind(server).fetch_optional(self.readers()).await?)
    }

    /// Returns `false` if another process holds the lock, or the stored version exceeds `version`.
    async fn acquire_refresh_lock(
        &self,
        user: &UserId,
        server: &str,
        version: i64,
        timeout_ms: i64,
    ) -> Result<bool> {
        let update = sqlx::query(
            "UPDATE credentials SET claimed_until = $1 + $2
             WHERE user_id = $3 AND server = $4 AND version <= $5 AND claimed_until < $1",
        );
        let update = update
            .bind(get_unix_time_ms())
            .bind(timeout_ms)
            .bind(user.as_str())
            .bind(server)
            .bind(version);
        Ok(update.execute(self.writer()).await?.rows_affected() > 0)
    }

    /// Stores `record` and releases the refresh lock, unless a later version is already stored.
    async fn update_credential(&self, record: &CredentialRecord) -> Result<()> {
        let update = sqlx::query(
            "UPDATE credentials SET encrypted = $1, version = $2, claimed_until = 0
             WHERE user_id = $3 AND server = $4 AND version <= $2",
        );
        let update = update.bind(&record.encrypted).bind(record.version);
        update.bind(record.user.as_str()).bind(&record.server).execute(self.writer()).await?;
        Ok(())
    }

    /// Stores the re-encrypted setting and `records` in one transaction.
    async fn save_reencrypted_credentials(
        &self,
        (setting_name, setting_value): (&str, &str),
        records: &[CredentialRecord],
    ) -> Result<()> {
        let mut transaction = self.begin_access_transaction().await?;
        let update = sqlx::query("UPDATE settings SET value = $2 WHERE name = $1");
        update.bind(setting_name).bind(setting_value).execute(&mut *transaction).await?;
        for CredentialRecord { user, server, encrypted, .. } in records {
            let update = sqlx::query(
                "UPDATE credentials SET encrypted = $1 WHERE user_id = $2 AND server = $3",
            );
            update
                .bind(encrypted)
                .bind(user.as_str())
                .bind(server)
                .execute(&mut *transaction)
                .await?;
        }
        Ok(transaction.commit().await?)
    }
}

impl CredentialQueries for Store {}
