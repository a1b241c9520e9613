//! Estimates each client's request timeout from the waits that it cancelled.

use std::{sync::Arc, time::Duration};

use dashmap::DashMap;
use gateway_core::Caller;
use tokio::time::{Instant, sleep};

/// An earlier cancellation is a user interrupt, not a client timeout.
const MIN_CLIENT_TIMEOUT: Duration = Duration::from_secs(1);
/// A late user interrupt is indistinguishable from a timeout, so estimates expire.
const ESTIMATE_RETENTION: Duration = Duration::from_hours(1);
const TIMEOUT_CHECK_INTERVAL: Duration = Duration::from_millis(500);
const MAX_CLIENTS: usize = 10_000;

/// The key id and the client name. It is not the session, because some clients open one for each
/// call.
type ClientKey = (String, Option<Arc<str>>);

#[derive(Default)]
pub(crate) struct ClientTimeoutEstimator {
    estimates: DashMap<ClientKey, TimeoutEstimate>,
}

struct TimeoutEstimate {
    timeout: Duration,
    recorded_at: Instant,
}

impl ClientTimeoutEstimator {
    /// Dropping the guard without [`WaitGuard::mark_finished`] lowers the client's estimated
    /// timeout.
    pub fn start_wait(&self, caller: &Caller, requested_timeout: Duration) -> WaitGuard<'_> {
        let client_key = (caller.principal.key_id.clone(), caller.client.clone());
        WaitGuard {
            estimator: self,
            client_key,
            requested_timeout,
            started_at: Instant::now(),
            is_finished: false,
        }
    }
}

pub(crate) struct WaitGuard<'a> {
    estimator: &'a ClientTimeoutEstimator,
    client_key: ClientKey,
    requested_timeout: Duration,
    started_at: Instant,
    is_finished: bool,
}

impl WaitGuard<'_> {
    /// The timeout may decrease during the wait, because a client's next request can arrive before
    /// its cancellation of the previous one.
    pub async fn wait_for_timeout(&self) {
        loop {
            let remaining = self.get_effective_timeout().saturating_sub(self.started_at.elapsed());
            // Sleeps even if no time remains, because dropping the first store query would close
            // its connection.
            sleep(remaining.min(TIMEOUT_CHECK_INTERVAL)).await;
            if remaining <= TIMEOUT_CHECK_INTERVAL {
                return;
            }
        }
    }

    fn get_effective_timeout(&self) -> Duration {
        let estimate = self.estimator.estimates.get(&self.client_key);
        estimate
            .filter(|estimate| estimate.recorded_at.elapsed() < ESTIMATE_RETENTION)
            .map_or(self.requested_timeout, |estimate| self.requested_timeout.min(estimate.timeout))
    }

    pub fn mark_finished(mut self) {
        self.is_finished = true;
    }
}

impl Drop for WaitGuard<'_> {
    fn drop(&mut self) {
        let estimates = &self.estimator.estimates;
        let elapsed = self.started_at.elapsed();
        if !self.is_finished && elapsed >= MIN_CLIENT_TIMEOUT {
            if estimates.len() >= MAX_CLIENTS {
                estimates.clear();
            }
            estimates.insert(
                std::mem::take(&mut self.client_key),
                TimeoutEstimate { timeout: elapsed.mul_f32(0.8), recorded_at: Instant::now() },
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use gateway_core::{ProtocolVersion, caller::Principal};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn cancelled_wait_reduces_timeout_for_same_client_only() {
        let estimator = ClientTimeoutEstimator::default();
        let default_timeout = Duration::from_secs(45);
        let caller = |name: &str| Caller {
            client: Some(name.into()),
            ..Caller::new(Principal::new_local_admin(), ProtocolVersion::MODERN)
        };
        let cancelled = estimator.start_wait(&caller("short-timeout"), default_timeout);
        let finished = estimator.start_wait(&caller("long-timeout"), default_timeout);
        tokio::time::advance(Duration::from_secs(5)).await;
        drop(cancelled);
        finished.mark_finished();
        assert_eq!(
            estimator
                .start_wait(&caller("short-timeout"), default_timeout)
                .get_effective_timeout()
                .as_secs(),
            4
        );
        assert_eq!(
            estimator.start_wait(&caller("long-timeout"), default_timeout).get_effective_timeout(),
            default_timeout
        );
        tokio::time::advance(ESTIMATE_RETENTION).await;
        assert_eq!(
            estimator.start_wait(&caller("short-timeout"), default_timeout).get_effective_timeout(),
            default_timeout
        );
    }

    #[tokio::test(start_paused = true)]
    async fn late_cancellation_reduces_timeout_of_active_wait() {
        let estimator = ClientTimeoutEstimator::default();
        let default_timeout = Duration::from_secs(45);
        let caller = Caller::new(Principal::new_local_admin(), ProtocolVersion::MODERN);
        let cancelled = estimator.start_wait(&caller, default_timeout);
        sleep(Duration::from_secs(5)).await;
        let next = estimator.start_wait(&caller, default_timeout);
        let cancellation = async {
            sleep(Duration::from_millis(100)).await;
            drop(cancelled);
        };
        tokio::join!(next.wait_for_timeout(), cancellation);
        assert_eq!(next.started_at.elapsed().as_secs(), 4);
    }
}
