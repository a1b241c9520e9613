//! A value that is loaded on first use and refreshed when it expires.

use std::{sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

/// How long a search waits for a refresh before it uses the stale value.
const REFRESH_WAIT_TIMEOUT: Duration = Duration::from_secs(2);
const REFRESH_RETRY_INTERVAL: Duration = Duration::from_secs(30);

pub struct RefreshingCache<T> {
    ttl: Duration,
    state: Arc<Mutex<RefreshState<T>>>,
}

struct RefreshState<T> {
    value: Option<Arc<T>>,
    last_error: Option<String>,
    refresh_at: Instant,
    pending_load: Option<Shared<BoxFuture<'static, ()>>>,
}

impl<T: Send + Sync + 'static> RefreshingCache<T> {
    pub fn new(window: Duration) -> Self {
        Self {
            ttl: window,
            state: Arc::new(Mutex::new(RefreshState {
                value: None,
                last_error: None,
                refresh_at: Instant::now(),
                pending_load: None,
            })),
        }
    }

    /// The value, and the error if its refresh failed. `load` receives the previous value.
    ///
    /// A load continues when its caller is cancelled, so that a later search can use it.
    pub async fn get_or_load<F>(
        &self,
        load: impl FnOnce(Option<Arc<T>>) -> F,
    ) -> Result<(Arc<T>, Option<String>), String>
    where
        F: Future<Output = Result<T, String>> + Send + 'static,
    {
        let (loading, has_value) = {
            let mut state = self.state.lock();
            if state.pending_load.is_none()
                && (state.value.is_none() || state.refresh_at <= Instant::now())
            {
                let load = load(state.value.clone());
                let shared = self.state.clone();
                let window = self.ttl;
                let task = tokio::spawn(async move {
                    let loaded = load.await;
                    let mut state = shared.lock();
                    state.refresh_at = Instant::now()
                        + if loaded.is_ok() { window } else { window.min(REFRESH_RETRY_INTERVAL) };
                    state.last_error =
                        loaded.map(|value| state.value = Some(Arc::new(value))).err();
                    state.pending_load = None;
                });
                state.pending_load = Some(task.map(drop).boxed().shared());
            }
            (state.pending_load.clone(), state.value.is_some())
        };
        match loading {
            Some(loading) if has_value => drop(timeout(REFRESH_WAIT_TIMEOUT, loading).await),
            Some(loading) => loading.await,
            None => {}
        }
        let state = self.state.lock();
        let value =
            state.value.clone().ok_or_else(|| state.last_error.clone().unwrap_or_default())?;
        Ok((
            value,
            state
                .last_error
                .as_ref()
                .map(|reason| format!("its list is old, since a refresh failed: {reason}")),
        ))
    }

    /// Makes the next use load it again.
    pub fn mark_expired(&self) {
        self.state.lock().refresh_at = Instant::now();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn value_loads_once_per_ttl_and_failed_refresh_returns_stale_value() {
        let hour = Duration::from_hours(1);
        let minute = Duration::from_mins(1);
        let cache = RefreshingCache::new(hour);
        let get = async |loaded: Result<u8, &str>| {
            let (value, stale) =
                cache.get_or_load(|_| std::future::ready(loaded.map_err(String::from))).await?;
            Ok::<_, String>((*value, stale.is_some()))
        };
        assert_eq!(get(Err("down")).await, Err("down".into()));
        for (wait, loaded, expected) in [
            (hour, Ok(1), (1, false)),
            (hour - minute, Ok(2), (1, false)),
            (minute, Err("down"), (1, true)),
            (minute, Ok(3), (3, false)),
        ] {
            tokio::time::advance(wait).await;
            assert_eq!(get(loaded).await, Ok(expected));
        }
    }
}
