//! Collects the rules that turn a server or its tools off, from its entry and from the rest of its
//! file.
//! A rule that the gateway's settings cannot express becomes a warning.

use serde_json::Value;

use super::{ClientKind, opencode};

const ALLOW_LIST_KEYS: [&str; 5] =
    ["includeTools", "enabled_tools", "enabledTools", "allowedTools", "allowed_tools"];
const DENY_LIST_KEYS: [&str; 6] = [
    "excludeTools",
    "disabled_tools",
    "disabledTools",
    "disallowedTools",
    "blockedTools",
    "deniedTools",
];
/// An unknown key of an entry with one of these substrings may restrict tools.
const RULE_KEY_SUBSTRINGS: [&str; 6] =
    ["tools", "permission", "policy", "deny", "filter", "readonly"];
const DENY_KEY_SUBSTRINGS: [&str; 5] = ["deny", "denied", "block", "exclude", "disallow"];
/// JSON Pointers to lists of server names, in Gemini CLI's and Claude Code's settings.
const SERVER_ALLOW_LIST_POINTERS: [&str; 3] =
    ["/mcp/allowed", "/allowMCPServers", "/allowedMcpServers"];
const SERVER_DENY_LIST_POINTERS: [&str; 4] =
    ["/mcp/excluded", "/excludeMCPServers", "/deniedMcpServers", "/disabledMcpjsonServers"];

/// The globs are over the server's own tool names.
#[derive(Default)]
pub struct ServerRestrictions {
    pub is_disabled: bool,
    pub included_tools: Option<Vec<String>>,
    pub excluded_tools: Vec<String>,
    pub confirmation_tools: Vec<String>,
    pub warnings: Vec<String>,
}

pub fn collect_restrictions(
    client: ClientKind,
    document: &Value,
    server: &str,
    entry: &Value,
) -> ServerRestrictions {
    let mut restrictions = ServerRestrictions::default();
    restrictions.add_entry_rules(entry);
    if client == ClientKind::Opencode {
        opencode::add_rules(&mut restrictions, document, server);
        return restrictions;
    }
    // No two clients use these keys differently, so they apply even if the client was misdetected.
    restrictions.add_server_lists(document, server, entry);
    restrictions.add_claude_rules(document, server);
    restrictions.add_gemini_rules(document, server);
    restrictions.add_zed_rules(document, server);
    restrictions
}

impl ServerRestrictions {
    pub fn add_unconverted_rule(&mut self, rule: &str) {
        self.warnings.push(format!(
            "{rule} was not imported, and may restrict this server. Use `exclude_tools`, `include_tools` or a group's rules instead."
        ));
    }

    /// Disables the server, which would otherwise offer what the client denies.
    pub fn add_unconverted_deny_rule(&mut self, rule: &str) {
        self.is_disabled = true;
        self.warnings.push(format!(
            "{rule} was not imported, so this server is turned off. Use `exclude_tools`, `include_tools` or a group's rules instead, and turn it on."
        ));
    }

    pub fn add_allow_list(&mut self, globs: Vec<String>) {
        match &mut self.included_tools {
            // A tool must be on every list.
            Some(included) => included.retain(|glob| globs.contains(glob)),
            None => self.included_tools = Some(globs),
        }
    }

    fn add_entry_rules(&mut self, entry: &Value) {
        for (key, value) in list_members(entry).filter(|(_, value)| !value.is_null()) {
            let lowercase_key = key.to_lowercase().replace(['_', '-'], "");
            match key {
                "disabled" => self.is_disabled |= *value == true || *value == "true",
                "enabled" => self.is_disabled |= *value == false || *value == "false",
                "tools" if value.is_object() => self.add_tool_settings(value),
                "default_tools_approval_mode" => self.add_approval_mode("*", value),
                _ if key == "tools" || ALLOW_LIST_KEYS.contains(&key) => {
                    if let Some(globs) = self.read_tool_list(key, value) {
                        self.add_allow_list(globs);
                    }
                }
                _ if DENY_LIST_KEYS.contains(&key) => {
                    let globs = self.read_tool_list(key, value);
                    self.excluded_tools.extend(globs.into_iter().flatten());
                }
                _ if RULE_KEY_SUBSTRINGS.iter().any(|part| lowercase_key.contains(part)) => {
                    if is_deny_rule(key, value) {
                        self.add_unconverted_deny_rule(&format!("`{key}`"));
                    } else {
                        self.add_unconverted_rule(&format!("`{key}`"));
                    }
                }
                _ => {}
            }
        }
    }

