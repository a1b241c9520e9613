//! Converts a server entry of a client's file to a `[servers.<name>]` table.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::{
    ClientKind, command_line, documents::JAVASCRIPT_PLACEHOLDER, opencode,
    restrictions::ServerRestrictions, variables::ServerEntryConverter,
};

/// Each client key, with the gateway key that has the same meaning.
const EQUIVALENT_KEYS: [(&str, &str); 7] = [
    ("description", "description"),
    ("routingHints", "routing_hints"),
    ("autoActivate", "auto_activate"),
    ("releaseOnTurnEnd", "release_on_turn_end"),
    ("reconnectAttempts", "reconnect_attempts"),
    ("maxToolListPages", "max_tool_list_pages"),
    ("alwaysLoad", "auto_activate"),
];
/// Each client key, its gateway key, and the client key's unit in milliseconds.
const DURATION_KEYS: [(&str, &str, f64); 7] = [
    ("toolCallTimeoutMs", "tool_call_timeout_ms", 1.0),
    ("connectTimeoutMs", "connect_timeout_ms", 1.0),
    ("discoveryTimeoutMs", "discovery_timeout_ms", 1.0),
    ("warmIdleMs", "warm_idle_ms", 1.0),
    ("startup_timeout_ms", "connect_timeout_ms", 1.0),
    ("startup_timeout_sec", "connect_timeout_ms", 1000.0),
    ("tool_timeout_sec", "tool_call_timeout_ms", 1000.0),
];
const OAUTH_WARNING: &str =
    "Its OAuth settings were left out. Give it an `oauth` table, or a token in `headers`.";
/// Each key that is not imported, with its warning.
const UNSUPPORTED_KEYS: [(&str, &str); 5] = [
    ("envFile", "`envFile` was not read. Add its variables to `env`, as ${NAME}."),
    (
        "headersHelper",
        "`headersHelper` is a program, and is never run. Add its headers to `headers`.",
    ),
    ("auth", OAUTH_WARNING),
    ("oauth", OAUTH_WARNING),
    ("sandbox", "Its sandbox rules were left out. See `read_paths` and `write_paths`."),
];

pub struct ImportedServer {
    pub original_name: String,
    pub name: String,
    /// `None` if the server cannot be imported.
    pub table: Option<Value>,
    pub warnings: Vec<String>,
    pub required_variables: BTreeSet<String>,
}

pub fn convert_server_entry(
    client: ClientKind,
    original_name: &str,
    entry: &Value,
    restrictions: &ServerRestrictions,
) -> ImportedServer {
    let name = sanitize_server_name(original_name);
    let mut converter = ServerEntryConverter::new(client, &name);
    let table = converter.convert_transport(entry).map(|mut table| {
        converter.convert_optional_settings(entry, &mut table);
        converter.apply_restrictions(restrictions, &mut table);
        if converter.is_incomplete || restrictions.is_disabled {
            table.insert("enabled".into(), false.into());
        }
        table.retain(|key, value| {
            key == "include_tools" || (*value != json!([]) && *value != json!({}))
        });
        table.into()
    });
    ImportedServer {
        original_name: original_name.into(),
        name,
        table,
        warnings: converter.warnings,
        required_variables: converter.required_variables,
    }
}

/// Clients allow any text as a name, such as "Team Files" or "example.com/tools/clock".
fn sanitize_server_name(name: &str) -> String {
    let last = name.rsplit('/').find(|part| !part.is_empty()).unwrap_or_default();
    let words: Vec<_> = last
        .split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        .filter(|word| !word.is_empty())
        .collect();
    if words.is_empty() { "server".into() } else { format!("{:.32}", words.join("-")) }
}

fn coerce_to_array(value: &Value) -> Vec<Value> {
    match value {
        Value::Array(items) => items.clone(),
        Value::Null => Vec::new(),
        scalar => vec![scalar.clone()],
    }
}

