//! Schema migrations. A released migration never changes: add a new one.

use std::time::Duration;

use sqlx::{AnyConnection, AnyPool, Executor};

use crate::{Result, StoreError, StoreLocation};

const MIGRATIONS: &[&str] =
    &[include_str!("../migrations/1_initial.sql"), include_str!("../migrations/2_data_safety.sql")];

pub const SCHEMA_VERSION: i64 = MIGRATIONS.len() as i64;

pub(super) async fn run_migrations(pool: &AnyPool, location: &StoreLocation) -> Result<()> {
    // Both statements take a lock, so one process migrates while the others wait.
    let begin_statement = match location {
        StoreLocation::Sqlite(_) => "BEGIN IMMEDIATE",
        StoreLocation::Postgres(_) => "BEGIN; SELECT pg_advisory_xact_lock(29097107118588281)",
    };
    let mut transaction = pool.begin_with(begin_statement).await?;
    transaction
        .execute("CREATE TABLE IF NOT EXISTS format_versions (version BIGINT PRIMARY KEY)")
        .await?;
    let query = sqlx::query_scalar("SELECT COALESCE(MAX(version), 0) FROM format_versions");
    let found: i64 = query.fetch_one(&mut *transaction).await?;
    if found > SCHEMA_VERSION {
        return Err(StoreError::UnsupportedSchemaVersion { found, known: SCHEMA_VERSION });
    }
    apply_migrations(&mut transaction, found, SCHEMA_VERSION).await?;
    for version in found + 1..=SCHEMA_VERSION {
        sqlx::query("INSERT INTO format_versions VALUES ($1)")
            .bind(version)
            .execute(&mut *transaction)
            .await?;
    }
    transaction.commit().await?;
    match location {
        StoreLocation::Sqlite(_) => enable_write_ahead_log(pool).await,
        StoreLocation::Postgres(_) => Ok(()),
    }
}

/// Migrates the schema from `source_version` to `target_version`. Version 0 has no tables.
pub(super) async fn apply_migrations(
    connection: &mut AnyConnection,
    source_version: i64,
    target_version: i64,
) -> Result<()> {
    for migration in &MIGRATIONS[source_version as usize..target_version as usize] {
        sqlx::raw_sql(*migration).execute(&mut *connection).await?;
    }
    Ok(())
}

/// Lets reads run concurrently with a write. The pragma ignores SQLite's busy timeout, so it is
/// retried.
async fn enable_write_ahead_log(pool: &AnyPool) -> Result<()> {
    let set_journal_mode = || pool.execute("PRAGMA journal_mode = WAL");
    for _ in 0..100 {
        if set_journal_mode().await.is_ok() {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Ok(set_journal_mode().await.map(drop)?)
}
