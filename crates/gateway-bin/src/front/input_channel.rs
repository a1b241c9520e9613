//! Sends a server's input requests to a legacy client, whose responses arrive as separate messages.

use std::{collections::VecDeque, sync::Arc};

use futures_util::future::select_all;
use gateway_base::generate_random_hex;
use gateway_core::{InputRequest, RawObject};
use gateway_protocol::{self as protocol, ELICITATION_METHOD, RpcError};

use super::sessions::{CLIENT_DISCONNECTED_MESSAGE, Session, SessionRegistry};

/// The input requests of one client request. They accept responses until this is dropped.
pub struct InputRequestChannel {
    registry: Arc<SessionRegistry>,
    session: Option<Arc<Session>>,
    is_connected: bool,
    unsent_requests: VecDeque<InputRequest>,
    sent_requests: Vec<(String, InputRequest)>,
}

impl InputRequestChannel {
    /// Without `session`, every input request is rejected.
    pub fn new(registry: Arc<SessionRegistry>, session: Option<Arc<Session>>) -> Self {
        Self {
            registry,
            session,
            is_connected: true,
            unsent_requests: VecDeque::new(),
            sent_requests: Vec::new(),
        }
    }

    pub fn enqueue_requests(&mut self, requests: Vec<InputRequest>) {
        self.unsent_requests.extend(requests);
    }

    /// A legacy error can contain URL elicitations too.
    pub fn record_url_elicitations(&self, error: &RpcError) {
        let Some(session) = self.get_connected_session() else { return };
        for params in error.get_data().map_or_default(|data| data.get_objects("elicitations")) {
            self.registry.record_url_elicitation(&session, &params);
        }
    }

    pub fn disconnect(&mut self) {
        self.is_connected = false;
        for (_, request) in &self.sent_requests {
            request.reject(CLIENT_DISCONNECTED_MESSAGE);
        }
    }

    /// Returns the next request, or the cancellation of one that the server withdrew. Cancel safe.
    pub async fn next(&mut self) -> String {
        while let Some(request) = self.unsent_requests.pop_front() {
            match self.get_connected_session() {
                Some(session) if request.is_open() => {
                    return self.register_request(&session, request);
                }
                _ => request.reject(CLIENT_DISCONNECTED_MESSAGE),
            }
        }
        while !self.sent_requests.is_empty() {
            let close_signals = self
                .sent_requests
                .iter()
                .map(|(_, request)| Box::pin(request.get_close_token().cancelled_owned()));
            let ((), index, _) = select_all(close_signals).await;
            let (id, _) = self.sent_requests.swap_remove(index);
            // A request that has a response is no longer registered.
            if self.unregister_request(&id) {
                let params = RawObject::new().with_member("requestId", id);
                return protocol::serialize_notification(protocol::CANCELLED_METHOD, &params);
            }
        }
        std::future::pending().await
    }

    fn get_connected_session(&self) -> Option<Arc<Session>> {
        self.session.clone().filter(|_| self.is_connected)
    }

    /// Returns the serialized request.
    fn register_request(&mut self, session: &Arc<Session>, request: InputRequest) -> String {
        // Random, so that a late response cannot match a new request after a restart.
        let id = generate_random_hex::<8>();
        let method = request.request.get_str("method").unwrap_or_default();
        let mut params = request.request.get_object("params").unwrap_or_default();
        if method == ELICITATION_METHOD
            && params.get("url").is_some()
            && params.get("elicitationId").is_none()
        {
            params.set("elicitationId", id.as_str());
        }
        self.registry.record_url_elicitation(session, &params);
        let message = protocol::serialize_request(&id.as_str().into(), &method, &params);
        session.insert_input_request(id.clone(), request.clone());
        self.sent_requests.push((id, request));
        message
    }

    /// Returns whether the request was registered.
    fn unregister_request(&self, id: &str) -> bool {
        self.session.as_ref().is_some_and(|session| session.remove_input_request(id).is_some())
    }
}

impl Drop for InputRequestChannel {
    fn drop(&mut self) {
        for (id, _) in &self.sent_requests {
            self.unregister_request(id);
        }
    }
}
