//! Limits on open connections, so that no client can use up the process's descriptors.
//!
//! A connection counts for the user who last sent an MCP request on it. One that counts for nobody
//! is closed, oldest first, when a new connection needs its descriptor.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::Duration,
};

use gateway_auth::HttpError;
use gateway_scheduler::{Permit, Resource, Share};
use http::{StatusCode, header};
use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout},
};
use tokio_util::sync::CancellationToken;

/// A new connection has this long to send its first request before it may be evicted.
const EVICTION_GRACE_PERIOD: Duration = Duration::from_millis(500);
const EVICTION_RETRY_INTERVAL: Duration = Duration::from_millis(50);
const WARNING_INTERVAL: Duration = Duration::from_mins(1);

/// Keyed by connection id, so the oldest is first.
type AnonymousConnections = Mutex<BTreeMap<u64, EvictionHandle>>;

struct EvictionHandle {
    accepted_at: Instant,
    token: CancellationToken,
}

pub struct ConnectionLimiter {
    max_connections: usize,
    slots: Arc<Semaphore>,
    anonymous_connections: Arc<AnonymousConnections>,
    next_id: u64,
    warned_at: Option<Instant>,
}

/// The slot is released when the connection and its requests have dropped this.
pub struct ConnectionState {
    id: u64,
    pub eviction_token: CancellationToken,
    owner: Mutex<Option<(Share, Permit)>>,
    anonymous_connections: Weak<AnonymousConnections>,
    _slot: OwnedSemaphorePermit,
}

impl ConnectionLimiter {
    pub fn new(max_connections: usize) -> Self {
        Self {
            max_connections,
            slots: Arc::new(Semaphore::new(max_connections.min(Semaphore::MAX_PERMITS))),
            anonymous_connections: Arc::default(),
            next_id: 0,
            warned_at: None,
        }
    }

    /// Waits until there is room for the connection that was just accepted.
    pub async fn admit_connection(&mut self) -> Arc<ConnectionState> {
        let slot = loop {
            if self.slots.available_permits() == 0 {
                self.warn_of_limit();
                self.evict_oldest_connection();
            }
            let acquisition = self.slots.clone().acquire_owned();
            if let Ok(slot) = timeout(EVICTION_RETRY_INTERVAL, acquisition).await {
                break slot.expect("the semaphore is never closed");
            }
        };
        self.next_id += 1;
        let eviction_token = CancellationToken::new();
        let handle = EvictionHandle { accepted_at: Instant::now(), token: eviction_token.clone() };
        self.anonymous_connections.lock().insert(self.next_id, handle);
        Arc::new(ConnectionState {
            id: self.next_id,
            eviction_token,
            owner: Mutex::default(),
            anonymous_connections: Arc::downgrade(&self.anonymous_connections),
            _slot: slot,
        })
    }

    fn evict_oldest_connection(&self) {
        if let Some(oldest) = self.anonymous_connections.lock().first_entry()
            && oldest.get().accepted_at.elapsed() >= EVICTION_GRACE_PERIOD
        {
            oldest.remove().token.cancel();
        }
    }

    fn warn_of_limit(&mut self) {
        if self.warned_at.is_none_or(|warned_at| warned_at.elapsed() > WARNING_INTERVAL) {
            self.warned_at = Some(Instant::now());
            tracing::warn!(
                max_connections = self.max_connections,
                "too many connections are open; raise the process's limit on open files (`nofile`)"
            );
        }
    }
}

impl ConnectionState {
    /// Counts the connection for the user of `share`. A proxy may use one for several users in turn.
    pub fn assign_to_user(&self, share: &Share) -> Result<(), HttpError> {
        let mut owner = self.owner.lock();
        if owner.as_ref().is_some_and(|(owner_share, _)| owner_share.is_same(share)) {
            return Ok(());
        }
        let permit = share.try_acquire(Resource::Connections, 1).ok_or_else(|| {
            let message = "The call did not run: this user has too many open connections. Close \
                           idle streams, or raise `limits.open_streams` and the gateway's limit on \
                           open files (`nofile`).";
            HttpError::new(StatusCode::TOO_MANY_REQUESTS, message)
                .with_header(header::CONNECTION, "close")
        })?;
        if owner.replace((share.clone(), permit)).is_none() {
            self.exempt_from_eviction();
        }
        Ok(())
    }

    fn exempt_from_eviction(&self) {
        if let Some(connections) = self.anonymous_connections.upgrade() {
            connections.lock().remove(&self.id);
        }
    }
}

impl Drop for ConnectionState {
    fn drop(&mut self) {
        self.exempt_from_eviction();
    }
}
