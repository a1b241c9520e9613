//! The subscriptions of clients to a server's resources.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use gateway_protocol::{
    RESOURCE_UPDATED_METHOD, RawObject, RpcError,
    call::{CallError, CallEvent, EventSender},
};
use gateway_transport::spawn_background_task;
use parking_lot::Mutex;
use serde_json::json;
use tokio::{sync::oneshot, time::timeout};

use super::rpc_client::RpcClient;

const UNSUBSCRIBE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Subscribers {
    /// For a modern server, the key is the id of the `subscriptions/listen` request.
    by_id: Mutex<HashMap<u64, Subscriber>>,
    /// Orders one client's `resources/unsubscribe` and another's `resources/subscribe`.
    request_lock: tokio::sync::Mutex<()>,
}

struct Subscriber {
    uri: String,
    event_sender: EventSender,
    /// Receives whether a modern server accepted the subscription.
    acknowledgement_sender: Option<oneshot::Sender<bool>>,
}

impl Subscribers {
    pub async fn subscribe_to_resource(
        self: &Arc<Self>,
        client: &Arc<RpcClient>,
        uri: &str,
        event_sender: EventSender,
    ) -> Result<BoxFuture<'static, ()>, CallError> {
        let id = client.router.allocate_id();
        let (sender, acknowledgement) = oneshot::channel();
        let subscriber =
            Subscriber { uri: uri.into(), event_sender, acknowledgement_sender: Some(sender) };
        self.by_id.lock().insert(id, subscriber);
        let guard = SubscriptionGuard { subscribers: self.clone(), client: client.clone(), id };
        if !client.protocol_version.is_modern() {
            let _request_guard = self.request_lock.lock().await;
            let params = RawObject::new().with_member("uri", uri);
            client.send_request("resources/subscribe", params).await?;
            return Ok(Box::pin(async move {
                guard.client.close_token.cancelled().await;
                drop(guard);
            }));
        }

        let params = json!({ "notifications": { "resourceSubscriptions": [uri] } });
        let mut request =
            client.build_request("subscriptions/listen", RawObject::from_value(&params));
        request.id = id;
        let mut stream = Box::pin(async move {
            let result = guard.client.dispatch_request(request, None).await;
            drop(guard);
            result
        });
        let is_accepted = tokio::select! {
            biased;
            Ok(is_accepted) = acknowledgement => is_accepted,
            result = &mut stream => result.map(|_| false)?,
        };
        if !is_accepted {
            let message = "The server does not offer updates of this resource.";
            return Err(RpcError::invalid_params(message).into());
        }
        Ok(Box::pin(async move { drop(stream.await) }))
    }

    pub fn acknowledge_subscription(&self, id: Option<u64>, params: &RawObject) {
        let sender =
            id.and_then(|id| self.by_id.lock().get_mut(&id)?.acknowledgement_sender.take());
        let Some(sender) = sender else { return };
        let accepted_uris = params
            .get_object("notifications")
            .and_then(|filter| filter.get("resourceSubscriptions")?.as_array());
        let _ = sender.send(accepted_uris.is_some_and(|uris| !uris.is_empty()));
    }

    /// A legacy server sends no `subscription_id`, so its update is matched by URI.
    pub fn broadcast_update(&self, subscription_id: Option<u64>, params: &RawObject) {
        let updated_uri = params.get_str("uri").unwrap_or_default();
        for (id, subscriber) in self.by_id.lock().iter() {
            let is_match = match subscription_id {
                Some(subscription_id) => subscription_id == *id,
                None => is_same_or_subresource(&updated_uri, &subscriber.uri),
            };
            if is_match {
                let method = RESOURCE_UPDATED_METHOD.into();
                subscriber
                    .event_sender
                    .emit(CallEvent::Notification { method, params: params.clone() });
            }
        }
    }
}

fn is_same_or_subresource(uri: &str, parent_uri: &str) -> bool {
    uri.strip_prefix(parent_uri).is_some_and(|suffix| {
        suffix.is_empty() || parent_uri.ends_with('/') || suffix.starts_with(['/', '#', '?'])
    })
}

/// Removes a subscriber when dropped. The last subscriber of a URI unsubscribes a legacy session.
struct SubscriptionGuard {
    subscribers: Arc<Subscribers>,
    client: Arc<RpcClient>,
    id: u64,
}

impl Drop for SubscriptionGuard {
    fn drop(&mut self) {
        let Some(Subscriber { uri, .. }) = self.subscribers.by_id.lock().remove(&self.id) else {
            return;
        };
        if self.client.protocol_version.is_modern() {
            return;
        }
        let subscribers = self.subscribers.clone();
        let client = self.client.clone();
        spawn_background_task(async move {
            let _request_guard = subscribers.request_lock.lock().await;
            if subscribers.by_id.lock().values().all(|subscriber| subscriber.uri != uri) {
                let params = RawObject::new().with_member("uri", uri);
                let request = client.send_request("resources/unsubscribe", params);
                let _ = timeout(UNSUBSCRIBE_TIMEOUT, request).await;
            }
        });
    }
}
