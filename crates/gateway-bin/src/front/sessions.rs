//! The owner of the front end's per-session state.
//!
//! Clients rarely close a session, so its state is freed when the last request, stream or
//! subscription that references it ends.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Weak},
    time::Duration,
};

use gateway_core::{
    Caller, EventReceiver, EventSender, InputRequest, RawJson, RawObject,
    weak_session_map::{EntryGuard, WeakSessionMap},
};
use gateway_protocol::{LogLevel, call::InputResponse};
use moka::{policy::EvictionPolicy, sync::Cache};
use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, Notify, watch};
use tokio_util::sync::{CancellationToken, DropGuard};

pub const CLIENT_DISCONNECTED_MESSAGE: &str = "The client has gone.";

/// Counts each retained session and each of its URL elicitations.
/// An evicted session loses its log level and the completion notifications of URL elicitations.
const MAX_RETAINED_ENTRIES: u64 = 100_000;
/// For each session. The oldest is evicted.
const MAX_URL_ELICITATIONS: usize = 64;

pub struct SessionRegistry {
    sessions: WeakSessionMap<Session>,
    /// References the sessions whose state must outlive their requests. Lookups never read it.
    retained_sessions: Cache<Arc<str>, Arc<Session>>,
}

pub struct Session {
    id: Arc<str>,
    state: Mutex<SessionState>,
    _entry_guard: EntryGuard<Self>,
}

#[derive(Default)]
struct SessionState {
    /// Each request's id and cancellation signal. Ids can repeat, because some clients share one
    /// session between conversations.
    in_flight_requests: Vec<(RawJson, Arc<Notify>)>,
    /// Keyed by the id of the request that was sent to the client.
    input_requests: HashMap<String, InputRequest>,
    /// The `elicitationId` of each URL that was sent to the client, oldest first.
    url_elicitations: VecDeque<String>,
    log_level: Option<LogLevel>,
    stream: Weak<SessionStream>,
}

impl SessionRegistry {
    pub fn new() -> Self {
        let retained_sessions = Cache::builder()
            .max_capacity(MAX_RETAINED_ENTRIES)
            .weigher(|_, session: &Arc<Session>| {
                1 + session.state.lock().url_elicitations.len() as u32
            })
            .eviction_policy(EvictionPolicy::lru())
            .build();
        Self { sessions: WeakSessionMap::default(), retained_sessions }
    }

    /// Returns `None` for a caller without a session.
    pub fn get_or_create_session(&self, caller: &Caller) -> Option<Arc<Session>> {
        let id = caller.session.as_ref()?;
        self.sessions.get_or_insert_with(caller, |entry_guard| Session {
            id: id.clone(),
            state: Mutex::default(),
            _entry_guard: entry_guard,
        })
    }

    /// Lets `notifications/cancelled` cancel the request `id`, which requires a session.
    pub fn register_request(&self, caller: &Caller, id: &RawJson) -> Option<CancellationHandle> {
        let session = self.get_or_create_session(caller)?;
        let signal = Arc::new(Notify::new());
        session.state.lock().in_flight_requests.push((id.clone(), signal.clone()));
        Some(CancellationHandle { session, signal })
    }

    /// An `id` that several requests share cancels none, because it may belong to another
    /// conversation's write.
    pub fn cancel_request(&self, caller: &Caller, id: &RawJson) {
        let Some(session) = self.sessions.get(caller) else { return };
        let state = session.state.lock();
        let mut requests =
            state.in_flight_requests.iter().filter(|(request_id, _)| request_id == id);
        if let Some((_, signal)) = requests.next()
            && requests.next().is_none()
        {
            signal.notify_one();
        }
    }

    pub fn deliver_response(&self, caller: &Caller, id: &RawJson, response: InputResponse) {
        if let Some(session) = self.sessions.get(caller)
            && let Some(id) = id.as_str()
            && let Some(request) = session.remove_input_request(&id)
        {
            request.send_response(response);
        }
    }

    pub fn reject_input_requests(&self, caller: &Caller) {
        let Some(session) = self.sessions.get(caller) else { return };
        for request in session.state.lock().input_requests.values() {
            request.reject(CLIENT_DISCONNECTED_MESSAGE);
        }
    }

    pub fn get_log_level(&self, caller: &Caller) -> Option<LogLevel> {
        caller.log_level.or_else(|| self.sessions.get(caller)?.state.lock().log_level)
    }

    pub fn set_log_level(&self, caller: &Caller, level: LogLevel) {
        if let Some(session) = self.get_or_create_session(caller) {
            session.state.lock().log_level = Some(level);
            self.retain_session(&session);
        }
    }

    /// Does nothing unless `params` has an `elicitationId`.
    pub fn record_url_elicitation(&self, session: &Arc<Session>, params: &RawObject) {
        let Some(id) = get_elicitation_id(params) else { return };
        session.insert_url_elicitation(id);
        self.retain_session(session);
    }

    /// Returns whether the caller's session was sent the `elicitationId` in `params`.
    pub fn remove_url_elicitation(&self, caller: &Caller, params: &RawObject) -> bool {
        let Some(id) = get_elicitation_id(params) else { return false };
        let Some(session) = self.sessions.get(caller) else { return false };
        let ids = &mut session.state.lock().url_elicitations;
        let index = ids.iter().position(|other_id| *other_id == id);
        index.and_then(|index| ids.remove(index)).is_some()
    }

    pub fn find_stream(&self, caller: &Caller) -> Option<Arc<SessionStream>> {
        self.sessions.get(caller)?.state.lock().stream.upgrade()
    }