impl ServerEntryConverter {
    fn convert_transport(&mut self, entry: &Value) -> Option<Map<String, Value>> {
        // Zed once nested all of these under `command`.
        let command_entry = if entry["command"].is_object() { &entry["command"] } else { entry };
        let program = command_entry.get("path").unwrap_or(&command_entry["command"]);
        let words = command_line::unwrap_shells(
            [coerce_to_array(program), coerce_to_array(&command_entry["args"])].concat(),
        );
        let env = command_entry.get("environment").unwrap_or(&command_entry["env"]);

        if let Some(url) = ["httpUrl", "serverUrl", "url"]
            .iter()
            .find_map(|key| entry.get(key).filter(|url| url.is_string()))
        {
            return self.convert_http_server(
                entry,
                url,
                entry.get("http_headers").unwrap_or(&entry["headers"]),
            );
        }
        if let Some((url, headers, variable_headers)) =
            command_line::parse_mcp_remote_command(&words, env)
        {
            self.add_warning("It ran mcp-remote, so the gateway calls the URL behind that itself.");
            let mut table = self.convert_http_server(&json!({}), &url, &headers.clone().into())?;
            // mcp-remote expands these from its environment, whatever the client does.
            let client = std::mem::replace(&mut self.client, ClientKind::ClaudeCode);
            for name in variable_headers
                .into_iter()
                .filter(|_| client == ClientKind::ClaudeDesktop || client == ClientKind::Zed)
            {
                table["headers"][&name] = self.convert_setting(&name, &headers[&name]).into();
            }
            self.client = client;
            table.insert(
                "exclude_tools".into(),
                command_line::list_ignored_tools(&words)
                    .iter()
                    .map(|glob| self.convert_scalar(glob))
                    .collect(),
            );
            return Some(table);
        }
        if coerce_to_array(program).is_empty() || words.is_empty() {
            self.add_warning("It has no command and no URL. An editor's extension may provide it.");
            return None;
        }
        Some(self.convert_stdio_server(entry, &words, env))
    }

    fn convert_stdio_server(
        &mut self,
        entry: &Value,
        words: &[Value],
        env: &Value,
    ) -> Map<String, Value> {
        let mut arguments: Vec<String> = Vec::new();
        for word in words {
            let previous = arguments.last().map_or("", String::as_str);
            let text = self.convert_argument(arguments.len(), previous, word);
            arguments.push(text);
        }
        let mut env = self.convert_string_map(env);
        for variable in coerce_to_array(&entry["env_vars"]) {
            if let Some(name) = variable.as_str().or(variable["name"].as_str()) {
                env.insert(name.into(), self.create_variable_reference(name).into());
            }
        }
        let cwd = entry
            .get("cwd")
            .filter(|cwd| !cwd.is_null())
            .map(|cwd| self.convert_scalar(cwd))
            .filter(|cwd| !cwd.is_empty());
        let paths = arguments
            .iter()
            .chain(&cwd)
            .map(String::as_str)
            .chain(env.values().filter_map(Value::as_str));
        for warning in paths.filter_map(command_line::get_portability_warning) {
            self.add_warning(warning);
        }
        if cwd.as_ref().is_some_and(|cwd| cwd.starts_with('.')) {
            self.add_warning(
                "Its `cwd` is relative, and now counts from the gateway's config file.",
            );
        }

        let mut table = Map::from_iter([
            ("command".into(), json!(arguments[0])),
            ("args".into(), json!(arguments[1..])),
            ("env".into(), env.into()),
        ]);
        table.extend(cwd.map(|cwd| ("cwd".into(), cwd.into())));
        if arguments.iter().any(|word| gateway_core::server::is_browser_server_name(word)) {
            table.insert("isolation".into(), "session".into());
            self.add_warning("It is a browser, so each session gets its own. Files that it saves stay on the gateway's machine.");
        } else if arguments.iter().any(|word| word == "docker" || word == "podman") {
            self.add_warning("It runs in a container. A path in one of its results is a path in there, which no client can open.");
        }
        table
    }

    fn convert_http_server(
        &mut self,
        entry: &Value,
        url: &Value,
        headers: &Value,
    ) -> Option<Map<String, Value>> {
        let transport = ["type", "transportType", "transport"]
            .iter()
            .find_map(|key| entry[key].as_str())
            .filter(|kind| *kind != "remote");
        let url_text = url.as_str().unwrap_or_default();
        if transport == Some("ws")
            || ["unix:", "pipe:", "ws:", "wss:"].iter().any(|scheme| url_text.starts_with(scheme))
        {
            self.add_warning(
                "It is reached through a socket or a WebSocket, and the gateway speaks HTTP only.",
            );
            return None;
        }
        if let Some(warning) = command_line::get_portability_warning(url_text) {
            self.add_warning(warning);
        }

        let url = self.convert_setting("URL", url);
        let mut headers = self.convert_string_map(headers);
        for (header, variable) in entry["env_http_headers"].as_object().into_iter().flatten() {
            headers.insert(
                header.clone(),
                self.create_variable_reference(variable.as_str().unwrap_or_default()).into(),
            );
        }
        if let Some(variable) = entry["bearer_token_env_var"].as_str() {
            headers.insert(
                "Authorization".into(),
                format!("Bearer {}", self.create_variable_reference(variable)).into(),
            );
        }
        // Clients often try streamable HTTP for the type "sse" too, so the gateway detects the
        // transport.
        Some(Map::from_iter([("url".into(), url.into()), ("headers".into(), headers.into())]))
    }

