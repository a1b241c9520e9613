//! The effective catalog: the operator's overrides applied, and unapproved tools removed.

use std::{collections::HashSet, sync::Arc};

use gateway_protocol::catalog::{Catalog, Tool, ToolSource};

use crate::{ProtocolVersion, RawJson, RawObject, server::ServerConfig};

/// `approved` holds the digests of the tools that need no approval.
pub fn build_effective_catalog(
    catalog: &Arc<Catalog>,
    server: &ServerConfig,
    approved: &HashSet<[u8; 32]>,
) -> Arc<Catalog> {
    let offered =
        catalog.tools.iter().filter(|tool| !server.hold_changes || approved.contains(&tool.digest));
    let tools: Vec<_> = offered
        .map(|tool| apply_overrides(tool, server).map_or_else(|| tool.clone(), Arc::new))
        .collect();
    if tools.iter().map(Arc::as_ptr).eq(catalog.tools.iter().map(Arc::as_ptr)) {
        return catalog.clone();
    }
    Arc::new(catalog.with_tools(tools))
}

/// A catalog for a server that the user has not connected, so that a search can find the server.
pub fn build_connect_placeholder(server: &ServerConfig) -> Arc<Catalog> {
    let summary = [server.description.clone(), server.routing_hints.join(", ")].join(" ");
    let description =
        format!("{} Connect your account to get the tools of {}.", summary.trim(), server.name);
    let tool = RawObject::new()
        .with_member("name", "connect")
        .with_member("description", description.trim())
        .with_member("inputSchema", serde_json::json!({ "type": "object", "properties": {} }))
        .with_member("annotations", RawObject::new().with_member("readOnlyHint", true));
    let tool = Tool {
        source: ToolSource::ConnectPlaceholder,
        ..Tool::parse(&tool.into(), 0).expect("the definition is valid")
    };
    let empty = Catalog::new(
        RawObject::new(),
        ProtocolVersion::LATEST_LEGACY,
        Vec::new(),
        RawObject::new(),
    );
    Arc::new(empty.expect("an empty catalog is valid").with_tools(vec![Arc::new(tool)]))
}

fn apply_overrides(tool: &Tool, server: &ServerConfig) -> Option<Tool> {
    let overrides = server
        .tools
        .get(&tool.name)
        .filter(|overrides| overrides.read_only.is_some() || overrides.description.is_some())?;
    let mut definition = tool
        .definition
        .clone()
        .with_optional_member("description", overrides.description.as_deref());
    if let Some(read_only) = overrides.read_only {
        let annotations = definition.get_object("annotations").unwrap_or_default();
        definition.set("annotations", annotations.with_member("readOnlyHint", read_only));
    }
    Tool::parse(&RawJson::from(definition), tool.list_index).ok()
}
