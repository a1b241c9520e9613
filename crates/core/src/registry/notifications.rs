//! Delivering the server notifications that belong to no call.

use std::sync::Arc;

use dashmap::DashMap;
use gateway_protocol::{
    self as protocol,
    call::{CallEvent, EventReceiver, EventSender},
    json::RawObject,
};

use crate::{Caller, UserId, server::ServerConfig};

#[derive(Default)]
pub(crate) struct NotificationBus(DashMap<UserId, Vec<Arc<NotificationListener>>>);

struct NotificationListener {
    caller: Caller,
    server_filter: Option<String>,
    sender: EventSender,
}

/// The log messages and other notifications of a caller's instances. Dropping it unsubscribes.
pub struct ServerNotifications {
    pub events: EventReceiver,
    bus: Arc<NotificationBus>,
    listener: Arc<NotificationListener>,
}

impl Drop for ServerNotifications {
    fn drop(&mut self) {
        self.bus.0.remove_if_mut(self.listener.caller.get_user_id(), |_, listeners| {
            listeners.retain(|other| !Arc::ptr_eq(other, &self.listener));
            listeners.is_empty()
        });
    }
}

impl NotificationBus {
    pub fn subscribe(
        self: &Arc<Self>,
        caller: Caller,
        server_filter: Option<&str>,
    ) -> ServerNotifications {
        let (sender, events) = EventReceiver::channel();
        let user = caller.get_user_id().clone();
        let server_filter = server_filter.map(Into::into);
        let listener = Arc::new(NotificationListener { caller, server_filter, sender });
        self.0.entry(user).or_default().push(listener.clone());
        ServerNotifications { events, bus: self.clone(), listener }
    }

    /// Sends a notification of `server` to the listeners of `user`, or of all users, that
    /// `is_recipient` accepts.
    pub fn publish(
        &self,
        user: Option<&UserId>,
        server: &ServerConfig,
        method: &str,
        params: &RawObject,
        is_recipient: impl Fn(&Caller) -> bool,
    ) {
        let deliver = |listeners: &[Arc<NotificationListener>]| {
            for listener in listeners {
                if listener.accepts_notification(server, method) && is_recipient(&listener.caller) {
                    let params = params.clone();
                    listener.sender.emit(CallEvent::Notification { method: method.into(), params });
                }
            }
        };
        let Some(user) = user else {
            for listeners in &self.0 {
                deliver(&listeners);
            }
            return;
        };
        if let Some(listeners) = self.0.get(user) {
            deliver(&listeners);
        }
    }
}

impl NotificationListener {
    fn accepts_notification(&self, server: &ServerConfig, method: &str) -> bool {
        // It names an elicitation that only its own caller knows.
        let is_addressed = method == protocol::ELICITATION_COMPLETE_METHOD;
        let matches_filter = match &self.server_filter {
            Some(name) => *name == server.name,
            None => is_addressed || method == protocol::LOG_MESSAGE_METHOD,
        };
        let principal = &self.caller.principal;
        matches_filter
            && (is_addressed
                || principal
                    .check_access(server, |permissions| permissions.has_full_access(&server.name)))
    }
}
