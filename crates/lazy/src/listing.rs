//! The result of `tools/list`. Its text is part of every model request, so it is kept short.

use std::sync::Arc;

use gateway_core::{
    Caller, ProtocolVersion, RawObject, ToolListing,
    catalog::{CatalogView, ToolTarget},
    server::ServerConfig,
};
use serde_json::json;

use crate::{
    Exposure, LazySettings, NameTable, activation::ActivationSessions, context::LazyContext,
    names::ActivationTool, uris,
};

/// Bounds the search tool's description, which some clients truncate at 2 KB.
const MAX_SERVER_LIST_BYTES: usize = 600;

#[derive(Clone)]
pub struct ToolLister {
    pub(crate) context: Arc<LazyContext>,
    pub(crate) sessions: Arc<ActivationSessions>,
}

impl ToolLister {
    /// The list is sorted and has no runtime state, so it is byte-identical until a tool changes.
    pub fn list_tools(
        &self,
        view: &CatalogView,
        caller: &Caller,
        exposure: &Exposure,
    ) -> Vec<RawObject> {
        let names = self.context.get_name_table(view);
        let mut definitions = self.build_builtin_definitions(view, caller, exposure);
        for target in self.collect_listed_targets(view, caller, exposure) {
            definitions.push(build_tool_definition(
                &self.context.settings.load(),
                &names,
                &target,
                caller,
                exposure,
            ));
        }
        definitions
    }

    /// Returns the instructions of the servers whose tools are always listed, and never searched.
    pub fn collect_instructions(&self, view: &CatalogView, exposure: &Exposure) -> Option<String> {
        let sections: Vec<_> = view
            .list_servers()
            .filter(|entry| *exposure == Exposure::Direct || entry.server.auto_activate)
            .filter_map(|entry| {
                let instructions = entry.catalog.as_ref()?.get_instructions()?;
                Some(format!("# {}\n{instructions}", entry.server.name))
            })
            .collect();
        (!sections.is_empty()).then(|| sections.join("\n\n"))
    }

    pub(crate) fn estimate_saved_bytes(&self, caller: &Caller) -> usize {
        let view = self.context.registry.get_view(caller);
        let total_bytes: usize =
            view.list_targets().map(|target| count_definition_bytes(&target.tool.definition)).sum();
        let listed_tools = self.list_tools(&view, caller, &Exposure::Search);
        total_bytes.saturating_sub(listed_tools.iter().map(count_definition_bytes).sum())
    }

    pub(crate) fn build_builtin_definitions(
        &self,
        view: &CatalogView,
        caller: &Caller,
        exposure: &Exposure,
    ) -> Vec<RawObject> {
        let names = self.context.get_name_table(view);
        let mut definitions = Vec::new();
        if exposure.has_search_tool() {
            let [search, call_tool, call_read_only] = build_router_tools(&names, view);
            definitions.push(search);
            definitions.push(with_task_support(call_tool, caller));
            definitions.push(with_task_support(call_read_only, caller));
        }
        for ((tool, provider), name) in self.context.builtin_tools.iter().zip(&names.builtin_names)
        {
            let is_listed = match tool.listing {
                _ if matches!(exposure, Exposure::Server(_)) => false,
                ToolListing::Always => true,
                ToolListing::ExceptSearch => *exposure != Exposure::Search,
                ToolListing::WithSearchTool => exposure.has_search_tool(),
                ToolListing::WithUserDirectory => {
                    *exposure != Exposure::Search
                        && view.list_servers().any(|entry| entry.server.uses_user_directory())
                }
                ToolListing::Never => false,
            };
            if is_listed && provider.is_enabled() {
                let definition = tool.to_definition().with_member("name", name.as_str());
                definitions.push(match provider.get_timeout(tool.name) {
                    Some(_) => with_task_support(definition, caller),
                    None => definition,
                });
            }
        }
        if *exposure == Exposure::Activate {
            for entry in view.list_servers() {
                let build_tool = |tool| build_activation_tool(&names, tool, &entry.server);
                definitions.extend(ActivationTool::ALL.map(build_tool));
            }
        }
        definitions
    }

