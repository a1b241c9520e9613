//! Names that are not in the caller's view: unknown, forbidden, or in a catalog not yet fetched.

use std::{cmp::Reverse, sync::Arc};

use gateway_core::{
    Caller, RawObject, audit::RejectionReason, catalog::CatalogView, server::ServerConfig,
};
use gateway_scheduler::run_offloaded;

use crate::{Exposure, NameTable};

/// Returns the servers without a catalog that may have the tool `name`, most likely first, each
/// with its predicted name for the tool. `mcp__a__b__c` matches both the servers `a` and `a__b`.
pub fn find_candidates(
    names: &NameTable,
    view: &CatalogView,
    exposure: &Exposure,
    name: &str,
) -> Vec<(Arc<ServerConfig>, String)> {
    let naming = &names.naming;
    let servers = view
        .list_servers()
        .filter(|entry| entry.upstream_catalog.is_none())
        .map(|entry| entry.server.clone());
    if let Some(server_name) = exposure.get_single_server() {
        let servers = servers.filter(|server| server.name == server_name);
        return servers.map(|server| (server, name.into())).collect();
    }
    let mut servers: Vec<_> =
        servers.filter(|server| naming.matches_server_prefix(name, &server.name)).collect();
    servers.sort_by_key(|server| {
        Reverse((naming.find_configured_tool(name, server).is_some(), server.name.len()))
    });
    let add_tool_name = |server: Arc<ServerConfig>| {
        let tool_name = predict_tool_name(names, name, &server);
        (server, tool_name)
    };
    servers.into_iter().map(add_tool_name).collect()
}

/// The result is exact unless `name` is sanitized or hashed and the tool has no settings.
fn predict_tool_name(names: &NameTable, name: &str, server: &ServerConfig) -> String {
    let configured_tool = names.naming.find_configured_tool(name, server);
    let prefix = names.naming.format_server_prefix(&server.name);
    configured_tool.unwrap_or_else(|| name.trim_prefix(&prefix)).into()
}

/// Only the audit log distinguishes a forbidden tool from an unknown one.
pub fn record_unknown_tool(
    caller: &Caller,
    names: &NameTable,
    view: &CatalogView,
    exposure: &Exposure,
    name: &str,
) {
    let (server_name, tool_name) = match exposure.get_single_server() {
        Some(server_name) => (server_name, name),
        None => names.get_upstream_name(name).unwrap_or(("", name)),
    };
    let entry = view.snapshot().find_entry(server_name);
    let catalog = entry.and_then(|entry| entry.upstream_catalog.as_ref());
    let exists = catalog.is_some_and(|catalog| catalog.find_tool(tool_name).is_some());
    caller.recorder.record_target(server_name, tool_name, &RawObject::new());
    let reason = if exists { RejectionReason::Forbidden } else { RejectionReason::Unknown };
    caller.recorder.record_rejection(reason);
}

pub async fn describe_unknown_tool(
    names: Arc<NameTable>,
    view: CatalogView,
    exposure: Exposure,
    name: String,
) -> String {
    run_offloaded(move || {
        let mut message = format!("Unknown tool `{name:.128}`.");
        let suggestions = names.suggest_names(&view, exposure.get_single_server(), &name);
        if !suggestions.is_empty() {
            message += &format!(" Did you mean {}?", suggestions.join(", "));
        }
        if exposure.has_search_tool() {
            message += &format!(" Find tools with {}.", names.search);
        }
        message
    })
    .await
}
