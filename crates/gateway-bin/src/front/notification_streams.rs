//! The streams of notifications that belong to no call: list changes, resource updates, server
//! notifications and task updates.

use std::{collections::HashSet, sync::Arc};

use futures_util::{
    StreamExt,
    future::{join, join_all, join5},
    stream,
};
use gateway_async_bridge::{AsyncBridge, build_extension_required_error};
use gateway_core::{
    Call, CallError, CallEvent, Caller, EventReceiver, EventSender, RawJson, RawObject,
    ResourceSubscription, registry::ServerNotifications,
};
use gateway_lazy::{Exposure, ListWatcher};
use gateway_protocol::{self as protocol, ListKind, RpcError, meta, with_meta};
use gateway_scheduler::{Permit, Share, hold_reservation, take_reservation};
use tokio::sync::mpsc;

use super::{
    handles::McpHandles, request::McpRequest, resources::ResourceRouter, sessions::SessionRegistry,
};

const MAX_SUBSCRIPTIONS_PER_LISTEN: usize = 1000;
const MAX_CONCURRENT_SUBSCRIBE_REQUESTS: usize = 16;

/// The notifications that a caller receives without a subscription.
struct ChangeNotifications {
    list_watcher: ListWatcher,
    server_notifications: ServerNotifications,
}

impl ChangeNotifications {
    /// Returns the method and params of each notification.
    async fn next(&mut self) -> Vec<(String, RawObject)> {
        let changed_lists = tokio::select! {
            lists = self.list_watcher.wait_for_changes() => lists,
            CallEvent::Notification { method, params } = self.server_notifications.events.next() => {
                let Some(notified_list) = ListKind::from_notification_method(&method) else {
                    return vec![(method, params)];
                };
                // A server's notification is relayed even if its list is unchanged.
                let mut lists = self.list_watcher.take_changed_lists();
                lists.retain(|list| *list != notified_list);
                lists.push(notified_list);
                lists
            }
        };
        changed_lists
            .into_iter()
            .map(|list| (list.get_notification_method().into(), RawObject::new()))
            .collect()
    }
}

/// The `notifications` param of `subscriptions/listen`.
struct ListenFilter {
    lists: Vec<ListKind>,
    uris: Vec<String>,
    task_ids: Vec<String>,
}

impl ListenFilter {
    fn parse(caller: &Caller, params: &RawObject) -> Result<Self, RpcError> {
        let filter = params
            .get_object("notifications")
            .ok_or_else(|| RpcError::invalid_params("`notifications` must be an object."))?;
        let uris =
            remove_duplicates(filter.decode_member("resourceSubscriptions").unwrap_or_default());
        let task_ids = remove_duplicates(filter.decode_member("taskIds").unwrap_or_default());
        if !task_ids.is_empty() && !caller.supports_tasks {
            return Err(build_extension_required_error());
        }
        if uris.len() + task_ids.len() > MAX_SUBSCRIPTIONS_PER_LISTEN {
            return Err(RpcError::invalid_params(
                "One request may listen to 1,000 resources and tasks at most.",
            ));
        }
        let lists = ListKind::ALL
            .into_iter()
            .filter(|list| filter.is_true(list.get_filter_key()))
            .collect();
        Ok(Self { lists, uris, task_ids })
    }

    fn to_object(&self) -> RawObject {
        let omit_empty =
            |values: &[String]| (!values.is_empty()).then(|| RawJson::from_value(&values));
        self.lists
            .iter()
            .map(|list| (list.get_filter_key(), true.into()))
            .collect::<RawObject>()
            .with_optional_member("resourceSubscriptions", omit_empty(&self.uris))
            .with_optional_member("taskIds", omit_empty(&self.task_ids))
    }
}

#[derive(Clone)]
pub struct NotificationStreams {
    pub handles: Arc<McpHandles>,
    pub sessions: Arc<SessionRegistry>,
    pub resources: ResourceRouter,
}

