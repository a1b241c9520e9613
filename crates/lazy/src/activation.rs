//! The leases of each legacy session, and their expiry.
//!
//! A gateway cannot observe a model's turns. A turn ends on the client's notification, after
//! `turn_idle_ms` without a call, or with the session. Clients rarely close a session, so it has an
//! idle timeout too.

use std::{collections::BTreeMap, sync::Arc};

use dashmap::DashMap;
use gateway_core::{
    Caller, UserId,
    registry::ActivationLease,
    server::ServerConfig,
    weak_session_map::{EntryGuard, WeakSessionMap},
};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep_until},
};

use crate::context::LazyContext;

/// A session is retained only while it has a lease, a running call or a list watcher.
pub struct ActivationSessions {
    context: Arc<LazyContext>,
    sessions: WeakSessionMap<ActivationSession>,
    /// The number of each user's sessions that have a lease.
    active_session_counts: DashMap<UserId, usize>,
}

pub(crate) struct ActivationSession {
    _entry_guard: EntryGuard<Self>,
    state: Mutex<ActivationState>,
    /// Signals that the session's tool list may have changed.
    pub tools_changed: watch::Sender<()>,
    timer_wakeup: Notify,
}

struct ActivationState {
    activated_servers: BTreeMap<String, ActivatedServer>,
    active_call_count: usize,
    last_call_at: Instant,
    has_timer: bool,
}

struct ActivatedServer {
    _lease: ActivationLease,
    /// The server was activated, and not only called.
    is_listed: bool,
    is_session_scoped: bool,
}

impl ActivationSessions {
    pub(crate) fn new(context: Arc<LazyContext>) -> Self {
        Self { context, sessions: WeakSessionMap::default(), active_session_counts: DashMap::new() }
    }

    /// The caller's turn does not time out until the returned guard is dropped.
    pub fn track_call(&self, caller: &Caller) -> Option<impl Send + use<>> {
        self.find_session(caller).map(ActivationSession::track_call)
    }

    pub fn end_turn(&self, caller: &Caller) {
        if let Some(session) = self.find_session(caller) {
            session.release_leases(|_, is_session_scoped| !is_session_scoped);
        }
    }

    pub fn end_session(&self, caller: &Caller) {
        if let Some(session) = self.find_session(caller) {
            session.release_leases(|_, _| true);
        }
        self.context.registry.end_session(caller);
    }

    pub(crate) fn find_session(&self, caller: &Caller) -> Option<Arc<ActivationSession>> {
        self.sessions.get(caller)
    }

    pub(crate) fn get_or_create_session(&self, caller: &Caller) -> Option<Arc<ActivationSession>> {
        self.sessions.get_or_insert_with(caller, |entry_guard| ActivationSession {
            _entry_guard: entry_guard,
            state: Mutex::new(ActivationState {
                activated_servers: BTreeMap::new(),
                active_call_count: 0,
                last_call_at: Instant::now(),
                has_timer: false,
            }),
            tools_changed: watch::Sender::default(),
            timer_wakeup: Notify::new(),
        })
    }

    #[cfg(test)]
    pub(crate) fn is_empty(&self) -> bool {
        self.sessions.is_empty() && self.active_session_counts.iter().all(|count| *count == 0)
    }

    /// For a call to `server`: acquires a session-scoped lease, or moves an existing lease to the
    /// server's config after a reload.
    pub(crate) fn renew_lease(self: &Arc<Self>, caller: &Caller, server: &ServerConfig) {
        let session = if server.release_on_turn_end {
            self.find_session(caller).filter(|session| session.has_lease(&server.name))
        } else {
            self.get_or_create_session(caller)
        };
        if let Some(session) = session {
            // The call acquires a separate lease, and reports any error from that.
            let _ = self.acquire_lease(&session, caller, server);
        }
    }

