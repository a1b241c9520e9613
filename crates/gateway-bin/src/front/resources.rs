//! Combines the servers' prompts and resources with the resources of each [`ResourceProvider`].

use std::{sync::Arc, time::Duration};

use gateway_core::{
    Call, CallError, CallResult, Caller, EventSender, RawJson, RawObject, ResourceProvider,
    ResourceSubscription, catalog::CatalogItemKind,
};
use gateway_lazy::Exposure;
use gateway_protocol::{ErrorCode, RpcError};
use gateway_scheduler::offload;

use super::{handles::McpHandles, request::McpRequest, sessions::SessionRegistry};

/// A subscription keeps its server running, so it ends when its session has no stream this long.
const SUBSCRIPTION_IDLE_TIMEOUT: Duration = Duration::from_mins(5);

#[derive(Clone)]
pub struct ResourceRouter {
    pub handles: Arc<McpHandles>,
    pub sessions: Arc<SessionRegistry>,
}

impl ResourceRouter {
    pub fn read_resource(&self, request: McpRequest) -> Result<Call, CallError> {
        let uri = request.get_uri()?;
        let Some(provider) = self.find_provider(&request.exposure, &uri).cloned() else {
            return self.forward_request(&request);
        };
        Ok(Call::new(async move { provider.read_resource(&request.caller, &uri).await }))
    }

    /// Whether `request` completes a provider's template on an endpoint that combines servers.
    pub fn is_builtin_completion(&self, request: &McpRequest) -> bool {
        let reference = request.params.get_object("ref").unwrap_or_default();
        request.exposure.get_single_server().is_none()
            && reference
                .get_str("uri")
                .is_some_and(|uri| self.find_provider(&request.exposure, &uri).is_some())
    }

    pub fn list_items(
        &self,
        request: McpRequest,
        kind: CatalogItemKind,
    ) -> Result<Call, CallError> {
        let router = self.clone();
        match &request.exposure {
            Exposure::Bridge(_) if kind != CatalogItemKind::Prompt => {
                Ok(Call::new(async move { router.list_bridged_resources(&request, kind).await }))
            }
            Exposure::Bridge(_) | Exposure::Server(_) => self.forward_request(&request),
            _ => Ok(Call::new(async move { router.list_combined_items(&request, kind).await })),
        }
    }

    /// The providers' items follow those of all servers.
    async fn list_combined_items(&self, request: &McpRequest, kind: CatalogItemKind) -> CallResult {
        let McpHandles { registry, lazy, resource_providers, .. } = &*self.handles;
        let caller = &request.caller;
        let cursor = request.params.get_str("cursor").unwrap_or_default();
        if kind == CatalogItemKind::Resource
            && self.find_provider(&request.exposure, &cursor).is_some()
        {
            return append_provider_resources(resource_providers, Vec::new(), caller, &cursor)
                .await;
        }
        let offset = if cursor.is_empty() { Ok(0) } else { cursor.parse() };
        let offset = offset.map_err(|_| RpcError::invalid_params("This cursor is not valid."))?;
        offload().await;
        let (mut items, next_offset) =
            lazy.items.list_items(&registry.get_view(caller), kind, offset);
        match (kind, next_offset) {
            (CatalogItemKind::Resource, None) => {
                return append_provider_resources(resource_providers, items, caller, "").await;
            }
            (CatalogItemKind::Template, None) => items.extend(self.build_templates()),
            _ => {}
        }
        Ok(RawObject::new()
            .with_member(kind.get_result_key(), RawJson::from_items(items))
            .with_optional_member("nextCursor", next_offset.map(|offset| offset.to_string())))
    }

    /// A bridged server paginates its resources itself, so the providers' resources are listed
    /// only if it has none.
    async fn list_bridged_resources(
        &self,
        request: &McpRequest,
        kind: CatalogItemKind,
    ) -> CallResult {
        let upstream_page = match self.forward_request(request)?.into_result().await {
            Err(CallError::Rpc(error)) if error.get_code() == Some(ErrorCode::METHOD_NOT_FOUND) => {
                None
            }
            result => Some(result?),
        };
        let cursor = request.params.get_str("cursor");
        if kind == CatalogItemKind::Resource {
            let providers = &self.handles.resource_providers;
            let cursor = cursor.unwrap_or_default();
            return match upstream_page {
                Some(page) => Ok(page),
                None => {
                    append_provider_resources(providers, Vec::new(), &request.caller, &cursor).await
                }
            };
        }
        let page = upstream_page.unwrap_or_default();
        let key = kind.get_result_key();
        let mut templates = page.get(key).and_then(RawJson::as_array).unwrap_or_default();
        if cursor.is_none() {
            templates.extend(self.build_templates());
        }
        Ok(page.with_member(key, RawJson::from_items(templates)))
    }

    /// Returns once the subscription is established. Its updates go to `events`.
    pub async fn watch_resource(
        &self,
        caller: &Caller,
        exposure: &Exposure,
        uri: &str,
        events: EventSender,
    ) -> Result<ResourceSubscription, CallError> {
        let permit = self.handles.pipeline.admission.acquire_stream_permit(caller)?;
        let subscription = match self.find_provider(exposure, uri) {
            Some(provider) => {
                provider.clone().watch_resource(caller.clone(), uri.into(), events).await?
            }
            None => {
                self.handles.lazy.items.subscribe_to_resource(caller, exposure, uri, events).await?
            }
        };
        Ok(Box::pin(async move {
            subscription.await;
            drop(permit);
        }))
    }