impl NotificationStreams {
    pub fn open_legacy_stream(
        &self,
        caller: Caller,
        exposure: &Exposure,
    ) -> Result<Call, CallError> {
        let permit = self.handles.pipeline.admission.acquire_stream_permit(&caller)?;
        let stream = self
            .sessions
            .get_or_create_stream(&caller)
            .ok_or_else(|| RpcError::invalid_params("A stream needs a session."))?;
        let streams = self.clone();
        let mut changes = self.watch_changes(&caller, exposure);
        let connection_guard = stream.connections.subscribe();
        let call = Call::with_events(|events| async move {
            let forward_updates = async {
                while let CallEvent::Notification { method, params } =
                    stream.updates.lock().await.next().await
                {
                    events.send_notification(&method, params).await;
                }
            };
            let forward_changes = async {
                loop {
                    for (method, params) in changes.next().await {
                        if streams.accepts_notification(&caller, &method, &params) {
                            events.send_notification(&method, params).await;
                        }
                    }
                }
            };
            let forward_all =
                stream.close_token.run_until_cancelled(join(forward_updates, forward_changes));
            streams.run_while_authorized(&caller, forward_all).await;
            Ok(RawObject::new())
        });
        Ok(call.with_guard((permit, connection_guard)).into_wait_only())
    }

    pub fn open_modern_stream(&self, request: McpRequest) -> Result<Call, CallError> {
        let McpRequest { caller, exposure, id, params, .. } = request;
        let mut filter = ListenFilter::parse(&caller, &params)?;
        let admission = &self.handles.pipeline.admission;
        let task_permits: Vec<_> = filter
            .task_ids
            .iter()
            .map(|_| admission.acquire_stream_permit(&caller))
            .collect::<Result<_, _>>()?;
        let streams = self.clone();
        let mut changes = self.watch_changes(&caller, &exposure);
        let add_subscription_id =
            move |params| with_meta(params, meta::SUBSCRIPTION_ID, id.clone());

        let call = Call::with_events(|events| async move {
            // Notifications are queued here until the acknowledgement is sent.
            let (queue_sender, mut queue) = EventReceiver::channel();
            let subscriptions =
                streams.subscribe_all(&caller, &exposure, &mut filter, &queue_sender).await;
            let acknowledgement = RawObject::new().with_member("notifications", filter.to_object());
            events
                .send_notification(
                    protocol::SUBSCRIPTION_ACKNOWLEDGED_METHOD,
                    add_subscription_id(acknowledgement),
                )
                .await;

            let forward_changes = async {
                loop {
                    for (method, params) in changes.next().await {
                        let list = ListKind::from_notification_method(&method);
                        if list.is_some_and(|list| filter.lists.contains(&list)) {
                            queue_sender.send_notification(&method, params).await;
                        }
                    }
                }
            };
            let drain_queue = async {
                while let CallEvent::Notification { method, params } = queue.next().await {
                    events.send_notification(&method, add_subscription_id(params)).await;
                }
            };
            // Each task's result has its own reservation, which passes to the stream with it.
            let (update_sender, mut updates) = mpsc::channel(1);
            let watch_tasks = join_all(filter.task_ids.iter().map(|id| {
                let bridge = streams.handles.bridge.clone();
                let watch =
                    send_task_updates(bridge, caller.clone(), id.clone(), update_sender.clone());
                Share::get_current_or_unlimited().schedule(watch)
            }));
            let forward_task_updates = async {
                while let Some(TaskUpdate { task, reservation }) = updates.recv().await {
                    events
                        .send_notification("notifications/tasks", add_subscription_id(task))
                        .await;
                    if let Some(permit) = reservation {
                        hold_reservation(permit);
                    }
                }
            };
            let forward_all = join5(
                forward_changes,
                join_all(subscriptions),
                watch_tasks,
                forward_task_updates,
                drain_queue,
            );
            streams.run_while_authorized(&caller, forward_all).await;
            Ok(add_subscription_id(RawObject::new()))
        });
        Ok(call.with_guard(task_permits).into_wait_only())
    }

