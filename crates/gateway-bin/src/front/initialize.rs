//! The result of `initialize` and `server/discover`, for the gateway or for a single server.

use std::sync::Arc;

use gateway_core::{
    CallError, Caller, ProtocolVersion, RawJson, RawObject, catalog::Catalog, registry::Registry,
};
use gateway_lazy::Exposure;
use gateway_protocol::{
    self as protocol, ErrorCode, RpcError, TASKS_EXTENSION_ID, meta, with_meta,
};
use gateway_scheduler::offload;
use serde_json::json;

use super::{handles::McpHandles, version_compat::list_supported_versions};

pub async fn build_initialize_result(
    handles: &McpHandles,
    caller: &Caller,
    exposure: &Exposure,
) -> RawObject {
    // If the server cannot start, the handshake still succeeds and `tools/list` returns the error.
    let catalog = load_endpoint_catalog(&handles.registry, caller, exposure).await.ok().flatten();
    offload().await;
    let view = handles.registry.get_view(caller);
    let server_name = exposure.get_single_server();
    let mut result = if server_name.is_some() {
        catalog.map_or_default(|catalog| catalog.initialize_result.clone())
    } else {
        let capabilities = json!({
            "prompts": { "listChanged": true },
            "resources": { "listChanged": true },
            "completions": {},
            "logging": {},
        });
        RawObject::new().with_member("capabilities", capabilities).with_optional_member(
            "instructions",
            handles.lazy.lister.collect_instructions(&view, exposure),
        )
    };
    let mut capabilities = result.get_object("capabilities").unwrap_or_default();
    let entry = server_name.and_then(|name| view.find_server(name));
    if entry.is_some_and(|entry| !view.has_full_access(&entry.server)) {
        // Their methods are rejected without full access, because no access rule covers them.
        capabilities.remove("experimental");
        capabilities.remove("extensions");
    }
    let version = caller.protocol_version;
    result.set("capabilities", add_gateway_capabilities(capabilities, version, exposure));
    let server_info =
        result.get("serverInfo").cloned().unwrap_or_else(protocol::build_implementation_info);
    if !version.is_modern() {
        return result
            .with_member("serverInfo", server_info)
            .with_member("protocolVersion", version.as_str());
    }
    result.remove("serverInfo");
    result.remove("protocolVersion");
    result.set("supportedVersions", RawJson::from_value(&list_supported_versions()));
    with_meta(result, meta::SERVER_INFO, server_info)
}

/// Returns the catalog of the endpoint's single server, and fetches it if it is missing.
pub async fn load_endpoint_catalog(
    registry: &Arc<Registry>,
    caller: &Caller,
    exposure: &Exposure,
) -> Result<Option<Arc<Catalog>>, CallError> {
    let Some(server_name) = exposure.get_single_server() else { return Ok(None) };
    let find_entry = || registry.get_view(caller).find_server(server_name).cloned();
    // A user who has not connected the server gets a catalog with the connect tool.
    if find_entry().is_none_or(|entry| registry.is_catalog_missing(caller, &entry)) {
        registry.ensure_catalog(caller, server_name).await.map_err(|error| {
            RpcError::new(ErrorCode::INTERNAL_ERROR, format!("server `{server_name}`: {error}"))
        })?;
    }
    Ok(find_entry().and_then(|entry| entry.catalog))
}

/// The gateway implements tool list notifications and tasks, whatever the server supports.
fn add_gateway_capabilities(
    mut capabilities: RawObject,
    version: ProtocolVersion,
    exposure: &Exposure,
) -> RawObject {
    let mut add_capability = |name, key, value: RawJson| {
        let capability = capabilities.get_object(name).unwrap_or_default();
        capabilities.set(name, capability.with_member(key, value));
    };
    add_capability("tools", "listChanged", true.into());
    if !matches!(exposure, Exposure::Server(_)) {
        add_capability("resources", "subscribe", true.into());
    }
    if version.is_modern() {
        add_capability("extensions", TASKS_EXTENSION_ID, RawJson::EMPTY_OBJECT);
    } else if let Some(mut extensions) =
        capabilities.remove("extensions").and_then(|value| value.as_object())
    {
        extensions.remove(TASKS_EXTENSION_ID);
        if !extensions.is_empty() {
            capabilities.set("extensions", extensions);
        }
    }
    capabilities.remove("tasks");
    if version == ProtocolVersion::V2025_11_25 {
        let tasks = json!({ "list": {}, "cancel": {}, "requests": { "tools": { "call": {} } } });
        capabilities.set("tasks", tasks);
    }
    capabilities
}
