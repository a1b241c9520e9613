//! The status of each running gateway process.
//!
//! It is published through the store, so `gateway status` needs no key or address, and covers every
//! replica.

use std::{collections::HashMap, sync::Arc, time::Duration};

use gateway_async_bridge::AsyncBridge;
use gateway_base::{run_blocking, time::get_unix_time_ms};
use gateway_core::registry::{Registry, ServerStatus};
use gateway_protocol::RawJson;
use gateway_sandbox::measure_process_tree_memory;
use gateway_store::{HEARTBEAT_INTERVAL, HEARTBEAT_TIMEOUT, Store, StoreError};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::{
    settings::{AdminSettings, SharedAdminSettings},
    unmatched_patterns::find_unmatched_patterns,
};

const DEBOUNCE_INTERVAL: Duration = Duration::from_millis(50);
const MEMORY_SAMPLE_INTERVAL_MS: i64 = 10_000;
const NEW_PROCESS_SAMPLE_INTERVAL_MS: i64 = 1_000;
/// Other nodes delete the row of a stalled process, so an unchanged status is rewritten too.
const REPUBLISH_INTERVAL_MS: i64 = HEARTBEAT_TIMEOUT.as_millis() as i64 / 2;

#[derive(Deserialize, Serialize)]
pub struct NodeStatus {
    pub pid: u32,
    pub address: String,
    pub started_at: i64,
    /// Includes its servers.
    pub memory_mib: Option<u64>,
    pub running_tasks: usize,
    #[serde(rename = "refused_edit")]
    pub reload_error: Option<String>,
    #[serde(rename = "idle_patterns")]
    pub unmatched_patterns: Vec<String>,
    pub servers: Vec<ServerStatus>,
}

/// Returns the status of every gateway process that is running on `store`.
pub async fn list_node_statuses(store: &Store) -> Result<Vec<NodeStatus>, StoreError> {
    let statuses = store.list_node_statuses().await?;
    Ok(statuses.iter().filter_map(|status| serde_json::from_str(status).ok()).collect())
}

pub struct NodeStatusPublisher {
    pub store: Store,
    pub node_id: String,
    pub address: String,
    pub registry: Arc<Registry>,
    pub bridge: Arc<AsyncBridge>,
    pub settings: SharedAdminSettings,
    /// Why the latest config reload was rejected.
    pub reload_error: Arc<Mutex<Option<String>>>,
}

impl NodeStatusPublisher {
    pub async fn run_publish_loop(self, shutdown_token: CancellationToken) {
        let mut activity = self.registry.watch_activity();
        let mut snapshots = self.registry.watch_snapshots();
        let started_at = get_unix_time_ms();
        let mut published_status = RawJson::NULL;
        let mut published_at = 0;
        let mut memory = MemoryUsageCache::default();
        let mut checked_settings: Option<Arc<AdminSettings>> = None;
        let mut unmatched_patterns = Vec::new();
        while !shutdown_token.is_cancelled() {
            // The channel also signals a change of a per-user catalog.
            let have_catalogs_changed = snapshots.borrow_and_update().has_changed();
            let settings = self.settings.load_full();
            let are_settings_checked =
                checked_settings.as_ref().is_some_and(|checked| Arc::ptr_eq(checked, &settings));
            // The check reads every catalog, so it runs only after a change.
            if have_catalogs_changed || !are_settings_checked {
                let snapshot = self.registry.get_snapshot();
                unmatched_patterns =
                    find_unmatched_patterns(&settings, &snapshot, &self.store).await;
                checked_settings = Some(settings);
            }
            let mut servers = self.registry.get_status();
            memory.refresh_usage(&servers).await;
            for instance in servers.iter_mut().flat_map(|server| &mut server.instances) {
                instance.memory_mib = instance.pid.and_then(|pid| memory.get_usage_mib(pid));
            }
            let status = RawJson::from_value(&NodeStatus {
                memory_mib: memory.get_usage_mib(std::process::id()),
                pid: std::process::id(),
                address: self.address.clone(),
                started_at,
                running_tasks: self.bridge.count_running_tasks(),
                reload_error: self.reload_error.lock().clone(),
                unmatched_patterns: unmatched_patterns.clone(),
                servers,
            });
            let is_due = status != published_status
                || get_unix_time_ms() - published_at > REPUBLISH_INTERVAL_MS;
            if is_due
                && self.store.update_node_status(&self.node_id, status.as_text()).await.is_ok()
            {
                published_status = status;
                published_at = get_unix_time_ms();
            }
            tokio::select! {
                _ = activity.changed() => {}
                _ = snapshots.changed() => snapshots.mark_changed(),
                () = tokio::time::sleep(HEARTBEAT_INTERVAL / 2) => {}
            }
            tokio::time::sleep(DEBOUNCE_INTERVAL).await;
        }
    }
}

/// The memory of each process with its descendants. A measurement reads every process of the host.
#[derive(Default)]
struct MemoryUsageCache {
    measured_at: i64,
    bytes_by_pid: HashMap<u32, u64>,
}

impl MemoryUsageCache {
    async fn refresh_usage(&mut self, servers: &[ServerStatus]) {
        let instances = servers.iter().flat_map(|server| &server.instances);
        let has_new_process = instances
            .filter_map(|instance| instance.pid)
            .any(|pid| !self.bytes_by_pid.contains_key(&pid));
        let interval_ms = if has_new_process {
            NEW_PROCESS_SAMPLE_INTERVAL_MS
        } else {
            MEMORY_SAMPLE_INTERVAL_MS
        };
        if get_unix_time_ms() - self.measured_at > interval_ms {
            self.measured_at = get_unix_time_ms();
            self.bytes_by_pid = run_blocking(measure_process_tree_memory).await;
        }
    }

    fn get_usage_mib(&self, pid: u32) -> Option<u64> {
        self.bytes_by_pid.get(&pid).map(|bytes| bytes >> 20)
    }
}
