//! Roots for a legacy server that requests them outside any call, and then caches them.
//!
//! The gateway requests each caller's roots itself, and lets a call run only while the server has
//! that caller's roots.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use gateway_protocol::{
    LIST_ROOTS_METHOD, ROOTS_CHANGED_METHOD, RawJson, RawObject,
    call::{CallError, CallEvent, InputRequest},
};
use parking_lot::Mutex;
use tokio::{
    sync::{OnceCell, RwLock, RwLockReadGuard, watch},
    time::{sleep, timeout},
};

use super::{CallContext, rpc_client::RpcClient};

/// A server that has not requested roots by then requests them within its calls, if at all.
const ROOTS_PROBE_TIMEOUT: Duration = Duration::from_millis(500);
const ROOTS_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// The protocol has no acknowledgement that a server has applied a response.
const ROOTS_APPLY_DELAY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct RootsState {
    probe: OnceCell<()>,
    is_cached_by_server: OnceLock<bool>,
    /// The response to the server's next `roots/list`.
    advertised_roots: Mutex<Option<RawJson>>,
    request_count: watch::Sender<u64>,
    /// The roots that the server has cached. Each running call holds a read guard.
    server_roots: RwLock<Option<RawJson>>,
    /// The last session and its roots. A session sends a notification when they change.
    session_cache: Mutex<Option<(Arc<str>, RawJson)>>,
}

impl RootsState {
    /// Returns `None` if the server's `roots/list` must be routed to a caller instead.
    pub fn build_list_result(&self) -> Option<RawObject> {
        if !self.is_cached_by_server.get_or_init(|| true) {
            return None;
        }
        let roots = self.advertised_roots.lock().clone().unwrap_or_else(|| RawJson::from_items([]));
        self.request_count.send_modify(|count| *count += 1);
        Some(RawObject::new().with_member("roots", roots))
    }

    pub fn clear_session_cache(&self) {
        *self.session_cache.lock() = None;
    }

    /// The server has the caller's roots until the guard is dropped.
    pub async fn acquire_guard(
        &self,
        client: &RpcClient,
        context: &CallContext,
    ) -> Result<Option<RwLockReadGuard<'_, Option<RawJson>>>, CallError> {
        let probe = async {
            if self.is_cached_by_server.get().is_none() {
                self.notify_roots_changed(client, ROOTS_PROBE_TIMEOUT).await;
            }
        };
        self.probe.get_or_init(|| probe).await;
        if !self.is_cached_by_server.get_or_init(|| false) {
            return Ok(None);
        }
        let caller_roots = self.fetch_caller_roots(client, context).await?;
        {
            let server_roots = self.server_roots.read().await;
            if *server_roots == caller_roots {
                return Ok(Some(server_roots));
            }
        }
        let mut server_roots = self.server_roots.write().await;
        if *server_roots != caller_roots {
            // Servers ignore an empty list, so roots cannot be cleared.
            if caller_roots.is_none() {
                let cause = "it holds the roots of another client, and this one offers none. \
                             Give each client its own `Gateway-Workspace`";
                return Err(CallError::NotRun(cause.into()));
            }
            *self.advertised_roots.lock() = caller_roots.clone();
            // Marks the roots as unknown, so that the next call resends them if this one is dropped.
            *server_roots = Some(RawJson::NULL);
            if !self.notify_roots_changed(client, ROOTS_REQUEST_TIMEOUT).await {
                return Err(CallError::NotRun("it did not request this client's roots".into()));
            }
            sleep(ROOTS_APPLY_DELAY).await;
            *server_roots = caller_roots;
        }
        Ok(Some(server_roots.downgrade()))
    }

    /// Returns `true` if the server requests the roots within `request_timeout`.
    async fn notify_roots_changed(&self, client: &RpcClient, request_timeout: Duration) -> bool {
        let mut request_count = self.request_count.subscribe();
        client.send_notification(ROOTS_CHANGED_METHOD, RawObject::new()).await;
        timeout(request_timeout, request_count.changed()).await.is_ok()
    }

    /// Returns `None` if the caller has no roots.
    async fn fetch_caller_roots(
        &self,
        client: &RpcClient,
        context: &CallContext,
    ) -> Result<Option<RawJson>, CallError> {
        let caller = &context.caller;
        let request = RawObject::new().with_member("method", LIST_ROOTS_METHOD);
        if caller.capabilities.check_request_support(&request).is_err() {
            return Ok(None);
        }
        let cached = self.session_cache.lock().clone();
        let roots = match cached {
            Some((session, roots)) if Some(&session) == caller.session.as_ref() => roots,
            _ => {
                let (input_request, pending_input) = InputRequest::new("roots".into(), request);
                context.emitter.emit(CallEvent::InputRequired(vec![input_request].into()));
                let response =
                    pending_input.wait_for_response(client.server.input_timeout_ms).await;
                let result = response.map_err(|error| {
                    CallError::NotRun(format!("the client gave no roots: {}", error.get_message()))
                })?;
                result.get("roots").map_or_else(|| RawJson::from_items([]), RawJson::to_compact)
            }
        };
        *self.session_cache.lock() = caller.session.clone().map(|session| (session, roots.clone()));
        Ok((roots.as_text() != "[]").then_some(roots))
    }
}