    /// Subscribes to the resources in `filter`, and removes each rejected URI and task id from it.
    async fn subscribe_all(
        &self,
        caller: &Caller,
        exposure: &Exposure,
        filter: &mut ListenFilter,
        events: &EventSender,
    ) -> Vec<ResourceSubscription> {
        let subscribe_uri = |uri: String| async move {
            // The stream's audit entry is written when it ends, and names no resource.
            let admission = &self.handles.pipeline.admission;
            let recorder =
                admission.create_recorder(caller, "resources/subscribe", &RawObject::new());
            let caller = Caller { recorder, ..caller.clone() };
            let result =
                self.resources.watch_resource(&caller, exposure, &uri, events.clone()).await;
            caller.recorder.record_result(
                &result.as_ref().map(|_| RawObject::new()).map_err(CallError::clone),
            );
            Some((uri, result.ok()?))
        };
        let results: Vec<_> = stream::iter(std::mem::take(&mut filter.uris))
            .map(subscribe_uri)
            .buffered(MAX_CONCURRENT_SUBSCRIBE_REQUESTS)
            .collect()
            .await;
        let (uris, subscriptions) = results.into_iter().flatten().unzip();
        filter.uris = uris;
        for task_id in std::mem::take(&mut filter.task_ids) {
            filter.task_ids.extend(self.handles.bridge.find_task_id(caller, &task_id).await);
        }
        subscriptions
    }

    fn accepts_notification(&self, caller: &Caller, method: &str, params: &RawObject) -> bool {
        match method {
            protocol::LOG_MESSAGE_METHOD => {
                let log_level = self.sessions.get_log_level(caller);
                Caller { log_level, ..caller.clone() }.accepts_log_message(params)
            }
            protocol::ELICITATION_COMPLETE_METHOD => {
                self.sessions.remove_url_elicitation(caller, params)
            }
            _ => true,
        }
    }

    /// Runs `future` until the gateway shuts down or the caller's permissions change.
    async fn run_while_authorized(&self, caller: &Caller, future: impl Future) {
        let future = caller.principal.outdated.run_until_cancelled(future);
        self.handles.shutdown_token.run_until_cancelled(future).await;
    }

    fn watch_changes(&self, caller: &Caller, exposure: &Exposure) -> ChangeNotifications {
        let McpHandles { registry, lazy, .. } = &*self.handles;
        ChangeNotifications {
            list_watcher: ListWatcher::new(&lazy.lister, caller.clone(), exposure.clone()),
            server_notifications: registry
                .subscribe_to_notifications(caller.clone(), exposure.get_single_server()),
        }
    }
}

struct TaskUpdate {
    task: RawObject,
    reservation: Option<Permit>,
}

/// Sends the task whenever it starts to wait for input, ends, or resumes after it was orphaned.
async fn send_task_updates(
    bridge: Arc<AsyncBridge>,
    caller: Caller,
    task_id: String,
    sender: mpsc::Sender<TaskUpdate>,
) {
    let send_update = |task| sender.send(TaskUpdate { task, reservation: take_reservation() });
    let (task_event_sender, mut task_events) = EventReceiver::channel();
    let params = RawObject::new().with_member("taskId", task_id.as_str());
    let mut watcher = bridge.watch_task(&caller, &task_id, &task_event_sender);
    loop {
        let mut next_update = std::pin::pin!(watcher.wait_for_update());
        let update = loop {
            let event = tokio::select! {
                update = &mut next_update => break update,
                event = task_events.next() => event,
            };
            if let CallEvent::InputRequired(_) = event
                && let Ok(task) = bridge
                    .handle_task_request(&caller, "tasks/get", &params, true, &task_event_sender)
                    .await
            {
                let _ = send_update(task).await;
            }
        };
        let Some(Ok(task)) = update else { return };
        let _ = send_update(task).await;
    }
}

fn remove_duplicates(mut values: Vec<String>) -> Vec<String> {
    let mut seen_values = HashSet::new();
    values.retain(|value| seen_values.insert(value.clone()));
    values
}