    /// Turns the server off if `value` is not a list of names, since it would offer too many tools.
    fn read_tool_list(&mut self, key: &str, value: &Value) -> Option<Vec<String>> {
        let names = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let globs: Option<Vec<_>> =
            names.iter().map(|name| name.as_str().map(String::from)).collect();
        if globs.is_none() {
            self.is_disabled = true;
            self.warnings.push(format!(
                "`{key}` is not a list of tool names. Set `include_tools` or `exclude_tools`, and turn the server on."
            ));
        }
        globs
    }

    /// Reads a table with settings for each tool, such as Codex's `tools.<name>`.
    fn add_tool_settings(&mut self, tools: &Value) {
        for (tool, settings) in list_members(tools) {
            if *settings == false || settings["enabled"] == false || settings["disabled"] == true {
                self.excluded_tools.push(tool.into());
            }
            self.add_approval_mode(tool, &settings["approval_mode"]);
        }
    }

    fn add_approval_mode(&mut self, glob: &str, mode: &Value) {
        match mode.as_str() {
            None | Some("auto" | "approve") => {}
            Some("prompt") => self.confirmation_tools.push(glob.into()),
            Some(other) => {
                self.add_unconverted_rule(&format!("The approval mode `{other}` of `{glob}`"))
            }
        }
    }

    fn add_server_lists(&mut self, document: &Value, server: &str, entry: &Value) {
        for pointer in SERVER_ALLOW_LIST_POINTERS.into_iter().chain(SERVER_DENY_LIST_POINTERS) {
            let Some(items) = document.pointer(pointer).and_then(Value::as_array) else { continue };
            let is_listed = items.iter().any(|item| item == server || item["serverName"] == server);
            let is_allow_list = SERVER_ALLOW_LIST_POINTERS.contains(&pointer);
            self.is_disabled |= is_listed != is_allow_list;
            let rule = format!("A rule by URL or command in `{}`", &pointer[1..]);
            if !is_allow_list && items.iter().any(|item| matches_url_or_command(item, entry)) {
                self.add_unconverted_deny_rule(&rule);
            } else if items.iter().any(|item| item.is_object() && item["serverName"].is_null()) {
                self.add_unconverted_rule(&rule);
            }
        }
    }

    /// Claude Code names a tool `mcp__<server>__<tool>`, and all tools of a server `mcp__<server>`.
    fn add_claude_rules(&mut self, document: &Value, server: &str) {
        let server_rule = format!("mcp__{}", normalize_server_name(server));
        let convert_rules = |rules: &Value| -> Vec<String> {
            let convert_rule = |rule: &str| match rule == server_rule {
                true => vec!["*".into()],
                false => strip_glob_prefix(rule, &format!("{server_rule}__")),
            };
            list_strings(rules).flat_map(convert_rule).map(widen_sanitized_glob).collect()
        };
        self.excluded_tools.extend(convert_rules(&document["permissions"]["deny"]));
        self.excluded_tools.extend(convert_rules(&document["disallowedTools"]));
        self.confirmation_tools.extend(convert_rules(&document["permissions"]["ask"]));

        let is_user_server = !document["mcpServers"][server].is_null();
        for (project, settings) in list_members(&document["projects"]) {
            if is_user_server
                && list_strings(&settings["disabledMcpServers"]).any(|name| name == server)
            {
                self.add_unconverted_rule(&format!(
                    "`disabledMcpServers` of the project {project}"
                ));
            }
        }
    }

    /// Gemini CLI's global lists name a tool with or without its server.
    fn add_gemini_rules(&mut self, document: &Value, server: &str) {
        let prefixes = [format!("{server}__"), format!("mcp_{server}_")];
        let lists = [&document["excludeTools"], &document["tools"]["exclude"]];
        for name in lists.into_iter().flat_map(list_strings) {
            let tool = prefixes.iter().find_map(|prefix| name.strip_prefix(prefix.as_str()));
            let is_of_other_server = list_members(&document["mcpServers"]).any(|(other, _)| {
                name.starts_with(&format!("{other}__"))
                    || name.starts_with(&format!("mcp_{other}_"))
            });
            match tool {
                Some(tool) => self.excluded_tools.push(widen_sanitized_glob(tool)),
                None if is_of_other_server => {}
                None => self.excluded_tools.push(widen_sanitized_glob(name)),
            }
        }
    }

