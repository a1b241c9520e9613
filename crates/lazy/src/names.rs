//! Public tool and prompt names. They resolve by table, because any name can contain `__`.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Weak},
};

use gateway_base::{FastHashBuilder, compute_sha256_hex};
use gateway_core::{
    ROUTER_TOOL_PREFIX,
    catalog::{CatalogItemKind, CatalogSnapshot, CatalogView, ToolTarget},
    server::ServerConfig,
};

const HASH_DIGITS: usize = 12;
const MAX_SUGGESTIONS: usize = 3;
const MIN_SIMILARITY: f64 = 0.5;

#[derive(Clone, Debug, PartialEq)]
pub struct NamingScheme {
    pub prefix: String,
    pub max_length: usize,
}

impl NamingScheme {
    /// Returns the prefix of the server's tool names, before any truncation.
    pub fn format_server_prefix(&self, server: &str) -> String {
        format!("{}{server}__", self.prefix)
    }

    /// Returns the public name of the built-in tool `name`.
    pub fn format_builtin_name(&self, name: &str) -> String {
        name.strip_prefix(ROUTER_TOOL_PREFIX)
            .map_or_else(|| name.into(), |tool| self.format_name("router", tool))
    }

    /// Whether `name`, which may be truncated, can belong to one of the server's tools.
    pub(crate) fn matches_server_prefix(&self, name: &str, server: &str) -> bool {
        let prefix = self.format_server_prefix(server);
        name.starts_with(&prefix[..prefix.len().min(self.get_truncated_length())])
    }

    /// The tool with settings in `server.tools` whose public name is `name`. It needs no catalog.
    pub(crate) fn find_configured_tool<'a>(
        &self,
        name: &str,
        server: &'a ServerConfig,
    ) -> Option<&'a str> {
        server.tools.keys().map(String::as_str).find(|tool| {
            self.format_plain_name(&server.name, tool) == name
                || self.format_hashed_name(&server.name, tool) == name
        })
    }

    fn get_truncated_length(&self) -> usize {
        self.max_length - HASH_DIGITS - 1
    }

    fn format_plain_name(&self, server: &str, tool: &str) -> String {
        let sanitize_char = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
        self.format_server_prefix(server).chars().chain(tool.chars()).map(sanitize_char).collect()
    }

    /// The hash depends only on `server` and `tool`, so it is stable across restarts.
    fn format_hashed_name(&self, server: &str, tool: &str) -> String {
        let plain_name = self.format_plain_name(server, tool);
        let hash = compute_sha256_hex(format!("{server}/{tool}"));
        format!("{plain_name:.0$}_{hash:.HASH_DIGITS$}", self.get_truncated_length())
    }

    fn format_name(&self, server: &str, tool: &str) -> String {
        let name = self.format_plain_name(server, tool);
        if name.len() <= self.max_length { name } else { self.format_hashed_name(server, tool) }
    }
}

/// The two tools that the gateway adds to each server.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ActivationTool {
    Activate,
    Deactivate,
}

impl ActivationTool {
    pub const ALL: [Self; 2] = [Self::Activate, Self::Deactivate];
}

pub struct NameTable {
    /// Also prevents reuse of the snapshot's address, which is the cache key.
    snapshot: Weak<CatalogSnapshot>,
    pub(crate) naming: NamingScheme,
    pub search: String,
    pub call_tool: String,
    pub call_read_only: String,
    /// In the order of `LazyContext::builtin_tools`.
    pub(crate) builtin_names: Vec<String>,
    tools: NameMapping,
    prompts: NameMapping,
    activation_tools: HashMap<String, (ActivationTool, String)>,
}

#[derive(Default)]
struct NameMapping {
    /// Maps a public name to the server's name and the item's upstream name.
    upstream_names: HashMap<String, (String, String), FastHashBuilder>,
    colliding_names: HashSet<String>,
}

