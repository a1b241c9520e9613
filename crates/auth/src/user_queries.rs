//! Stored users. A user id is immutable, and is never reused.

use gateway_base::{generate_random_hex, time::get_unix_time_ms};
use gateway_core::UserId;
use gateway_protocol::RawJson;
use gateway_store::{QueryExecutor, Result, Store};
use serde::Serialize;
use sqlx::{Row, any::AnyRow};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct UserRecord {
    pub id: UserId,
    pub name: String,
    pub groups: Vec<String>,
    /// The issuer and the `sub` claim, separated by a space.
    pub oidc_subject: Option<String>,
    pub oidc_signed_in_at: Option<i64>,
    pub disabled_at: Option<i64>,
}

fn decode_user_row(row: AnyRow) -> Result<UserRecord> {
    let groups = serde_json::from_str(&row.try_get::<String, _>("group_names")?);
    Ok(UserRecord {
        id: row.try_get::<String, _>("id")?.as_str().into(),
        name: row.try_get("name")?,
        groups: groups.map_err(|error| sqlx::Error::Decode(error.into()))?,
        oidc_subject: row.try_get("oidc_subject")?,
        oidc_signed_in_at: row.try_get("oidc_signed_in_at")?,
        disabled_at: row.try_get("disabled_at")?,
    })
}

pub trait UserQueries: QueryExecutor {
    async fn list_users(&self) -> Result<Vec<UserRecord>> {
        let rows = sqlx::query("SELECT * FROM users ORDER BY created_at, id");
        rows.fetch_all(self.readers()).await?.into_iter().map(decode_user_row).collect()
    }

    /// The comparison is case-insensitive.
    async fn find_user_by_name(&self, name: &str) -> Result<Option<UserRecord>> {
        let query = sqlx::query("SELECT * FROM users WHERE LOWER(name) = LOWER($1)").bind(name);
        query.fetch_optional(self.readers()).await?.map(decode_user_row).transpose()
    }

    async fn find_user_by_subject(&self, subject: &str) -> Result<Option<UserRecord>> {
        let query = sqlx::query("SELECT * FROM users WHERE oidc_subject = $1").bind(subject);
        query.fetch_optional(self.readers()).await?.map(decode_user_row).transpose()
    }

    /// Returns `false` if `name` or `subject` already exists.
    async fn add_user(&self, name: &str, groups: &[String], subject: Option<&str>) -> Result<bool> {
        let insert = sqlx::query(
            "INSERT INTO users (id, name, group_names, created_at, oidc_subject)
             VALUES ($1, $2, $3, $4, NULLIF($5, '')) ON CONFLICT DO NOTHING",
        );
        let insert = insert
            .bind(generate_random_hex::<8>())
            .bind(name)
            .bind(RawJson::from_value(groups).as_text());
        self.execute_access_change(
            insert.bind(get_unix_time_ms()).bind(subject.unwrap_or_default()),
        )
        .await
    }

    async fn set_groups(&self, user: &UserId, groups: &[String]) -> Result<()> {
        let update = sqlx::query("UPDATE users SET group_names = $1 WHERE id = $2");
        self.execute_access_change(
            update.bind(RawJson::from_value(groups).as_text()).bind(user.as_str()),
        )
        .await
        .map(drop)
    }

    async fn record_oidc_sign_in(
        &self,
        user: &UserId,
        groups: &[String],
        signed_in_at: i64,
    ) -> Result<()> {
        let update =
            sqlx::query("UPDATE users SET group_names = $1, oidc_signed_in_at = $2 WHERE id = $3");
        let update = update
            .bind(RawJson::from_value(groups).as_text())
            .bind(signed_in_at)
            .bind(user.as_str());
        self.execute_access_change(update).await.map(drop)
    }

    /// Counts as a sign-in for `oidc.lapse_after_ms`.
    async fn link_subject(&self, user: &UserId, subject: &str) -> Result<()> {
        let update =
            sqlx::query("UPDATE users SET oidc_subject = $1, oidc_signed_in_at = $2 WHERE id = $3");
        self.execute_access_change(
            update.bind(subject).bind(get_unix_time_ms()).bind(user.as_str()),
        )
        .await
        .map(drop)
    }

    async fn set_user_disabled(&self, user: &UserId, is_disabled: bool) -> Result<()> {
        let update = sqlx::query("UPDATE users SET disabled_at = $1 WHERE id = $2");
        self.execute_access_change(
            update.bind(is_disabled.then(get_unix_time_ms)).bind(user.as_str()),
        )
        .await
        .map(drop)
    }
}

impl UserQueries for Store {}
