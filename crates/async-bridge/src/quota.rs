//! Per-user and global limits on the count and size of stored tasks.
//!
//! Limits are checked at promotion, where a rejected call just stays synchronous. An admitted task
//! can always store its result.

use std::collections::HashMap;

use gateway_core::UserId;
use parking_lot::Mutex;

use crate::{AsyncSettings, TaskOutcome, TaskUsage};

#[derive(Default)]
pub(crate) struct TaskQuota {
    /// The store's last count, plus what this process has added since.
    stored_usage: Mutex<HashMap<UserId, TaskUsage>>,
}

impl TaskQuota {
    /// Counts a new task, or returns `false` if a limit is reached.
    pub fn try_admit_task(&self, user: &UserId, limits: &AsyncSettings) -> bool {
        let mut usage = self.stored_usage.lock();
        let total_tasks = usage.values().map(|usage| usage.task_count).sum();
        // Tasks that were admitted together can take their user past the limit. That excess must not
        // use up the other users' part of the total.
        let max_user_bytes = i64::try_from(limits.max_result_bytes_per_user).unwrap_or(i64::MAX);
        let total_bytes = usage.values().map(|usage| usage.bytes.min(max_user_bytes)).sum();
        let user_usage = usage.entry(user.clone()).or_default();
        let checks = [
            ("max_tasks", total_tasks, limits.max_tasks),
            ("max_result_bytes", total_bytes, limits.max_result_bytes),
            ("max_tasks_per_user", user_usage.task_count, limits.max_tasks_per_user),
            ("max_result_bytes_per_user", user_usage.bytes, limits.max_result_bytes_per_user),
        ];
        if let Some((limit, ..)) =
            checks.into_iter().find(|(_, used, limit)| *used as u64 >= *limit)
        {
            tracing::warn!(
                user = user.as_str(),
                limit,
                "a limit of [async] is reached, so a slow call stays synchronous"
            );
            return false;
        }
        user_usage.task_count += 1;
        true
    }

    pub fn record_result_size(&self, user: &UserId, outcome: &TaskOutcome) {
        if let TaskOutcome::Finished(Ok(result)) = outcome {
            self.stored_usage.lock().entry(user.clone()).or_default().bytes +=
                result.size_hint() as i64;
        }
    }

    pub fn replace_usage(&self, stored: Vec<(UserId, TaskUsage)>) {
        *self.stored_usage.lock() = stored.into_iter().collect();
    }
}
