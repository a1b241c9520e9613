//! The audit log. Entries are buffered in memory, and written by a background task.
//!
//! Each user has a separate buffer and storage quota, so that one user's requests cannot evict
//! another's entries.

mod entry;
mod outcome;
mod queries;
mod retention;

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use dashmap::DashMap;
pub use entry::{AuditActor, AuditEntry};
use gateway_base::{
    FastHashBuilder, generate_random_hex,
    time::{Millis, format_rfc3339, get_unix_time_ms},
};
use gateway_store::{Store, StoreError, UserId};
pub use outcome::{AuditOutcome, RejectionReason};
pub use queries::{AuditBatch, AuditQueries};
use serde::Deserialize;
use tokio::sync::{Mutex, Notify};

const FLUSH_INTERVAL: Duration = Duration::from_secs(1);
const FLUSH_THRESHOLD_BYTES: usize = 256 << 10;
/// The limit of one partition's buffer, which fills during a store outage.
const MAX_BUFFERED_BYTES: usize = 16 << 20;

/// The `[audit]` table.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct AuditSettings {
    /// `false` records only sign-ins and administrative actions.
    pub calls: bool,
    /// Whether each call's arguments are recorded.
    pub arguments: bool,
    /// Whether each call's result is recorded.
    pub results: bool,
    /// How much is kept of each call's arguments, and of its result. At most 1 MiB.
    pub max_payload_bytes: usize,
    /// Older entries are erased. At least a minute.
    pub max_age_ms: Millis,
    /// The size of the whole audit log, at least 64 KiB. An entry takes about 200 bytes.
    pub max_bytes: u64,
}

impl Default for AuditSettings {
    fn default() -> Self {
        Self {
            calls: true,
            arguments: false,
            results: false,
            max_payload_bytes: 4096,
            max_age_ms: Millis(90 * 24 * 3_600_000),
            max_bytes: 1 << 30,
        }
    }
}

/// The storage quota that an entry counts against.
#[derive(Clone, Copy)]
pub enum AuditPartition<'a> {
    User(&'a UserId),
    /// Requests that failed authentication.
    Unauthenticated,
    /// Events that no user initiated.
    System,
    /// Administrative actions.
    Operator,
}

impl<'a> AuditPartition<'a> {
    /// The stored `partition_key`.
    pub fn as_str(self) -> &'a str {
        match self {
            Self::User(user) => user.as_str(),
            Self::Unauthenticated => "(strangers)",
            Self::System => "(system)",
            Self::Operator => "(operator)",
        }
    }
}

pub struct AuditLog {
    pub settings: ArcSwap<AuditSettings>,
    store: Store,
    /// By partition key.
    buffers: DashMap<String, PartitionBuffer, FastHashBuilder>,
    flush_requested: Notify,
    /// Removed from the buffers, but not stored yet.
    pending_batches: Mutex<Vec<AuditBatch>>,
}

#[derive(Default)]
struct PartitionBuffer {
    lines: Vec<u8>,
    entry_count: i64,
    time_range: Option<(i64, i64)>,
    /// The entries that exceeded [`MAX_BUFFERED_BYTES`].
    dropped: Option<DroppedEntries>,
}

struct DroppedEntries {
    count: u64,
    first_at: i64,
}

impl PartitionBuffer {
    fn push(&mut self, entry: &AuditEntry<'_>) {
        serde_json::to_writer(&mut self.lines, entry).expect("an entry is serializable as JSON");
        self.lines.push(b'\n');
        let (first_at, last_at) = self.time_range.unwrap_or((entry.at, entry.at));
        self.time_range = Some((first_at.min(entry.at), last_at.max(entry.at)));
        self.entry_count += 1;
    }

    fn into_batch(mut self, partition: String) -> AuditBatch {
        if let Some(DroppedEntries { count, first_at }) = self.dropped {
            let detail = format!(
                "{count} entries were lost from {} on: the store did not keep up",
                format_rfc3339(first_at)
            );
            self.push(&create_gap_entry(&partition, detail));
        }
        let (first_at, last_at) = self.time_range.unwrap_or_default();
        let entries = String::from_utf8(self.lines).expect("JSON is UTF-8");
        AuditBatch {
            id: generate_random_hex::<8>(),
            partition,
            first_at,
            last_at,
            entry_count: self.entry_count,
            entries,
        }
    }
}

fn create_gap_entry(partition: &str, detail: String) -> AuditEntry<'_> {
    AuditEntry::new("audit.gap", AuditOutcome::Lost).with_target(partition).with_detail(detail)
}

impl AuditLog {
    pub fn new(store: Store, settings: AuditSettings) -> Arc<Self> {
        Arc::new(Self {
            settings: ArcSwap::from_pointee(settings),
            store,
            buffers: DashMap::default(),
            flush_requested: Notify::new(),
            pending_batches: Mutex::default(),
        })
    }

    pub fn record_entry(&self, partition: AuditPartition<'_>, entry: &AuditEntry<'_>) {
        self.append_entry(partition.as_str(), entry);
    }

    fn append_entry(&self, partition: &str, entry: &AuditEntry<'_>) {
        let mut buffer = self
            .buffers
            .get_mut(partition)
            .unwrap_or_else(|| self.buffers.entry(partition.into()).or_default());
        let previous_length = buffer.lines.len();
        if previous_length >= MAX_BUFFERED_BYTES {
            let dropped = buffer
                .dropped
                .get_or_insert_with(|| DroppedEntries { count: 0, first_at: get_unix_time_ms() });
            dropped.count += 1;
            return;
        }
        buffer.push(entry);
        if previous_length < FLUSH_THRESHOLD_BYTES && buffer.lines.len() >= FLUSH_THRESHOLD_BYTES {
            self.flush_requested.notify_one();
        }
    }

    /// Stores all entries recorded so far, and returns their size in bytes. Cancel safe.
    pub async fn flush(&self) -> Result<usize, StoreError> {
        let mut batches = self.pending_batches.lock().await;
        // Failed batches are retried first, so that the buffers stay bounded during a store outage.
        let retried_bytes = self.write_batches(&mut batches).await?;
        self.buffers.retain(|partition, buffer| {
            batches.push(std::mem::take(buffer).into_batch(partition.clone()));
            false
        });
        Ok(retried_bytes + self.write_batches(&mut batches).await?)
    }

    /// Empties `batches` only on success, and returns the number of bytes written.
    async fn write_batches(&self, batches: &mut Vec<AuditBatch>) -> Result<usize, StoreError> {
        if !batches.is_empty() {
            self.store.insert_audit_batches(batches).await?;
        }
        Ok(batches.drain(..).map(|batch| batch.entries.len()).sum())
    }

    pub async fn run_flush_loop(self: Arc<Self>) {
        let mut schedule = retention::RetentionSchedule::default();
        loop {
            let _ = tokio::time::timeout(FLUSH_INTERVAL, self.flush_requested.notified()).await;
            let iteration = async { schedule.run_cleanup_if_due(&self, self.flush().await?).await };
            if let Err(error) = iteration.await {
                tracing::debug!(%error, "could not write the audit log yet");
            }
        }
    }
}