    /// Zed names a tool `mcp:<server>:<tool>`.
    fn add_zed_rules(&mut self, document: &Value, server: &str) {
        let permissions = &document["agent"]["tool_permissions"];
        if permissions["default"] == "deny" {
            self.add_unconverted_deny_rule("`agent.tool_permissions.default`");
        }
        for (name, rule) in list_members(&permissions["tools"]) {
            let Some(tool) = name.strip_prefix(&format!("mcp:{server}:")) else { continue };
            match rule["default"].as_str() {
                Some("deny") => self.excluded_tools.push(tool.into()),
                Some("confirm") => self.confirmation_tools.push(tool.into()),
                _ => {}
            }
            if !is_empty_value(&rule["always_deny"]) {
                self.add_unconverted_deny_rule(&format!("A pattern for `{name}`"));
            } else if !is_empty_value(&rule["always_confirm"]) {
                self.add_unconverted_rule(&format!("A pattern for `{name}`"));
            }
        }
        let profiles = ["agent", "assistant"].map(|section| &document[section]["profiles"]);
        for (name, profile) in profiles.into_iter().flat_map(list_members) {
            let mut switches = list_members(&profile["context_servers"][server]["tools"]);
            if profile["enable_all_context_servers"] != true
                || switches.any(|(_, is_on)| *is_on == false)
            {
                self.add_unconverted_rule(&format!("The tool selection of the profile `{name}`"));
            }
        }
    }
}

fn is_empty_value(value: &Value) -> bool {
    value.is_null() || *value == false || value.as_array().is_some_and(Vec::is_empty)
}

/// Whether `key`, or a key nested in `value`, is named like a deny list and is not empty.
fn is_deny_rule(key: &str, value: &Value) -> bool {
    let key = key.to_lowercase();
    let is_deny_key = DENY_KEY_SUBSTRINGS.iter().any(|part| key.contains(part));
    (is_deny_key && !is_empty_value(value))
        || list_members(value).any(|(key, value)| is_deny_rule(key, value))
}

/// Whether `item` of one of Claude Code's server lists names `entry` by its URL or command.
fn matches_url_or_command(item: &Value, entry: &Value) -> bool {
    let urls = item["serverUrl"].as_str().zip(entry["url"].as_str());
    let command_line = std::iter::once(&entry["command"]).chain(list_items(&entry["args"]));
    urls.is_some_and(|(glob, url)| matches_glob(glob, url))
        || list_items(&item["serverCommand"]).eq(command_line)
}

/// Some clients write `_` for a `.` or `/` in a tool's name, and the gateway matches the real name.
pub fn widen_sanitized_glob(glob: impl AsRef<str>) -> String {
    glob.as_ref().replace('_', "?")
}

pub fn list_members(table: &Value) -> impl Iterator<Item = (&str, &Value)> {
    table.as_object().into_iter().flatten().map(|(key, value)| (key.as_str(), value))
}

pub fn list_items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn list_strings(list: &Value) -> impl Iterator<Item = &str> {
    list_items(list).filter_map(Value::as_str)
}

/// Returns the server's name as OpenCode and Claude Code write it in the names of its tools.
pub fn normalize_server_name(server: &str) -> String {
    server.replace(|character: char| !character.is_ascii_alphanumeric() && character != '-', "_")
}

/// Returns globs that match a non-empty text exactly if `glob` matches `prefix` followed by that
/// text.
pub fn strip_glob_prefix(glob: &str, prefix: &str) -> Vec<String> {
    let mut suffixes = advance_glob(glob, prefix);
    // Each suffix from a `*` on also covers the suffixes from any earlier `*`.
    if let Some(index) = suffixes.iter().rposition(|suffix| suffix.starts_with('*')) {
        suffixes.drain(..index);
    }
    suffixes.into_iter().filter(|suffix| !suffix.is_empty()).map(String::from).collect()
}

pub fn matches_glob(glob: &str, text: &str) -> bool {
    advance_glob(glob, text).iter().any(|suffix| suffix.trim_start_matches('*').is_empty())
}

/// Returns each suffix of `glob` that can remain after it has matched `text`, longest first.
fn advance_glob<'a>(glob: &'a str, text: &str) -> Vec<&'a str> {
    let mut suffixes = vec![glob];
    for character in text.chars() {
        let mut remaining = Vec::new();
        for suffix in suffixes {
            if suffix.starts_with('*') {
                remaining.push(suffix);
            }
            remaining.extend(suffix.trim_start_matches('*').strip_prefix([character, '?']));
        }
        remaining.sort_by_key(|suffix| std::cmp::Reverse(suffix.len()));
        remaining.dedup();
        suffixes = remaining;
    }
    suffixes
}
