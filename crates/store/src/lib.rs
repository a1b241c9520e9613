//! Persistent state, on SQLite or PostgreSQL.
//!
//! Each feature defines its own queries in a trait that extends [`QueryExecutor`], in SQL that runs
//! on both engines. Several processes may share a store, so an update that depends on a row's state
//! checks that state in its `WHERE` clause.

mod backup;
mod connect;
mod erasure;
mod executor;
mod migrations;
mod nodes;
mod pool;
mod purge;
mod user_id;

use std::{io, path::PathBuf};

use gateway_base::Secret;
use sqlx::AnyPool;
use tokio::sync::watch;
use url::Url;

pub use crate::{
    backup::{BACKUP_TABLES, BackupRow, StoreExport, StoreImport},
    executor::{BatchDelete, QueryExecutor, Statement},
    migrations::SCHEMA_VERSION,
    nodes::{HEARTBEAT_INTERVAL, HEARTBEAT_TIMEOUT, HeartbeatSeries, get_heartbeat_cutoff},
    pool::{StoreConnection, StorePool, StoreTransaction},
    user_id::UserId,
};

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("{0}")]
    Database(sqlx::Error),
    #[error("{0}")]
    File(io::Error),
    #[error("it has format {found}, from a newer release; this one reads formats up to {known}")]
    UnsupportedSchemaVersion { found: i64, known: i64 },
    #[error("a long transaction, such as a backup, blocks the checkpoint of the write-ahead log")]
    CheckpointBlocked,
    #[error(
        "rebuilding the store's file needs {} MiB of free disk space, and {} MiB are available",
        required_bytes.div_ceil(1 << 20),
        available_bytes >> 20
    )]
    InsufficientSpace { required_bytes: u64, available_bytes: u64 },
}

// Not `#[from]`, which would print each cause twice in an error chain.
impl From<sqlx::Error> for StoreError {
    fn from(error: sqlx::Error) -> Self {
        Self::Database(error)
    }
}

pub type Result<T, E = StoreError> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq)]
pub enum StoreLocation {
    Sqlite(PathBuf),
    Postgres(Secret),
}

impl StoreLocation {
    /// Whether opening it would create an SQLite file.
    pub fn is_missing_file(&self) -> bool {
        matches!(self, Self::Sqlite(file) if !file.exists())
    }
}

/// Omits the password.
impl std::fmt::Display for StoreLocation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Sqlite(path) => path.display().fmt(f),
            Self::Postgres(url) => match Url::parse(url.expose()) {
                Ok(url) => write!(
                    f,
                    "postgres://{}{}",
                    &url[url::Position::BeforeHost..url::Position::AfterPort],
                    url.path()
                ),
                Err(_) => f.write_str("PostgreSQL"),
            },
        }
    }
}

#[derive(Clone)]
pub struct Store {
    readers: StorePool,
    /// SQLite has one writer. Queueing for it here is fairer and faster than its busy-waiting.
    writer: StorePool,
    /// See [`Self::with_priority`].
    priority_readers: StorePool,
    priority_writer: StorePool,
    /// `None` on PostgreSQL.
    sqlite_file: Option<SqliteFile>,
    /// The heartbeat loop holds the only receiver.
    heartbeat_stop_signal: watch::Sender<()>,
}

#[derive(Clone)]
struct SqliteFile {
    path: PathBuf,
    /// Has a short busy timeout, because a checkpoint blocks writers while it waits for readers.
    checkpointer: AnyPool,
}

impl Store {
    /// Creates or migrates the store as needed.
    pub async fn open(location: &StoreLocation) -> Result<Self> {
        sqlx::any::install_default_drivers();
        let store = match location {
            StoreLocation::Sqlite(path) => connect::connect_sqlite(path).await?,
            StoreLocation::Postgres(url) => connect::connect_postgres(url.expose()).await?,
        };
        migrations::run_migrations(&store.writer.unlimited, location).await?;
        Ok(store)
    }

    /// A handle whose short queries do not wait behind those of users. It is for heartbeats and
    /// revocation.
    #[must_use]
    pub fn with_priority(&self) -> Self {
        Self {
            readers: self.priority_readers.clone(),
            writer: self.priority_writer.clone(),
            ..self.clone()
        }
    }

    pub async fn close(&self) {
        if let Some(file) = &self.sqlite_file {
            file.checkpointer.close().await;
        }
        for pool in [&self.readers, &self.priority_readers, &self.writer] {
            pool.unlimited.close().await;
        }
    }

    /// Inserts `value` unless `name` is already set, and returns the stored value.
    pub async fn get_or_insert_setting(&self, name: &str, value: &str) -> Result<String> {
        let insert = sqlx::query("INSERT INTO settings VALUES ($1, $2) ON CONFLICT DO NOTHING");
        insert.bind(name).bind(value).execute(&self.writer).await?;
        Ok(self.get_setting(name).await?.ok_or(sqlx::Error::RowNotFound)?)
    }

    pub async fn get_setting(&self, name: &str) -> Result<Option<String>> {
        let query = sqlx::query_scalar("SELECT value FROM settings WHERE name = $1");
        Ok(query.bind(name).fetch_optional(&self.readers).await?)
    }

    /// The change feed: a counter that increases with every write to data that a running gateway
    /// caches, such as users, keys, credentials and catalogs.
    pub async fn get_access_version(&self) -> Result<i64> {
        let query = sqlx::query_scalar("SELECT version FROM access_version");
        Ok(query.fetch_one(&self.priority_readers).await?)
    }

    pub async fn replace_setting(&self, name: &str, value: &str) -> Result<()> {
        let upsert = sqlx::query(
            "INSERT INTO settings VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET value = $2",
        );
        upsert.bind(name).bind(value).execute(&self.writer).await?;
        Ok(())
    }
}