impl NameMapping {
    /// All names in a collision get a hash. If one stayed plain, a catalog that arrived later could
    /// silently turn that name into another tool.
    fn new<'a>(
        naming: &NamingScheme,
        mut reserved_names: HashSet<String>,
        items: impl Iterator<Item = (&'a String, &'a String)> + Clone,
    ) -> Self {
        let plain_names =
            items.clone().map(|(server, item_name)| naming.format_name(server, item_name));
        let mut table = Self {
            colliding_names: plain_names
                .filter(|name| !reserved_names.insert(name.clone()))
                .collect(),
            upstream_names: HashMap::default(),
        };
        table.upstream_names = items
            .map(|(server, item_name)| {
                (
                    table.get_public_name(naming, server, item_name),
                    (server.clone(), item_name.clone()),
                )
            })
            .collect();
        table
    }

    fn get_public_name(&self, naming: &NamingScheme, server: &str, item_name: &str) -> String {
        let name = naming.format_name(server, item_name);
        if self.colliding_names.contains(&name) {
            naming.format_hashed_name(server, item_name)
        } else {
            name
        }
    }
}

impl NameTable {
    pub(crate) fn new(snapshot: &Arc<CatalogSnapshot>, naming: NamingScheme) -> Self {
        let [search, call_tool, call_read_only] =
            ["search_and_activate", "call_tool", "call_read_only"]
                .map(|tool| naming.format_name("router", tool));

        let mut names = Self {
            snapshot: Arc::downgrade(snapshot),
            naming,
            builtin_names: Vec::new(),
            search,
            call_tool,
            call_read_only,
            tools: NameMapping::default(),
            prompts: NameMapping::default(),
            activation_tools: HashMap::new(),
        };
        let entries = || snapshot.entries().iter();
        let activation_tools = entries()
            .flat_map(|entry| ActivationTool::ALL.map(|tool| (tool, entry.server.name.clone())));
        names.activation_tools = activation_tools
            .map(|(tool, server)| (names.get_activation_tool_name(tool, &server), (tool, server)))
            .collect();

        let reserved = [&names.search, &names.call_tool, &names.call_read_only]
            .into_iter()
            .chain(names.activation_tools.keys());
        let tools = entries().flat_map(|entry| {
            entry.get_tools().iter().map(|tool| (&entry.server.name, &tool.name))
        });
        let prompts = entries().flat_map(|entry| {
            entry
                .get_items(CatalogItemKind::Prompt)
                .iter()
                .map(|prompt| (&entry.server.name, &prompt.id))
        });
        names.tools = NameMapping::new(&names.naming, reserved.cloned().collect(), tools);
        names.prompts = NameMapping::new(&names.naming, HashSet::new(), prompts);
        names
    }

    pub(crate) fn is_in_use(&self) -> bool {
        self.snapshot.strong_count() > 0
    }

    pub fn get_tool_name(&self, target: &ToolTarget) -> String {
        self.tools.get_public_name(&self.naming, &target.server.name, &target.tool.name)
    }

    pub(crate) fn get_prompt_name(&self, server: &str, prompt: &str) -> String {
        self.prompts.get_public_name(&self.naming, server, prompt)
    }

    pub(crate) fn resolve_prompt(&self, name: &str) -> Option<(&str, &str)> {
        self.prompts.upstream_names.get(name).map(|(server, prompt)| (&**server, &**prompt))
    }

    pub(crate) fn get_activation_tool_name(&self, tool: ActivationTool, server: &str) -> String {
        let action = if tool == ActivationTool::Activate { "activate" } else { "deactivate" };
        let plain_name = self.naming.format_plain_name(server, action);
        // The hash input has a space, so it differs from that of an upstream tool.
        if plain_name.len() <= self.naming.max_length {
            plain_name
        } else {
            self.naming.format_hashed_name(server, &format!("{action} switch"))
        }
    }

    pub(crate) fn resolve_activation_tool(
        &self,
        view: &CatalogView,
        name: &str,
    ) -> Option<(ActivationTool, Arc<ServerConfig>)> {
        let (tool, server) = self.activation_tools.get(name)?;
        Some((*tool, view.find_server(server)?.server.clone()))
    }

    /// Returns the server and the tool of a public name, without authorization.
    pub(crate) fn get_upstream_name(&self, name: &str) -> Option<(&str, &str)> {
        self.tools.upstream_names.get(name).map(|(server, tool)| (&**server, &**tool))
    }

    pub fn resolve_tool(&self, view: &CatalogView, name: &str) -> Option<ToolTarget> {
        let (server, tool) = self.get_upstream_name(name)?;
        view.find_target(server, tool)
    }

