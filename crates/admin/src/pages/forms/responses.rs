//! The responses to recent form submissions. They may contain a key, so they exist only in memory.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use gateway_core::UserId;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::queries::FormSubmission;

pub const MAX_ENTRIES_PER_USER: usize = 16;
const PAGE_TTL: Duration = Duration::from_mins(1);
/// Covers a double click. A later replay could deliver an authorization code that was already
/// redeemed.
const REDIRECT_TTL: Duration = Duration::from_secs(10);

pub type BufferedResponse = http::Response<Bytes>;

/// A response extension which says that the same submission may be processed again.
#[derive(Clone)]
pub struct Repeatable;

pub fn is_repeatable(response: &BufferedResponse) -> bool {
    response.extensions().get::<Repeatable>().is_some()
}

#[derive(Clone, Default)]
pub struct ResponseCache(Arc<Mutex<HashMap<UserId, Vec<ResponseCacheEntry>>>>);

struct ResponseCacheEntry {
    digest: String,
    /// Only the session that submitted the form may read the response.
    session_id: String,
    response: watch::Receiver<Option<BufferedResponse>>,
}

pub enum CacheReservation {
    First(PendingFormResponse),
    Duplicate(ResponseSubscription),
    /// All of the user's entries are pending.
    LimitReached,
}

/// Dropping it removes its entry from the cache.
pub struct PendingFormResponse {
    cache: ResponseCache,
    user: UserId,
    sender: watch::Sender<Option<BufferedResponse>>,
}

pub struct ResponseSubscription(watch::Receiver<Option<BufferedResponse>>);

impl ResponseCache {
    pub(super) fn reserve_entry(
        &self,
        submission: &FormSubmission,
        session_id: &str,
    ) -> CacheReservation {
        let mut entries_by_user = self.0.lock();
        let entries = entries_by_user.entry(submission.user.clone()).or_default();
        let is_duplicate = |entry: &&ResponseCacheEntry| {
            entry.digest == submission.digest && entry.session_id == session_id
        };
        if let Some(entry) = entries.iter().find(is_duplicate) {
            return CacheReservation::Duplicate(ResponseSubscription(entry.response.clone()));
        }
        if entries.len() >= MAX_ENTRIES_PER_USER {
            let is_complete = |entry: &ResponseCacheEntry| entry.response.borrow().is_some();
            let Some(oldest_index) = entries.iter().position(is_complete) else {
                return CacheReservation::LimitReached;
            };
            entries.remove(oldest_index);
        }
        let (sender, response) = watch::channel(None);
        let digest = submission.digest.clone();
        entries.push(ResponseCacheEntry { digest, session_id: session_id.into(), response });
        CacheReservation::First(PendingFormResponse {
            cache: self.clone(),
            user: submission.user.clone(),
            sender,
        })
    }
}

impl PendingFormResponse {
    pub fn subscribe(&self) -> ResponseSubscription {
        ResponseSubscription(self.sender.subscribe())
    }

    /// Sends `response` to all subscribers. An error is not cached, so a retry reaches the store.
    pub fn complete(self, response: BufferedResponse) {
        let status = response.status();
        let is_repeatable = is_repeatable(&response);
        self.sender.send_replace(Some(response));
        if is_repeatable || status.is_client_error() || status.is_server_error() {
            return;
        }
        let ttl = if status.is_redirection() { REDIRECT_TTL } else { PAGE_TTL };
        tokio::spawn(async move {
            // The channel closes early if the entry is evicted.
            let _ = tokio::time::timeout(ttl, self.sender.closed()).await;
            drop(self);
        });
    }
}

impl Drop for PendingFormResponse {
    fn drop(&mut self) {
        let receiver = self.sender.subscribe();
        if let Some(entries) = self.cache.0.lock().get_mut(&self.user) {
            entries.retain(|entry| !entry.response.same_channel(&receiver));
        }
    }
}

impl ResponseSubscription {
    /// Returns `None` if the handler panicked.
    pub async fn wait_for_response(mut self) -> Option<BufferedResponse> {
        self.0.wait_for(Option::is_some).await.ok()?.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reserve_entry(
        cache: &ResponseCache,
        user: &str,
        index: usize,
        session_id: &str,
    ) -> CacheReservation {
        let submission =
            FormSubmission { user: user.into(), digest: index.to_string(), issued_at: 0 };
        cache.reserve_entry(&submission, session_id)
    }

    fn expect_first_reservation(reservation: CacheReservation) -> PendingFormResponse {
        let CacheReservation::First(pending) = reservation else {
            panic!("expected Reservation::First")
        };
        pending
    }

    #[tokio::test(start_paused = true)]
    async fn response_is_replayed_to_same_session_until_ttl_expires() {
        let cache = ResponseCache::default();
        let pending = expect_first_reservation(reserve_entry(&cache, "ada", 0, "session"));
        pending.complete(BufferedResponse::new("key".into()));

        tokio::time::sleep(PAGE_TTL / 2).await;
        expect_first_reservation(reserve_entry(&cache, "ada", 0, "other session"));
        let CacheReservation::Duplicate(subscription) = reserve_entry(&cache, "ada", 0, "session")
        else {
            panic!("expected Reservation::Duplicate")
        };
        assert_eq!(subscription.wait_for_response().await.unwrap().body(), "key");

        tokio::time::sleep(PAGE_TTL).await;
        assert!(cache.0.lock().values().all(Vec::is_empty));
    }

    #[tokio::test(start_paused = true)]
    async fn entry_limit_is_per_user_and_evicts_only_completed_entries() {
        let cache = ResponseCache::default();
        let mut pending: Vec<_> = (0..MAX_ENTRIES_PER_USER)
            .map(|index| expect_first_reservation(reserve_entry(&cache, "ada", index, "")))
            .collect();
        let reserve_extra = |user| reserve_entry(&cache, user, MAX_ENTRIES_PER_USER, "");
        assert!(matches!(reserve_extra("ada"), CacheReservation::LimitReached));
        expect_first_reservation(reserve_extra("bob"));

        pending.pop().unwrap().complete(BufferedResponse::default());
        expect_first_reservation(reserve_extra("ada"));
        assert!(matches!(reserve_entry(&cache, "ada", 0, ""), CacheReservation::Duplicate(_)));
    }
}
