//! The gateway processes (nodes) that share this store, and their heartbeats.

use std::time::Duration;

use gateway_base::time::get_unix_time_ms;
use tokio::{sync::watch, time::timeout};

use crate::{Result, Store};

pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);
/// A node without a heartbeat for this long is considered dead.
pub const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEARTBEAT_GAP_MS: i64 = 2 * HEARTBEAT_INTERVAL.as_millis() as i64;
const HEARTBEAT_STOP_TIMEOUT: Duration = Duration::from_secs(1);

/// A node whose last heartbeat is before this Unix time in milliseconds is considered dead.
pub fn get_heartbeat_cutoff() -> i64 {
    get_unix_time_ms() - HEARTBEAT_TIMEOUT.as_millis() as i64
}

/// The latest uninterrupted series of this node's heartbeats. Its times are from the wall clock,
/// which keeps running while the machine is suspended.
#[derive(Clone, Copy, Debug)]
pub struct HeartbeatSeries {
    first_at: i64,
    last_at: i64,
}

impl HeartbeatSeries {
    fn new(now: i64) -> Self {
        Self { first_at: now, last_at: now }
    }

    fn extend_to(&mut self, now: i64) {
        if now - self.last_at > MAX_HEARTBEAT_GAP_MS {
            self.first_at = now;
        }
        self.last_at = now;
    }

    /// Whether this node may consider other nodes dead at `now`. An outage that interrupted its
    /// heartbeats may have interrupted theirs too, so they first get time to recover.
    pub fn is_stable_at(&self, now: i64) -> bool {
        now - self.last_at <= MAX_HEARTBEAT_GAP_MS
            && self.last_at - self.first_at >= MAX_HEARTBEAT_GAP_MS
    }
}

impl Store {
    /// Writes the first heartbeat of `process_id`, and then one every [`HEARTBEAT_INTERVAL`] until
    /// [`Self::deregister_node`]. The receiver is notified after each successful write.
    pub async fn register_node(
        &self,
        process_id: &str,
    ) -> Result<watch::Receiver<HeartbeatSeries>> {
        self.record_heartbeat(process_id).await?;
        let (sender, receiver) = watch::channel(HeartbeatSeries::new(get_unix_time_ms()));
        let stop_signal = self.heartbeat_stop_signal.subscribe();
        tokio::spawn(self.clone().run_heartbeat_loop(process_id.into(), sender, stop_signal));
        Ok(receiver)
    }

    async fn run_heartbeat_loop(
        self,
        process_id: String,
        sender: watch::Sender<HeartbeatSeries>,
        mut stop_signal: watch::Receiver<()>,
    ) {
        let mut was_failing = false;
        while timeout(HEARTBEAT_INTERVAL, stop_signal.changed()).await.is_err() {
            let result = self.record_heartbeat(&process_id).await;
            match &result {
                Ok(()) => sender.send_modify(|series| series.extend_to(get_unix_time_ms())),
                Err(error) if !was_failing => tracing::warn!(%error, "the store is not available"),
                Err(_) => {}
            }
            was_failing = result.is_err();
        }
    }

    pub async fn record_heartbeat(&self, process_id: &str) -> Result<()> {
        sqlx::query(
            "INSERT INTO processes VALUES ($1, $2, '')
             ON CONFLICT (id) DO UPDATE SET heartbeat_at = $2",
        )
        .bind(process_id)
        .bind(get_unix_time_ms())
        .execute(&self.priority_writer)
        .await?;
        Ok(())
    }

    /// Never inserts, so a write that is in flight during [`Self::deregister_node`] cannot register
    /// the node again.
    pub async fn update_node_status(&self, process_id: &str, status: &str) -> Result<()> {
        sqlx::query("UPDATE processes SET status = $2 WHERE id = $1")
            .bind(process_id)
            .bind(status)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    pub async fn deregister_node(&self, process_id: &str) -> Result<()> {
        self.heartbeat_stop_signal.send_replace(());
        // A heartbeat that is still in flight would insert the row again.
        let _ = timeout(HEARTBEAT_STOP_TIMEOUT, self.heartbeat_stop_signal.closed()).await;
        sqlx::query("DELETE FROM processes WHERE id = $1")
            .bind(process_id)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// Deletes the nodes whose last heartbeat is before `cutoff`, and returns those heartbeats'
    /// times.
    pub async fn delete_stale_nodes(&self, cutoff: i64) -> Result<Vec<i64>> {
        let delete = sqlx::query_scalar(
            "DELETE FROM processes WHERE heartbeat_at < $1 RETURNING heartbeat_at",
        );
        Ok(delete.bind(cutoff).fetch_all(&self.writer).await?)
    }

    pub async fn list_node_statuses(&self) -> Result<Vec<String>> {
        let query = sqlx::query_scalar(
            "SELECT status FROM processes WHERE heartbeat_at >= $1 AND status <> '' ORDER BY id",
        );
        Ok(query.bind(get_heartbeat_cutoff()).fetch_all(&self.readers).await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn series_is_unstable_during_and_shortly_after_gap() {
        let mut series = HeartbeatSeries::new(0);
        for (now, expected) in
            [(2_000, false), (4_000, true), (20_000, false), (22_000, false), (24_000, true)]
        {
            series.extend_to(now);
            assert_eq!(series.is_stable_at(now), expected, "{now}");
        }
        assert!(!series.is_stable_at(30_000));
    }
}
