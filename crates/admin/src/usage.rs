//! Tool call statistics for each minute and process.
//!
//! They are stored, so that the overview covers all replicas and survives a restart.

use std::collections::BTreeMap;

use gateway_base::time::get_unix_time_ms;
use gateway_protocol::RawJson;
use gateway_store::{QueryExecutor, Store, StoreError};
use serde::{Deserialize, Serialize};

const RETENTION_MINUTES: i64 = 8 * 24 * 60;
/// The ratio between the bounds of a latency bucket.
const BUCKET_GROWTH_FACTOR: f64 = 1.2;

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct UsageStats {
    pub calls: u64,
    pub errors: u64,
    /// The tool definitions that were not sent to models, minus the search responses that were.
    pub bytes_saved: i64,
    /// Call counts by the logarithm of their duration in microseconds.
    latencies: BTreeMap<u8, u64>,
}

impl UsageStats {
    pub fn record_latency(&mut self, microseconds: f64) {
        *self.latencies.entry(microseconds.log(BUCKET_GROWTH_FACTOR) as u8).or_default() += 1;
    }

    pub fn merge(&mut self, other: &Self) {
        self.calls += other.calls;
        self.errors += other.errors;
        self.bytes_saved += other.bytes_saved;
        for (bucket, call_count) in &other.latencies {
            *self.latencies.entry(*bucket).or_default() += call_count;
        }
    }

    /// Accurate to 10%. Returns `None` if no latency was recorded.
    pub fn get_latency_quantile_ms(&self, quantile: f64) -> Option<f64> {
        let mut remaining_count = self.latencies.values().sum::<u64>() as f64 * quantile;
        for (bucket, call_count) in &self.latencies {
            remaining_count -= *call_count as f64;
            if remaining_count <= 0.0 {
                return Some(BUCKET_GROWTH_FACTOR.powf(f64::from(*bucket) + 0.5) / 1000.0);
            }
        }
        None
    }
}

/// Replaces the row of `node_id` for `minute`, which counts from the Unix epoch.
pub async fn save_usage_stats(
    store: &Store,
    minute: i64,
    node_id: &str,
    stats: &UsageStats,
) -> Result<(), StoreError> {
    let json = RawJson::from_value(stats);
    let upsert = sqlx::query(
        "INSERT INTO usage VALUES ($1, $2, $3)
         ON CONFLICT (minute, process_id) DO UPDATE SET stats = $3",
    );
    upsert.bind(minute).bind(node_id).bind(json.as_text()).execute(store.writer()).await?;
    let delete = sqlx::query("DELETE FROM usage WHERE minute < $1");
    delete.bind(minute - RETENTION_MINUTES).execute(store.writer()).await?;
    Ok(())
}

/// Returns `bucket_count` buckets of `bucket_minutes` each. The last one contains the current time.
pub async fn load_time_series(
    store: &Store,
    bucket_count: usize,
    bucket_minutes: i64,
) -> Result<Vec<UsageStats>, StoreError> {
    let current_bucket = get_unix_time_ms() / 60_000 / bucket_minutes;
    let start_minute = (current_bucket + 1 - bucket_count as i64) * bucket_minutes;
    let query = sqlx::query_as("SELECT minute, stats FROM usage WHERE minute >= $1");
    let rows: Vec<(i64, String)> = query.bind(start_minute).fetch_all(store.readers()).await?;
    let mut series = vec![UsageStats::default(); bucket_count];
    for (minute, json) in rows {
        if let Some(bucket) = series.get_mut(((minute - start_minute) / bucket_minutes) as usize)
            && let Ok(stats) = serde_json::from_str(&json)
        {
            bucket.merge(&stats);
        }
    }
    Ok(series)
}
