//! Promotes a slow call to a stored task, and lets clients read, await and cancel tasks. It is
//! independent of transports and activation.

mod client_timeout;
mod maintenance;
mod native;
mod promotion;
mod queries;
mod quota;
#[cfg(test)]
mod race_tests;
mod resource;
mod resource_provider;
mod running;
mod stored_results;
mod task;
mod task_access;
mod tools;
mod watcher;

use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwap;
use dashmap::DashMap;
use gateway_base::time::Millis;
use gateway_core::{StoredTaskResults, UserId};
use gateway_store::{Store, StoreError};
use serde::Deserialize;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{client_timeout::ClientTimeoutEstimator, quota::TaskQuota, running::RunningTask};
pub use crate::{
    native::{build_extension_required_error, is_task_requested},
    promotion::apply_timeout,
    queries::TaskQueries,
    task::{TaskOutcome, TaskRecord, TaskStatus, TaskUsage},
    watcher::TaskWatcher,
};

/// The `[async]` table.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct AsyncSettings {
    /// When a running call becomes a task.
    pub promote_after_ms: Millis,
    /// When a task is cancelled.
    pub task_timeout_ms: Millis,
    /// How long a task's result can be read.
    pub result_ttl_ms: Millis,
    /// How long `async_get_task_result` waits.
    pub wait_ms: Millis,
    /// Stored tasks, running or ended.
    pub max_tasks: u64,
    /// Stored tasks of each user.
    pub max_tasks_per_user: u64,
    /// The size of all stored results.
    pub max_result_bytes: u64,
    /// The size of each user's stored results.
    pub max_result_bytes_per_user: u64,
}

impl Default for AsyncSettings {
    fn default() -> Self {
        Self {
            // Ordinary calls and cold starts take up to 3 s, and the shortest known client timeout
            // is 5 s.
            promote_after_ms: Millis(4_000),
            task_timeout_ms: Millis(3_600_000),
            result_ttl_ms: Millis(24 * 3_600_000),
            // Most clients time out at 60 s.
            wait_ms: Millis(45_000),
            max_tasks: 200_000,
            max_tasks_per_user: 20_000,
            max_result_bytes: 8 << 30,
            max_result_bytes_per_user: 1 << 30,
        }
    }
}

pub struct AsyncBridge {
    settings: ArcSwap<AsyncSettings>,
    store: Store,
    /// Stored with each task, so that other processes can detect orphaned tasks.
    process_id: String,
    /// The tasks of this process whose outcome is not stored yet.
    running_tasks: DashMap<String, Arc<RunningTask>>,
    stored_results: OnceLock<Arc<dyn StoredTaskResults>>,
    quota: TaskQuota,
    timeout_estimator: ClientTimeoutEstimator,
    runners: TaskTracker,
    shutdown: CancellationToken,
}

impl AsyncBridge {
    pub fn new(settings: AsyncSettings, store: Store, process_id: String) -> Arc<Self> {
        Arc::new(Self {
            settings: ArcSwap::from_pointee(settings),
            store,
            process_id,
            running_tasks: DashMap::new(),
            stored_results: OnceLock::new(),
            quota: TaskQuota::default(),
            timeout_estimator: ClientTimeoutEstimator::default(),
            runners: TaskTracker::new(),
            shutdown: CancellationToken::new(),
        })
    }

    pub fn reconfigure(&self, settings: AsyncSettings) {
        self.settings.store(Arc::new(settings));
    }

    pub fn count_running_tasks(&self) -> usize {
        self.running_tasks.len()
    }

    /// Cancels the task on whichever process runs it, and returns whether it was still running.
    pub async fn cancel_task_by_id(&self, user: &UserId, id: &str) -> Result<bool, StoreError> {
        Ok(self
            .cancel_task_if_active(user, id)
            .await?
            .is_some_and(|snapshot| snapshot.outcome.is_none()))
    }

    /// Cancels the tasks of `user` that run in this process.
    pub fn cancel_user_tasks(&self, user: &UserId) {
        for running in self.running_tasks.iter().filter(|running| running.task.user == *user) {
            running.cancellation_token.cancel();
        }
    }

    /// Returns when no task is running.
    pub async fn drain_tasks(&self) {
        self.runners.close();
        self.runners.wait().await;
    }

    /// Ends the tasks that are still running, and stores that their outcome is unknown.
    pub async fn shut_down(&self) {
        self.shutdown.cancel();
        self.drain_tasks().await;
    }
}
