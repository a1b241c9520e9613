//! Throttling of failed sign-ins by client address.

use std::{
    net::{IpAddr, Ipv6Addr},
    time::Duration,
};

use moka::{policy::EvictionPolicy, sync::Cache};
use tokio::time::Instant;

const THROTTLE_WINDOW: Duration = Duration::from_mins(1);
const MAX_ADDRESSES: u64 = 100_000;

pub struct SignInThrottle(Cache<IpAddr, FailureWindow>);

#[derive(Clone, Copy)]
struct FailureWindow {
    started_at: Instant,
    failure_count: u32,
}

/// IPv6 addresses are grouped by /64, which is the allocation of one subscriber.
fn get_network_prefix(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        IpAddr::V4(_) => address,
    }
}

impl SignInThrottle {
    pub fn new() -> Self {
        // The default policy may reject a new entry when the cache is full.
        let builder = Cache::builder().eviction_policy(EvictionPolicy::lru());
        Self(builder.max_capacity(MAX_ADDRESSES).build())
    }

    pub fn record_failure(&self, address: IpAddr) {
        self.0.entry(get_network_prefix(address)).and_upsert_with(|entry| {
            match entry.map(|entry| entry.into_value()) {
                Some(window) if window.started_at.elapsed() < THROTTLE_WINDOW => FailureWindow {
                    failure_count: window.failure_count.saturating_add(1),
                    ..window
                },
                _ => FailureWindow { started_at: Instant::now(), failure_count: 1 },
            }
        });
    }

    /// The remainder of the window, if `address` has reached `max_failures` in it.
    pub fn get_retry_delay(&self, address: IpAddr, max_failures: u32) -> Option<Duration> {
        let window = self.0.get(&get_network_prefix(address))?;
        let remaining = THROTTLE_WINDOW.checked_sub(window.started_at.elapsed())?;
        (window.failure_count >= max_failures).then_some(remaining)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_address(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn throttle_applies_per_ipv6_prefix_and_expires_after_60s() {
        let throttle = SignInThrottle::new();
        throttle.record_failure(parse_address("2001:db8::1"));
        throttle.record_failure(parse_address("2001:db8::2"));
        let get_delay = |address| throttle.get_retry_delay(parse_address(address), 2);
        tokio::time::advance(Duration::from_secs(20)).await;
        assert_eq!(get_delay("2001:db8::3"), Some(Duration::from_secs(40)));
        assert_eq!(get_delay("2001:db8:1::1"), None);
        tokio::time::advance(Duration::from_secs(41)).await;
        assert_eq!(get_delay("2001:db8::3"), None);
    }
}
