//! The receiving side of a connection: it records the closure and list changes, and passes every
//! other message from the server to the component that handles it.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use futures_util::FutureExt;
use gateway_protocol::{
    self as protocol, ListKind, RawJson, RawObject,
    call::{CallEvent, EventSender},
    meta, serialize_response,
};
use gateway_redaction::RedactionScope;
use gateway_transport::{ServerRequestReply, TransportHandler};
use tokio::sync::Notify;
use tokio_util::sync::{CancellationToken, WaitForCancellationFuture};

use super::{
    denials::DenialMonitor,
    roots::RootsState,
    router::{MessageRouter, RelaySettings},
    subscriptions::Subscribers,
};
use crate::{
    redaction::messages::{redact_cause, redact_input_request, redact_notification},
    server::{ServerConfig, ServerFailure},
    stderr::sanitize_for_log,
};

pub struct ConnectionState {
    server: Arc<ServerConfig>,
    pub(super) close_token: CancellationToken,
    /// The failure, and its `Display` text.
    close_reason: OnceLock<(ServerFailure, String)>,
    /// Cancelled once the server can send messages outside a request.
    listening_token: CancellationToken,
    list_changes: ListChanges,
    pub(super) router: Arc<MessageRouter>,
    pub(super) subscribers: Arc<Subscribers>,
    pub(super) roots: RootsState,
    /// Set for a process whose network is restricted.
    pub(super) denials: OnceLock<Arc<DenialMonitor>>,
    /// Receives the notifications that belong to no call.
    notification_sender: EventSender,
}

#[derive(Default)]
struct ListChanges {
    /// Indexed by [`ListKind`].
    is_changed: [AtomicBool; 3],
    count: AtomicU64,
    changed: Notify,
}

impl ListChanges {
    fn record_change(&self, list: ListKind) {
        self.is_changed[list as usize].store(true, Relaxed);
        self.count.fetch_add(1, Relaxed);
        self.changed.notify_one();
    }
}

impl ConnectionState {
    pub fn new(server: Arc<ServerConfig>, notification_sender: EventSender) -> Arc<Self> {
        Arc::new(Self {
            close_token: CancellationToken::new(),
            close_reason: OnceLock::new(),
            listening_token: CancellationToken::new(),
            list_changes: ListChanges::default(),
            router: Arc::new(MessageRouter::new(RelaySettings::from_server_config(&server))),
            subscribers: Arc::default(),
            roots: RootsState::default(),
            denials: OnceLock::new(),
            notification_sender,
            server,
        })
    }

    pub fn close(&self, cause: String) {
        self.close_with_failure(cause.into());
    }

    pub(super) fn close_with_failure(&self, failure: ServerFailure) {
        let redact = |text: String| redact_cause(&self.server.redactor, &text);
        let failure = ServerFailure {
            cause: redact(failure.cause),
            stderr_tail: failure.stderr_tail.map(redact),
        };
        let reason = failure.to_string();
        let _ = self.close_reason.set((failure, reason));
        self.close_token.cancel();
    }

    /// Includes the stderr tail of a process that has exited.
    pub fn get_close_reason(&self) -> Option<&str> {
        self.close_reason.get().map(|(_, reason)| reason.as_str())
    }

    pub fn get_failure(&self) -> Option<&ServerFailure> {
        self.close_reason.get().map(|(failure, _)| failure)
    }

    pub async fn wait_until_closed(&self) {
        self.close_token.cancelled().await;
    }

    pub async fn wait_until_listening(&self) {
        self.listening_token.cancelled().await;
    }

    /// All notifications between two waits are coalesced into one.
    pub async fn wait_for_list_change(&self) {
        self.list_changes.changed.notified().await;
    }

    /// Returns the number of `list_changed` notifications so far.
    pub fn get_list_change_count(&self) -> u64 {
        self.list_changes.count.load(Relaxed)
    }

    /// Returns the lists that have changed since the previous call.
    pub fn take_changed_lists(&self) -> Vec<ListKind> {
        ListKind::ALL
            .into_iter()
            .filter(|list| self.list_changes.is_changed[*list as usize].swap(false, Relaxed))
            .collect()
    }

    /// `call_id` is the call on whose response stream the notification arrived.
    pub fn handle_notification(&self, method: String, mut params: RawObject, call_id: Option<u64>) {
        if let Some(list) = ListKind::from_notification_method(&method) {
            self.list_changes.record_change(list);
            return;
        }
        let subscription_id =
            protocol::take_meta(&mut params, meta::SUBSCRIPTION_ID).and_then(|id| id.decode());
        let redactor = &self.server.redactor;
        let params = redact_notification(redactor, &method, params);
        match method.as_str() {
            protocol::SUBSCRIPTION_ACKNOWLEDGED_METHOD => {
                self.mark_listening();
                self.subscribers.acknowledge_subscription(subscription_id, &params);
            }
            protocol::RESOURCE_UPDATED_METHOD => {
                self.subscribers.broadcast_update(subscription_id, &params.to_detached());
            }
            protocol::PROGRESS_METHOD => self.router.route_progress(params.to_detached()),
            protocol::CANCELLED_METHOD => self.router.cancel_input_request(params.get("requestId")),
            // The front end maps the elicitation id to its session.
            protocol::ELICITATION_COMPLETE_METHOD if call_id.is_none() => {
                let params = params.to_detached();
                self.notification_sender.emit(CallEvent::Notification { method, params });
            }
            // Upstream tasks are polled, and no client knows their ids.
            "notifications/tasks" | "notifications/tasks/status" => {}
            _ => {
                let method = redactor.redact_text(&method, RedactionScope::Distinctive);
                let event = CallEvent::Notification { method, params: params.to_detached() };
                if let Some(unrouted_event) = self.router.route_notification(event, call_id) {
                    self.notification_sender.emit(unrouted_event);
                }
            }
        }
    }
}

impl TransportHandler for ConnectionState {
    fn handle_notification(&self, method: String, params: RawObject, call_id: Option<u64>) {
        ConnectionState::handle_notification(self, method, params, call_id);
    }

    fn handle_request(
        &self,
        id: RawJson,
        method: &str,
        params: RawObject,
        call_id: Option<u64>,
    ) -> ServerRequestReply {
        if method == "ping" {
            return ServerRequestReply::Immediate(serialize_response(&id, Ok(&RawObject::new())));
        }
        if method == protocol::LIST_ROOTS_METHOD
            && self.server.relay_roots
            && let Some(result) = self.roots.build_list_result()
        {
            return ServerRequestReply::Immediate(serialize_response(&id, Ok(&result)));
        }
        let params = redact_input_request(&self.server.redactor, params);
        match self.router.route_input_request(&id, method, params, call_id) {
            Err(error) => ServerRequestReply::Immediate(serialize_response(&id, Err(&error))),
            Ok(input) => {
                let response = async move { Some(serialize_response(&id, input.await?.as_ref())) };
                let response = self.close_token.clone().run_until_cancelled_owned(response);
                ServerRequestReply::Deferred(response.map(Option::flatten).boxed())
            }
        }
    }

    fn mark_listening(&self) {
        self.listening_token.cancel();
    }

    fn close(&self, cause: String) {
        ConnectionState::close(self, cause);
    }

    fn get_close_reason(&self) -> Option<&str> {
        ConnectionState::get_close_reason(self)
    }

    fn wait_until_closed(&self) -> WaitForCancellationFuture<'_> {
        self.close_token.cancelled()
    }

    fn sanitize_output(&self, output: &[u8]) -> String {
        sanitize_for_log(&self.server, output)
    }
}
