//! Reads the servers and tool rules of OpenCode 1 and 2. One file can mix the keys of both
//! versions.

use serde_json::{Map, Value, json};

use super::restrictions::{
    ServerRestrictions, list_items, list_members, matches_glob, normalize_server_name,
    strip_glob_prefix, widen_sanitized_glob,
};

/// Each key of a `timeout` table, with the entry key that has the same meaning.
const TIMEOUT_KEYS: [(&str, &str); 3] = [
    ("startup", "connectTimeoutMs"),
    ("catalog", "discoveryTimeoutMs"),
    ("execution", "toolCallTimeoutMs"),
];
const RESOURCE_ACTIONS: [&str; 2] = ["opencode_list_mcp_resources", "opencode_read_mcp_resource"];

/// Distinguishes OpenCode's `mcp.servers` from VS Code's.
pub fn has_opencode_keys(document: &Value) -> bool {
    let has_own_schema = document["$schema"].as_str().is_some_and(|url| url.contains("opencode"));
    let is_own_entry = |entry: &Value| {
        entry["type"] == "local" || entry["type"] == "remote" || entry["command"].is_array()
    };
    has_own_schema
        || document["permissions"].is_array()
        || list_servers(document).iter().any(|(_, entry)| is_own_entry(entry))
}

/// Version 1 has its servers under `mcp`, and version 2 under `mcp.servers`.
pub fn list_servers(document: &Value) -> Vec<(String, Value)> {
    let mcp = &document["mcp"];
    // A version 1 server can itself be named `servers` or `timeout`.
    let is_section = |key: &str| {
        ["servers", "timeout"].contains(&key)
            && !mcp[key]["type"].is_string()
            && !mcp[key]["command"].is_array()
    };
    let version_1 = list_members(mcp).filter(|(key, _)| !is_section(key));
    let version_2 = list_members(&mcp["servers"]).filter(|_| is_section("servers"));
    let servers: Map<_, _> = version_1
        .chain(version_2)
        .map(|(name, entry)| (name.to_owned(), flatten_timeouts(entry, &mcp["timeout"])))
        .collect();
    servers.into_iter().collect()
}

fn flatten_timeouts(entry: &Value, defaults: &Value) -> Value {
    let Some(mut flattened) = entry.as_object().cloned() else { return entry.clone() };
    if entry["timeout"].is_object() {
        flattened.shift_remove("timeout");
    }
    for (key, entry_key) in TIMEOUT_KEYS {
        if let Some(timeout) = entry["timeout"].get(key).or(defaults.get(key)) {
            flattened.insert(entry_key.into(), timeout.clone());
        }
    }
    flattened.into()
}

/// Returns the gateway's `protocol` for `entry`, unless it is the default.
pub fn read_protocol(entry: &Value) -> Option<&'static str> {
    match entry["protocol"].as_str()? {
        "legacy" => Some("legacy"),
        "2026-07-28" => Some("modern"),
        _ => None,
    }
}

#[derive(Clone, Copy, PartialEq)]
enum RuleEffect {
    Allow,
    Ask,
    Deny,
}

/// Of the rules that match a tool's `<server>_<tool>` name, the last decides.
struct PermissionRule<'a> {
    action: &'a str,
    /// For an MCP tool, the resource is `*`.
    resource: &'a str,
    effect: RuleEffect,
}

impl<'a> PermissionRule<'a> {
    /// An unknown `effect` denies.
    fn new(action: &'a str, resource: &'a str, effect: &Value) -> Self {
        let effect = match effect {
            _ if *effect == true || *effect == "allow" => RuleEffect::Allow,
            _ if *effect == "ask" => RuleEffect::Ask,
            _ => RuleEffect::Deny,
        };
        Self { action, resource, effect }
    }

    fn from_statement(statement: &'a Value) -> Self {
        let read_glob = |key: &str| statement[key].as_str().unwrap_or("*");
        Self::new(read_glob("action"), read_glob("resource"), &statement["effect"])
    }

    /// Returns the globs over the tool names of `server` that `action` matches.
    fn list_globs(&self, server: &str) -> Vec<String> {
        strip_glob_prefix(self.action, &format!("{}_", normalize_server_name(server)))
    }
}

/// Returns the rules of the file or of one agent, in the order of their evaluation.
fn list_rules(scope: &Value) -> Vec<PermissionRule<'_>> {
    let mut rules = Vec::new();
    for (action, is_enabled) in list_members(&scope["tools"]) {
        rules.push(PermissionRule::new(action, "*", is_enabled));
    }
    if scope["permission"].is_string() {
        rules.push(PermissionRule::new("*", "*", &scope["permission"]));
    }
    for (action, effects) in list_members(&scope["permission"]) {
        if effects.is_object() {
            rules.extend(
                list_members(effects)
                    .map(|(resource, effect)| PermissionRule::new(action, resource, effect)),
            );
        } else {
            rules.push(PermissionRule::new(action, "*", effects));
        }
    }
    rules.extend(list_items(&scope["permissions"]).map(PermissionRule::from_statement));
    rules
}

