//! Collects the tool call statistics that the overview page shows.

use std::{collections::HashMap, sync::Arc, time::Duration};

use gateway_admin::{UsageStats, save_usage_stats};
use gateway_base::{FastHashBuilder, run_blocking, time::get_unix_time_ms};
use gateway_core::{
    Caller, ProtocolVersion,
    audit::{AuditOutcome, CompletedRequest},
    caller::Principal,
};
use gateway_lazy::LazyLayer;
use gateway_store::Store;
use parking_lot::Mutex;

const SAVE_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct UsageCollector {
    unsaved: Mutex<(UsageStats, CallCountsByKey)>,
    /// The latest minute, and this process's saved total for it.
    saved: tokio::sync::Mutex<(i64, UsageStats)>,
}

/// For each key id, its principal and its number of calls under a lazy exposure.
type CallCountsByKey = HashMap<String, (Arc<Principal>, i64), FastHashBuilder>;

impl UsageCollector {
    pub(super) fn record_request(&self, request: &CompletedRequest<'_>) {
        let entry = &request.entry;
        if request.method != "tools/call" {
            return;
        }
        let (stats, call_counts) = &mut *self.unsaved.lock();
        if !matches!(entry.outcome, AuditOutcome::Ok | AuditOutcome::Task | AuditOutcome::Cancelled)
        {
            stats.errors += 1;
        }
        if entry.event == "task.end" {
            return;
        }
        stats.calls += 1;
        if request.upstream_duration.is_some() {
            stats.record_latency(entry.micros as f64);
        }
        if !request.is_lazy {
            return;
        }
        let principal = &request.principal;
        if let Some((_, call_count)) = call_counts.get_mut(&principal.key_id) {
            *call_count += 1;
        } else {
            call_counts.insert(principal.key_id.clone(), (Arc::clone(principal), 1));
        }
        if entry.server.is_empty() && entry.task.is_empty() {
            stats.bytes_saved -= entry.bytes_out as i64;
        }
    }
}

/// Writes the collected statistics to the store.
#[derive(Clone)]
pub struct UsageWriter {
    pub collector: Arc<UsageCollector>,
    pub lazy: Arc<LazyLayer>,
    pub store: Store,
    pub process_id: String,
}

impl UsageWriter {
    pub async fn run_save_loop(self) {
        loop {
            tokio::time::sleep(SAVE_INTERVAL).await;
            self.save_usage().await;
        }
    }

    pub async fn save_usage(&self) {
        let collector = &self.collector;
        let (minute, total) = &mut *collector.saved.lock().await;
        let (mut stats, call_counts) = std::mem::take(&mut *collector.unsaved.lock());
        if stats.calls + stats.errors == 0 {
            return;
        }
        let lazy = self.lazy.clone();
        let estimate_saved_bytes = move |(principal, call_count)| {
            lazy.estimate_saved_bytes(&Caller::new(principal, ProtocolVersion::MODERN)) as i64
                * call_count
        };
        stats.bytes_saved +=
            run_blocking(|| call_counts.into_values().map(estimate_saved_bytes).sum::<i64>()).await;
        if std::mem::replace(minute, get_unix_time_ms() / 60_000) != *minute {
            *total = UsageStats::default();
        }
        total.merge(&stats);
        let _ = save_usage_stats(&self.store, *minute, &self.process_id, total).await;
    }
}
