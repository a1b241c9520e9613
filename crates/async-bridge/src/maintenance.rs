//! Background maintenance of the `tasks` table: orphan recovery, remote cancellation and expiry.

use std::{sync::Arc, time::Duration};

use gateway_base::time::get_unix_time_ms;
use gateway_store::{HeartbeatSeries, StoreError};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use crate::{AsyncBridge, TaskQueries, running::build_orphaned_outcome};

const MAX_CLOCK_SKEW_MS: i64 = 60_000;
const EXPIRY_INTERVAL: Duration = Duration::from_secs(10);
/// A larger backlog of expired tasks is left to the expiry loop.
const STARTUP_EXPIRY_TIMEOUT: Duration = Duration::from_secs(2);

impl AsyncBridge {
    /// `heartbeats` comes from `Store::register_node`. The tasks of an unregistered process would
    /// be considered orphaned.
    pub async fn start_maintenance(
        self: &Arc<Self>,
        heartbeats: watch::Receiver<HeartbeatSeries>,
    ) -> Result<(), StoreError> {
        // A failure here recurs in the expiry loop, which logs it.
        let _ = timeout(STARTUP_EXPIRY_TIMEOUT, self.store.delete_expired_tasks()).await;
        self.refresh_quota_usage().await?;
        let recovery = self.clone().run_recovery_loop(heartbeats);
        tokio::spawn(self.shutdown.clone().run_until_cancelled_owned(recovery));
        // Deleting large results is slow, and must not delay recovery.
        let expiry = self.clone().run_expiry_loop();
        tokio::spawn(self.shutdown.clone().run_until_cancelled_owned(expiry));
        Ok(())
    }

    async fn run_recovery_loop(self: Arc<Self>, mut heartbeats: watch::Receiver<HeartbeatSeries>) {
        let mut last_success_at = get_unix_time_ms();
        let mut was_failing = false;
        while heartbeats.changed().await.is_ok() {
            let now = get_unix_time_ms();
            let is_stable = heartbeats.borrow().is_stable_at(now);
            let recovery = async {
                if is_stable {
                    self.fail_orphaned_tasks().await?;
                }
                self.stop_cancelled_tasks(last_success_at).await?;
                self.resume_orphaned_tasks().await
            };
            let result = recovery.await;
            match &result {
                Ok(()) => last_success_at = now,
                Err(error) if !was_failing => tracing::warn!(%error, "could not recover tasks"),
                Err(_) => {}
            }
            was_failing = result.is_err();
        }
    }

    async fn fail_orphaned_tasks(&self) -> Result<(), StoreError> {
        let ttl_ms = self.settings.load().result_ttl_ms.as_i64();
        let task_count = self.store.end_orphaned_tasks(&build_orphaned_outcome(), ttl_ms).await?;
        if task_count > 0 {
            tracing::warn!(
                task_count,
                "ended the tasks of a gateway process that stopped responding"
            );
        }
        Ok(())
    }

    /// A cancellation through another process is visible only in the store.
    async fn stop_cancelled_tasks(&self, since: i64) -> Result<(), StoreError> {
        if !self.running_tasks.is_empty() {
            for id in self
                .store
                .list_cancelled_task_ids(&self.process_id, since - MAX_CLOCK_SKEW_MS)
                .await?
            {
                if let Some(running) = self.running_tasks.get(&id) {
                    running.cancellation_token.cancel();
                }
            }
        }
        Ok(())
    }

    /// Restores the rows of tasks that still run here after this process was suspended.
    async fn resume_orphaned_tasks(&self) -> Result<(), StoreError> {
        if self.running_tasks.is_empty() {
            return Ok(());
        }
        let settings = self.settings.load_full();
        let ttl_ms = settings.task_timeout_ms.as_i64() + settings.result_ttl_ms.as_i64();
        for id in self.store.find_resumable_tasks(&self.process_id).await? {
            if self.running_tasks.contains_key(&id) {
                self.store.resume_task(&id, ttl_ms).await?;
            }
        }
        Ok(())
    }

    async fn run_expiry_loop(self: Arc<Self>) {
        let mut was_failing = false;
        loop {
            sleep(EXPIRY_INTERVAL).await;
            let deletion = self.store.delete_expired_tasks().await;
            let result = deletion.and(self.refresh_quota_usage().await);
            if let Err(error) = &result
                && !was_failing
            {
                tracing::warn!(%error, "could not delete expired tasks");
            }
            was_failing = result.is_err();
        }
    }

    async fn refresh_quota_usage(&self) -> Result<(), StoreError> {
        self.quota.replace_usage(self.store.list_task_usage().await?);
        Ok(())
    }
}
