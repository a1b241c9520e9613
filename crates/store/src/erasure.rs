//! Removes deleted data from the store's files, and returns their space to the file system.
//!
//! On SQLite, `secure_delete` zeroes deleted rows, a truncating checkpoint removes their older
//! versions from the write-ahead log, and incremental vacuum shrinks the file. Only a rebuild
//! (`VACUUM`) also removes the stale copies that B-tree rebalancing leaves in pages that are in
//! use.

use std::{io, path::Path, time::Duration};

use gateway_base::{run_blocking, time::compute_backoff};
use sqlx::{AssertSqlSafe, Executor};
use tokio::time::{Instant, sleep};

use crate::{Result, SqliteFile, Store, StoreError, executor::yield_write_lock};

const RECLAIM_INTERVAL: Duration = Duration::from_secs(10);
const MAX_RETRY_INTERVAL: Duration = Duration::from_mins(5);
/// How long an explicit erasure waits for the readers that block a checkpoint.
const ERASE_TIMEOUT: Duration = Duration::from_secs(15);
const CHECKPOINT_RETRY_INTERVAL: Duration = Duration::from_millis(500);
const VACUUM_BATCH_PAGES: u64 = 256;
/// A rebuild blocks all writers. Up to this size it takes much less than `HEARTBEAT_TIMEOUT`.
const MAX_OPTIONAL_REBUILD_BYTES: u64 = 256 << 20;
const AUTO_VACUUM_INCREMENTAL: i64 = 2;

struct FileStats {
    /// `false` for a store that was created without `secure_delete` and has not been rebuilt.
    has_auto_vacuum: bool,
    free_page_count: u64,
    used_bytes: u64,
}

impl Store {
    /// Erases and reclaims what any process has deleted. PostgreSQL leaves this to autovacuum.
    pub async fn run_reclaim_loop(self) {
        let Some(file) = &self.sqlite_file else { return };
        let mut failure_count = 0;
        loop {
            sleep(compute_backoff(failure_count, RECLAIM_INTERVAL, MAX_RETRY_INTERVAL)).await;
            match self.reclaim_space(file).await {
                Ok(()) => failure_count = 0,
                Err(StoreError::CheckpointBlocked) => {}
                Err(error) => {
                    tracing::warn!(%error, "could not erase deleted data from the store's file");
                    failure_count += 1;
                }
            }
        }
    }

    /// Erases what was deleted before this call, as completely as the engine allows.
    pub async fn erase_deleted_data(&self) -> Result<()> {
        let Some(file) = &self.sqlite_file else {
            // Unlike `VACUUM FULL`, this blocks no reader or writer.
            self.writer
.unlimited
                .execute("VACUUM keys, credentials, catalogs, generated_examples, search_feedback, tasks, results, result_chunks")
                .await?;
            return Ok(());
        };
        // A rebuild during a long read would only add a copy of the store to the write-ahead log.
        retry_while_blocked(|| self.truncate_wal(file)).await?;
        let stats = self.read_file_stats().await?;
        if stats.used_bytes <= MAX_OPTIONAL_REBUILD_BYTES {
            self.rebuild_file(file, &stats).await?;
        }
        retry_while_blocked(|| self.reclaim_space(file)).await
    }

    async fn reclaim_space(&self, file: &SqliteFile) -> Result<()> {
        self.truncate_wal(file).await?;
        let stats = self.read_file_stats().await?;
        if !stats.has_auto_vacuum {
            tracing::info!(bytes = stats.used_bytes, "rebuilding the store to erase deleted data");
            self.rebuild_file(file, &stats).await?;
        } else if stats.free_page_count > 0 {
            self.release_free_pages(stats.free_page_count).await?;
        } else {
            return Ok(());
        }
        self.truncate_wal(file).await
    }