pub fn add_rules(restrictions: &mut ServerRestrictions, document: &Value, server: &str) {
    add_ordered_rules(restrictions, &list_rules(document), server);
    add_policies(restrictions, document, server);

    // The gateway does not know which agent calls, so an agent's rules are only reported.
    let has_denied_tools =
        restrictions.included_tools.is_some() || !restrictions.excluded_tools.is_empty();
    let agents =
        ["agent", "agents", "mode"].into_iter().flat_map(|key| list_members(&document[key]));
    for (agent, settings) in agents {
        for rule in list_rules(settings).iter().filter(|rule| !rule.list_globs(server).is_empty()) {
            let description = format!("The rule `{}` of the agent `{agent}`", rule.action);
            if rule.effect != RuleEffect::Allow {
                restrictions.add_unconverted_rule(&description);
            } else if has_denied_tools {
                restrictions.warnings.push(format!(
                    "{description} allows tools. It was not imported, so denied tools stay off."
                ));
            }
        }
    }
}

fn add_ordered_rules(
    restrictions: &mut ServerRestrictions,
    rules: &[PermissionRule<'_>],
    server: &str,
) {
    let mut tool_rules = Vec::new();
    for rule in rules {
        let globs = rule.list_globs(server);
        let resource_server = rule.resource.split(':').next().unwrap_or_default();
        let is_resource_rule =
            RESOURCE_ACTIONS.contains(&rule.action) && matches_glob(resource_server, server);
        if !is_resource_rule && matches_glob(rule.resource, "*") {
            tool_rules.extend(globs.into_iter().map(|glob| (glob, rule.effect)));
        } else if rule.effect != RuleEffect::Allow && (is_resource_rule || !globs.is_empty()) {
            let description =
                format!("The rule `{}` on the resource `{}`", rule.action, rule.resource);
            // A rule on another resource than `*` never matches the call of an MCP tool.
            if is_resource_rule && rule.effect == RuleEffect::Deny {
                restrictions.add_unconverted_deny_rule(&description);
            } else {
                restrictions.add_unconverted_rule(&description);
            }
        }
    }
    // A rule for all tools overrides every earlier rule.
    let start = tool_rules.iter().rposition(|(glob, _)| glob == "*").unwrap_or(0);
    let select_globs = |rules: &[(String, RuleEffect)], effects: &[RuleEffect]| -> Vec<String> {
        let selected = rules.iter().filter(|(_, effect)| effects.contains(effect));
        selected.map(|(glob, _)| glob.clone()).collect()
    };
    let effective_rules = &tool_rules[start..];
    let mut denied = select_globs(effective_rules, &[RuleEffect::Deny]);
    let mut allowed = select_globs(&tool_rules, &[RuleEffect::Allow, RuleEffect::Ask]);
    let confirmed = select_globs(effective_rules, &[RuleEffect::Ask]);
    restrictions.confirmation_tools.extend(confirmed.iter().map(widen_sanitized_glob));
    allowed.retain(|glob| glob != "*");

    let exceptions = select_globs(effective_rules, &[RuleEffect::Allow, RuleEffect::Ask]);
    if denied.first().is_some_and(|glob| glob == "*") && !exceptions.is_empty() {
        denied.remove(0);
        restrictions.warnings.push(format!(
            "Its tools are denied except for {}, which became `include_tools`.",
            json!(exceptions)
        ));
        restrictions.add_allow_list(exceptions);
    }
    if !denied.is_empty() && !allowed.is_empty() {
        restrictions.warnings.push(format!(
            "Rules also allow {}, but `exclude_tools` has no exceptions, so the tools that it matches stay off.",
            json!(allowed)
        ));
    }
    restrictions.excluded_tools.extend(denied.iter().map(widen_sanitized_glob));
}

/// Policies are evaluated after the rules, and can only deny more.
fn add_policies(restrictions: &mut ServerRestrictions, document: &Value, server: &str) {
    let lists = [&document["experimental"]["policies"], &document["policies"]];
    let mut tool_rules = Vec::new();
    let mut is_server_denied = false;
    for policy in lists.into_iter().flat_map(list_items).map(PermissionRule::from_statement) {
        let server_glob = match policy.action {
            "integration.use" => policy.resource.strip_prefix("mcp:"),
            action => matches_glob(action, "mcp.use").then_some(policy.resource),
        };
        if server_glob.is_some_and(|glob| matches_glob(glob, server)) {
            is_server_denied = policy.effect == RuleEffect::Deny;
        }
        if matches_glob(policy.action, "tool.use") {
            let (action, resource) =
                policy.resource.split_once(':').unwrap_or((policy.resource, "*"));
            tool_rules.push(PermissionRule { action, resource, effect: policy.effect });
        }
    }
    add_ordered_rules(restrictions, &tool_rules, server);
    if is_server_denied {
        restrictions.is_disabled = true;
        restrictions.warnings.push("A policy denies this server, so it is turned off.".into());
    }
}