    /// Returns the permitted names that are most similar to `name`, with or without their prefix.
    pub(crate) fn suggest_names(
        &self,
        view: &CatalogView,
        single_server: Option<&str>,
        name: &str,
    ) -> Vec<String> {
        let normalize =
            |name: &str| format!("{:.128}", name.trim_prefix(&self.naming.prefix)).to_lowercase();
        let normalized_name = normalize(name);
        let view =
            single_server.map_or_else(|| view.clone(), |server| view.with_server_filter(server));
        let get_listed_name = |target: &ToolTarget| {
            if single_server.is_some() {
                target.tool.name.clone()
            } else {
                self.get_tool_name(target)
            }
        };
        let similarity =
            |name: &str| strsim::normalized_levenshtein(&normalized_name, &normalize(name));
        let mut candidates: Vec<_> =
            (view.list_targets().map(|target| (get_listed_name(&target), target)))
                .map(|(public_name, target)| {
                    (similarity(&public_name).max(similarity(&target.tool.name)), public_name)
                })
                .filter(|(score, _)| *score >= MIN_SIMILARITY)
                .collect();
        candidates.sort_by(|a, b| b.0.total_cmp(&a.0));
        candidates.into_iter().take(MAX_SUGGESTIONS).map(|(_, name)| name).collect()
    }
}

#[cfg(test)]
mod tests {
    use gateway_core::{
        caller::Principal,
        catalog::{Catalog, ServerCatalogEntry},
    };
    use rand::prelude::*;
    use serde_json::json;

    use super::*;

    fn build_name_table(
        servers: &[(&str, Vec<String>)],
        max_length: usize,
    ) -> (NameTable, CatalogView) {
        let entries = servers.iter().map(|(server, tools)| {
            let tools: Vec<_> =
                tools.iter().map(|name| json!({ "name": name, "inputSchema": {} })).collect();
            let catalog = Catalog::parse(json!({ "tools": tools }).to_string()).unwrap();
            ServerCatalogEntry::new(ServerConfig::from_name(server), catalog)
        });
        let snapshot = Arc::new(CatalogSnapshot::new(entries.collect()));
        let naming = NamingScheme { prefix: "mcp__".into(), max_length };
        (
            NameTable::new(&snapshot, naming),
            CatalogView::new(snapshot, Principal::new_local_admin()),
        )
    }

    #[test]
    fn colliding_names_are_both_hashed() {
        let (names, view) = build_name_table(
            &[("a", vec!["b__c".into(), "x.y".into()]), ("a__b", vec!["c".into()])],
            64,
        );
        let public_names: Vec<_> =
            view.list_targets().map(|target| names.get_tool_name(&target)).collect();
        assert_eq!(
            public_names,
            ["mcp__a__b__c_bbed50374950", "mcp__a__x_y", "mcp__a__b__c_e6f836044532"]
        );
        assert!(names.resolve_tool(&view, "mcp__a__b__c").is_none());
    }

    #[test]
    fn random_names_are_sanitized_and_round_trip() {
        let mut rng = StdRng::seed_from_u64(3);
        let pieces =
            ["a", "_", "__", ".", "文", "-", "call_tool", "activate", "a_very_long_part_of_a_name"];
        for _ in 0..200 {
            let mut tools = || {
                let mut name = || {
                    (0..rng.random_range(1..4)).map(|_| *pieces.choose(&mut rng).unwrap()).collect()
                };
                (0..20).map(|_| name()).collect::<HashSet<String>>().into_iter().collect()
            };
            let servers = [("a", tools()), ("a_", tools()), ("a__a", tools()), ("router", tools())];
            let max_length = rng.random_range(32..=64);
            let (names, view) = build_name_table(&servers, max_length);
            for target in view.list_targets() {
                let name = names.get_tool_name(&target);
                assert!(name.len() <= max_length && name != names.call_tool, "{name}");
                assert!(
                    name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c)),
                    "{name}"
                );
                assert!(names.resolve_tool(&view, &name).unwrap() == target, "{name}");
                assert!(names.resolve_activation_tool(&view, &name).is_none(), "{name}");
                assert!(names.naming.matches_server_prefix(&name, &target.server.name), "{name}");
            }
        }
    }
}
