//! Prompts, resources and completion: listing them, and authorizing and routing their requests.

use std::sync::Arc;

use gateway_core::{
    Call, CallError, CallEvent, CallResult, Caller, EventReceiver, EventSender, ForwardedRequest,
    ProtocolVersion, RawJson, RawObject, ResourceSubscription,
    audit::RejectionReason,
    catalog::{CatalogItemKind, CatalogView, ServerCatalogEntry},
    server::ServerConfig,
};
use gateway_protocol::{ErrorCode, RpcError};
use serde_json::json;

use crate::{Exposure, context::LazyContext, uris};

/// Large, because some clients read only the first page.
const PAGE_SIZE: usize = 1000;

/// A request other than `tools/call`, before its names are resolved.
pub struct ItemRequest {
    pub caller: Caller,
    pub method: String,
    pub params: RawObject,
    pub is_progress_requested: bool,
}

impl ItemRequest {
    fn into_forwarded(self, server: &Arc<ServerConfig>) -> ForwardedRequest {
        let Self { caller, method, params, is_progress_requested } = self;
        ForwardedRequest { caller, server: server.clone(), method, params, is_progress_requested }
    }
}

/// A prompt or resource that the caller may use.
struct ResolvedItem {
    entry: ServerCatalogEntry,
    /// The server's name or URI for the item.
    id: String,
    /// The caller used the qualified form, and expects that form in the response.
    is_qualified: bool,
}

pub struct ItemRouter {
    pub(crate) context: Arc<LazyContext>,
}

impl ItemRouter {
    /// Returns one page of the permitted items in the stored catalogs, and the next page's offset.
    pub fn list_items(
        &self,
        view: &CatalogView,
        kind: CatalogItemKind,
        offset: usize,
    ) -> (Vec<RawJson>, Option<usize>) {
        let names = self.context.get_name_table(view);
        let mut items = view
            .list_servers()
            .flat_map(|entry| {
                view.list_items(entry, kind).map(move |item| (&entry.server.name, item))
            })
            .skip(offset);
        let page = items.by_ref().take(PAGE_SIZE).map(|(server_name, item)| {
            let public_id = if kind == CatalogItemKind::Prompt {
                names.get_prompt_name(server_name, &item.id)
            } else {
                uris::qualify_uri(server_name, &item.id)
            };
            item.definition.clone().with_member(kind.get_id_key(), public_id).into()
        });
        (page.collect(), items.next().map(|_| offset + PAGE_SIZE))
    }

    /// Resolves and authorizes `request`, passes it to `send`, and filters the result.
    pub fn route_request(
        &self,
        mut request: ItemRequest,
        exposure: &Exposure,
        send: impl FnOnce(ForwardedRequest) -> Call,
    ) -> Result<Call, CallError> {
        let view = self.context.registry.get_view(&request.caller);
        let kind = match request.method.as_str() {
            "prompts/get" => CatalogItemKind::Prompt,
            "resources/read" => CatalogItemKind::Resource,
            "completion/complete" => return self.route_completion(request, view, exposure, send),
            _ => return route_to_single_server(request, view, exposure, send),
        };
        let public_id = request.params.get_str(kind.get_id_key());
        let item =
            self.resolve_item(&view, &request.caller, exposure, kind, public_id.as_deref())?;
        request.caller.recorder.record_target(&item.entry.server.name, &item.id, &request.params);
        request.params.set(kind.get_id_key(), item.id.as_str());
        Ok(send(request.into_forwarded(&item.entry.server)).map(move |result| {
            Ok(match kind {
                CatalogItemKind::Prompt => qualify_prompt(&item, result?),
                _ => filter_contents(&view, &item, result?),
            })
        }))
    }