    pub(crate) fn collect_listed_targets(
        &self,
        view: &CatalogView,
        caller: &Caller,
        exposure: &Exposure,
    ) -> Vec<ToolTarget> {
        if let Some(server_name) = exposure.get_single_server() {
            let is_shadowed = |name: &str| {
                matches!(exposure, Exposure::Bridge(_))
                    && self.context.builtin_tools.iter().any(|(tool, _)| tool.name == name)
            };
            let mut targets: Vec<_> = view
                .find_server(server_name)
                .into_iter()
                .flat_map(|entry| view.list_targets_including_app_only(entry))
                .filter(|target| !is_shadowed(&target.tool.name))
                .collect();
            targets.sort_by_key(|target| target.tool.list_index);
            return targets;
        }
        let settings = self.context.settings.load();
        let patterns = &settings.pinned_tools;
        let session =
            self.sessions.find_session(caller).filter(|_| *exposure == Exposure::Activate);
        let mut targets = Vec::new();
        for entry in view.list_servers() {
            let server = &entry.server;
            if *exposure == Exposure::Direct
                || server.auto_activate
                || session.as_ref().is_some_and(|session| session.is_server_listed(&server.name))
            {
                targets.extend(view.list_server_targets(entry));
            } else if !server.confirm.is_empty()
                || patterns.iter().any(|pattern| pattern.matches_server(&server.name))
            {
                let is_pinned = |ToolTarget { tool, .. }: &ToolTarget| {
                    server.requires_confirmation(&tool.name)
                        || patterns.iter().any(|pattern| pattern.matches(&server.name, &tool.name))
                };
                targets.extend(view.list_server_targets(entry).filter(is_pinned));
            }
        }
        targets
    }
}

/// Returns the upstream definition, with only the changes that `exposure` requires.
pub fn build_tool_definition(
    settings: &LazySettings,
    names: &NameTable,
    target: &ToolTarget,
    caller: &Caller,
    exposure: &Exposure,
) -> RawObject {
    let mut definition = with_task_support(target.tool.definition.clone(), caller);
    if exposure.get_single_server().is_none() {
        definition.set("name", names.get_tool_name(target));
        definition = uris::qualify_definition_uris(&target.server.name, definition);
    }
    // A strict client would reject a task handle, a preview, or a result wrapped for the legacy
    // protocol, because it does not match `outputSchema`.
    let is_supported_schema = |schema: RawObject| {
        caller.protocol_version.is_modern()
            || schema.get_str("type").is_some_and(|kind| kind == "object")
    };
    if may_replace_result(settings, target, caller, exposure)
        || !definition.get_object("outputSchema").is_some_and(is_supported_schema)
    {
        definition.remove("outputSchema");
    }
    if exposure.has_sync_parameter()
        && !target.tool.has_parameter("sync")
        && let Some(schema) = target.tool.input_schema.as_object()
    {
        let sync = json!({ "type": "boolean", "description": "Wait; never return a task" });
        let properties =
            schema.get_object("properties").unwrap_or_default().with_member("sync", sync);
        definition.set("inputSchema", schema.with_member("properties", properties));
    }
    definition
}

/// Whether a call of the listed tool may return a handle or a preview. A native task is neither.
fn may_replace_result(
    settings: &LazySettings,
    ToolTarget { server, tool, .. }: &ToolTarget,
    caller: &Caller,
    exposure: &Exposure,
) -> bool {
    let promotion_delay =
        server.get_promotion_delay(&tool.name).unwrap_or(settings.promotion_delay);
    let may_return_handle = !matches!(exposure, Exposure::Server(_))
        && !caller.supports_tasks
        && promotion_delay < server.get_call_timeout(&tool.name);
    let may_return_preview =
        settings.has_previews && exposure.has_search_tool() && !uris::has_app(&tool.definition);
    may_return_handle || may_return_preview
}

