//! Serves `task://` through the front end's provider interface.

use std::sync::Arc;

use gateway_core::{
    BoxFuture, CallError, CallResult, Caller, EventReceiver, EventSender, RawJson, RawObject,
    ResourcePage, ResourceProvider, ResourceSubscription,
};
use gateway_protocol::RESOURCE_UPDATED_METHOD;
use gateway_scheduler::{Share, take_reservation};

use crate::{AsyncBridge, resource::TASK_URI_PREFIX};

impl ResourceProvider for AsyncBridge {
    fn get_uri_prefix(&self) -> &'static str {
        TASK_URI_PREFIX
    }

    fn build_template(&self) -> RawJson {
        Self::build_resource_template()
    }

    fn list_resources<'a>(
        &'a self,
        caller: &'a Caller,
        cursor: Option<&'a str>,
    ) -> BoxFuture<'a, Result<ResourcePage, CallError>> {
        Box::pin(async move {
            let (resources, next_cursor) = Self::list_resources(self, caller, cursor).await?;
            Ok(ResourcePage { resources, next_cursor })
        })
    }

    fn read_resource<'a>(&'a self, caller: &'a Caller, uri: &'a str) -> BoxFuture<'a, CallResult> {
        Box::pin(Self::read_resource(self, caller, uri))
    }

    /// A task that has already ended is reported immediately, so a subscriber cannot miss the end.
    fn watch_resource(
        self: Arc<Self>,
        caller: Caller,
        uri: String,
        events: EventSender,
    ) -> BoxFuture<'static, Result<ResourceSubscription, CallError>> {
        Box::pin(async move {
            let task_id = self.resolve_task_id(&caller, &uri).await?;
            let watch = async move {
                let params = RawObject::new().with_member("uri", uri);
                let (discarded_events, _) = EventReceiver::channel();
                let mut watcher = self.watch_task(&caller, &task_id, &discarded_events);
                while watcher.wait_for_update().await.is_some() {
                    // The update names the task, and does not carry its result.
                    drop(take_reservation());
                    events.send_notification(RESOURCE_UPDATED_METHOD, params.clone()).await;
                }
            };
            let subscription: ResourceSubscription =
                Box::pin(Share::get_current_or_unlimited().schedule(watch));
            Ok(subscription)
        })
    }
}

impl AsyncBridge {
    /// Returns `task_id` if it identifies one of the caller's tasks.
    pub async fn find_task_id(&self, caller: &Caller, task_id: &str) -> Option<String> {
        self.resolve_task_id(caller, &format!("{TASK_URI_PREFIX}{task_id}")).await.ok()
    }
}