    fn convert_string_map(&mut self, table: &Value) -> Map<String, Value> {
        if table == JAVASCRIPT_PLACEHOLDER {
            self.convert_scalar(table);
        }
        let members = table.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        members
            .map(|(name, value)| (name.clone(), self.convert_setting(name, value).into()))
            .collect()
    }

    fn apply_restrictions(
        &mut self,
        restrictions: &ServerRestrictions,
        table: &mut Map<String, Value>,
    ) {
        let settings = [
            ("include_tools", restrictions.included_tools.as_ref()),
            ("exclude_tools", Some(&restrictions.excluded_tools)),
            ("confirm", Some(&restrictions.confirmation_tools)),
        ];
        for (key, globs) in settings {
            if let Some(globs) = globs {
                let mut merged = coerce_to_array(table.get(key).unwrap_or(&Value::Null));
                merged.extend(
                    globs.iter().map(|glob| self.convert_scalar(&glob.as_str().into()).into()),
                );
                table.insert(key.into(), merged.into());
            }
        }
        if !restrictions.confirmation_tools.is_empty() {
            self.add_warning("The client asked before it ran some tools. They are now under `confirm`, so they are called by their own names and a client can still ask.");
        }
        for warning in &restrictions.warnings {
            self.add_warning(warning);
        }
    }

    fn convert_optional_settings(&mut self, entry: &Value, table: &mut Map<String, Value>) {
        for (client_key, gateway_key) in EQUIVALENT_KEYS {
            let value = match &entry[client_key] {
                Value::Null => continue,
                Value::Array(items) => items.iter().map(|item| self.convert_scalar(item)).collect(),
                text @ Value::String(_) => self.convert_scalar(text).into(),
                Value::Object(_) => {
                    self.disable_server(format!(
                        "`{client_key}` cannot be a table. Set `{gateway_key}`, and turn the server on."
                    ));
                    continue;
                }
                other => other.clone(),
            };
            table.insert(gateway_key.into(), value);
        }
        let timeout = match self.client {
            ClientKind::Cline | ClientKind::Zed => ("timeout", "tool_call_timeout_ms", 1000.0),
            ClientKind::Opencode => ("timeout", "discovery_timeout_ms", 1.0),
            _ => ("timeout", "tool_call_timeout_ms", 1.0),
        };
        for (client_key, gateway_key, unit) in DURATION_KEYS
            .into_iter()
            .chain([timeout])
            .filter(|(client_key, ..)| !entry[client_key].is_null())
        {
            let number =
                entry[client_key].as_f64().or_else(|| entry[client_key].as_str()?.parse().ok());
            match number
                .map(|number| (number * unit).round() as i64)
                .filter(|ms| *ms > 0 || (*ms == 0 && gateway_key == "warm_idle_ms"))
            {
                Some(ms) => drop(table.insert(gateway_key.into(), ms.into())),
                None => {
                    self.add_warning(format!("`{client_key}` is not a duration, and was left out."))
                }
            }
        }
        if table.contains_key(timeout.1) && !entry["timeout"].is_null() {
            let unit = if timeout.2 > 1.0 { "seconds" } else { "milliseconds" };
            self.add_warning(format!("`timeout` was read as {unit}, and became `{}`.", timeout.1));
        }
        if self.client == ClientKind::Opencode {
            table.extend(
                opencode::read_protocol(entry).map(|mode| ("protocol".into(), mode.into())),
            );
        }
        for (key, warning) in UNSUPPORTED_KEYS {
            if !entry[key].is_null() && entry[key] != false {
                self.add_warning(warning);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shell_wrapper_without_command_is_skipped() {
        for command in [json!(["wsl"]), json!(["cmd", "/c"]), json!(["cmd", "/c", "'open"])] {
            let entry = json!({ "command": command });
            assert_eq!(
                convert_server_entry(
                    ClientKind::Opencode,
                    "a",
                    &entry,
                    &ServerRestrictions::default()
                )
                .table,
                None
            );
        }
    }
}
