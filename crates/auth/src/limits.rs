//! Per-user rate and concurrency limits.

use std::{
    num::{NonZeroU32, NonZeroUsize},
    sync::Arc,
};

use arc_swap::ArcSwap;
use dashmap::DashMap;
use gateway_base::FastHashBuilder;
use gateway_core::UserId;
use gateway_protocol::call::CallError;
use gateway_scheduler::{Limit, Scheduler, SchedulerLimits, Share};
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter, clock::Clock};
use serde::Deserialize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Agents send requests in bursts, so this many seconds of the rate may be used at once.
const BURST_SECONDS: NonZeroU32 = NonZeroU32::new(5).unwrap();
/// Allows for idle connections, beyond those that the limits on calls and streams permit.
const MAX_IDLE_CONNECTIONS_PER_USER: usize = 1024;

/// The `[limits]` table.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct LimitsConfig {
    /// Requests of each user, in bursts of five times as many.
    pub calls_per_second: NonZeroU32,
    /// Calls of each user at once. Tasks do not count.
    pub concurrent_calls: NonZeroU32,
    /// Streams, subscriptions and waits of each user.
    pub open_streams: NonZeroU32,
    /// Sessions of each user that hold servers.
    pub sessions: NonZeroU32,
    /// The size of one user's large requests in memory, and separately that of their large responses.
    pub bytes_in_flight_per_user: NonZeroUsize,
    /// The same for all users together.
    pub bytes_in_flight: NonZeroUsize,
    /// For each address.
    pub failed_sign_ins_per_minute: NonZeroU32,
}

impl Default for LimitsConfig {
    fn default() -> Self {
        let to_non_zero = |number| NonZeroU32::new(number).expect("defaults are non-zero");
        Self {
            calls_per_second: to_non_zero(200),
            concurrent_calls: to_non_zero(256),
            open_streams: to_non_zero(10_000),
            sessions: to_non_zero(1000),
            bytes_in_flight_per_user: const { NonZeroUsize::new(128 << 20).unwrap() },
            bytes_in_flight: const { NonZeroUsize::new(512 << 20).unwrap() },
            failed_sign_ins_per_minute: to_non_zero(60),
        }
    }
}

pub struct RequestLimiter {
    state: ArcSwap<LimiterState>,
    /// For all users together.
    pub max_connections: usize,
}

struct LimiterState {
    limits: LimitsConfig,
    users: DashMap<UserId, UserLimiter, FastHashBuilder>,
    scheduler: Scheduler,
}

impl LimiterState {
    fn new(limits: LimitsConfig, max_connections: usize) -> Self {
        let busy_connections =
            limits.open_streams.get() as usize + limits.concurrent_calls.get() as usize;
        let scheduler = Scheduler::new(SchedulerLimits {
            bytes_in_flight: Limit {
                per_user: limits.bytes_in_flight_per_user.get(),
                total: limits.bytes_in_flight.get(),
            },
            connections_per_user: (busy_connections + MAX_IDLE_CONNECTIONS_PER_USER)
                .min(max_connections / 2),
        });
        Self { limits, users: DashMap::default(), scheduler }
    }
}

struct UserLimiter {
    rate_limiter: DefaultDirectRateLimiter,
    call_permits: Arc<Semaphore>,
    stream_permits: Arc<Semaphore>,
    share: Share,
}

impl UserLimiter {
    fn new(limits: &LimitsConfig, share: Share) -> Self {
        let burst_size = limits.calls_per_second.saturating_mul(BURST_SECONDS);
        let quota = Quota::per_second(limits.calls_per_second).allow_burst(burst_size);
        Self {
            rate_limiter: RateLimiter::direct(quota),
            call_permits: Arc::new(Semaphore::new(limits.concurrent_calls.get() as usize)),
            stream_permits: Arc::new(Semaphore::new(limits.open_streams.get() as usize)),
            share,
        }
    }
}

impl RequestLimiter {
    pub fn new(limits: LimitsConfig, max_connections: usize) -> Self {
        let state = ArcSwap::from_pointee(LimiterState::new(limits, max_connections));
        Self { state, max_connections }
    }

    /// Resets all counters if `limits` differs from the current value.
    pub fn reconfigure(&self, limits: LimitsConfig) {
        if self.state.load().limits != limits {
            self.state.store(Arc::new(LimiterState::new(limits, self.max_connections)));
        }
    }

    pub fn get_share(&self, user: &UserId) -> Share {
        self.with_user_limiter(user, |limiter, _| limiter.share.clone())
    }

    /// The caller holds the permit until the call completes.
    pub fn acquire_call_permit(&self, user: &UserId) -> Result<OwnedSemaphorePermit, CallError> {
        self.with_user_limiter(user, |limiter, limits| {
            if let Err(rejection) = limiter.rate_limiter.check() {
                let now = limiter.rate_limiter.clock().now();
                let delay_ms = rejection.wait_time_from(now).as_millis() + 1;
                return Err(CallError::NotRun(format!(
                    "over `limits.calls_per_second` ({}). Try again in {delay_ms} ms.",
                    limits.calls_per_second
                )));
            }
            limiter.call_permits.clone().try_acquire_owned().map_err(|_| {
                CallError::NotRun(format!(
                    "over `limits.concurrent_calls` ({}). Try again when a call has completed.",
                    limits.concurrent_calls
                ))
            })
        })
    }

    /// For long-lived idle requests: streams, subscriptions and waits without a timeout.
    pub fn acquire_stream_permit(&self, user: &UserId) -> Result<OwnedSemaphorePermit, CallError> {
        self.with_user_limiter(user, |limiter, limits| {
            limiter.stream_permits.clone().try_acquire_owned().map_err(|_| {
                CallError::NotRun(format!(
                    "over `limits.open_streams` ({}). Try again when a stream has closed.",
                    limits.open_streams
                ))
            })
        })
    }

    fn with_user_limiter<T>(
        &self,
        user: &UserId,
        operation: impl FnOnce(&UserLimiter, &LimitsConfig) -> T,
    ) -> T {
        let state = self.state.load();
        let limiter = state
            .users
            .entry(user.clone())
            .or_insert_with(|| UserLimiter::new(&state.limits, state.scheduler.create_share()));
        operation(&limiter, &state.limits)
    }
}
