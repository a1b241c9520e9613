//! Config durations, Unix timestamps and backoff.

use std::{fmt, time::Duration};

use serde::Deserialize;

/// Ten years: unlimited in practice, and safe to add to any instant.
const MAX_DURATION_MS: u64 = 10 * 365 * 24 * 3_600_000;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema, serde::Serialize))]
#[serde(transparent)]
pub struct Millis(pub u64);

impl Millis {
    pub fn get(self) -> Duration {
        Duration::from_millis(self.0.min(MAX_DURATION_MS))
    }

    pub fn as_i64(self) -> i64 {
        self.0.min(MAX_DURATION_MS) as i64
    }
}

impl fmt::Display for Millis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ms", self.0)
    }
}

/// Milliseconds since 1970.
pub fn get_unix_time_ms() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}

pub fn format_rfc3339(ms: i64) -> String {
    jiff::Timestamp::from_millisecond(ms).unwrap_or_default().to_string()
}

/// The delay after `failure_count` consecutive failures: `min_delay`, doubling up to `max_delay`.
pub fn compute_backoff(failure_count: u32, min_delay: Duration, max_delay: Duration) -> Duration {
    min_delay.saturating_mul(1 << failure_count.saturating_sub(1).min(20)).min(max_delay)
}
