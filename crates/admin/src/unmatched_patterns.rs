//! Finds the config's patterns that match no tool. Such a `deny` pattern has no effect.

use std::collections::HashMap;

use gateway_core::{
    catalog::{CatalogItemKind, CatalogSnapshot, ServerCatalogEntry},
    permissions::AccessPattern,
    registry::KnownToolQueries,
};
use gateway_store::Store;

use crate::settings::AdminSettings;

/// Returns one warning for each pattern. Every pattern matches a server whose catalog is unknown.
pub async fn find_unmatched_patterns(
    settings: &AdminSettings,
    snapshot: &CatalogSnapshot,
    store: &Store,
) -> Vec<String> {
    let mut per_user_tools = HashMap::<_, Vec<_>>::new();
    if snapshot.entries().iter().any(|entry| entry.server.requires_user_credential()) {
        for (server, tool) in store.list_known_tool_names().await.unwrap_or_default() {
            per_user_tools.entry(server).or_default().push(tool);
        }
    }
    let has_matching_tool =
        |entry: &ServerCatalogEntry, matches: &dyn Fn(&str) -> bool| match per_user_tools
            .get(&entry.server.name)
            .filter(|_| entry.server.requires_user_credential())
        {
            Some(tools) => tools.iter().any(|tool| matches(tool)),
            None => entry
                .upstream_catalog
                .as_ref()
                .is_none_or(|catalog| catalog.tools.iter().any(|tool| matches(&tool.name))),
        };
    let has_match = |pattern: &AccessPattern| {
        snapshot.entries().iter().filter(|entry| pattern.matches_server(&entry.server.name)).any(
            |entry| {
                let matches = |name: &str| pattern.matches(&entry.server.name, name);
                let mut items =
                    CatalogItemKind::ALL.into_iter().flat_map(|kind| entry.get_items(kind));
                // A resource need not be listed to exist.
                has_matching_tool(entry, &matches)
                    || items.any(|item| matches(&item.id))
                    || pattern.get_tool_pattern().contains(':')
            },
        )
    };
    let mut unmatched = Vec::new();
    for (name, group) in settings.auth.groups.iter() {
        let allow = group.allow.iter().filter(|pattern| !has_match(pattern));
        unmatched.extend(allow.map(|pattern| format!("groups.{name}.allow: `{pattern}`")));
        let deny = group.deny.iter().filter(|pattern| !has_match(&pattern.to_case_insensitive()));
        unmatched.extend(deny.map(|pattern| format!("groups.{name}.deny: `{pattern}`")));
    }
    unmatched.extend(
        settings
            .pinned_tools
            .iter()
            .filter(|pattern| !has_match(pattern))
            .map(|pattern| format!("search.pinned: `{pattern}`")),
    );
    for entry in snapshot.entries() {
        let server = &entry.server;
        let name = &entry.server.name;
        let confirm = server
            .confirm
            .iter()
            .filter(|glob| !has_matching_tool(entry, &|tool| glob.matches_ignore_case(tool)));
        unmatched.extend(confirm.map(|glob| format!("servers.{name}.confirm: `{glob}`")));
        for (setting, globs) in [
            ("include_tools", server.include_tools.as_deref()),
            ("exclude_tools", Some(&server.exclude_tools)),
        ] {
            let unused = globs
                .into_iter()
                .flatten()
                .filter(|glob| !has_matching_tool(entry, &|tool| glob.matches(tool)));
            unmatched.extend(unused.map(|glob| format!("servers.{name}.{setting}: `{glob}`")));
        }
        let overridden =
            server.tools.keys().filter(|name| !has_matching_tool(entry, &|tool| tool == *name));
        unmatched.extend(overridden.map(|tool| format!("servers.{name}.tools: `{tool}`")));
    }
    unmatched.into_iter().map(|pattern| pattern + " matches no tool").collect()
}