    /// Handles a legacy `resources/subscribe`, whose subscription outlives the request.
    pub async fn add_subscription(&self, request: &McpRequest) -> CallResult {
        let McpRequest { caller, exposure, .. } = request;
        let uri = request.get_uri()?;
        let stream = self
            .sessions
            .get_or_create_stream(caller)
            .ok_or_else(|| RpcError::invalid_params("A subscription needs a session."))?;
        let subscription =
            self.watch_resource(caller, exposure, &uri, stream.update_sender.clone()).await?;
        let is_upstream = self.find_provider(exposure, &uri).is_none();
        let cancel_token = stream.close_token.child_token();
        stream.subscriptions.lock().insert(uri.clone(), cancel_token.clone().drop_guard());
        let outdated_token = caller.principal.outdated.clone();
        tokio::spawn(cancel_token.run_until_cancelled_owned(async move {
            tokio::select! {
                () = subscription => {
                    // The last update is queued in `stream` until a connection takes it.
                    stream.wait_until_connected(SUBSCRIPTION_IDLE_TIMEOUT).await;
                }
                () = stream.wait_until_disconnected(SUBSCRIPTION_IDLE_TIMEOUT), if is_upstream => {}
                () = outdated_token.cancelled() => {}
            }
            stream.subscriptions.lock().remove(&uri);
        }));
        Ok(RawObject::new())
    }

    pub fn remove_subscription(&self, request: &McpRequest) -> CallResult {
        let uri = request.get_uri()?;
        if let Some(stream) = self.sessions.find_stream(&request.caller) {
            stream.subscriptions.lock().remove(&uri);
        }
        Ok(RawObject::new())
    }

    fn find_provider(&self, exposure: &Exposure, uri: &str) -> Option<&Arc<dyn ResourceProvider>> {
        if matches!(exposure, Exposure::Server(_)) {
            return None;
        }
        let providers = &self.handles.resource_providers;
        providers.iter().find(|provider| uri.starts_with(provider.get_uri_prefix()))
    }

    fn build_templates(&self) -> impl Iterator<Item = RawJson> {
        self.handles.resource_providers.iter().map(|provider| provider.build_template())
    }

    fn forward_request(&self, request: &McpRequest) -> Result<Call, CallError> {
        self.handles.pipeline.forward_request(request.to_item_request(), &request.exposure)
    }
}

/// Returns a page of `resources/list`, which ends where a provider's page does.
/// A `cursor` is a provider's URI prefix followed by that provider's cursor, or is empty.
async fn append_provider_resources(
    providers: &[Arc<dyn ResourceProvider>],
    mut resources: Vec<RawJson>,
    caller: &Caller,
    cursor: &str,
) -> CallResult {
    let start_index =
        providers.iter().position(|provider| cursor.starts_with(provider.get_uri_prefix()));
    let mut next_cursor = None;
    for provider in &providers[start_index.unwrap_or(0)..] {
        let prefix = provider.get_uri_prefix();
        let page = provider.list_resources(caller, cursor.strip_prefix(prefix)).await?;
        resources.extend(page.resources);
        if let Some(provider_cursor) = page.next_cursor {
            next_cursor = Some(format!("{prefix}{provider_cursor}"));
            break;
        }
    }
    Ok(RawObject::new()
        .with_member("resources", RawJson::from_items(resources))
        .with_optional_member("nextCursor", next_cursor))
}

#[cfg(test)]
mod tests {
    use gateway_core::{BoxFuture, ProtocolVersion, ResourcePage, caller::Principal};

    use super::*;

    /// Has two pages with one resource each.
    struct TestProvider(&'static str);

    impl ResourceProvider for TestProvider {
        fn get_uri_prefix(&self) -> &'static str {
            self.0
        }

        fn build_template(&self) -> RawJson {
            RawJson::EMPTY_OBJECT
        }

        fn list_resources<'a>(
            &'a self,
            _caller: &'a Caller,
            cursor: Option<&'a str>,
        ) -> BoxFuture<'a, Result<ResourcePage, CallError>> {
            let resources = vec![format!("{}{}", self.0, cursor.unwrap_or("1")).into()];
            let next_cursor = cursor.is_none().then(|| "2".into());
            Box::pin(async { Ok(ResourcePage { resources, next_cursor }) })
        }

        fn read_resource<'a>(&'a self, _: &'a Caller, uri: &'a str) -> BoxFuture<'a, CallResult> {
            Box::pin(async { Err(RpcError::resource_not_found(uri).into()) })
        }

        fn watch_resource(
            self: Arc<Self>,
            _caller: Caller,
            uri: String,
            _events: EventSender,
        ) -> BoxFuture<'static, Result<ResourceSubscription, CallError>> {
            Box::pin(async move { Err(RpcError::resource_not_found(&uri).into()) })
        }
    }

    #[tokio::test]
    async fn pagination_lists_each_provider_resource_once() {
        let providers: [Arc<dyn ResourceProvider>; 2] =
            [Arc::new(TestProvider("a://")), Arc::new(TestProvider("b://"))];
        let caller = Caller::new(Principal::new_local_admin(), ProtocolVersion::MODERN);
        let mut resources = Vec::new();
        let mut next_cursor = Some(String::new());
        while let Some(cursor) = next_cursor {
            let page =
                append_provider_resources(&providers, Vec::new(), &caller, &cursor).await.unwrap();
            resources.extend(page.decode_member::<Vec<String>>("resources").unwrap());
            next_cursor = page.decode_member("nextCursor");
        }
        assert_eq!(resources, ["a://1", "a://2", "b://1", "b://2"]);
    }
}