/// Counts the members that a client passes to its model.
pub fn count_definition_bytes(definition: &RawObject) -> usize {
    ["name", "description", "inputSchema"]
        .iter()
        .filter_map(|key| definition.get(key))
        .map(|value| value.as_text().len())
        .sum()
}

/// The gateway can run any tool with or without a native task, whatever its server requires.
fn with_task_support(mut definition: RawObject, caller: &Caller) -> RawObject {
    if caller.protocol_version == ProtocolVersion::V2025_11_25 {
        let execution = definition.get_object("execution").unwrap_or_default();
        return definition
            .with_member("execution", execution.with_member("taskSupport", "optional"));
    }
    definition.remove("execution");
    definition
}

fn build_activation_tool(
    names: &NameTable,
    tool: ActivationTool,
    server: &ServerConfig,
) -> RawObject {
    let name = &server.name;
    let description = match tool {
        ActivationTool::Activate => {
            format!("Add the tools of {name} for this turn. {}", server.description)
        }
        ActivationTool::Deactivate => format!("Remove the tools of {name} and stop it."),
    };
    RawObject::from_value(&json!({
        "name": names.get_activation_tool_name(tool, name),
        "description": description.trim_end(),
        "inputSchema": { "type": "object", "properties": {} },
    }))
}

fn build_router_tools(names: &NameTable, view: &CatalogView) -> [RawObject; 3] {
    let string = json!({ "type": "string" });
    let read_only = json!({ "readOnlyHint": true });
    let call_schema = json!({
        "type": "object",
        "properties": {
            "name": string,
            "arguments": { "type": "object" },
            "sync": { "type": "boolean" },
        },
        "required": ["name"],
    });
    let server_list = format_server_list(view);
    let search = json!({
        "name": names.search,
        "description": format!("Find tools. Servers: {server_list}"),
        "inputSchema": {
            "type": "object",
            "properties": {
                "query": { "type": "string", "description": "An action, in English" },
                "serverName": string,
                "limit": { "type": "integer" },
            },
            "required": ["query"],
        },
        "annotations": read_only,
        // Claude Code would otherwise defer this tool to its own tool search.
        "_meta": { "anthropic/alwaysLoad": true },
    });
    let call_tool = json!({
        "name": names.call_tool,
        "description": "Call a found tool. A slow call returns a taskId, unless sync is true.",
        "inputSchema": call_schema,
    });
    let call_read_only = json!({
        "name": names.call_read_only,
        "description": "Call a found tool that is readOnly.",
        "inputSchema": call_schema,
        "annotations": read_only,
    });
    [search, call_tool, call_read_only].map(|tool| RawObject::from_value(&tool))
}

/// A model is more likely to search when the description names the servers.
pub fn format_server_list(view: &CatalogView) -> String {
    let names: Vec<&str> = view.list_servers().map(|entry| entry.server.name.as_str()).collect();
    let mut byte_count = 0;
    let included_names = names.iter().take_while(|name| {
        byte_count += name.len() + 2;
        byte_count <= MAX_SERVER_LIST_BYTES
    });
    match included_names.count() {
        0 => "none".into(),
        count if count == names.len() => names.join(", "),
        count => format!("{} and {} more", names[..count].join(", "), names.len() - count),
    }
}

/// Returns the list without a gateway: every permitted tool, in its server's order.
pub fn list_all_tools(names: &NameTable, view: &CatalogView) -> Vec<RawObject> {
    let mut targets: Vec<_> = view.list_targets().collect();
    targets.sort_by_cached_key(|target| (target.server.name.clone(), target.tool.list_index));
    targets
        .iter()
        .map(|target| {
            target.tool.definition.clone().with_member("name", names.get_tool_name(target))
        })
        .collect()
}