    fn route_completion(
        &self,
        mut request: ItemRequest,
        view: CatalogView,
        exposure: &Exposure,
        send: impl FnOnce(ForwardedRequest) -> Call,
    ) -> Result<Call, CallError> {
        let mut reference = request.params.get_object("ref").unwrap_or_default();
        let is_prompt = reference.get_str("type").is_some_and(|kind| kind == "ref/prompt");
        let kind = if is_prompt { CatalogItemKind::Prompt } else { CatalogItemKind::Template };
        let key = if is_prompt { "name" } else { "uri" };
        let ResolvedItem { entry, id, .. } = self.resolve_item(
            &view,
            &request.caller,
            exposure,
            kind,
            reference.get_str(key).as_deref(),
        )?;
        // A combined endpoint always advertises completion, and a keystroke must not start a
        // server that does not support it.
        let is_combined = exposure.get_single_server().is_none();
        let is_unsupported = entry.catalog.as_ref().is_some_and(|catalog| {
            catalog.protocol_version > ProtocolVersion::V2024_11_05
                && catalog.get_capability("completions").is_none()
        });
        if is_combined && is_unsupported {
            return Ok(Call::from_result(build_empty_completion()));
        }
        // Only `key` is authorized, and a server that ignores `type` could read the other key.
        reference.remove(if is_prompt { "uri" } else { "name" });
        request.params.set("ref", reference.with_member(key, id.as_str()));
        Ok(send(request.into_forwarded(&entry.server)).map(move |result| match result {
            Err(CallError::Rpc(error))
                if is_combined && error.get_code() == Some(ErrorCode::METHOD_NOT_FOUND) =>
            {
                build_empty_completion()
            }
            Ok(result) if !is_prompt && !view.has_full_access(&entry.server) => {
                Ok(filter_completion(&view, &entry.server, &id, result))
            }
            result => result,
        }))
    }

    /// Subscribes to the resource with the endpoint's `uri`. Its updates go to `events`.
    pub async fn subscribe_to_resource(
        &self,
        caller: &Caller,
        exposure: &Exposure,
        uri: &str,
        events: EventSender,
    ) -> Result<ResourceSubscription, CallError> {
        let registry = &self.context.registry;
        let view = registry.get_view(caller);
        let ResolvedItem { entry, id, is_qualified } =
            self.resolve_item(&view, caller, exposure, CatalogItemKind::Resource, Some(uri))?;
        let server = entry.server;
        let (update_sender, mut updates) = EventReceiver::channel();
        let subscription = registry
            .subscribe_to_resource(caller.clone(), server.name.clone(), id, update_sender)
            .await?;
        let forward_updates = async move {
            while let CallEvent::Notification { method, params } = updates.next().await {
                if let Some(params) = authorize_resource(&view, &server, is_qualified, params) {
                    events.emit(CallEvent::Notification { method, params });
                }
            }
        };
        Ok(Box::pin(async {
            tokio::select! {
                () = subscription => {}
                () = forward_updates => {}
            }
        }))
    }

    /// A forbidden item gets the same error as an unknown one.
    fn resolve_item(
        &self,
        view: &CatalogView,
        caller: &Caller,
        exposure: &Exposure,
        kind: CatalogItemKind,
        public_id: Option<&str>,
    ) -> Result<ResolvedItem, RpcError> {
        let public_id = public_id
            .ok_or_else(|| RpcError::invalid_params("The request names no prompt or resource."))?;
        let authorize_item = |server_name: &str, id: String, is_qualified| {
            let entry = view.find_server(server_name)?;
            let is_permitted = view.permits_item(&entry.server, kind, &id);
            is_permitted.then(|| ResolvedItem { entry: entry.clone(), id, is_qualified })
        };
        // An upstream URI also occurs in text, where it is not qualified.
        let find_unique_owner = || {
            let mut items = view.list_servers().filter_map(|entry| {
                entry.catalog.as_ref().filter(|catalog| uris::is_uri_listed(catalog, public_id))?;
                authorize_item(&entry.server.name, public_id.into(), false)
            });
            items.next().filter(|_| items.next().is_none())
        };
        let item = match (exposure.get_single_server(), kind) {
            (Some(server_name), _) => authorize_item(server_name, public_id.into(), false),
            (None, CatalogItemKind::Prompt) => self
                .context
                .get_name_table(view)
                .resolve_prompt(public_id)
                .and_then(|(server_name, name)| authorize_item(server_name, name.into(), true)),
            (None, _) => uris::split_qualified_uri(public_id)
                .and_then(|(server_name, uri)| authorize_item(server_name, uri, true))
                .or_else(find_unique_owner),
        };
        if let Some(item) = item {
            caller.recorder.record_target(&item.entry.server.name, &item.id, &RawObject::new());
            return Ok(item);
        }
        let server_name = exposure.get_single_server().unwrap_or_default();
        caller.recorder.record_target(server_name, public_id, &RawObject::new());
        caller.recorder.record_rejection(RejectionReason::ForbiddenOrUnknown);
        Err(match kind {
            CatalogItemKind::Prompt => {
                RpcError::invalid_params(format!("Unknown prompt `{public_id:.128}`."))
            }
            _ => RpcError::resource_not_found(public_id),
        })
    }
}