    async fn read_file_stats(&self) -> Result<FileStats> {
        let query = sqlx::query_as(
            "SELECT auto_vacuum, freelist_count, (page_count - freelist_count) * page_size
             FROM pragma_auto_vacuum, pragma_freelist_count, pragma_page_count, pragma_page_size",
        );
        let (auto_vacuum, free_page_count, used_bytes): (i64, i64, i64) =
            query.fetch_one(&self.writer.unlimited).await?;
        Ok(FileStats {
            has_auto_vacuum: auto_vacuum == AUTO_VACUUM_INCREMENTAL,
            free_page_count: free_page_count.unsigned_abs(),
            used_bytes: used_bytes.unsigned_abs(),
        })
    }

    async fn release_free_pages(&self, page_count: u64) -> Result<()> {
        for _ in 0..page_count.div_ceil(VACUUM_BATCH_PAGES) {
            let started_at = Instant::now();
            let statement = format!("PRAGMA incremental_vacuum({VACUUM_BATCH_PAGES})");
            sqlx::raw_sql(AssertSqlSafe(statement)).execute(&self.writer.unlimited).await?;
            yield_write_lock(started_at).await;
        }
        Ok(())
    }

    async fn truncate_wal(&self, file: &SqliteFile) -> Result<()> {
        // A passive checkpoint does most of the copying without blocking writers.
        file.checkpointer.execute("PRAGMA wal_checkpoint(PASSIVE)").await?;
        // This process's writers then wait in the pool, and do not compete for SQLite's lock.
        let _writer = self.writer.unlimited.acquire().await?;
        let checkpoint = sqlx::query_scalar("PRAGMA wal_checkpoint(TRUNCATE)");
        let is_busy: i64 = checkpoint.fetch_one(&file.checkpointer).await?;
        if is_busy == 0 { Ok(()) } else { Err(StoreError::CheckpointBlocked) }
    }

    /// Atomic: after a failure or a crash the store is unchanged.
    async fn rebuild_file(&self, file: &SqliteFile, stats: &FileStats) -> Result<()> {
        let directory = file.path.parent().unwrap_or(Path::new(".")).to_owned();
        let quoted_directory = directory.to_string_lossy().replace('\'', "''");
        // One copy goes to a temporary file, and one to the write-ahead log.
        let required_bytes = 2 * stats.used_bytes;
        let available_bytes = run_blocking(move || get_available_bytes(&directory)).await;
        let available_bytes = available_bytes.map_err(StoreError::File)?;
        if available_bytes < required_bytes {
            return Err(StoreError::InsufficientSpace { required_bytes, available_bytes });
        }
        // The default temporary directory is often a small tmpfs.
        let statements = format!(
            "PRAGMA temp_store_directory = '{quoted_directory}'; PRAGMA auto_vacuum = INCREMENTAL; VACUUM"
        );
        sqlx::raw_sql(AssertSqlSafe(statements)).execute(&self.writer.unlimited).await?;
        Ok(())
    }
}

async fn retry_while_blocked<F: Future<Output = Result<()>>>(
    operation: impl Fn() -> F,
) -> Result<()> {
    let deadline = Instant::now() + ERASE_TIMEOUT;
    loop {
        match operation().await {
            Err(StoreError::CheckpointBlocked) if Instant::now() < deadline => {}
            result => return result,
        }
        sleep(CHECKPOINT_RETRY_INTERVAL).await;
    }
}

#[cfg(unix)]
fn get_available_bytes(directory: &Path) -> io::Result<u64> {
    let stats = rustix::fs::statvfs(directory)?;
    Ok(stats.f_bavail.saturating_mul(stats.f_frsize))
}

/// Without `statvfs`, SQLite itself reports a full disk.
#[cfg(not(unix))]
fn get_available_bytes(_directory: &Path) -> io::Result<u64> {
    Ok(u64::MAX)
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;
    use crate::StoreLocation;

    #[tokio::test]
    async fn rebuild_fails_with_insufficient_disk_space() {
        let directory = tempfile::tempdir().unwrap();
        let store =
            Store::open(&StoreLocation::Sqlite(directory.path().join("store.db"))).await.unwrap();
        let stats = FileStats { has_auto_vacuum: false, free_page_count: 0, used_bytes: 1 << 62 };
        let result = store.rebuild_file(store.sqlite_file.as_ref().unwrap(), &stats).await;
        std::assert_matches!(result, Err(StoreError::InsufficientSpace { .. }));
    }
}
