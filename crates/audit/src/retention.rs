//! Enforces the audit log's age and size limits, and records the resulting gaps.

use std::time::Duration;

use gateway_base::time::{format_rfc3339, get_unix_time_ms};
use gateway_store::StoreError;
use tokio::time::Instant;

use crate::{AuditLog, AuditPartition, AuditQueries, create_gap_entry};

const CLEANUP_INTERVAL: Duration = Duration::from_mins(10);
/// Allows a node to reconnect after a store outage.
const STALE_NODE_TIMEOUT_MS: i64 = 60_000;
/// No partition exceeds `max_bytes / QUOTA_DIVISOR`, and that much is reserved for the operator
/// partition.
const QUOTA_DIVISOR: i64 = 4;

#[derive(Default)]
pub(super) struct RetentionSchedule {
    last_run_at: Option<Instant>,
    bytes_since_last_run: u64,
}

impl RetentionSchedule {
    pub async fn run_cleanup_if_due(
        &mut self,
        audit: &AuditLog,
        written_bytes: usize,
    ) -> Result<(), StoreError> {
        self.bytes_since_last_run += written_bytes as u64;
        let is_due = self.bytes_since_last_run > audit.settings.load().max_bytes / 20;
        if is_due
            || self.last_run_at.is_none_or(|last_run_at| last_run_at.elapsed() > CLEANUP_INTERVAL)
        {
            audit.enforce_retention().await?;
            *self = Self { last_run_at: Some(Instant::now()), bytes_since_last_run: 0 };
        }
        Ok(())
    }
}

impl AuditLog {
    async fn enforce_retention(&self) -> Result<(), StoreError> {
        let settings = **self.settings.load();
        for heartbeat_at in
            self.store.delete_stale_nodes(get_unix_time_ms() - STALE_NODE_TIMEOUT_MS).await?
        {
            let detail = format!(
                "a gateway died at about {}, so the entries of its last second may be missing",
                format_rfc3339(heartbeat_at)
            );
            self.record_entry(AuditPartition::System, &create_gap_entry("", detail));
        }
        self.store
            .delete_expired_audit_batches(get_unix_time_ms() - settings.max_age_ms.as_i64())
            .await?;

        let sizes = self.store.get_audit_partition_sizes().await?;
        let max_partition_bytes = settings.max_bytes as i64 / QUOTA_DIVISOR;
        let is_operator = |partition: &str| partition == AuditPartition::Operator.as_str();
        let other_sizes =
            sizes.iter().filter(|(partition, _)| !is_operator(partition)).map(|(_, bytes)| *bytes);
        let shared_quota = compute_partition_quota(
            other_sizes.collect(),
            max_partition_bytes * (QUOTA_DIVISOR - 1),
        )
        .min(max_partition_bytes);
        for (partition, bytes) in &sizes {
            let quota = if is_operator(partition) { max_partition_bytes } else { shared_quota };
            if *bytes > quota {
                let removed = self.store.trim_audit_partition(partition, quota * 9 / 10).await?;
                let count: i64 = removed.iter().map(|(count, _)| count).sum();
                let until = format_rfc3339(
                    removed.iter().map(|(_, last_at)| *last_at).max().unwrap_or_default(),
                );
                let detail = format!(
                    "{count} entries up to {until} were removed, to stay within `audit.max_bytes`"
                );
                self.append_entry(partition, &create_gap_entry(partition, detail));
            }
        }
        Ok(())
    }
}

/// The largest per-partition limit under which `sizes` sum to at most `available_bytes`.
fn compute_partition_quota(mut sizes: Vec<i64>, mut available_bytes: i64) -> i64 {
    sizes.sort_unstable();
    for (index, size) in sizes.iter().enumerate() {
        let equal_quota = available_bytes / (sizes.len() - index) as i64;
        if *size > equal_quota {
            return equal_quota;
        }
        available_bytes -= size;
    }
    i64::MAX
}

#[cfg(test)]
mod tests {
    #[test]
    fn quota_limits_only_largest_partitions() {
        assert_eq!(super::compute_partition_quota(vec![500, 10, 30, 400], 240), 100);
        assert_eq!(super::compute_partition_quota(vec![10, 30], 40), i64::MAX);
    }
}
