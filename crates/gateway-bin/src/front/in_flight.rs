//! The running requests of sessions, so that `notifications/cancelled` can find them.

use std::sync::Arc;

use dashmap::DashMap;
use gateway_base::FastHashBuilder;
use gateway_core::RawJson;
use tokio::sync::Notify;

type InFlightRequestKey = (Arc<str>, RawJson);

/// Some clients share a session between conversations and number every request 1, hence the lists.
#[derive(Clone, Default)]
pub struct InFlightRequests(Arc<DashMap<InFlightRequestKey, Vec<Arc<Notify>>, FastHashBuilder>>);

impl InFlightRequests {
    pub fn register_request(&self, session: Arc<str>, id: &RawJson) -> CancellationHandle {
        let (key, cancelled) = ((session, id.clone()), Arc::new(Notify::new()));
        self.0.entry(key.clone()).or_default().push(cancelled.clone());
        CancellationHandle { requests: self.clone(), key, cancel_signal: cancelled }
    }

    /// An id that two requests share cancels neither, since it may be somebody else's write.
    pub fn cancel_request(&self, session: Arc<str>, id: RawJson) {
        if let Some([only]) = self.0.get(&(session, id)).as_deref().map(Vec::as_slice) {
            only.notify_one();
        }
    }
}

pub struct CancellationHandle {
    requests: InFlightRequests,
    key: InFlightRequestKey,
    cancel_signal: Arc<Notify>,
}

impl CancellationHandle {
    pub async fn wait_until_cancelled(&self) {
        self.cancel_signal.notified().await;
    }
}

impl Drop for CancellationHandle {
    fn drop(&mut self) {
        self.requests.0.remove_if_mut(&self.key, |_, requests| {
            requests.retain(|other| !Arc::ptr_eq(other, &self.cancel_signal));
            requests.is_empty()
        });
    }
}