    pub fn get_or_create_stream(&self, caller: &Caller) -> Option<Arc<SessionStream>> {
        let session = self.get_or_create_session(caller)?;
        let mut state = session.state.lock();
        state.stream.upgrade().or_else(|| {
            let stream = Arc::new(SessionStream::new(session.clone()));
            state.stream = Arc::downgrade(&stream);
            Some(stream)
        })
    }

    pub fn end_session(&self, caller: &Caller) {
        if let Some(stream) = self.find_stream(caller) {
            stream.close_token.cancel();
        }
        self.reject_input_requests(caller);
        if let Some(id) = &caller.session {
            self.retained_sessions.invalidate(id);
        }
    }

    /// The session's state must be unlocked, because the cache's weigher reads it.
    fn retain_session(&self, session: &Arc<Session>) {
        self.retained_sessions.insert(session.id.clone(), session.clone());
    }
}

impl Session {
    fn insert_url_elicitation(&self, id: String) {
        let ids = &mut self.state.lock().url_elicitations;
        ids.retain(|other_id| *other_id != id);
        if ids.len() == MAX_URL_ELICITATIONS {
            ids.pop_front();
        }
        ids.push_back(id);
    }

    pub fn insert_input_request(&self, id: String, request: InputRequest) {
        self.state.lock().input_requests.insert(id, request);
    }

    pub fn remove_input_request(&self, id: &str) -> Option<InputRequest> {
        self.state.lock().input_requests.remove(id)
    }
}

/// A legacy session's subscriptions, and the notifications that are queued for its stream.
pub struct SessionStream {
    pub update_sender: EventSender,
    /// If a session has several connections, one of them receives each notification.
    pub updates: AsyncMutex<EventReceiver>,
    /// Each open connection holds a receiver.
    pub connections: watch::Sender<()>,
    /// Keyed by URI. Removing an entry cancels its subscription.
    pub subscriptions: Mutex<HashMap<String, DropGuard>>,
    pub close_token: CancellationToken,
    _session: Arc<Session>,
}

impl SessionStream {
    fn new(session: Arc<Session>) -> Self {
        let (update_sender, updates) = EventReceiver::channel();
        Self {
            update_sender,
            updates: updates.into(),
            connections: watch::Sender::default(),
            subscriptions: Mutex::default(),
            close_token: CancellationToken::new(),
            _session: session,
        }
    }

    /// Returns whether a connection is open, or opens within `timeout`.
    pub async fn wait_until_connected(&self, timeout: Duration) -> bool {
        let connected = async {
            while self.connections.receiver_count() == 0 {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        };
        tokio::time::timeout(timeout, connected).await.is_ok()
    }

    /// Returns when no connection has been open for `timeout`.
    pub async fn wait_until_disconnected(&self, timeout: Duration) {
        while self.wait_until_connected(timeout).await {
            self.connections.closed().await;
        }
    }
}

/// The id comes from a server, so its length is bounded.
fn get_elicitation_id(params: &RawObject) -> Option<String> {
    params.get_str("elicitationId").map(|id| format!("{id:.256}"))
}

/// Unregisters its request when it is dropped.
pub struct CancellationHandle {
    session: Arc<Session>,
    signal: Arc<Notify>,
}

impl CancellationHandle {
    pub async fn wait_until_cancelled(&self) {
        self.signal.notified().await;
    }
}

impl Drop for CancellationHandle {
    fn drop(&mut self) {
        let requests = &mut self.session.state.lock().in_flight_requests;
        requests.retain(|(_, signal)| !Arc::ptr_eq(signal, &self.signal));
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use gateway_core::{ProtocolVersion, caller::Principal};

    use super::*;

    fn build_caller() -> Caller {
        let caller = Caller::new(Principal::new_local_admin(), ProtocolVersion::LATEST_LEGACY);
        Caller { session: Some("session".into()), ..caller }
    }

    #[test]
    fn state_is_freed_with_last_reference_unless_log_level_is_set() {
        let registry = SessionRegistry::new();
        let caller = build_caller();
        let request = registry.register_request(&caller, &RawJson::from("1"));
        let stream = registry.get_or_create_stream(&caller);
        drop(request);
        assert!(registry.find_stream(&caller).is_some());
        drop(stream);
        assert!(registry.sessions.is_empty());

        registry.set_log_level(&caller, LogLevel::Error);
        assert_eq!(registry.get_log_level(&caller), Some(LogLevel::Error));
    }

    #[test]
    fn url_elicitations_count_against_retention_limit() {
        let registry = SessionRegistry::new();
        let session = registry.get_or_create_session(&build_caller()).unwrap();
        for index in 0..2 * MAX_URL_ELICITATIONS {
            let params = RawObject::new().with_member("elicitationId", index.to_string());
            registry.record_url_elicitation(&session, &params);
        }
        registry.retained_sessions.run_pending_tasks();
        assert_eq!(registry.retained_sessions.weighted_size(), 1 + MAX_URL_ELICITATIONS as u64);
    }

    #[test]
    fn duplicate_request_id_cancels_nothing() {
        let registry = SessionRegistry::new();
        let caller = build_caller();
        let id = RawJson::from("1");
        let first_request = registry.register_request(&caller, &id).unwrap();
        let second_request = registry.register_request(&caller, &id);
        registry.cancel_request(&caller, &id);
        assert!(first_request.wait_until_cancelled().now_or_never().is_none());
        drop(second_request);
        registry.cancel_request(&caller, &id);
        assert!(first_request.wait_until_cancelled().now_or_never().is_some());
    }
}
