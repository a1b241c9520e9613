//! Stored API keys, OAuth grants and browser sessions. Secrets are stored only as hashes.

use gateway_base::time::get_unix_time_ms;
use gateway_core::UserId;
use gateway_store::{QueryExecutor, Result, Store};
use serde::{Deserialize, Serialize};
use sqlx::{Row, any::AnyRow};

/// Applies separately to grants and to browser sessions. The least recently used are deleted.
const MAX_RETAINED_KEYS_PER_USER: i64 = 200;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum KeyKind {
    Api,
    /// A user's consent to one OAuth client.
    Grant,
    Browser,
}

impl KeyKind {
    pub fn as_str(self) -> &'static str {
        ["api", "grant", "browser"][self as usize]
    }
}

/// The migrations describe the fields.
#[derive(Clone, Debug, PartialEq)]
pub struct KeyRecord {
    pub id: String,
    pub user: UserId,
    pub kind: KeyKind,
    pub name: String,
    pub sha256: String,
    pub parent: String,
    pub audience: String,
    pub generation: i64,
    pub rotated_at: i64,
    pub created_at: i64,
    pub expires_at: Option<i64>,
    pub revoked_at: Option<i64>,
    pub last_used_at: Option<i64>,
    pub credential_cutoff: i64,
}

impl KeyRecord {
    pub fn new(id: String, user: UserId, kind: KeyKind, name: &str) -> Self {
        Self {
            id,
            user,
            kind,
            name: format!("{:.100}", name.replace(char::is_control, " ")),
            sha256: String::new(),
            parent: String::new(),
            audience: String::new(),
            generation: 0,
            rotated_at: 0,
            created_at: get_unix_time_ms(),
            expires_at: None,
            revoked_at: None,
            last_used_at: None,
            credential_cutoff: 0,
        }
    }
}

fn decode_key_row(row: AnyRow) -> Result<KeyRecord> {
    let kind = serde_json::from_value(row.try_get::<String, _>("kind")?.into());
    Ok(KeyRecord {
        id: row.try_get("id")?,
        user: row.try_get::<String, _>("user_id")?.as_str().into(),
        kind: kind.map_err(|error| sqlx::Error::Decode(error.into()))?,
        name: row.try_get("name")?,
        sha256: row.try_get("sha256")?,
        parent: row.try_get("parent")?,
        audience: row.try_get("audience")?,
        generation: row.try_get("generation")?,
        rotated_at: row.try_get("rotated_at")?,
        created_at: row.try_get("created_at")?,
        expires_at: row.try_get("expires_at")?,
        revoked_at: row.try_get("revoked_at")?,
        last_used_at: row.try_get("last_used_at")?,
        credential_cutoff: row.try_get("credential_cutoff")?,
    })
}

pub trait KeyQueries: QueryExecutor {
    /// Oldest first.
    async fn list_keys(&self) -> Result<Vec<KeyRecord>> {
        let rows = sqlx::query("SELECT * FROM keys ORDER BY created_at, id");
        rows.fetch_all(self.readers()).await?.into_iter().map(decode_key_row).collect()
    }

    async fn get_key(&self, id: &str) -> Result<Option<KeyRecord>> {
        let query = sqlx::query("SELECT * FROM keys WHERE id = $1").bind(id);
        query.fetch_optional(self.readers()).await?.map(decode_key_row).transpose()
    }

    /// Returns `false` if the id of `key` already exists.
    async fn add_key(&self, key: &KeyRecord) -> Result<bool> {
        let prune = sqlx::query(
            "DELETE FROM keys WHERE user_id = $1 AND kind = $2 AND kind <> 'api' AND id NOT IN
             (SELECT id FROM keys WHERE user_id = $1 AND kind = $2 AND expires_at > $3 AND revoked_at IS NULL
              ORDER BY COALESCE(last_used_at, created_at) DESC LIMIT $4)",
        );
        let prune = prune.bind(key.user.as_str()).bind(key.kind.as_str()).bind(get_unix_time_ms());
        prune.bind(MAX_RETAINED_KEYS_PER_USER - 1).execute(self.writer()).await?;
        let insert = sqlx::query(
            "INSERT INTO keys (id, user_id, kind, name, sha256, parent, audience, generation, rotated_at, created_at, expires_at, credential_cutoff)
             VALUES ($1, $2, $3, $4, $5, $6, $7, 0, 0, $8, $9, $10) ON CONFLICT DO NOTHING",
        );
        let insert = insert.bind(&key.id).bind(key.user.as_str()).bind(key.kind.as_str());
        let insert = insert.bind(&key.name).bind(&key.sha256).bind(&key.parent).bind(&key.audience);
        let insert = insert.bind(key.created_at).bind(key.expires_at).bind(key.credential_cutoff);
        self.execute_access_change(insert).await
    }

    async fn revoke_key(&self, id: &str) -> Result<()> {
        let update =
            sqlx::query("UPDATE keys SET revoked_at = COALESCE(revoked_at, $1) WHERE id = $2");
        self.execute_access_change(update.bind(get_unix_time_ms()).bind(id)).await.map(drop)
    }

    /// Returns whether `user` has a key `id` whose cutoff was later than `cutoff`.
    async fn lower_credential_cutoff(&self, id: &str, user: &UserId, cutoff: i64) -> Result<bool> {
        let update = sqlx::query(
            "UPDATE keys SET credential_cutoff = $1
             WHERE id = $2 AND user_id = $3 AND credential_cutoff > $1",
        );
        self.execute_access_change(update.bind(cutoff).bind(id).bind(user.as_str())).await
    }

    /// Increments the generation of a grant. Returns `false` if it was not `generation`.
    async fn rotate_grant(&self, id: &str, generation: i64, expires_at: i64) -> Result<bool> {
        let update = sqlx::query(
            "UPDATE keys SET generation = generation + 1, rotated_at = $1, expires_at = $2
             WHERE id = $3 AND generation = $4",
        );
        let update = update.bind(get_unix_time_ms()).bind(expires_at).bind(id).bind(generation);
        Ok(update.execute(self.writer()).await?.rows_affected() > 0)
    }

    async fn record_key_usage(&self, ids: &[String]) -> Result<()> {
        let mut transaction = self.writer().begin().await?;
        for id in ids {
            let update = sqlx::query("UPDATE keys SET last_used_at = $1 WHERE id = $2");
            update.bind(get_unix_time_ms()).bind(id).execute(&mut *transaction).await?;
        }
        Ok(transaction.commit().await?)
    }
}

impl KeyQueries for Store {}