    /// Gives `session` a lease on `server`, without starting it. `Err` holds a message.
    pub(crate) fn acquire_lease(
        self: &Arc<Self>,
        session: &Arc<ActivationSession>,
        caller: &Caller,
        server: &ServerConfig,
    ) -> Result<ActivationLease, String> {
        let lease = self.context.registry.acquire_activation_lease(caller, &server.name);
        let lease = lease.map_err(|error| error.to_string())?;
        let mut state = session.state.lock();
        if !state.has_timer {
            let user_id = caller.get_user_id();
            let mut session_count = self.active_session_counts.entry(user_id.clone()).or_default();
            let limit = self.context.settings.load().max_sessions_per_user;
            if *session_count >= limit {
                return Err(format!(
                    "over `limits.sessions` ({limit}), the number of sessions with active \
                     servers. Try again when a turn has ended."
                ));
            }
            *session_count += 1;
            state.has_timer = true;
            tokio::spawn(self.clone().run_lease_expiry_loop(session.clone(), user_id.clone()));
        }
        let server_state = ActivatedServer {
            _lease: lease.clone(),
            is_listed: state.is_server_listed(&server.name),
            is_session_scoped: !server.release_on_turn_end,
        };
        state.activated_servers.insert(server.name.clone(), server_state);
        state.last_call_at = Instant::now();
        session.timer_wakeup.notify_one();
        Ok(lease)
    }

    /// Runs until `session` has no lease.
    async fn run_lease_expiry_loop(
        self: Arc<Self>,
        session: Arc<ActivationSession>,
        user_id: UserId,
    ) {
        loop {
            let deadline = {
                let mut state = session.state.lock();
                let settings = self.context.settings.load();
                let turn_deadline = state.last_call_at + settings.turn_idle_timeout.get();
                let session_deadline = state.last_call_at + settings.session_idle_timeout.get();
                let get_deadline = |is_session_scoped| {
                    if is_session_scoped { session_deadline } else { turn_deadline }
                };
                let servers = state.activated_servers.values();
                match servers.map(|server| get_deadline(server.is_session_scoped)).min() {
                    None => {
                        state.has_timer = false;
                        self.active_session_counts.alter(&user_id, |_, count| count - 1);
                        return;
                    }
                    Some(_) if state.active_call_count > 0 => None,
                    Some(deadline) if deadline > Instant::now() => Some(deadline),
                    Some(_) => {
                        session.release_leases_locked(&mut state, |_, is_session_scoped| {
                            get_deadline(is_session_scoped) <= Instant::now()
                        });
                        continue;
                    }
                }
            };
            tokio::select! {
                () = session.timer_wakeup.notified() => {}
                () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {}
            }
        }
    }
}

/// Suspends the session's idle timeouts until it is dropped.
pub(crate) struct ActiveCallGuard(Arc<ActivationSession>);

impl Drop for ActiveCallGuard {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.active_call_count -= 1;
        state.last_call_at = Instant::now();
        self.0.timer_wakeup.notify_one();
    }
}

impl ActivationState {
    fn is_server_listed(&self, server_name: &str) -> bool {
        self.activated_servers.get(server_name).is_some_and(|server| server.is_listed)
    }
}

impl ActivationSession {
    pub fn track_call(self: Arc<Self>) -> ActiveCallGuard {
        self.state.lock().active_call_count += 1;
        ActiveCallGuard(self)
    }

    pub fn is_server_listed(&self, server_name: &str) -> bool {
        self.state.lock().is_server_listed(server_name)
    }

    fn has_lease(&self, server_name: &str) -> bool {
        self.state.lock().activated_servers.contains_key(server_name)
    }

    /// Releases each lease for which `predicate(server_name, is_session_scoped)` is true.
    /// Returns whether the tool list changed.
    pub fn release_leases(&self, predicate: impl Fn(&str, bool) -> bool) -> bool {
        self.release_leases_locked(&mut self.state.lock(), predicate)
    }

    fn release_leases_locked(
        &self,
        state: &mut ActivationState,
        predicate: impl Fn(&str, bool) -> bool,
    ) -> bool {
        let released_servers = state
            .activated_servers
            .extract_if(.., |name, server| predicate(name, server.is_session_scoped));
        let is_list_changed = released_servers.filter(|(_, server)| server.is_listed).count() > 0;
        if is_list_changed {
            self.tools_changed.send_replace(());
        }
        self.timer_wakeup.notify_one();
        is_list_changed
    }

    /// Adds the tools of a leased server to the list. Returns whether the list changed.
    pub fn mark_server_listed(&self, server_name: &str) -> bool {
        match self.state.lock().activated_servers.get_mut(server_name) {
            Some(server) if !server.is_listed => server.is_listed = true,
            _ => return false,
        }
        self.tools_changed.send_replace(());
        true
    }
}