/// Returns the result of `completion/complete` without any value.
pub fn build_empty_completion() -> CallResult {
    Ok(RawObject::from_value(&json!({ "completion": { "values": [] } })))
}

/// Routes the server's paginated list methods, and the methods unknown to the gateway.
fn route_to_single_server(
    request: ItemRequest,
    view: CatalogView,
    exposure: &Exposure,
    send: impl FnOnce(ForwardedRequest) -> Call,
) -> Result<Call, CallError> {
    let kind = CatalogItemKind::from_list_method(&request.method);
    let entry = exposure.get_single_server().and_then(|name| view.find_server(name));
    let Some(entry) = entry.filter(|entry| kind.is_some() || view.has_full_access(&entry.server))
    else {
        request.caller.recorder.record_rejection(RejectionReason::ForbiddenOrUnknown);
        return Err(RpcError::method_not_found(&request.method).into());
    };
    let server = entry.server.clone();
    request.caller.recorder.record_target(&server.name, "", &request.params);
    let call = send(request.into_forwarded(&server));
    let Some(kind) = kind.filter(|_| !view.has_full_access(&server)) else { return Ok(call) };
    Ok(call.map(move |page| {
        let is_permitted = |item: &RawObject| {
            item.get_str(kind.get_id_key()).is_some_and(|id| view.permits_item(&server, kind, &id))
        };
        Ok(page?.filter_map_objects(kind.get_result_key(), |item| Some(item).filter(is_permitted)))
    }))
}

fn qualify_prompt(item: &ResolvedItem, result: RawObject) -> RawObject {
    match &item.entry.catalog {
        Some(catalog) if item.is_qualified && catalog.has_resources => {
            uris::qualify_result_uris(&item.entry.server.name, catalog, result)
        }
        _ => result,
    }
}

/// Reading a directory may return the resources in it, each of which must be authorized.
fn filter_contents(view: &CatalogView, item: &ResolvedItem, result: RawObject) -> RawObject {
    let server = &item.entry.server;
    if !item.is_qualified && view.has_full_access(server) {
        return result;
    }
    result.filter_map_objects("contents", |content| {
        authorize_resource(view, server, item.is_qualified, content)
    })
}

/// Returns `object` with its `uri` in the caller's form, or `None` if that URI is forbidden.
fn authorize_resource(
    view: &CatalogView,
    server: &ServerConfig,
    is_qualified: bool,
    object: RawObject,
) -> Option<RawObject> {
    let uri = object.get_str("uri").unwrap_or_default();
    if !view.permits_item(server, CatalogItemKind::Resource, &uri) {
        return None;
    }
    Some(if is_qualified { uris::qualify_uri_field(&server.name, object, "uri") } else { object })
}

/// Removes the values that would reveal forbidden resources.
fn filter_completion(
    view: &CatalogView,
    server: &ServerConfig,
    template: &str,
    result: RawObject,
) -> RawObject {
    let prefix = template.split('{').next().unwrap_or_default();
    result.map_object("completion", |completion| {
        let mut values: Vec<String> = completion.decode_member("values").unwrap_or_default();
        values.retain(|value| {
            view.permits_item(server, CatalogItemKind::Resource, &format!("{prefix}{value}"))
        });
        RawObject::new().with_member("values", RawJson::from_value(&values))
    })
}
